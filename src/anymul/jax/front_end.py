"""`matmul` in steps that JAX can follow, for traced or sharded arrays, and JAX's rule for weak types."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from anymul import api
from anymul.api import composing
from anymul.arrays.base import Array
from anymul.arrays.jax import LIBRARY, available
from anymul.backends.base import require
from anymul.core import dtypes, shapes
from anymul.core.dtypes import DType
from anymul.core.epilogue.program import Program
from anymul.core.epilogue.tracing import Epilogue
from anymul.core.options import Options
from anymul.core.problem import dense
from anymul.core.semirings import METRICS
from anymul.dispatch.promotion import resolve_types
from anymul.jax import primitive, semirings

OPERATIONS = composing.Operations(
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
    if any(map(is_weak, (a, b, *(epilogue.arrays if epilogue else ())))):
        return _of_weak_types(a, b, epilogue, keywords)
    require(options.device is None, "device= needs arrays on one device, neither traced nor under a mesh")
    a, b, *extras = inputs = [jnp.asarray(x) for x in (a, b, *(epilogue.arrays if epilogue else ()))]
    types = [dtypes.parse(x.dtype) for x in inputs]
    k = a.shape[-1] if a.ndim and options.axes is None else max(a.shape, default=0)
    dtype, program, result = resolve_types(LIBRARY, types, None, epilogue, options, k)
    shapes.arrange(dense(dtype, a.shape), dense(dtype, b.shape), None, options.axes)
    available(result)
    # An epilogue gets the sums unrounded.
    summed = result if options.modulus else dtype.accumulator if program and not dtype.is_exact else dtype
    chosen = Options(summed.name, precision=options.precision, modulus=options.modulus, kernel=options.kernel)
    chosen = chosen._replace(batch_invariant=options.batch_invariant)
    # XLA applies the epilogue, and cannot round one addition in two ways.
    composing.check_invariance(keywords, not (epilogue and program) or composing.is_bias(epilogue))
    multiply = partial(primitive.product, options=chosen)
    if options.semiring:
        multiply = partial(semirings.product, options=chosen._replace(semiring=options.semiring))

    def narrowed(x: Array, own: DType) -> Array:
        """Kernels widen floats as they read them, and keep integers' own values under a modulus."""
        is_read = (
            options.modulus
            or options.semiring in METRICS
            or (own.kind == dtype.kind == "f" and dtype.holds(own))
        )
        return x if is_read else LIBRARY.cast(x, dtype)

    with widening(program, types):
        a, b = narrowed(a, types[0]), narrowed(b, types[1])
        sums = composing.along_axes(OPERATIONS.permute, multiply, a, b, options.axes)
        if epilogue and program:
            return composing.unfused(OPERATIONS, epilogue.with_arrays(extras), sums, program.dtype, result)
        return LIBRARY.cast(sums, result)


def widening(program: Program | None, types: Sequence[DType]) -> AbstractContextManager[Any]:
    """Return the context for a call's steps. An epilogue of integers may need 64 bits on the way."""
    return jax.enable_x64(True) if program and types[0].is_exact and types[1].is_exact else nullcontext()


def is_weak(array: Any) -> bool:
    return isinstance(array, jax.Array) and jax.typeof(array).weak_type


def _of_weak_types(a: Any, b: Any, epilogue: Epilogue | None, keywords: dict[str, Any]) -> Array:
    """Multiply in the arrays' own dtypes, and give the result the type in which the weak ones have no say."""
    inputs = [jnp.asarray(x) for x in (a, b, *(epilogue.arrays if epilogue else ()))]
    a, b, *extras = (jax.lax.convert_element_type(x, x.dtype) for x in inputs)
    result = api.matmul(a, b, epilogue=epilogue and epilogue.with_arrays(extras), **keywords)
    common, are_weak = jax.dtypes.result_type(*inputs, return_weak_type_flag=True)
    types = [dtypes.parse(common if is_weak(x) else x.dtype) for x in inputs]
    options = Options(**keywords)._replace(casting="unsafe")
    result = LIBRARY.cast(result, resolve_types(LIBRARY, types, None, epilogue, options)[-1])
    return _weakened(result) if are_weak and options.dtype is None and result.dtype == common else result


@jax.jit
def _weakened(array: Array) -> Array:
    """Return the values with a weak type, which an array filled with a Python number has and keeps."""
    return jnp.full(array.shape, array.dtype.type(0).item()).at[...].set(array)
