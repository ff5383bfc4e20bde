"""GEMM and SYRK of any types, strides and sizes, blocked for the caches."""
