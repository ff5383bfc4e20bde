"""The tiled GEMM in plain Triton, for sm_80 and newer."""
