"""Chooses an epilogue's three dtypes: of its result, of the sums that it is given, and of its arithmetic."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from anymul.core import dtypes
from anymul.core.dtypes import DType, bool_, complex64, float32, float64, int32, int64, uint64
from anymul.core.epilogue.expression import Expression, fold, value_of

BOOL, INTEGER, REAL, COMPLEX = range(4)  # the values of DType.rank

COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_LOGICAL = {"logical_and": "&", "logical_or": "|", "logical_not": "~"}
_FRACTIONAL = frozenset(
    "divide exp expm1 log log1p sqrt sin cos tanh erf sigmoid silu gelu gelu_tanh".split()  # noqa: SIM905
)
# On integers these commute with wrapping, so they cannot tell whether an operand has wrapped.
_MODULAR = frozenset(
    "add subtract multiply negative power conjugate real imag rint floor ceil".split()  # noqa: SIM905
)
# Squaring errs by up to half a unit for each factor, so longer powers go by their logarithms.
_SIMPLE_EXPONENTS = (0.5, *range(-16, 17))


class Context(NamedTuple):
    """What decides an epilogue's dtypes, beside its expression."""

    product: DType  # of `a @ b` alone
    arrays: tuple[DType, ...]
    scalars: tuple[type, ...]
    default_float: DType = float64  # the library's type for an integer array times a Python float
    promote: Callable[[DType, DType], DType] = dtypes.promote  # the library's rule
    weak_numpy_scalars: bool = False  # the library takes them as it takes Python's numbers
    operands: tuple[DType, DType] | None = None  # of `a` and `b`; None where `dtype=` fixes the sums' type
    exact_sums: DType | None = None  # the narrowest integer type in which no sum can wrap, if there is one
    out: DType | None = None

    def kind_of(self, leaf: Expression) -> DType | int:
        """A leaf's dtype, or only its rank if it is one of Python's numbers, which are weakly typed."""
        if leaf.operation in ("sum", "array"):
            return self.product if leaf.operation == "sum" else self.arrays[leaf.literal]
        if leaf.operation == "unread":
            return dtypes.named(leaf.literal)
        kind = self.scalars[leaf.literal] if leaf.operation == "scalar" else type(leaf.literal)
        if issubclass(kind, np.generic):
            return dtypes.parse(kind)
        return next(rank for rank, base in enumerate((bool, int, float, complex)) if issubclass(kind, base))

    def promoting_kind_of(self, leaf: Expression) -> DType | int:
        """`kind_of` as the library's promotion sees it."""
        kind = self.kind_of(leaf)
        if isinstance(kind, int) or leaf.operation not in ("scalar", "constant"):
            return kind
        return kind.rank if self.weak_numpy_scalars else self.available(kind)

    def available(self, dtype: DType) -> DType:
        """The library's stand-in for `dtype`: JAX has no 64-bit types by default."""
        return self.promote(dtype, dtype)


class Types(NamedTuple):
    sums: DType  # the product's dtype, widened where the epilogue could tell that a sum had wrapped
    arithmetic: DType  # the real type in which every step is computed
    result: DType  # without regard to `out`
    stored: DType  # what the kernel writes


def infer(root: Expression, context: Context) -> Types:
    value = value_of(root)
    result = _result_type(root, context)
    out = context.out
    is_wide_enough = out and out.rank >= result.rank and out not in dtypes.FP8
    stored = out if out and is_wide_enough else result
    sums = _sum_type(root, context, result, stored)
    context = context._replace(product=sums)
    if sums.is_exact and result.is_exact and max(ranks(value, context).values()) <= INTEGER:
        return Types(sums, _integer_arithmetic(value, context, result, stored), result, stored)
    return Types(sums, _float_arithmetic(value, context, result, stored), result, stored)


def _rank(kind: DType | int) -> int:
    return kind if isinstance(kind, int) else kind.rank


def _nodes(root: Expression) -> list[Expression]:
    """Every node under `root`, operands first."""
    nodes: list[Expression] = []
    fold(root, lambda node, _: nodes.append(node))
    return nodes


