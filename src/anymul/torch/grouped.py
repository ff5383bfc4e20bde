"""Grouped products that PyTorch has to take part in: autocast, gradients, transforms and tracing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anymul.api import composing
from anymul.arrays import torch_private
from anymul.arrays.torch import LIBRARY, autocast_type, is_followed, native, parse, signature
from anymul.backends.base import require
from anymul.core import dtypes, shapes
from anymul.core.epilogue import text
from anymul.core.epilogue.tracing import Epilogue
from anymul.core.options import Options
from anymul.dispatch import grouped
from anymul.dispatch.promotion import resolve_types
from anymul.torch import front_end, operators


def multiply(
    ragged: str, a: Any, b: Any, offsets: Any, out: Any, epilogue: Epilogue | None, options: Options
) -> Tensor:
    """Compute `dispatch.grouped.multiply` in steps that end in a call on plain tensors, or in an operator."""
    inputs = [a, b, *(epilogue.arrays if epilogue else ())]
    given = [*inputs, offsets] if out is None else [*inputs, offsets, out]
    if not all(isinstance(x, Tensor) for x in given):
        raise TypeError("grouped_matmul: beside tensors that PyTorch follows, every array must be a tensor")
    require(not any(map(front_end.overrides_matmul, given)), "grouped_matmul takes dense, plain tensors")
    if out is not None and is_followed(given):
        raise RuntimeError("grouped_matmul: out= does not support automatic differentiation")
    if lowered := out is None and options.dtype is None and autocast_type(b) and autocast_type(a):
        a, b, options = a.to(lowered), b.to(lowered), options._replace(dtype=lowered)
    with torch_private.without_autocast():
        if is_followed(inputs):
            return _differentiable(ragged, a, b, offsets, epilogue, options)
        if all(map(signature, given)):
            return grouped.multiply(ragged, a, b, offsets, out, epilogue, options)
        source, arrays = operators.as_text(epilogue) if epilogue else ("", [])
        result = _operator(a, b, offsets, ragged, source, arrays, **operators.named(options.keywords()))
        return result if out is None else out.copy_(result)


def _differentiable(
    ragged: str, a: Tensor, b: Tensor, offsets: Tensor, epilogue: Epilogue | None, options: Options
) -> Tensor:
    types = [parse(x.dtype) for x in (a, b, *(epilogue.arrays if epilogue else ()))]
    dtype, program, result = resolve_types(LIBRARY, types, None, epilogue, options)
    composing.check_invariance(options.keywords(), program is None)
    if not dtype.is_exact:
        a, b = LIBRARY.cast(a, dtype), LIBRARY.cast(b, dtype)
    if program and front_end.needs_float32_sums(dtype, result):
        a, b, dtype = a.float(), b.float(), dtypes.float32
    sums = _Product.apply(a, b, offsets, ragged, options._replace(dtype=native(dtype), casting="unsafe"))
    if not (epilogue and program):
        return sums
    groups = torch.searchsorted(offsets.contiguous(), torch.arange(len(a), device=a.device), right=True)
    return composing.unfused_by_group(
        front_end.OPERATIONS, epilogue, sums, groups, len(b), program.dtype, result
    )


def is_column_major(matrices: Tensor) -> bool:
    return matrices.stride(-2) == 1 != matrices.stride(-1)


def weights_gradient(
    rows: Tensor, grad: Tensor, offsets: Tensor, is_transposed: bool, options: Options
) -> Tensor:
    """Return each group's `rows.mH @ grad`, in column-major order if the weights are."""
    options = options._replace(batch_invariant=False)  # a sum over the batch depends on it anyway
    if is_transposed:
        return grouped.multiply("k", grad.mT, rows.conj(), offsets, None, None, options).mT
    return grouped.multiply("k", rows.mH, grad, offsets, None, None, options)


