"""Which products PyTorch finishes before anymul could repay the way through Python.

The rule serves both the Python kernels and the gates that are generated to stand before them.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anymul import settings
from anymul.core import table

_FEW_ROWS, _WIDE = 16, 64


class Limits(NamedTuple):
    """The most that a small product has. The elements are those of both operands and of the result."""

    multiplications: float
    elements: float
    matrices: float
    streamed: float = -1  # the elements, where a few rows meet a wide matrix, as in decoding

    def admit(self, a: Sequence[Any], b: Sequence[Any]) -> Any:
        """Return whether operands of these shapes are within the limits, which may be generated values."""
        rows, depth, columns = math.prod(a[:-1]), a[-1], b[-1] if len(b) > 1 else 1
        elements = rows * (depth + columns) + math.prod(b)
        is_streamed = (depth >= _WIDE) & (columns >= _WIDE) & ((a[-2] if len(a) > 1 else 1) <= _FEW_ROWS)
        return (
            (rows * depth * columns <= self.multiplications)
            & ((elements <= self.elements) | is_streamed & (elements <= self.streamed))
            & (math.prod(a[:-2]) <= self.matrices)
        )


NEVER = Limits(-1, -1, -1)
# PyTorch's loop over a stack, and cuBLAS's whole tile for each matrix, lose on many tiny ones.
_CPU_MATRICES, _CUDA_MATRICES = 128, 1024
_CUDA_BYTES = 2**22
_CUDA_STREAMED_BYTES = 40 << 20  # which cuBLAS reads at nearly memory's rate
# Multiplications and elements at which anymul draws level with the BLAS, or with PyTorch's plain loops.
_CPU_BLAS = {
    torch.float32: (2**22, 3 * 2**18),
    torch.float64: (2**18, 2**17),
    torch.complex64: (2**19, 2**16),
    torch.complex128: (2**19, 2**15),
}
_CPU_LOOPS = (2**14, math.inf)


@cache
def limits(key: str, dtype: torch.dtype) -> Limits:
    """Return the limits under a dispatch key."""
    if key == "CPU":
        multiplications, elements = _CPU_BLAS.get(dtype, _CPU_LOOPS)
        return Limits(multiplications, elements, _CPU_MATRICES)
    if dtype.is_floating_point or dtype.is_complex:
        return Limits(
            math.inf, _CUDA_BYTES // dtype.itemsize, _CUDA_MATRICES, _CUDA_STREAMED_BYTES // dtype.itemsize
        )
    return NEVER  # PyTorch has no kernel


gates_are_open = ctypes.c_int64()  # while it is zero, the gates send every call to Python


class _Permit:
    """Holds the gates open for as long as it exists."""

    def __init__(self) -> None:
        self._count = gates_are_open
        self._count.value += 1

    def __del__(self) -> None:
        self._count.value -= 1


@table.until_forgotten
def _permit() -> _Permit | None:
    """Read ANYMUL_LIBRARY when a plan would: at the first product, and again once plans are forgotten."""
    return _Permit() if settings.library_allowed() else None


def is_small(key: str, ranks: tuple[int, int], a: Tensor, b: Tensor) -> bool:
    """Return whether to hand a product of plain tensors back to PyTorch without planning it."""
    return bool(_permit()) and (a.ndim, b.ndim) == ranks and limits(key, a.dtype).admit(a.shape, b.shape)
