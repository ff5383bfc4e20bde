"""The code that runs on the GPU, in Triton and Gluon, and the toolchain that compiles it.

Only this package imports Triton. The records that programs take are defined in `cuda.records`.
"""
