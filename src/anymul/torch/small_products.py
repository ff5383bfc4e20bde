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


class Limits(NamedTuple):
    """The most that a small product has. The elements are those of both operands and of the result."""

    multiplications: float
    elements: float
    matrices: float = math.inf
    stacked_depth: float = math.inf  # K, where there are several matrices
    # What is added to M and N, and to K, before they are multiplied: a short side costs a whole tile.
    side_padding: float = 0
    depth_padding: float = 0

    def admit(self, a: Sequence[Any], b: Sequence[Any]) -> Any:
        """Return whether operands of these shapes are within the limits, which may be generated values."""
        count, m, k, n = math.prod(a[:-2]), a[-2] if len(a) > 1 else 1, a[-1], b[-1] if len(b) > 1 else 1
        padded = (self.side_padding + m) * (self.side_padding + n) * (self.depth_padding + k)
        return (
            (padded * count <= self.multiplications)
            & ((k * (m + n) + m * n) * count <= self.elements)
            & (self.matrices >= count)
            & ((self.stacked_depth >= k) | (count <= 1))
        )


NEVER = Limits(-1, -1)
_CPU_MATRICES = 128  # PyTorch's loop over a stack loses on many tiny ones
# On an H100, cuBLAS ends a product within these limits in about the time that the host needs for anymul's.
_CUDA_BYTES = 2**26
_CUDA_STACKED_DEPTH = 2048  # it does not split the K of a stack
_CUDA_MULTIPLICATIONS = {
    torch.float16: 2**31,
    torch.bfloat16: 2**31,
    torch.float32: 2**29,
    torch.float64: 2**30,
    torch.complex64: 2**27,
    torch.complex128: 2**28,
}
_CUDA_PADDING = 24
# Multiplications and elements at which anymul draws level with the BLAS, or with PyTorch's plain loops.
_CPU_BLAS = {
    torch.float32: (2**22, 3 * 2**18),
    torch.float64: (2**18, 2**17),
    torch.complex64: (2**19, 2**16),
    torch.complex128: (2**19, 2**15),
}
_CPU_LOOPS = (2**14, math.inf)
_FLOAT32_ON_AMD_AVX512 = 5 * 2**17  # multiplications. MKL reaches half of anymul's rate there


@cache
def limits(key: str, dtype: torch.dtype) -> Limits:
    """Return the limits under a dispatch key."""
    if key == "CPU":
        multiplications, elements = _CPU_BLAS.get(dtype, _CPU_LOOPS)
        if dtype is torch.float32 and _is_amd_with_avx512():
            multiplications = _FLOAT32_ON_AMD_AVX512
        return Limits(multiplications, elements, _CPU_MATRICES)
    if dtype not in _CUDA_MULTIPLICATIONS:
        return NEVER  # PyTorch has no kernel
    return Limits(
        _CUDA_MULTIPLICATIONS[dtype],
        _CUDA_BYTES // dtype.itemsize,
        stacked_depth=_CUDA_STACKED_DEPTH,
        side_padding=_CUDA_PADDING * (2 if dtype.itemsize == 2 else 1),
        depth_padding=_CUDA_PADDING,
    )


def _is_amd_with_avx512() -> bool:
    from anymul.backends.cpu import isa  # which loads LLVM

    return isa.default().is_amd and isa.default().has("avx512f")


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
