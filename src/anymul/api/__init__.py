"""The public functions."""

from anymul.api.affine import gemm, linear
from anymul.api.contractions import einsum, tensordot, transpose
from anymul.api.product import devices, get_num_threads, matmul, plan, set_num_threads

__all__ = [
    "devices",
    "einsum",
    "gemm",
    "get_num_threads",
    "linear",
    "matmul",
    "plan",
    "set_num_threads",
    "tensordot",
    "transpose",
]
