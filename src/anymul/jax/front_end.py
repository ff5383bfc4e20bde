"""`matmul` in JAX's own operations, for arrays that are traced or sharded."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from anymul import api
from anymul.api import composing
from anymul.arrays.base import Array
from anymul.arrays.jax import LIBRARY, available
from anymul.backends.base import require
from anymul.core import dtypes, shapes
from anymul.core.epilogue.tracing import Epilogue
from anymul.core.options import Options
from anymul.core.problem import dense
from anymul.dispatch.promotion import resolve_types

_OPERATIONS = composing.Operations(
    composing.functions_of(
        jnp,
        erf=jax.lax.erf,
        relu=jax.nn.relu,
        sigmoid=jax.nn.sigmoid,
        silu=jax.nn.silu,
        gelu=partial(jax.nn.gelu, approximate=False),
        gelu_tanh=partial(jax.nn.gelu, approximate=True),
    ),
    lambda value, dtype, like: LIBRARY.cast(value, dtype),
    jnp.transpose,
)


def matmul(a: Any, b: Any, out: Any, *, epilogue: Epilogue | None = None, **keywords: Any) -> Array:
    options = Options(**keywords)
    if out is not None:
        LIBRARY.check_writable(out)
    require(
        options.device is None and options.kernel in (None, "library"),
        "device= and kernel= need arrays that are neither traced nor sharded",
    )
    a, b, *extras = inputs = [jnp.asarray(x) for x in (a, b, *(epilogue.arrays if epilogue else ()))]
    types = [dtypes.parse(x.dtype) for x in inputs]
    dtype, program, result = resolve_types(LIBRARY, types, None, epilogue, options)
    shape = shapes.arrange(dense(dtype, a.shape), dense(dtype, b.shape), None, options.axes).result
    described = jax.ShapeDtypeStruct(shape, available(result))
    if options.modulus:  # JAX has no exact product of this kind
        return jax.pure_callback(partial(_on_the_host, **keywords), described, a, b, vmap_method="sequential")

    summed = dtype if dtype.is_exact else dtype.accumulator
    multiply = partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST, preferred_element_type=summed.numpy)
    a, b = LIBRARY.cast(a, dtype), LIBRARY.cast(b, dtype)
    sums = composing.along_axes(_OPERATIONS.permute, multiply, a, b, options.axes)
    if epilogue and program:
        return composing.unfused(_OPERATIONS, epilogue.with_arrays(extras), sums, program.dtype, result)
    return LIBRARY.cast(sums, result)


def _on_the_host(a: Array, b: Array, **keywords: Any) -> np.ndarray:
    return api.matmul(np.asarray(a), np.asarray(b), **keywords)
