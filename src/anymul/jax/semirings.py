"""Semirings and `nearest` for arrays that are traced or sharded.

In a program for one device they are custom calls, as products are. In any other they run on the host.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from anymul import api, settings
from anymul.arrays import jax_private
from anymul.arrays.base import Array
from anymul.arrays.jax import LIBRARY, available
from anymul.backends.base import Device, require
from anymul.backends.refinement import index_type
from anymul.core import forking
from anymul.core.dtypes import DType
from anymul.core.options import Options
from anymul.core.semirings import Semiring
from anymul.dispatch import vendors
from anymul.dispatch.calls import Variant
from anymul.dispatch.plan import Plan
from anymul.dispatch.semirings import neighbours
from anymul.dispatch.semirings.neighbours import Neighbours
from anymul.jax import lowering, primitive


def product(a: Array, b: Array, options: Options) -> Array:
    """Return the product under `options.semiring`, in `options.dtype`."""
    return _without_derivative(partial(primitive.product, options=options), f"{options.semiring!r}")(a, b)


def nearest(x: Array, y: Array, k: int, metric: Semiring, dtype: Any, device: Any) -> Neighbours:
    require(device is None, "device= needs arrays on one device, neither traced nor under a mesh")
    x, y = jnp.asarray(x), jnp.asarray(y)
    result = neighbours.distance_type(LIBRARY, x, y, metric, dtype)
    search = _on_the_host if primitive.has_sharding_in_its_type(x, y) else _SEARCH.bind
    return tuple(_without_derivative(partial(search, k=k, metric=metric, result=result), "nearest")(x, y))


def _without_derivative(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    def refuse(*_: Any) -> NoReturn:
        raise ValueError(f"{name} has no derivative in JAX; pass its arrays through jax.lax.stop_gradient")

    guarded = jax.custom_jvp(lambda a, b: function(a, b))
    guarded.defjvp(refuse)
    return guarded


def _on_the_host(x: Array, y: Array, *, k: int, metric: Semiring, result: DType) -> Neighbours:
    kinds = available(result), jnp.result_type(int)

    def search(x: Array, y: Array) -> tuple[np.ndarray, np.ndarray]:
        distances, indices = api.nearest(np.asarray(x), np.asarray(y), k, metric.name, dtype=kinds[0])
        return distances, indices.astype(kinds[1])

    described = tuple(map(partial(jax.ShapeDtypeStruct, (x.shape[0], k)), kinds))
    return jax.pure_callback(search, described, x, y, vmap_method="sequential")


@forking.postponed()
def _lower(context: Any, *given: Any, k: int, metric: Semiring, result: DType) -> Any:
    device = lowering.device_of(jax_private.only_platform(context))
    if not (device and context.avals_in[0].size):
        on_the_host = partial(_on_the_host, k=k, metric=metric, result=result)
        return jax_private.lowered(on_the_host, context, given, context.avals_in)
    values, types, (x, y) = lowering.in_place(context, *given)

    def plan_on(device: Device, variant: Variant) -> Plan:
        searcher = neighbours.searcher(device, metric, x, y, result)
        launch, scratch = searcher.schedule(x, y, k, variant.scratch_limit or settings.scratch_limit())
        return Plan(vendors.LEFT, "search", "", scratch=scratch, launch=launch)

    searched = neighbours.searcher(device, metric, x, y, result).dtype
    found = jax.ShapeDtypeStruct((2, x.rows, k), index_type(searched).numpy)
    call = lowering.launching(plan_on, device, Variant(), found)
    assert call, "a search always has a launch"
    return jax_private.lowered(
        lambda x, y: neighbours.unpacked(LIBRARY, call(x, y), metric, result, searched),
        context,
        values,
        types,
    )


def _batched(operands: Sequence[Array], axes: Sequence[int | None], **named: Any) -> tuple[Any, Any]:
    """Make the mapped axis more queries if `y` lacks it, and otherwise loop over it."""
    x, y = (
        each if axis is None else jnp.moveaxis(each, axis, 0)
        for each, axis in zip(operands, axes, strict=True)
    )
    if axes[1] is None:
        found = _SEARCH.bind(x.reshape(-1, x.shape[-1]), y, **named)
        return [each.reshape(*x.shape[:2], named["k"]) for each in found], (0, 0)
    x = jnp.broadcast_to(x, (len(y), *x.shape[-2:]))
    return jax.lax.map(lambda pair: _SEARCH.bind(*pair, **named), (x, y)), (0, 0)


@partial(jax.jit, static_argnames=("k", "metric", "result"))
def _compiled(x: Array, y: Array, k: int, metric: Semiring, result: DType) -> Any:
    return _SEARCH.bind(x, y, k=k, metric=metric, result=result)


_SEARCH = jax_private.primitive(
    "anymul_nearest",
    eagerly=jax.disable_jit(False)(_compiled),
    abstract=lambda x, y, **named: jax.make_jaxpr(partial(_on_the_host, **named))(x, y).out_avals,
    batched=_batched,
    lower=_lower,
    results=2,
)
