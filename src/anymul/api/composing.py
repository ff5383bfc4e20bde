"""`matmul`'s options in a library's own operations, for calls that it must see: to differentiate, say."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from anymul.arrays.base import Array
from anymul.backends.base import require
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


def is_bias(epilogue: Epilogue) -> bool:
    """Return whether the epilogue only adds one array to the sum."""
    root = epilogue.key.expression
    is_sum = root.operation == "add" and len(epilogue.arrays) == 1
    return is_sum and sorted(x.operation for x in root.operands) == ["array", "sum"]


def check_invariance(options: Mapping[str, Any], is_fused: bool) -> None:
    """Refuse to leave an epilogue to a library, whose functions may round a row's last elements otherwise."""
    require(
        is_fused or not options.get("batch_invariant"),
        "batch_invariant=True needs this epilogue inside the kernel, where the library cannot "
        "differentiate or trace it; apply it to the product yourself",
    )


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


def unfused_by_group(
    operations: Operations,
    epilogue: Epilogue,
    sums: Array,
    groups: Array,
    count: int,
    arithmetic: DType,
    result: DType,
) -> Array:
    """Apply the epilogue to a grouped product. `groups` has each row's group, or `count` if it is in none."""
    where, is_inside = operations.functions["where"], (groups < count)[:, None]
    groups = groups.clip(max=count - 1)

    def by_row(array: Array) -> Array:
        shapes.check_broadcasts(tuple(array.shape), (count, *sums.shape))
        if array.ndim == 3 and array.shape[1] == 1 < array.shape[0]:
            array = array[groups, 0]
        elif array.ndim == 3 and array.shape[0] > 1:
            array = array[groups, (groups * 0 + 1).cumsum(0) - 1]
        elif array.ndim == 3:
            array = array[0]
        # What the epilogue makes of a row that is in no group must not reach a gradient, even as 0 * NaN.
        return where(is_inside, array, operations.convert(0, dtypes.parse(array.dtype), sums))

    values = unfused(
        operations, epilogue.with_arrays(list(map(by_row, epilogue.arrays))), sums, arithmetic, result
    )
    return where(is_inside, values, operations.convert(0, result, sums))
