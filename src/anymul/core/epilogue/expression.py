"""The values that an epilogue's function sees while it is traced. They record what is done to them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import numpy as np

Value = TypeVar("Value")

NUMBERS = (int, float, complex, np.generic)
# Operations go by NumPy's names, so that its scalars, which call these, can stand on the left.
_UFUNCS = frozenset(
    "add subtract multiply divide negative absolute conjugate minimum maximum rint floor ceil "  # noqa: SIM905
    "less less_equal greater greater_equal equal not_equal power "
    "exp expm1 log log1p sqrt sin cos tanh".split()
)


def _operator(operation: str, *, reflected: bool = False) -> Callable[..., Any]:
    return lambda *operands: apply(operation, *(operands[::-1] if reflected else operands))


def _refuse(what: str) -> NoReturn:
    raise TypeError(f"{what} cannot be traced; an epilogue may use operators and anymul.ops")


class Expression:
    """An operation on other expressions, or a leaf with `literal` in place of operands.

    The leaves are `sum`, `array` and `scalar` (by index), `constant`, and `unread` (a dtype's name). Only the
    root may be `gemm(value, alpha[, beta, c])`: it is `value`, and its other operands decide the dtype.
    """

    __slots__ = ("literal", "operands", "operation")

    def __init__(self, operation: str, operands: tuple[Expression, ...] = (), literal: Any = None) -> None:
        self.operation = operation
        self.operands = operands
        self.literal = literal

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", reflected=True)
    __and__ = __rand__ = _operator("logical_and")
    __or__ = __ror__ = _operator("logical_or")
    __invert__ = _operator("logical_not")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("less", reflected=True), _operator("less_equal", reflected=True)
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __neg__, __abs__ = _operator("negative"), _operator("absolute")
    __floor__, __ceil__ = _operator("floor"), _operator("ceil")
    conj = conjugate = _operator("conjugate")
    real, imag = property(_operator("real")), property(_operator("imag"))

    def __pos__(self) -> Expression:
        return self

    def __round__(self, digits: int | None = None) -> Expression:
        if digits:
            _refuse("round to a number of digits")
        return apply("rint", self)

    def __bool__(self) -> NoReturn:
        _refuse("a branch (if, and, or, not, min, max) in place of where, &, |, ~, minimum or maximum")

    def __float__(self) -> NoReturn:
        _refuse("a conversion to float, which the math module makes,")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Expression:
        if method != "__call__" or options or ufunc.__name__ not in _UFUNCS:
            _refuse(f"numpy.{ufunc.__name__}")
        return apply(ufunc.__name__, *operands)

    def __array_function__(self, function: Callable[..., Any], *details: Any) -> NoReturn:
        _refuse(f"{function.__module__}.{function.__name__}")

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], *details: Any) -> NoReturn:
        _refuse(f"PyTorch's {function.__name__}")


def lift(value: Any) -> Expression:
    """`value` as an expression; a number becomes a constant."""
    if isinstance(value, Expression):
        return value
    if isinstance(value, np.ndarray) and value.ndim == 0:  # how NumPy hands its scalars to a comparison
        value = value[()]
    if not isinstance(value, NUMBERS):
        raise TypeError(
            f"{type(value).__name__} is neither a number nor a traced value; "
            "an array must be an argument of the epilogue"
        )
    return Expression("constant", literal=value)


def apply(operation: str, *operands: Any) -> Expression:
    return Expression(operation, tuple(map(lift, operands)))


def value_of(root: Expression) -> Expression:
    """The expression to compute, without what only decides its dtype."""
    return root.operands[0] if root.operation == "gemm" else root


def fold(root: Expression, visit: Callable[[Expression, list[Value]], Value]) -> Value:
    """Call `visit(node, its operands' values)` once for each node under `root`, operands first.

    It keeps its own stack, since an expression may be deeper than Python's recursion limit.
    """
    values: dict[int, Value] = {}
    stack = [root]
    while stack:
        node = stack.pop()
        waiting = [operand for operand in node.operands if id(operand) not in values]
        if waiting:
            stack.extend([node, *waiting[::-1]])
        elif id(node) not in values:
            values[id(node)] = visit(node, [values[id(operand)] for operand in node.operands])
    return values[id(root)]
