"""The blocked GEMM on AMX: its microkernel and packed layout, its configs and its costs."""
