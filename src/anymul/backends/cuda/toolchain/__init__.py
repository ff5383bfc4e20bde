"""Compiles steps to cubins. Only this package uses Triton's private API; `cache` does not import Triton."""
