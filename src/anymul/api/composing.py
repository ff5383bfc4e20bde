"""`matmul`'s options in a library's own operations, for calls that it must see: to differentiate, say."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from anymul.arrays.base import Array
from anymul.core import dtypes, shapes
from anymul.core.dtypes import DType
from anymul.core.epilogue import integers
from anymul.core.epilogue.expression import Expression, fold, value_of
from anymul.core.epilogue.inference import Context
from anymul.core.epilogue.text import builtin
from anymul.core.epilogue.tracing import Epilogue


class Operations(NamedTuple):
    """What a library lends to the functions below."""

    functions: Mapping[str, Callable[..., Array]]  # by the names that expressions use
    convert: Callable[[Any, DType, Array], Array]  # an array or number in a dtype, on another array's device
    permute: Callable[[Array, tuple[int, ...]], Array]


def functions_of(module: object, **others: Callable[..., Array]) -> dict[str, Callable[..., Array]]:
    """A library's function for each operation: one of `others`, or else the one with NumPy's name."""
    names = """add subtract multiply divide negative absolute conjugate real imag minimum maximum
        rint floor ceil less less_equal greater greater_equal equal not_equal where
        logical_and logical_or logical_not exp expm1 log log1p sqrt sin cos tanh erf
        relu sigmoid silu gelu gelu_tanh"""
    operators: dict[str, Callable[..., Array]] = {"power": operator.pow, "to_bool": lambda x: x != 0}
    return operators | {name: others.get(name) or getattr(module, name) for name in names.split()}


def along_axes(
    permute: Callable[..., Array], multiply: Callable[[Array, Array], Array], a: Array, b: Array, axes: Any
) -> Array:
    """`multiply(a, b)` with the matrices on the axes that `axes=` names."""
    if axes is None or not (a.ndim and b.ndim):
        return multiply(a, b)
    a_axes, b_axes, result_axes = shapes.entries(axes)
    result = multiply(
        permute(a, shapes.core_last(a.ndim, min(a.ndim, 2), a_axes)),
        permute(b, shapes.core_last(b.ndim, min(b.ndim, 2), b_axes)),
    )
    places = shapes.core_last(result.ndim, (a.ndim > 1) + (b.ndim > 1), result_axes)
    return permute(result, tuple(map(places.index, range(result.ndim))))


def unfused(
    operations: Operations, epilogue: Epilogue, sums: Array, arithmetic: DType, result: DType
) -> Array:
    """Apply the epilogue to a finished product. As in a kernel, every step is computed in `arithmetic`."""
    for array in epilogue.arrays:
        shapes.check_broadcasts(tuple(array.shape), tuple(sums.shape))
    leaves = {"array": epilogue.arrays, "scalar": epilogue.numbers}

    def visit(node: Expression, operands: list[Array]) -> Array:
        if node.operation == "power" and node.operands[1].operation == "constant":
            value = operands[0] ** builtin(node.operands[1].literal)  # exact for integers, as in a kernel
        elif operands:
            value = operations.functions[node.operation](*operands)
        elif node.operation in leaves:
            value = leaves[node.operation][node.literal]
        else:
            value = sums if node.operation == "sum" else node.literal
        if arithmetic.is_exact and isinstance(value, (int, np.integer)):
            value = (integers.checked if isinstance(value, int) else integers.wrapped)(value, arithmetic)
        is_complex = "complex" in str(getattr(value, "dtype", type(value)))
        dtype = dtypes.promote(arithmetic, dtypes.complex64) if is_complex else arithmetic
        return operations.convert(value, dtype, sums)

    product, *arrays = (dtypes.parse(array.dtype) for array in (sums, *epilogue.arrays))
    context = Context(product, tuple(arrays), epilogue.key.scalar_types)
    root = integers.adapted(value_of(epilogue.key.expression), context, arithmetic)
    values = operations.convert(fold(root, visit), result, sums)
    if values.shape == sums.shape:
        return values
    # The function ignored the sum, and so took the shape of its other arguments.
    return operations.functions["where"](sums == sums, values, values)
