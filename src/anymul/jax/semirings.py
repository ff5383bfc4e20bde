"""Semirings and `nearest` for arrays that are traced or sharded, and their derivatives.

In a program for one device they are custom calls, as products are. In any other they run on the host.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from anymul import api, settings
from anymul.api.slopes import slopes
from anymul.arrays import jax_private
from anymul.arrays.base import Array
from anymul.arrays.jax import LIBRARY, available
from anymul.backends.base import Device, require
from anymul.backends.refinement import index_type
from anymul.core import forking, semirings
from anymul.core.dtypes import DType
from anymul.core.options import Options
from anymul.core.semirings import Semiring
from anymul.dispatch import vendors
from anymul.dispatch.calls import Variant
from anymul.dispatch.plan import Plan
from anymul.dispatch.semirings import neighbours
from anymul.dispatch.semirings.neighbours import Neighbours
from anymul.jax import lowering, primitive

_TERMS = 2**24  # of a derivative, that are made at a time


def product(a: Array, b: Array, options: Options) -> Array:
    """Return the differentiable product under `options.semiring`, in `options.dtype`."""
    if a.ndim == 1:
        return product(a[None], b, options).squeeze(-2 if b.ndim > 1 else -1)
    if b.ndim == 1:
        return product(a, b[:, None], options).squeeze(-1)
    return _product(a, b, options)


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _product(a: Array, b: Array, options: Options) -> Array:
    return primitive.product(a, b, options)


@_product.defjvp
def _product_jvp(options: Options, given: Sequence[Array], changes: Sequence[Array]) -> tuple[Array, Array]:
    c, semiring = _product(*given, options), semirings.named(str(options.semiring))
    if not jnp.issubdtype(c.dtype, jnp.floating):
        return c, _no_change(c)
    a, b, da, db = _as_floats(c, given, changes)
    if semiring is semirings.INNER:
        plain = partial(primitive.product, options=options._replace(semiring=None))
        return c, plain(da, b) + plain(a, db)

    @jax.checkpoint  # or the reverse mode would keep every term
    def of_row(row: Sequence[Array]) -> Array:
        return _change(semiring, row[0], b, row[1], row[2], db)

    rows = [jnp.moveaxis(each, -2, 0) for each in (a, c, da)]
    count = max(1, _TERMS // max(1, math.prod(rows[1].shape[1:]) * a.shape[-1]))
    return c, jnp.moveaxis(jax.lax.map(of_row, rows, batch_size=count), 0, -2)


def nearest(x: Array, y: Array, k: int, metric: Semiring, dtype: Any, device: Any) -> Neighbours:
    require(device is None, "device= needs arrays on one device, neither traced nor under a mesh")
    x, y = jnp.asarray(x), jnp.asarray(y)
    return _nearest(x, y, k, metric, neighbours.distance_type(LIBRARY, x, y, metric, dtype))


@partial(jax.custom_jvp, nondiff_argnums=(2, 3, 4))
def _nearest(x: Array, y: Array, k: int, metric: Semiring, result: DType) -> Neighbours:
    search = _on_the_host if primitive.has_sharding_in_its_type(x, y) else _SEARCH.bind
    return tuple(search(x, y, k=k, metric=metric, result=result))


@_nearest.defjvp
def _nearest_jvp(
    k: int, metric: Semiring, result: DType, given: Sequence[Array], changes: Sequence[Array]
) -> tuple[Neighbours, Neighbours]:
    """Give the distances the derivatives of the pairs that were found."""
    distances, indices = found = _nearest(*given, k, metric, result)
    if result.is_exact:
        return found, (_no_change(distances), _no_change(indices))
    x, y, dx, dy = _as_floats(distances, given, changes)
    return found, (_change(metric, x, y[indices].mT, distances, dx, dy[indices].mT), _no_change(indices))


def _no_change(integers: Array) -> Array:
    return np.zeros(integers.shape, jax.dtypes.float0)


def _as_floats(result: Array, given: Sequence[Array], changes: Sequence[Array]) -> list[Array]:
    """Return two operands and their changes, in a type that is at least float32."""
    dtype = jnp.promote_types(result.dtype, jnp.float32)
    return [
        jnp.zeros(each.shape, dtype) if each.dtype == jax.dtypes.float0 else jnp.asarray(each, dtype)
        for each in (*given, *changes)
    ]


def _change(semiring: Semiring, a: Array, b: Array, c: Array, da: Array, db: Array) -> Array:
    """Return the change of a row of C, given that row of A."""
    by_a, by_b = slopes(jnp, semiring, a[..., None], b, c[..., None, :].astype(a.dtype))
    return (by_a * da[..., None] + by_b * db).sum(-2).astype(c.dtype)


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
