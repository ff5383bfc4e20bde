"""Generates the OpenCL C that all kernels share: types, loads, arithmetic and the epilogue store."""
