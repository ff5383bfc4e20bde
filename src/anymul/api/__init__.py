"""The public functions."""

from anymul.api.affine import gemm, linear
from anymul.api.contractions import einsum, tensordot, transpose
from anymul.api.distances import cdist, nearest
from anymul.api.grouped import grouped_matmul
from anymul.api.product import devices, get_num_threads, matmul, plan, set_num_threads
from anymul.api.quantized import load_quantized, quantize

__all__ = [
    "cdist",
    "devices",
    "einsum",
    "gemm",
    "get_num_threads",
    "grouped_matmul",
    "linear",
    "load_quantized",
    "matmul",
    "nearest",
    "plan",
    "quantize",
    "set_num_threads",
    "tensordot",
    "transpose",
]