class _Product(torch.autograd.Function):
    """A grouped product of either kind. The derivatives of each are products of both."""

    @staticmethod
    def forward(a: Tensor, b: Tensor, offsets: Tensor, ragged: str, options: Options) -> Tensor:
        return grouped.multiply(ragged, a, b, offsets, None, None, options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        a, b, offsets, ctx.ragged, options = inputs
        ctx.options = options._replace(kernel=None)  # which may refuse the derivatives' shapes
        needs_a, needs_b = ctx.needs_input_grad[:2]
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None, offsets)
        ctx.save_for_forward(a, b, offsets)
        ctx.is_b_transposed = is_column_major(b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (a, b, offsets), grad_a, grad_b = ctx.saved_tensors, None, None

        def by_rows(left: Tensor, right: Tensor) -> Tensor:
            return grouped.multiply("m", left, right, offsets, None, None, ctx.options)

        if b is not None:
            grad_a = by_rows(grad, b.mH) if ctx.ragged == "m" else by_rows(b.conj(), grad.mT).mT
        if a is not None and ctx.ragged == "m":
            grad_b = weights_gradient(a, grad, offsets, ctx.is_b_transposed, ctx.options)
        elif a is not None:
            grad_b = by_rows(a.mH, grad)
        return grad_a, grad_b, None, None, None

    @staticmethod
    def jvp(ctx: Any, da: Tensor, db: Tensor, *constants: None) -> Tensor:
        a, b, offsets = ctx.saved_tensors
        by_a, by_b = (
            grouped.multiply(ctx.ragged, *pair, offsets, None, None, ctx.options)
            for pair in ((da, b), (a, db))
        )
        return by_a + by_b

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, int]:
        def member(index: int) -> list[Tensor]:
            pairs = zip(inputs[:3], axes, strict=False)
            return [x if axis is None else x.select(axis, index) for x, axis in pairs]

        return torch.stack([_Product.apply(*member(i), *inputs[3:]) for i in range(info.batch_size)]), 0


def _run(
    a: Tensor, b: Tensor, offsets: Tensor, ragged: str, source: str, arrays: Sequence[Tensor], **named: Any
) -> Tensor:
    epilogue, options = text.loads(source, arrays) if source else None, operators.options_of(named)
    with torch_private.without_autocast():
        return grouped.multiply(ragged, a, b, offsets, None, epilogue, options)


def _fake(
    a: Tensor, b: Tensor, offsets: Tensor, ragged: str, source: str, arrays: Sequence[Tensor], **named: Any
) -> Tensor:
    epilogue, types = (
        text.loads(source, arrays) if source else None,
        [parse(x.dtype) for x in (a, b, *arrays)],
    )
    *_, dtype = resolve_types(LIBRARY, types, None, epilogue, operators.options_of(named))
    grouped.check_offsets_type(parse(offsets.dtype))
    shape = grouped.result_shape(ragged, a.shape, b.shape, offsets.shape)
    for array in arrays:
        shapes.check_broadcasts(tuple(array.shape), (offsets.shape[0], *shape[-2:]))
    operators.check_not_meta(a, b, offsets, *arrays)
    return a.new_empty(shape, dtype=native(dtype))


def _with_autograd(a: Tensor, b: Tensor, *rest: Any, **named: Any) -> Tensor:
    if is_followed([a, b, *rest[-1]]):
        return _run(a, b, *rest, **named)
    with torch_private.below_autograd():
        return _operator(a, b, *rest, **named)


_library = torch.library.Library("anymul", "FRAGMENT")
_library.define(
    "grouped_matmul(Tensor a, Tensor b, Tensor offsets, str ragged, str epilogue, Tensor[] arrays, *, "
    f"{operators.OPTIONS}) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)
_operator = torch.ops.anymul.grouped_matmul.default
_library.impl("grouped_matmul", _run, "CompositeExplicitAutograd")
_library.impl("grouped_matmul", _with_autograd, "Autograd")
torch.library.register_fake("anymul::grouped_matmul", _fake, lib=_library)
