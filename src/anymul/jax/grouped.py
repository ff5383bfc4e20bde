"""Grouped products under JAX's `jit`, `vmap` and derivatives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from anymul.api import composing
from anymul.arrays import jax_private
from anymul.arrays.base import Array
from anymul.arrays.jax import LIBRARY, available
from anymul.backends.base import Device, Unsupported
from anymul.core import dtypes, forking
from anymul.core.epilogue.tracing import Epilogue
from anymul.core.options import Options
from anymul.dispatch import grouped
from anymul.dispatch.calls import Variant
from anymul.dispatch.plan import Plan
from anymul.dispatch.promotion import resolve_types
from anymul.jax import front_end, lowering


def multiply(
    ragged: str, a: Any, b: Any, offsets: Any, out: Any, epilogue: Epilogue | None, options: Options
) -> Array:
    """Compute `dispatch.grouped.multiply` in steps that JAX can follow."""
    if out is not None:
        LIBRARY.check_writable(out)
    a, b, offsets, *extras = map(jnp.asarray, (a, b, offsets, *(epilogue.arrays if epilogue else ())))
    grouped.check_offsets_type(dtypes.parse(offsets.dtype))
    shape = grouped.result_shape(ragged, a.shape, b.shape, offsets.shape)
    types = [dtypes.parse(x.dtype) for x in (a, b, *extras)]
    dtype, program, result = resolve_types(LIBRARY, types, None, epilogue, options, a.shape[1])
    composing.check_invariance(options.keywords(), program is None)
    summed = dtype.accumulator if program and not dtype.is_exact else dtype  # an epilogue gets them unrounded
    available(result)
    with front_end.widening(program, types):
        if a.size and b.size:
            a, b = (
                LIBRARY.cast(x, dtype) if own.kind != dtype.kind or own.itemsize > dtype.itemsize else x
                for x, own in zip((a, b), types, strict=False)
            )
            sums = _product(a, b, offsets, ragged, options._replace(dtype=summed.name, casting="unsafe"))
        else:
            sums = jnp.zeros(shape, summed.numpy)
        if not (epilogue and program):
            return sums
        groups = jnp.searchsorted(offsets, jnp.arange(len(a), dtype=jnp.int32), side="right")
        epilogue = epilogue.with_arrays(extras)
        return composing.unfused_by_group(
            front_end.OPERATIONS, epilogue, sums, groups, len(b), program.dtype, result
        )


def _product(a: Array, b: Array, offsets: Array, ragged: str, options: Options) -> Array:
    return _PRIMITIVE.bind(a, b, offsets, ragged=ragged, options=options)


def _by_left(grad: Array, a: Any, b: Array, offsets: Array, *, ragged: str, options: Options) -> Array:
    options = options._replace(kernel=None)  # which may refuse the derivatives' shapes
    if ragged == "m":
        return _product(grad, b.mT, offsets, "m", options).astype(a.aval.dtype)
    return _product(b, grad.mT, offsets, "m", options).T.astype(a.aval.dtype)


def _by_right(grad: Array, a: Array, b: Any, offsets: Array, *, ragged: str, options: Options) -> Array:
    options = options._replace(
        kernel=None, batch_invariant=False
    )  # a sum over the batch depends on it anyway
    return _product(a.T, grad, offsets, "k" if ragged == "m" else "m", options).astype(b.aval.dtype)


def _batched(
    operands: Sequence[Array], axes: Sequence[int | None], *, ragged: str, options: Options
) -> tuple[Array, int]:
    """Make the mapped axis part of M or N where only one operand has it, and otherwise loop over it."""
    a, b, offsets = operands
    mapped = [i for i, axis in enumerate(axes) if axis is not None]
    a_axis, b_axis, _ = (axis or 0 for axis in axes)
    if mapped == [0]:
        rows, size, k = (a := jnp.moveaxis(a, a_axis, 1)).shape
        offsets = jnp.clip(offsets, 0, rows) * size if ragged == "m" else offsets
        result = _product(a.reshape(rows * size, k), b, offsets, ragged, options)
        return result.reshape(*result.shape[:-2], rows, size, result.shape[-1]), result.ndim - 1
    if mapped == [1]:
        *outer, size, n = (b := jnp.moveaxis(b, b_axis, -2)).shape
        result = _product(a, b.reshape(*outer, size * n), offsets, ragged, options)
        return result.reshape(*result.shape[:-1], size, n), result.ndim - 1

    def member(own: dict[int, Array]) -> Array:
        return _PRIMITIVE.bind(
            *(own.get(i, x) for i, x in enumerate(operands)), ragged=ragged, options=options
        )

    return jax.lax.map(member, {i: jnp.moveaxis(operands[i], axes[i] or 0, 0) for i in mapped}), 0


def _abstract(a: Any, b: Any, offsets: Any, *, ragged: str, options: Options) -> Any:
    shape = grouped.result_shape(ragged, a.shape, b.shape, offsets.shape)
    return jax.make_jaxpr(lambda: jnp.zeros(shape, dtypes.named(options.dtype).numpy))().out_avals[0]


@forking.postponed()
def _lower(context: Any, *given: Any, ragged: str, options: Options) -> Any:
    values, types, views = lowering.in_place(context, *given)

    def plan_on(device: Device, variant: Variant) -> Plan | None:
        call = grouped.GroupedCall(ragged, lowering.Views(), device, views, None, None, options)
        return call.plan([n for view in views for n in (*view.shape, *view.strides)], variant)

    device, (kind,) = lowering.device_of(jax_private.only_platform(context)), context.avals_out
    call = device and lowering.launching(
        plan_on, device, Variant(), jax.ShapeDtypeStruct(kind.shape, kind.dtype)
    )
    if not call:
        raise Unsupported("grouped_matmul needs arrays on one device that has kernels")
    return jax_private.lowered(call, context, values, types)


def _keeping_64_bits(rule: Callable[..., Any]) -> Callable[..., Any]:
    def kept(*given: Any, ragged: str, options: Options) -> Any:
        with lowering.keeping_64_bits(options):
            return rule(*given, ragged=ragged, options=options)

    return kept


_PRIMITIVE = jax_private.bilinear_primitive(
    "anymul_grouped_matmul",
    abstract=_keeping_64_bits(_abstract),
    batched=_keeping_64_bits(_batched),
    by_left=_by_left,
    by_right=_by_right,
    lower=_keeping_64_bits(_lower),
    integers=1,
)