def ranks(root: Expression, context: Context) -> dict[int, int]:
    """The rank of each node, by its `id`. Raises if an operation does not take its operands."""
    found: dict[int, int] = {}
    for node in _nodes(root):
        name, operands = node.operation, [found[id(operand)] for operand in node.operands]
        if name in _LOGICAL and max(operands) > BOOL:
            raise TypeError(f"in an epilogue {_LOGICAL[name]} takes comparisons and bools, not numbers")
        if not operands:
            rank = _rank(context.kind_of(node))
        elif name in (*COMPARISONS, "to_bool"):
            rank = BOOL
        else:
            rank = max(*operands[name == "where" :], REAL if name in _FRACTIONAL else BOOL)
        if name == "power" and rank <= INTEGER:
            if node.operands[1].operation != "constant":
                raise TypeError("in an epilogue a power of two integers needs a constant exponent")
            rank = REAL if node.operands[1].literal < 0 else rank
        found[id(node)] = rank
    return found


def _result_type(root: Expression, context: Context) -> DType:
    """The product's dtype, unless some value is of a higher kind. `gemm` and `to_bool` have their own."""
    product, value = context.product, value_of(root)
    rank = max(product.rank, *ranks(value, context).values())
    if root.operation == "to_bool":
        if product.is_complex:
            raise TypeError("the epilogue of a complex product cannot end in to_bool")
        return bool_
    if root.operation == "gemm" and context.operands:
        result, (_, _, *addend) = _scaled_product(root, context), root.operands
        if addend:
            result = _promoted(context, result, _promoted(context, *map(context.promoting_kind_of, addend)))
        assert isinstance(result, DType)
        return result
    if rank == product.rank:
        return product
    kinds = [product, *(context.kind_of(node) for node in _nodes(value) if not node.operands)]
    typed = [kind for kind in kinds if isinstance(kind, DType)]
    if rank == INTEGER:
        integers = [dtype for dtype in typed if dtype.rank == INTEGER]
        return context.available(functools.reduce(dtypes.promote, integers or [int64]))
    floats = [dtype.real for dtype in typed if not dtype.is_exact] or [context.default_float]
    real = product if product.rank == REAL else functools.reduce(dtypes.promote, floats, floats[0])
    return context.available(dtypes.promote(real, complex64) if rank == COMPLEX else real)


def _promoted(context: Context, x: DType | int, y: DType | int) -> DType | int:
    """NumPy's promotion, in which a Python number can raise the kind but not the width (NEP 50)."""
    if isinstance(x, int):
        return max(x, y) if isinstance(y, int) else _promoted(context, y, x)
    if isinstance(y, DType):
        return context.promote(x, y)
    if y <= x.rank:
        return x
    if y == INTEGER:
        return context.available(int64)
    real = x if x.rank == REAL else context.default_float
    return dtypes.promote(real, complex64) if y == COMPLEX else real


def _scaled_product(gemm: Expression, context: Context) -> DType | int:
    """The dtype of `(alpha * a) @ b`."""
    assert context.operands
    a, b = context.operands
    return _promoted(context, _promoted(context, context.promoting_kind_of(gemm.operands[1]), a), b)


def _needed_unwrapped(node: Expression) -> tuple[Expression, ...]:
    """Return the operands of an integer step whose wrapping would change more than its own high bits."""
    if node.operation == "where":
        return node.operands[:1]
    return () if node.operation in _MODULAR else node.operands


def _needs_unwrapped_sum(root: Expression) -> bool:
    """Whether a step that is not modular depends on the sum."""
    dependent: set[int] = set()
    for node in _nodes(root):
        if any(id(operand) in dependent for operand in _needed_unwrapped(node)):
            return True
        if node.operation == "sum" or any(id(operand) in dependent for operand in node.operands):
            dependent.add(id(node))
    return False


