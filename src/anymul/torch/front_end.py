"""Calls that PyTorch has to take part in: autocast, gradients, transforms, tracing and tensor subclasses."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from anymul import api
from anymul.api import composing
from anymul.api.affine import ACTIVATIONS, affine, promoting_affine
from anymul.arrays import torch_matmul, torch_private
from anymul.arrays.torch import (
    LIBRARY,
    PLAIN_TYPES,
    autocast_type,
    is_exotic,
    is_followed,
    memory_signature,
    native,
    parse,
    signature,
)
from anymul.backends.base import require
from anymul.core import dtypes
from anymul.core.dtypes import DType
from anymul.core.epilogue.expression import NUMBERS
from anymul.core.epilogue.program import Program
from anymul.core.epilogue.tracing import Epilogue
from anymul.core.options import Options
from anymul.dispatch.promotion import resolve_types
from anymul.torch import operators, semirings
from anymul.torch.gradients import plain_product, product

_ORDINARY_TYPES = (*PLAIN_TYPES, *torch_private.TRACING_TYPES)


def _convert(value: Any, dtype: DType, like: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return LIBRARY.cast(value, dtype)
    return torch.full((), value, dtype=native(dtype), device=like.device)


OPERATIONS = composing.Operations(
    composing.functions_of(
        torch,
        conjugate=torch.conj,
        imag=lambda x: x.imag if x.is_complex() else torch.zeros_like(x),
        rint=torch.round,
        equal=torch.eq,
        where=lambda condition, yes, no: torch.where(condition != 0, yes, no),
        silu=functional.silu,
        gelu=functional.gelu,
        gelu_tanh=partial(functional.gelu, approximate="tanh"),
    ),
    _convert,
    torch.permute,
)


def for_one_kind() -> Callable[..., Tensor]:
    """Return `matmul` for one kind of call on plain tensors that require grad. It chooses its steps once."""
    chosen: Callable[..., Tensor] | None = None

    def run(a: Any, b: Any, out: Any, epilogue: Epilogue | None = None, **options: Any) -> Tensor:
        nonlocal chosen
        if chosen is None:
            layer = _layer(a, b, epilogue, options) if out is None else None
            chosen = layer or (lambda a, b, out, epilogue: matmul(a, b, out, epilogue=epilogue, **options))
        return chosen(a, b, out, epilogue)

    return run


def _layer(
    a: Any, b: Any, epilogue: Epilogue | None, options: dict[str, Any]
) -> Callable[..., Tensor] | None:
    """Return a direct run for a product, `gemm` or `linear` of matrices of the result's dtype, or None."""
    inputs = a, b, *(epilogue.arrays if epilogue else ())
    if not all(isinstance(x, Tensor) for x in inputs) or min(a.ndim, b.ndim) < 2:
        return None
    dtype, _, result = _types(inputs, None, epilogue, options)
    if (
        options.keys() & {"axes", "order", "semiring"}
        or not native(dtype) is native(result) is a.dtype is b.dtype
    ):
        return None
    multiply = partial(plain_product, {**options, "dtype": a.dtype})
    if epilogue is None:
        return lambda a, b, out, epilogue: multiply(a, b)
    if not _is_scaled_and_shifted(a, b, epilogue):
        return None
    composing.check_invariance(options, epilogue.activation is None)
    activate = _activation(epilogue, dtype)
    return lambda a, b, out, epilogue: activate(multiply(a, b, *epilogue.arguments))


def _activation(epilogue: Epilogue, dtype: DType) -> Callable[[Tensor], Tensor]:
    """Return the epilogue's activation as a function in PyTorch's own operations."""
    if epilogue.activation is None:
        return lambda shifted: shifted
    if epilogue.activation in ACTIVATIONS.values() and dtype.kind == "f":
        return OPERATIONS.functions[Epilogue(epilogue.activation).key.expression.operation]
    return partial(
        composing.unfused, OPERATIONS, Epilogue(epilogue.activation), arithmetic=dtype.real, result=dtype
    )


def matmul(
    a: Any, b: Any, out: Any = None, *, epilogue: Epilogue | None = None, fused: bool = True, **options: Any
) -> Tensor:
    """Compute `anymul.matmul` in steps that each end in a call on plain tensors or in an operator."""
    a, b, *extras = inputs = [_tensor(x) for x in (a, b, *(epilogue.arrays if epilogue else ()))]
    if epilogue and not all(map(operator.is_, extras, epilogue.arrays)):
        epilogue = epilogue.with_arrays(extras)
    if out is not None and not isinstance(out, Tensor):
        raise TypeError(f"matmul: out must be a PyTorch tensor, not {type(out).__name__}")
    if out is not None and torch.is_grad_enabled() and any(x.requires_grad for x in (*inputs, out)):
        raise RuntimeError(
            "matmul: out= does not support automatic differentiation, but a tensor requires grad"
        )
    if not torch.jit.is_tracing():
        for tensor in inputs if out is None else (*inputs, out):
            memory_signature(tensor)  # which raises for a shrunken storage, where PyTorch's steps may crash
    lowered = (
        out is None and not options.keys() & {"dtype", "semiring"} and autocast_type(b) and autocast_type(a)
    )
    if lowered:
        a, b = inputs[:2] = a.to(lowered), b.to(lowered)
        if epilogue:
            options["dtype"] = lowered  # as in `torch.addmm`, a wider `c` does not widen the result

    with torch_private.without_autocast():
        given = inputs if out is None else [*inputs, out]
        if fused and (lowered or not is_followed(given)) and all(map(_is_plain, given)):
            return api.matmul(a, b, out, epilogue=epilogue, **options)
        if len(devices := {x.device for x in given}) > 1:
            raise ValueError(f"matmul: the tensors are on two devices, {devices.pop()} and {devices.pop()}")
        result = _result(inputs, out, epilogue, options, fused)
        if out is None:
            return _in_order(result, options.get("order") or "K", a, b)
        if out.shape[out.ndim - result.ndim :] != result.shape:
            raise ValueError(
                f"matmul: non-broadcastable out of shape {out.shape} for a result of {result.shape}"
            )
        return out.copy_(result)


