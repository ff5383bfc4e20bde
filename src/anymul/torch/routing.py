"""Which of PyTorch's calls `accelerate()` takes: those that PyTorch would accept and anymul can speed up."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from anymul import settings
from anymul.arrays import torch_matmul, torch_private
from anymul.arrays.torch import OnItsThreads, memory_signature, native
from anymul.arrays.torch_matmul import this_thread
from anymul.backends.base import Device, Scope, Unavailable, require
from anymul.core import dtypes, forking, shapes
from anymul.core.epilogue.tracing import Epilogue
from anymul.core.options import Options
from anymul.core.problem import ALIGNMENT, View
from anymul.dispatch import selection, vendors
from anymul.dispatch.calls import Call, Numbers
from anymul.dispatch.execution import Run
from anymul.dispatch.vendors import LEFT

# The types that PyTorch multiplies on the CPU. For any other it has an error to raise.
TYPES = {
    native(dtype): dtype
    for dtype in dtypes.ALL
    if dtype not in (dtypes.bool_, dtypes.uint16, dtypes.uint32, dtypes.uint64, *dtypes.FP8)
}
_GROUPED_TYPES = (torch.float32, torch.bfloat16, torch.float16)
KEYS = ("CPU", "CUDA") if torch.backends.cuda.is_built() else ("CPU",)


class Operator(NamedTuple):
    """One overload of an ATen operator: its name, the dimensions of A and B, and its arguments in order."""

    name: str
    ranks: tuple[int, int]
    arguments: tuple[str, ...]


_PRODUCTS = {"mm": (2, 2), "bmm": (3, 3), "mv": (2, 1), "dot": (1, 1)}
_SUMS = {"addmm": (2, 2), "baddbmm": (3, 3), "addmv": (2, 1)}
OPERATORS = [
    overload
    for group, arguments in ((_PRODUCTS, ("a", "b")), (_SUMS, ("c", "a", "b", "beta", "alpha")))
    for name, ranks in group.items()
    for overload in (Operator(name, ranks, arguments), Operator(f"{name}.out", ranks, (*arguments, "out")))
]


class _BelowAutograd(OnItsThreads):
    """Tensors as an operator's kernel gets them, when autograd and the modes have had their turn."""

    signature = staticmethod(memory_signature)  # type: ignore[assignment]


_LIBRARY = _BelowAutograd()


@forking.postponed()
def planner(
    ranks: tuple[int, int],
    a: Tensor,
    b: Tensor,
    out: Tensor | None,
    epilogue: Epilogue | None,
    batch_invariant: bool = False,
) -> Callable[[Numbers], Run | None]:
    """Return the function that gives the run, or `LEFT`, for calls like this one of any sizes."""
    inputs = a, b, *(epilogue.arrays if epilogue else ())
    tensors = inputs if out is None else (*inputs, out)
    are_alike = all(x.dtype == a.dtype and x.device == a.device and not x.is_neg() for x in tensors)
    is_usual = (a.ndim, b.ndim) == ranks and a.dtype in TYPES and not (out is not None and out.is_conj())
    if batch_invariant:
        require(_has_kernels(a), f"batch_invariant=True needs kernels, and anymul has none for {a.device}")
        require(
            not any(x.is_neg() for x in tensors), "batch_invariant=True needs resolve_neg() on a negated view"
        )
    if not (are_alike and is_usual and _has_kernels(a)):
        return lambda numbers: LEFT

    device, dtype, has_out = _LIBRARY.device(a), TYPES[a.dtype], out is not None
    allowed = torch_matmul.float32_precision(device.kind) if dtype.real is dtypes.float32 else "ieee"
    full, lowered = (
        Call(
            _LIBRARY,
            device,
            inputs,
            out,
            epilogue,
            Options(precision=precision, batch_invariant=batch_invariant),
            Scope.PROGRAM,
        )
        for precision in ("full", "tf32")
    )

    def run_for(numbers: Numbers) -> Run | None:
        left, right, *others = cast(list[View], full.views(numbers))
        if left.shape[:-2] != right.shape[:-2] or (has_out and others[-1].shape != result_shape(left, right)):
            return LEFT
        if batch_invariant:  # the precision must not depend on the rows either
            plan = (full if allowed == "ieee" else lowered).plan(numbers)
            return plan.run if plan else LEFT
        # Memory bounds a product with a vector, which a lower precision would not speed up.
        is_lowered = allowed != "ieee" and min(ranks) > 1 and left.rows > 1 and right.columns > 1
        precision = allowed if is_lowered else "ieee"
        if settings.library_allowed() and _pytorch_is_as_fast(device, left, right, precision):
            return LEFT
        plan = (lowered if is_lowered else full).plan(numbers)
        return plan.run if plan and plan.kernel != selection.LIBRARY else LEFT

    return run_for


def ragged_axis(
    a: Tensor, b: Tensor, offsets: Tensor | None = None, bias: Tensor | None = None, dtype: Any = None
) -> str | None:
    """Return the axis that a call of `grouped_mm` cuts, if it is one to take."""
    if offsets is None or bias is not None or offsets.dtype is not torch.int32 or this_thread.wants_pytorch:
        return None
    is_usual = a.dtype in _GROUPED_TYPES and b.dtype is a.dtype and dtype in (None, a.dtype)
    if not (is_usual and a.ndim == 2 and b.ndim in (2, 3) and all(map(memory_signature, (a, b, offsets)))):
        return None
    # PyTorch pads a result's rows to whole vectors, and its compiler counts on those strides.
    is_dense = b.shape[-1] * a.dtype.itemsize % ALIGNMENT == 0
    return ("m" if b.ndim == 3 else "k") if is_dense and _has_kernels(a) else None


def _has_kernels(tensor: Tensor) -> bool:
    """Return whether anymul has kernels for the tensor's device, and the packages that they need."""
    try:
        return _LIBRARY.device(tensor).has_kernels()
    except Unavailable:
        return False


def factors(c: Tensor, a: Tensor, b: Tensor, alpha: Any, beta: Any) -> tuple[Any, Any] | None:
    """Return `alpha` and `beta` as PyTorch uses them, or None where it has a rule or an error of its own."""
    if a.dtype not in TYPES:
        return None
    is_exact = TYPES[a.dtype].is_exact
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


def result_shape(a: Tensor | View, b: Tensor | View) -> tuple[int, ...]:
    return (*a.shape[:-1], *(b.shape[-1:] if len(b.shape) > 1 else ()))


def _pytorch_is_as_fast(device: Device, a: View, b: View, precision: str) -> bool:
    """Return whether to leave the product to PyTorch for the sake of speed. The sizes may be symbolic."""
    if device.kind != "cpu":
        return vendors.cublas_is_as_fast(device, a, b, is_lowered=precision != "ieee")
    in_16_bits = a.dtype in dtypes.HALVES or precision == "bf16"
    return in_16_bits and torch_private.onednn_supports(native(a.dtype)) and vendors.fills_tiles(a, b)
