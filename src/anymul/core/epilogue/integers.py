"""Rewrites an expression so that integers keep their meaning in an arithmetic type that is not their own."""

from __future__ import annotations

from typing import Any, NamedTuple

from anymul.core.dtypes import DType, uint64
from anymul.core.epilogue import inference
from anymul.core.epilogue.expression import Expression, apply, fold, lift
from anymul.core.epilogue.inference import COMPARISONS, INTEGER, Context

_TOP_BIT = 2**63


def wrapped(number: Any, dtype: DType) -> int:
    """The integer of `dtype` that has the number's low bits."""
    lowest = -(1 << dtype.digits) if dtype.kind == "i" else 0
    return (int(number) - lowest) % (1 << 8 * dtype.itemsize) + lowest


def checked(number: Any, dtype: DType) -> int:
    if wrapped(number, dtype) != int(number):
        raise OverflowError(f"{int(number)} is out of bounds for an epilogue that computes in {dtype}")
    return int(number)


def adapted(root: Expression, context: Context, arithmetic: DType) -> Expression:
    """An expression that has the value of `root` when every step is computed in `arithmetic`."""
    if not arithmetic.is_exact:
        return _without_negative_zeros(root, context)
    return _across_signs(root, context, arithmetic) if arithmetic.itemsize == 8 else root


def _rebuilt(node: Expression, operands: list[Expression]) -> Expression:
    return apply(node.operation, *operands) if operands else node


def _without_negative_zeros(root: Expression, context: Context) -> Expression:
    """Return the expression with no -0.0 from an integer step, so that `1 / -acc` is +inf for a zero."""
    rank = inference.ranks(root, context)

    def visit(node: Expression, operands: list[Expression]) -> Expression:
        signs_a_zero = rank[id(node)] == INTEGER and node.operation in ("negative", "multiply")
        return _rebuilt(node, operands) + 0 if signs_a_zero else _rebuilt(node, operands)

    return fold(root, visit)


class _Word(NamedTuple):
    """A 64-bit value, and whether its top bit means 2^63 or -2^63. None says that the bit is clear."""

    bits: Expression
    unsigned: bool | None


def _across_signs(root: Expression, context: Context, arithmetic: DType) -> Expression:
    """Make comparisons exact between uint64 and signed values, though neither type holds the other."""
    native = arithmetic is uint64

    def leaf(node: Expression) -> _Word:
        if node.operation == "constant" and -_TOP_BIT <= int(node.literal) < 2 * _TOP_BIT:
            value = int(node.literal)
            return _Word(lift(wrapped(value, arithmetic)), None if 0 <= value < _TOP_BIT else value > 0)
        kind = context.kind_of(node)
        if isinstance(kind, int):
            return _Word(node, native)  # a launch checks that it fits
        return _Word(node, True if kind is uint64 else False if kind.kind == "i" else None)

    def beyond(x: _Word) -> Expression:
        """0, 1 or 2, as the value lies below, within or above the range of the arithmetic."""
        if x.unsigned in (native, None):
            return lift(1)
        return apply("where", x.bits >= _TOP_BIT, 0, 1) if native else apply("where", x.bits < 0, 2, 1)

    def compare(name: str, x: _Word, y: _Word) -> Expression:
        left, right = beyond(x), beyond(y)
        return apply("where", left == right, apply(name, x.bits, y.bits), apply(name, left, right))

    def visit(node: Expression, operands: list[_Word]) -> _Word:
        name, zero = node.operation, _Word(lift(0), None)
        if not operands:
            return leaf(node)
        if name == "relu":
            name, operands = "maximum", [*operands, zero]
        signs = {operand.unsigned for operand in operands[name == "where" :]}
        unsigned = True if True in signs else False if False in signs else native
        if (not native) in signs:
            x, y = (*operands, zero)[:2]
            if name in COMPARISONS:
                return _Word(compare(name, x, y), None)
            if name == "absolute":
                return _Word(apply("where", compare("less", x, zero), -x.bits, x.bits), x.unsigned)
            if name in ("minimum", "maximum"):
                first = compare("less" if name == "minimum" else "greater", x, y)
                unsigned = False not in signs if name == "minimum" else unsigned
                return _Word(apply("where", first, x.bits, y.bits), unsigned)
        bits = apply(name, *(operand.bits for operand in operands))
        return _Word(bits, None if name in COMPARISONS else unsigned)

    return fold(root, visit).bits
