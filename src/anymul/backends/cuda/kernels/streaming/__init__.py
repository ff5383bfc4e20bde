"""The kernel for memory-bound products: GEMV, tall and skinny GEMM, and batches of tiny matrices."""
