"""Quantised weights as an array type, whose bytes lie in an array of any library."""

from anymul.arrays.quantized.weight import Quantized

__all__ = ["Quantized"]
