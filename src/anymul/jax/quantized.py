"""Products with a quantised weight under JAX's transforms. The kernel decodes it, as it does without them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from anymul.api import composing
from anymul.arrays import jax_private
from anymul.arrays.base import Array
from anymul.arrays.jax import LIBRARY
from anymul.arrays.quantized import Quantized
from anymul.backends.base import Device
from anymul.core import dtypes, forking
from anymul.core.encoding import VALUE_TYPES
from anymul.core.epilogue.tracing import Epilogue
from anymul.core.options import Options
from anymul.dispatch import quantized
from anymul.dispatch.calls import Variant
from anymul.dispatch.plan import Plan
from anymul.jax import front_end, lowering, primitive
from anymul.numerics.quantized.rows import Header


def matmul(options: Options, a: Any, b: Quantized, out: Any, epilogue: Epilogue | None) -> Array:
    """Return the product. Whatever is not a layer on one matrix of floats goes by a dequantised copy."""
    by_a_copy = partial(quantized.with_a_copy, Quantized.dequantize, options, a, b, out, epilogue)
    x, *extras = inputs = [jnp.asarray(each) for each in (a, *(epilogue.arrays if epilogue else ()))]
    is_layer = b.is_transposed and b.ndim == 2 and x.shape[-1:] == b.shape[:1] and out is None
    is_plain = not (options.axes or options.semiring or options.modulus or options.device)
    if not (is_layer and is_plain) or any(map(front_end.is_weak, inputs)):
        return by_a_copy()
    values, own, data = b.header.encoding.decoded, dtypes.parse(x.dtype), jnp.asarray(b.data)
    types = [own, values, *(dtypes.parse(each.dtype) for each in extras)]
    dtype, program, result = quantized.types(values, LIBRARY, types, None, epilogue, options, b.shape[0])
    keeps_values = dtype in VALUE_TYPES and own in VALUE_TYPES and dtype.holds(values) and dtype.holds(own)
    if not keeps_values or primitive.has_sharding_in_its_type(x, data):
        return by_a_copy()

    composing.check_invariance(options.keywords(), not (epilogue and program) or composing.is_bias(epilogue))
    summed = dtype.accumulator if program else dtype  # an epilogue gets the sums unrounded
    chosen = Options(summed.name, precision=options.precision, kernel=options.kernel)
    x, b = quantized.in_stored_order(x, b)
    sums = _product(
        jnp.atleast_2d(x), data, b.header, chosen._replace(batch_invariant=options.batch_invariant)
    )
    sums = sums if x.ndim > 1 else sums[0]
    if epilogue and program:
        return composing.unfused(
            front_end.OPERATIONS, epilogue.with_arrays(extras), sums, program.dtype, result
        )
    return LIBRARY.cast(sums, result)


def _by_a_copy(x: Array, data: Array, *, header: Header, options: Options) -> Array:
    return primitive.product(x, Quantized(header, data, None, True).dequantize(), options)


@partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _product(x: Array, data: Array, header: Header, options: Options) -> Array:
    return _PRIMITIVE.bind(x, data, header=header, options=options)


@_product.defjvp
def _with_tangent(header: Header, options: Options, given: Any, tangents: Any) -> tuple[Array, Array]:
    """The tangent goes by a copy, since a backward pass sums along N, where kernels do not decode."""
    tangent = _by_a_copy(tangents[0], given[1], header=header, options=options._replace(kernel=None))
    return _product(*given, header, options), tangent


def _batched(operands: Sequence[Array], axes: Sequence[int | None], **named: Any) -> tuple[Array, int]:
    if axes[0] is not None and axes[1] is None:
        return _PRIMITIVE.bind(jnp.moveaxis(operands[0], axes[0], 0), operands[1], **named), 0
    return jax.vmap(partial(_by_a_copy, **named), tuple(axes))(*operands), 0


@forking.postponed()
def _lower(context: Any, *given: Any, header: Header, options: Options) -> Any:
    values, types, views = lowering.in_place(context, *given)

    def plan_on(device: Device, variant: Variant) -> Plan | None:
        call = quantized.QuantizedCall(header, lowering.Views(), device, views, None, None, options)
        return call.plan([n for view in views for n in (*view.shape, *view.strides)], variant)

    device, (kind,) = lowering.device_of(jax_private.only_platform(context)), context.avals_out
    if device and kind.size and options.kernel != "library" and views[1].is_in_c_order:
        result = jax.ShapeDtypeStruct(kind.shape, kind.dtype)
        if call := lowering.launching(plan_on, device, Variant(), result):
            return jax_private.lowered(call, context, values, types)
    by_a_copy = partial(_by_a_copy, header=header, options=options)
    return jax_private.lowered(by_a_copy, context, given, context.avals_in)


_PRIMITIVE = jax_private.primitive(
    "anymul_quantized_matmul",
    abstract=lambda x, data, header, options: x.update(
        shape=(*x.shape[:-1], data.shape[0]), dtype=dtypes.named(options.dtype).numpy
    ),
    batched=_batched,
    lower=_lower,
)
