"""Tensor contractions: subscripts, the order of pairwise steps, and each step as a matrix product."""