def _sum_type(root: Expression, context: Context, result: DType, stored: DType) -> DType:
    """The narrowest type for the sums that gives the same result as unbounded ones."""
    product = context.product
    if not context.operands:
        return product
    scaled = _scaled_product(root, context) if root.operation == "gemm" else product
    assert isinstance(scaled, DType)
    if not product.is_exact:
        return dtypes.promote(product, float64) if scaled.real is float64 else product
    if scaled is bool_:
        return product  # a sum of bools is a logical or
    needs_unwrapped = _needs_unwrapped_sum(value_of(root))
    if stored.rank == INTEGER and not needs_unwrapped:  # only the bits that are stored count
        if product is not bool_ and stored.itemsize <= product.itemsize:
            return product
        if stored.itemsize <= 4:
            return int32
    if context.exact_sums:
        return context.exact_sums
    # No integer type is sure to hold the sum. A float does, as it does in NumPy's `(0.5 * a) @ b`.
    has_floats = not result.is_exact or max(ranks(value_of(root), context).values()) > INTEGER
    if has_floats or not (stored.is_exact or needs_unwrapped):
        return float64
    return uint64 if product is uint64 else int64


def _magnitudes(root: Expression, context: Context) -> dict[int, int]:
    """A bound on each integer node's magnitude, by its `id`. It saturates at 2^64."""
    found: dict[int, int] = {}
    rank = ranks(root, context)
    for node in _nodes(root):
        if rank[id(node)] > INTEGER:
            continue
        name, operands = node.operation, [found.get(id(operand), 0) for operand in node.operands]
        if name == "constant":
            bound = abs(int(node.literal))
        elif not operands:
            kind = context.kind_of(node)
            bound = 2**kind.digits - 1 if isinstance(kind, DType) else 2**64 if kind else 1
        elif name in (*COMPARISONS, *_LOGICAL, "to_bool"):
            bound = 1
        elif name in ("add", "subtract"):
            bound = sum(operands)
        elif name == "multiply":
            bound = math.prod(operands)
        elif name == "power":
            bound = operands[0] ** min(operands[1], 64)
        else:  # the 1 allows for negating the lowest integer
            bound = max(operands[name == "where" :]) + (name in ("negative", "absolute"))
        found[id(node)] = min(bound, 2**64)
    return found


def _integer_arithmetic(root: Expression, context: Context, result: DType, stored: DType) -> DType:
    if uint64 in (result, context.product):
        return uint64
    nodes, magnitude = _nodes(root), _magnitudes(root, context)
    kinds = [result, stored, context.product, *(context.kind_of(node) for node in nodes if not node.operands)]
    unwrapped = [operand for node in nodes for operand in _needed_unwrapped(node)]
    fits = all(int32.holds(kind) for kind in kinds if isinstance(kind, DType))
    return int32 if fits and all(magnitude[id(node)] < 2**31 for node in unwrapped) else int64


def goes_by_logarithm(node: Expression) -> bool:
    """Whether this is a power that is neither a square root nor a short product, if it is of real floats."""
    if node.operation != "power":
        return False
    exponent = node.operands[1]
    return exponent.operation != "constant" or exponent.literal not in _SIMPLE_EXPONENTS


def _float_arithmetic(root: Expression, context: Context, result: DType, stored: DType) -> DType:
    nodes, magnitude = _nodes(root), _magnitudes(root, context)
    leaves = [context.promoting_kind_of(node) for node in nodes if not node.operands]
    floats = [kind for kind in leaves if isinstance(kind, DType) and not kind.is_exact]
    if any(dtype.real.itemsize == 8 for dtype in (result, stored, context.product, *floats)):
        return float64

    if stored.digits > dtypes.float16.digits and any(map(goes_by_logarithm, nodes)):
        return float64  # in float32, 10.0 ** y would miss 100 by a unit

    def narrows(node: Expression, operand: Expression) -> bool:
        """Whether rounding an integer operand to float32 could cost more than one rounding of the step."""
        if magnitude.get(id(operand), 0) <= 2**float32.digits:
            return False
        meets_a_float = any(id(other) not in magnitude for other in node.operands)
        is_weak = not operand.operands and isinstance(context.promoting_kind_of(operand), int)
        scales = node.operation == "divide" or (node.operation == "multiply" and meets_a_float)
        return not (scales or (is_weak and meets_a_float))

    return float64 if any(narrows(node, operand) for node in nodes for operand in node.operands) else float32
