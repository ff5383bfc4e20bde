"""Host code that several kernels share. Their shared Triton and Gluon code is in `device`."""
