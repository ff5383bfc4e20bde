"""anymul inside JAX."""
