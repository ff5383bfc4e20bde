"""What `accelerate()` puts in the place of NumPy's and CuPy's products. PyTorch's are in `anymul.torch`."""
