"""Semirings and `nearest` for arrays that are traced or sharded: callbacks, which run on the host.

JAX raises an error for a derivative of a callback, so none is lost silently.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from anymul import api
from anymul.arrays.base import Array
from anymul.arrays.jax import LIBRARY, available
from anymul.backends.base import require
from anymul.core import dtypes, shapes
from anymul.core.options import Options
from anymul.core.problem import dense
from anymul.core.semirings import Semiring
from anymul.dispatch.semirings import neighbours


def product(a: Array, b: Array, options: Options) -> Array:
    """Return the product under `options.semiring`, in `options.dtype`."""
    dtype = dtypes.parse(options.dtype)
    shape = shapes.arrange(dense(dtype, a.shape), dense(dtype, b.shape), None, None).result

    def on_the_host(a: Array, b: Array) -> np.ndarray:
        return api.matmul(np.asarray(a), np.asarray(b), casting="unsafe", **options.keywords())

    return jax.pure_callback(
        on_the_host, jax.ShapeDtypeStruct(shape, dtype.numpy), a, b, vmap_method="sequential"
    )


def nearest(x: Array, y: Array, k: int, metric: Semiring, dtype: Any, device: Any) -> tuple[Array, Array]:
    require(device is None, "device= needs arrays on one device, neither traced nor under a mesh")
    x, y = jnp.asarray(x), jnp.asarray(y)
    kinds = available(neighbours.distance_type(LIBRARY, x, y, metric, dtype)), jnp.result_type(int)

    def on_the_host(x: Array, y: Array) -> tuple[np.ndarray, np.ndarray]:
        distances, indices = api.nearest(np.asarray(x), np.asarray(y), k, metric.name, dtype=kinds[0])
        return distances, indices.astype(kinds[1])

    described = tuple(map(partial(jax.ShapeDtypeStruct, (x.shape[0], k)), kinds))
    return jax.pure_callback(on_the_host, described, x, y, vmap_method="sequential")
