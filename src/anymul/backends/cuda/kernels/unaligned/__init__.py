"""The one-launch GEMM for sm_90 on operands whose rows TMA cannot address one by one."""
