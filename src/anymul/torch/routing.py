"""Which of PyTorch's calls `accelerate()` takes: those that PyTorch would accept and anymul can speed up."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from anymul import settings
from anymul.arrays import torch_matmul, torch_private
from anymul.arrays.torch import LIBRARY, native
from anymul.backends.base import Unavailable
from anymul.core import dtypes, shapes
from anymul.core.dtypes import DType
from anymul.core.epilogue.tracing import Epilogue
from anymul.core.options import Options
from anymul.core.problem import ALIGNMENT
from anymul.dispatch import selection
from anymul.dispatch.calls import Call
from anymul.dispatch.plan import Plan

LEFT = Plan(
    lambda a, b, out, epilogue: NotImplemented, selection.LIBRARY, "accelerate() leaves it to PyTorch"
)
# The types that PyTorch multiplies on the CPU. For any other it has an error to raise.
_TYPES = {
    native(dtype): dtype
    for dtype in dtypes.ALL
    if dtype not in (dtypes.bool_, dtypes.uint16, dtypes.uint32, dtypes.uint64, *dtypes.FP8)
}
_TILE = 128  # with every size at least this, a vendor's tiled kernel runs near its peak
_SMALL_ON_CPU = 2**15  # multiplications that PyTorch finishes in the time that a launch from Python takes


def route(
    ranks: tuple[int, int],
    a: Tensor,
    b: Tensor,
    out: Tensor | None,
    epilogue: Epilogue | None,
) -> Plan:
    """Return the plan for calls like this one, or `LEFT` to leave them, and their errors, to PyTorch."""
    others = [*(epilogue.arrays if epilogue else ()), *(() if out is None else (out,))]
    if (a.ndim, b.ndim) != ranks or a.shape[:-2] != b.shape[:-2] or a.dtype not in _TYPES:
        return LEFT
    if any(x.dtype != a.dtype or x.device != a.device or x.is_neg() for x in (a, b, *others)):
        return LEFT
    if out is not None and (out.shape != result_shape(a, b) or out.is_conj()):
        return LEFT
    if not _has_kernels(a):
        return LEFT
    precision = _float32_precision(a, b)
    if settings.library_allowed() and _pytorch_is_as_fast(a, b, _TYPES[a.dtype], precision):
        return LEFT
    options = Options(precision="full" if precision == "ieee" else "tf32")
    try:
        # Not through the front end, which would ask autograd about the tensors from below autograd.
        call = Call(LIBRARY, LIBRARY.device(a), a, b, out, epilogue, options)
        plan = call.plan(same_address=a.data_ptr() == b.data_ptr())
    except (ValueError, Unavailable):  # shapes that do not fit, or a compiler that cannot run here
        return LEFT
    if plan.kernel == selection.LIBRARY:
        return LEFT
    return replace(plan, run=within_pytorchs_threads(plan.run)) if a.is_cpu else plan


def _has_kernels(tensor: Tensor) -> bool:
    """Whether anymul has kernels for the tensor's device, and the packages that they need."""
    if tensor.is_cuda and not _has_triton():
        return False
    try:
        return bool(LIBRARY.device(tensor).kernels)
    except Unavailable:
        return False


@cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _float32_precision(a: Tensor, b: Tensor) -> str:
    """Return the precision that PyTorch's settings allow this product: "ieee", "tf32" or "bf16".

    Memory bounds a product with a vector, which a lower precision would not speed up.
    """
    if a.dtype not in (torch.float32, torch.complex64):
        return "ieee"
    allowed = torch_matmul.float32_precision("cuda" if a.is_cuda else "cpu")
    if allowed == "ieee" or min(a.ndim, b.ndim) < 2 or min(a.shape[-2], b.shape[-1]) < 2:
        return "ieee"
    return allowed


def within_pytorchs_threads(run: Callable[..., Any]) -> Callable[..., Any]:
    """Limit `run` to as many threads as PyTorch may use, which is one in a DataLoader's workers."""
    from anymul.backends.cpu.runtime import threads

    def limited(*given: Any) -> Any:
        ours, theirs = threads.get_num_threads(), torch.get_num_threads()
        if ours <= theirs:
            return run(*given)
        threads.set_num_threads(theirs)
        try:
            return run(*given)
        finally:
            threads.set_num_threads(ours)

    return limited


def factors(c: Tensor, a: Tensor, b: Tensor, alpha: Any, beta: Any) -> tuple[Any, Any] | None:
    """Return `alpha` and `beta` as PyTorch uses them, or None where it has a rule or an error of its own."""
    if a.dtype not in _TYPES:
        return None
    is_exact = _TYPES[a.dtype].is_exact
    if not a.is_complex():
        limits = (torch.iinfo if is_exact else torch.finfo)(a.dtype)
        if not all(type(x) in (int, float) and limits.min <= x <= limits.max for x in (alpha, beta)):
            return None
    if is_exact:
        alpha, beta = int(alpha), int(beta)
    elif alpha == 0:  # it would not read the operands, nor spread their NaNs
        return None
    return None if beta == 0 and not _would_add(c, a, b) else (alpha, beta)


def _would_add(c: Tensor, a: Tensor, b: Tensor) -> bool:
    """Whether PyTorch would accept `c`, which it checks even when it will not read it."""
    fits = shapes.broadcasts(tuple(c.shape), result_shape(a, b))
    return fits and c.dtype == a.dtype and c.device == a.device


def result_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    return (*a.shape[:-1], *(b.shape[-1:] if b.ndim > 1 else ()))


def _pytorch_is_as_fast(a: Tensor, b: Tensor, dtype: DType, precision: str) -> bool:
    sizes = (*a.shape[-2:], b.shape[-1] if b.ndim > 1 else 1)
    tiled = a.ndim > 1 and min(sizes) >= _TILE
    if a.is_cpu:
        if a.numel() * sizes[-1] < _SMALL_ON_CPU:
            return True
        in_16_bits = dtype in dtypes.HALVES or precision == "bf16"
        return tiled and in_16_bits and torch_private.onednn_supports(a.dtype)
    if dtype.is_exact:
        return False
    at_the_limit = (
        precision != "ieee" or dtype in (*dtypes.HALVES, dtypes.float64) or not LIBRARY.device(a).measured
    )
    return (
        tiled
        and at_the_limit
        and _is_aligned(a)
        and _is_aligned(b)
        and sizes[-1] * dtype.itemsize % ALIGNMENT == 0
    )


def _is_aligned(tensor: Tensor) -> bool:
    """Whether cuBLAS can use its widest loads: on every row or column, from end to end."""
    steps = [n if stride == 1 else stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return (
        1 in tensor.stride()[-2:]
        and math.gcd(tensor.data_ptr(), math.gcd(*steps) * tensor.itemsize) % ALIGNMENT == 0
    )
