"""Which of PyTorch's calls `accelerate()` takes: those that PyTorch would accept and anymul can speed up."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from anymul import settings
from anymul.arrays.torch import LIBRARY, native
from anymul.core import dtypes, shapes
from anymul.core.dtypes import DType
from anymul.core.epilogue.tracing import Epilogue
from anymul.core.options import Options
from anymul.core.problem import ALIGNMENT
from anymul.dispatch import plan_cache, selection
from anymul.dispatch.plan import Plan

LEFT = Plan(
    lambda a, b, out, epilogue: NotImplemented, selection.LIBRARY, "accelerate() leaves it to PyTorch"
)
# For each dispatch key, a function that gives PyTorch's present setting.
FLOAT32_PRECISIONS = {
    key: partial(torch._C._get_fp32_precision_getter, backend, "matmul")
    for key, backend in (("CPU", "mkldnn"), ("CUDA", "cuda"))
}
# The types that PyTorch multiplies on the CPU. For any other it has an error to raise.
_TYPES = {
    native(dtype): dtype
    for dtype in dtypes.ALL
    if dtype not in (dtypes.bool_, dtypes.uint16, dtypes.uint32, dtypes.uint64, *dtypes.FP8)
}
_TILE = 128  # with every size at least this, a vendor's tiled kernel is in its element
_SMALL_ON_CPU = 2**15  # multiplications that PyTorch finishes in the time that a launch from Python takes


def route(
    ranks: tuple[int, int],
    a: Tensor,
    b: Tensor,
    out: Tensor | None,
    epilogue: Epilogue | None,
    precision: str,
) -> Plan:
    """The plan for calls like this one, which is `LEFT` to leave them, and their errors, to PyTorch."""
    others = [*(epilogue.arrays if epilogue else ()), *(() if out is None else (out,))]
    if (a.ndim, b.ndim) != ranks or a.shape[:-2] != b.shape[:-2] or a.dtype not in _TYPES:
        return LEFT
    if any(x.dtype != a.dtype or x.device != a.device or x.is_neg() for x in (a, b, *others)):
        return LEFT
    if out is not None and out.shape != result_shape(a, b):
        return LEFT
    dtype = _TYPES[a.dtype]
    lowered = follows_precision(a, b) and precision in ("tf32", "bf16")
    if not LIBRARY.device(a).kernels or (
        settings.library_allowed() and _pytorch_is_as_fast(a, b, dtype, lowered)
    ):
        return LEFT
    try:
        with torch.no_grad():
            plan = plan_cache.build(a, b, out, epilogue, Options(precision="tf32" if lowered else "full"))
    except ValueError:  # shapes that do not fit
        return LEFT
    if plan.kernel == selection.LIBRARY:
        return LEFT
    return replace(plan, run=within_pytorchs_threads(plan.run)) if a.is_cpu else plan


def follows_precision(a: Tensor, b: Tensor) -> bool:
    """Memory bounds a product with a vector, which a lower precision would not speed up."""
    has_matrices = min(a.ndim, b.ndim) > 1 and min(a.shape[-2], b.shape[-1]) > 1
    return has_matrices and a.dtype in (torch.float32, torch.complex64)


def within_pytorchs_threads(run: Callable[..., Any]) -> Callable[..., Any]:
    """A program that limits PyTorch's threads, as a DataLoader's workers do, limits anymul's too."""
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
    """`alpha` and `beta` as PyTorch uses them, or None where it has a rule or an error of its own."""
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
    """PyTorch checks `c` even when it will not read it."""
    fits = shapes.broadcasts(tuple(c.shape), result_shape(a, b))
    return fits and c.dtype == a.dtype and c.device == a.device


def result_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    return (*a.shape[:-1], *(b.shape[-1:] if b.ndim > 1 else ()))


def _pytorch_is_as_fast(a: Tensor, b: Tensor, dtype: DType, lowered: bool) -> bool:
    sizes = (*a.shape[-2:], b.shape[-1] if b.ndim > 1 else 1)
    tiled = a.ndim > 1 and min(sizes) >= _TILE
    if a.is_cpu:
        if a.numel() * sizes[-1] < _SMALL_ON_CPU:
            return True
        return tiled and _has_onednn_kernels(dtype, lowered)
    if dtype.is_exact:
        return False
    at_the_limit = lowered or dtype in (*dtypes.HALVES, dtypes.float64) or not LIBRARY.device(a).measured
    return (
        tiled
        and at_the_limit
        and _is_aligned(a)
        and _is_aligned(b)
        and sizes[-1] * dtype.itemsize % ALIGNMENT == 0
    )


def _has_onednn_kernels(dtype: DType, lowered: bool) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype is dtypes.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    wants_bfloat16 = dtype is dtypes.bfloat16 or (
        lowered and torch.backends.mkldnn.matmul.fp32_precision == "bf16"
    )
    return wants_bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _is_aligned(tensor: Tensor) -> bool:
    """Whether cuBLAS can use its widest loads: on every row or column, from end to end."""
    steps = [n if stride == 1 else stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return (
        1 in tensor.stride()[-2:]
        and math.gcd(tensor.data_ptr(), math.gcd(*steps) * tensor.itemsize) % ALIGNMENT == 0
    )
