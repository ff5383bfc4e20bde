"""Triton and Gluon code that several kernels share. Its arguments are defined in `common.arguments`."""
