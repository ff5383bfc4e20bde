"""Thin and tiny products with a modulus, summed exactly on the CUDA cores."""
