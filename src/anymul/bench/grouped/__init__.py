"""The suites of grouped and of batch-invariant products, on PyTorch's tensors."""