def _is_plain(tensor: Tensor) -> bool:
    return bool(signature(tensor)) and not tensor.is_quantized


def _tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else LIBRARY.adopt(value)


def _types(
    inputs: Sequence[Tensor], out: Tensor | None, epilogue: Epilogue | None, options: dict[str, Any]
) -> tuple[DType, Program | None, DType]:
    stored = None if out is None else parse(out.dtype)
    return resolve_types(LIBRARY, [parse(x.dtype) for x in inputs], stored, epilogue, Options(**options))


def _result(
    inputs: Sequence[Tensor],
    out: Tensor | None,
    epilogue: Epilogue | None,
    options: dict[str, Any],
    fused: bool,
) -> Tensor:
    a, b = inputs[:2]
    dtype, program, result = _types(inputs, out, epilogue, options)
    axes = options.get("axes")
    rest = {name: value for name, value in options.items() if name not in ("axes", "order")}
    is_widened_by_out = out is not None and result is not _types(inputs, None, epilogue, options)[2]
    if fused and axes is None and not is_widened_by_out and not any(map(overrides_matmul, inputs)):
        if torch.jit.is_tracing() or not is_followed(inputs):
            return operators.record(a, b, epilogue, rest)
        if epilogue and options.get("batch_invariant") and composing.is_bias(epilogue):
            epilogue = Epilogue(affine, epilogue.arrays)  # as it was before a compiler recorded it
        if epilogue and result is dtype and "semiring" not in rest and _is_scaled_and_shifted(a, b, epilogue):
            composing.check_invariance(options, epilogue.activation is None)
            return _activation(epilogue, dtype)(product(a, b, dtype, rest, *epilogue.arguments))

    composing.check_invariance(options, program is None)
    if epilogue:
        rest["casting"] = "unsafe"  # the call's own casts have been checked, and its sums may be wider
    if program and needs_float32_sums(dtype, result):
        a, b, dtype = LIBRARY.cast(a, dtype), LIBRARY.cast(b, dtype), dtypes.float32
    own = semirings.product if "semiring" in rest else product
    multiply = _by_pytorch if overrides_matmul(a) or overrides_matmul(b) else own
    sums = composing.along_axes(OPERATIONS.permute, lambda a, b: multiply(a, b, dtype, rest), a, b, axes)
    return (
        composing.unfused(OPERATIONS, epilogue, sums, program.dtype, result) if epilogue and program else sums
    )


def needs_float32_sums(dtype: DType, result: DType) -> bool:
    """A kernel's epilogue sees sums beyond float16's range, and all their bits if its result keeps them."""
    return dtype is dtypes.float16 or (dtype is dtypes.bfloat16 and result is not dtype)


def overrides_matmul(tensor: Tensor) -> bool:
    """Whether it is a subclass, or a sparse, nested or quantised tensor, that only PyTorch can multiply."""
    return type(tensor) not in _ORDINARY_TYPES or is_exotic(tensor)


def _is_scaled_and_shifted(a: Tensor, b: Tensor, epilogue: Epilogue) -> bool:
    """Whether this is a `gemm` or `linear` whose scaling `product` can fuse and still differentiate."""
    if epilogue.function not in (affine, promoting_affine) or min(a.ndim, b.ndim) < 2:
        return False
    # The activation would see `product`'s result, in which an integer may wrap and a float16 overflow.
    is_own = epilogue.activation not in ACTIVATIONS.values()
    if epilogue.activation and (parse(a.dtype).is_exact or (is_own and a.dtype is torch.float16)):
        return False
    c, *factors = epilogue.arguments
    fits = c is None or (isinstance(c, Tensor) and c.ndim <= max(a.ndim, b.ndim))
    return fits and all(factor is None or isinstance(factor, NUMBERS) for factor in factors)


def _by_pytorch(a: Tensor, b: Tensor, dtype: DType, options: dict[str, Any]) -> Tensor:
    for name in ("modulus", "semiring", "device", "kernel", "batch_invariant"):
        require(
            options.get(name) in (None, False, "library"),
            f"{name}= needs dense tensors that are not subclasses",
        )
    return torch_matmul.of_any_tensors(LIBRARY.cast(a, dtype), LIBRARY.cast(b, dtype))


def _in_order(result: Tensor, order: str, a: Tensor, b: Tensor) -> Tensor:
    def reverse(tensor: Tensor) -> Tensor:
        return tensor.permute(tuple(reversed(range(tensor.ndim))))

    order = order.upper()
    if order == "F" or (order == "A" and reverse(a).is_contiguous() and reverse(b).is_contiguous()):
        return reverse(reverse(result).contiguous())
    return result if order == "K" else result.contiguous()
