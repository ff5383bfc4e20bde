"""The product of two stacks as a JAX primitive, with its rules for `grad` and `vmap`.

The rules transpose with JAX's own operations, which cost nothing: lowering turns them into strides.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from anymul.arrays import jax_private
from anymul.arrays.base import Array
from anymul.arrays.jax import LIBRARY
from anymul.backends.base import require
from anymul.core import dtypes
from anymul.core.options import Options
from anymul.jax import lowering


def product(a: Array, b: Array, options: Options) -> Array:
    """Return `a @ b` in `options.dtype`, which is a name. The shapes have been checked."""
    if a.ndim == 1:
        return product(a[None], b, options).squeeze(-2 if b.ndim > 1 else -1)
    if b.ndim == 1:
        return product(a, b[:, None], options).squeeze(-1)
    if not has_sharding_in_its_type(a, b):
        return _PRIMITIVE.bind(a, b, options=options)
    require(options.kernel in (None, "library"), "kernel= needs arrays on one device that has kernels")
    lowering.require_no_invariance(options)
    return lowering.by_xla(a, b, options=options)


def has_sharding_in_its_type(a: Array, b: Array) -> bool:
    """Return whether JAX follows the product's sharding, for which only its own operations have rules."""
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in (a, b))
    return any(
        kind != jax.sharding.AxisType.Auto for mesh in meshes if not mesh.empty for kind in mesh.axis_types
    )


def _abstract(a: Any, b: Any, *, options: Options) -> Any:
    return jax.make_jaxpr(partial(lowering.by_xla, options=options))(a, b).out_avals[0]


@partial(jax.jit, static_argnames="options")
def _compiled(a: Array, b: Array, options: Options) -> Array:
    return _PRIMITIVE.bind(a, b, options=options)


def _eagerly(a: Array, b: Array, *, options: Options) -> Array:
    with jax.disable_jit(False), lowering.keeping_64_bits(options):
        return _compiled(a, b, options)


def _batched(operands: Sequence[Array], axes: Sequence[int | None], *, options: Options) -> tuple[Array, int]:
    """Make the mapped axis the outermost of the stack. The kernel broadcasts an operand without it."""
    rank = max(x.ndim - (axis is not None) for x, axis in zip(operands, axes, strict=True))
    with lowering.keeping_64_bits(options):
        a, b = (
            x if axis is None else _with_rank(jnp.moveaxis(x, axis, 0), rank + 1, after=1)
            for x, axis in zip(operands, axes, strict=True)
        )
        return product(a, b, options), 0


def _with_rank(x: Array, rank: int, after: int = 0) -> Array:
    return x if x.ndim == rank else jnp.expand_dims(x, tuple(range(after, after + rank - x.ndim)))


def _cotangent(target: Any, x: Array, y: Array, options: Options) -> Array:
    """Return `x.mT @ y`, summed over the stack's axes along which the target was broadcast.

    Those axes join K, so that no stack of the target's size is made.
    """
    rank, dtype = max(x.ndim, y.ndim), dtypes.parse(target.dtype)
    shape, batch = (
        (1,) * (rank - target.ndim) + target.shape,
        jnp.broadcast_shapes(x.shape[:-2], y.shape[:-2]),
    )
    if summed := [axis for axis, n in enumerate(batch) if n != shape[axis]]:
        x, y = (_joined(_with_rank(each, rank), summed) for each in (x, y))
    # A forced kernel may refuse the derivatives' shapes.
    result = product(x.mT, y, options._replace(kernel=None if options.kernel != "library" else "library"))
    return LIBRARY.cast(result, dtype).reshape(target.shape)


def _joined(x: Array, axes: Sequence[int]) -> Array:
    """Return the stack with these axes merged into its matrices' rows."""
    kept = [axis for axis in range(x.ndim - 2) if axis not in axes]
    x = x.transpose(*kept, *axes, x.ndim - 2, x.ndim - 1)
    return x.reshape(*x.shape[: len(kept)], math.prod(x.shape[len(kept) : -1]), x.shape[-1])


_PRIMITIVE = jax_private.bilinear_primitive(
    "anymul_matmul",
    eagerly=_eagerly,
    abstract=_abstract,
    batched=_batched,
    by_left=lambda g, a, b, options: _cotangent(a.aval, g.mT, b.mT, options),
    by_right=lambda g, a, b, options: _cotangent(b.aval, a, g, options),
    lower=lowering.lower,
)
