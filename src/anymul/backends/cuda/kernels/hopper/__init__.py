"""The persistent, warp-specialised GEMM for sm_90, on TMA and wgmma, with clusters and ping-pong."""
