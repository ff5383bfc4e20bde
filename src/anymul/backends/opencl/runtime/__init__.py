"""Compiles programs and enqueues them, through PyOpenCL."""
