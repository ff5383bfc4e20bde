"""`gemm` and `linear`: products that are scaled and shifted by a built-in epilogue."""

from __future__ import annotations

from typing import Any

import numpy as np

from anymul import ops
from anymul.api.product import matmul
from anymul.arrays.base import Array
from anymul.core import dtypes
from anymul.core.epilogue.expression import NUMBERS, Expression, apply
from anymul.core.epilogue.tracing import Epilogue, Function

_ROWS_BY_ROWS = ((-2, -1), (-1, -2), (-2, -1))
_VECTOR_BY_ROWS = ((-1,), (-1, -2), (-1,))


def _gelu_tanh(x: Expression) -> Expression:
    return ops.gelu(x, approximate="tanh")


ACTIVATIONS: dict[str, Function] = {
    "gelu": ops.gelu,
    "gelu_tanh": _gelu_tanh,
    "relu": ops.relu,
    "sigmoid": ops.sigmoid,
    "silu": ops.silu,
    "tanh": ops.tanh,
}


def affine(acc: Expression, c: Any = None, alpha: Any = None, beta: Any = None) -> Expression:
    """`alpha * acc + beta * c`, without the terms and factors that are None."""
    scaled = acc if alpha is None else alpha * acc
    return scaled if c is None else scaled + (c if beta is None else beta * c)


def promoting_affine(acc: Expression, c: Any = None, alpha: Any = None, beta: Any = None) -> Expression:
    """`affine`, with the dtype that NumPy gives to `alpha * a @ b + beta * c`."""
    addend = () if c is None else (1 if beta is None else beta, c)
    return apply("gemm", affine(acc, c, alpha, beta), 1 if alpha is None else alpha, *addend)


def _without_reading(dtype: str) -> Function:
    """`promoting_affine` for a `c` that counts only by its dtype, since `beta` is 0."""

    def scaled(acc: Expression, alpha: Any, beta: Any) -> Expression:
        c = Expression("unread", literal=dtype)
        return apply("gemm", affine(acc, None, alpha), 1 if alpha is None else alpha, beta, c)

    return scaled


_WITHOUT_READING = {name: _without_reading(name) for name in dtypes.BY_NAME}


def scaling(c: Array, alpha: Any, beta: Any, function: Function = affine) -> Epilogue | None:
    """The epilogue `alpha * acc + beta * c`, without factors of 1, or None if that leaves only `acc`."""
    if type(alpha) is int and alpha == 1:
        alpha = None
    if c is None or (isinstance(beta, NUMBERS) and beta == 0):
        return None if alpha is None else Epilogue(function, (None, alpha))
    if type(beta) is int and beta == 1:
        beta = None
    return Epilogue(function, (c,) if alpha is None and beta is None else (c, alpha, beta))


def gemm(
    a: Array, b: Array, c: Array = None, *, alpha: Any = 1, beta: Any = 1, out: Array = None, **options: Any
) -> Array:
    """`alpha * a @ b + beta * c` in one kernel, with that expression's dtype and `matmul`'s other options.

    `c` broadcasts against the product, and is not read if `beta` is the number 0.
    """
    epilogue = scaling(c, alpha, beta, promoting_affine)
    if c is not None and isinstance(beta, NUMBERS) and beta == 0:
        epilogue = _scaling_without_reading(a, b, c, alpha, beta) or epilogue
    if epilogue is None and (_may_be_wider(out, a) or _holds_bools(a)):
        epilogue = Epilogue(promoting_affine, (None,))  # `1 * a` is an integer where `a` holds bools
    return matmul(a, b, out, epilogue=epilogue, **options)


def _scaling_without_reading(a: Array, b: Array, c: Any, alpha: Any, beta: Any) -> Epilogue | None:
    """The epilogue of `gemm` for a `beta` of 0, or None where `beta * c` has no say in the dtype."""
    factor = None if type(alpha) is int and alpha == 1 else alpha
    if isinstance(c, NUMBERS):
        return Epilogue(promoting_affine, (type(c)(0), factor, beta))
    dtype = _dtype_of(c)
    alpha_decides = type(beta) is type(alpha) or (type(beta) is int and type(alpha) is float)
    if alpha_decides and dtype == _dtype_of(a) == _dtype_of(b):
        return None
    try:
        return Epilogue(_WITHOUT_READING[dtypes.parse(dtype).name], (factor, beta))
    except TypeError:  # one of the dtypes that only NumPy's own product takes
        return None


def _dtype_of(array: Array) -> Any:
    return array.dtype if hasattr(array, "dtype") else np.asarray(array).dtype


def _holds_bools(array: Array) -> bool:
    dtype = _dtype_of(array)
    return dtype.kind == "b" if hasattr(dtype, "kind") else "bool" in str(dtype)  # NumPy's `str` is slow


def _may_be_wider(out: Any, operand: Array) -> bool:
    """Whether `out` could hold more than the product does, which is at least as wide as `operand`."""
    array = out[0] if isinstance(out, tuple) and out else out
    return hasattr(array, "dtype") and array.dtype != _dtype_of(operand)


def linear(
    x: Array, weight: Array, bias: Array = None, activation: str | Function | None = None, **options: Any
) -> Array:
    """`activation(x @ weight.T + bias)` in one kernel, with `matmul`'s other options.

    `activation` is "gelu", "gelu_tanh", "relu", "sigmoid", "silu" or "tanh", or a function of one value
    that is written with `anymul.ops`.
    """
    if (rank := getattr(weight, "ndim", None)) is None:
        rank = (weight := np.asarray(weight)).ndim
    if rank > 2:
        raise ValueError(f"linear: the weight must be a matrix or a vector, not of shape {weight.shape}")
    if rank == 2:
        # If the shapes do not fit, the error should show the transposed weight.
        is_jax = hasattr(weight, "sharding") and np.shape(x)[-1:] == weight.shape[1:]
        if is_jax and not options.keys() & {"axes", "kernel"}:
            options["axes"] = _ROWS_BY_ROWS if np.ndim(x) > 1 else _VECTOR_BY_ROWS  # JAX's `.T` is a copy
        else:
            weight = weight.T
    epilogue = layer(bias, activation)
    if epilogue is None and options and _may_be_wider(options.get("out"), x):
        epilogue = Epilogue(affine, (None,))  # a wider `out` takes the sums before they are rounded
    return matmul(x, weight, epilogue=epilogue, **options)


def layer(bias: Array, activation: str | Function | None) -> Epilogue | None:
    """The epilogue of `linear`."""
    if activation is None:
        return None if bias is None else Epilogue(affine, (bias,))
    return Epilogue(affine, (bias,), (), _function_of(activation))


def _function_of(activation: str | Function) -> Function:
    if isinstance(activation, str):
        if activation not in ACTIVATIONS:
            raise ValueError(f"linear: there is no activation {activation!r}; use {', '.join(ACTIVATIONS)}")
        return ACTIVATIONS[activation]
    if isinstance(activation, Epilogue) and not activation.arguments:
        return activation.function
    if isinstance(activation, Epilogue) or not callable(activation):
        raise TypeError(f"linear: an activation is a name or a function of one value, not {activation!r}")
    return activation
