"""Symbolic sizes: run planning code once, and replay only its arithmetic for later shapes.

`Traced(function)` calls the function on `Symbol`s in place of integers. A symbol knows its present value and
records what is computed from it. Each decision that the code takes on one becomes a guard. The record is
compiled to a straight-line Python function, which serves all the numbers that pass its guards:

    def blocks(m, n):                       def path(numbers):
        if n == 1:                              m, n = numbers
            return m                            if n == 1: return exits[0, True](numbers)
        return ceil_div(m, 128) * n             return -(-m // 128) * n

A guard that fails leads to another path, which is traced when it is first needed. So traced code is ordinary
code that also runs on plain integers, and it cannot go wrong silently:

- A comparison, or a truth test, is a guard. `minimum`, `maximum` and `gcd` need none.
- Any use that needs the value itself (hashing, indexing, `range`, `int`, text) guards on that exact value.
  That is right, but takes a path for each value.
- Whatever must be made for each shape, such as a closure or a packed table, comes from a `deferred` function.
  A symbol that escapes in another way raises an error when it is used.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import fields, is_dataclass
from functools import partial, wraps
from numbers import Real
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar

from anymul.core import forking
from anymul.core.table import Table

P = ParamSpec("P")
T = TypeVar("T")
Fact = tuple[str, Hashable]  # a symbol's name, and the value that it is known to have

_MAX_EXITS = 1024  # of one path; only code that guards on exact sizes comes near it
_TESTS = _EQUAL, _LESS, _TRUE = "{} == {}", "{} < {}", "bool({})"
_INLINED_LENGTH = 200  # characters, which keeps the nesting of brackets within what Python parses


class Symbol:
    """A value that is computed from a traced function's arguments."""

    __slots__ = ("is_pinned", "name", "operands", "template", "trace", "value")
    __array_ufunc__ = None  # NumPy's numbers then leave an operation to the methods below

    def __init__(self, trace: _Trace, name: str, template: str, operands: Sequence[Any], value: Any) -> None:
        self.trace, self.name, self.value = trace, name, value
        self.template, self.operands = template, operands  # `template.format(*operands)` computes it
        self.is_pinned = False  # a guard has fixed its value

    def _is_constant(self) -> bool:
        symbols = [operand for operand in self.operands if isinstance(operand, Symbol)]
        return self.is_pinned or (bool(symbols) and all(symbol._is_constant() for symbol in symbols))

    def __bool__(self) -> bool:
        return self != 0 if isinstance(self.value, int | float) else _decide(_TRUE, bool, self)

    def __index__(self) -> int:
        return operator.index(pin(self))

    def __int__(self) -> int:
        return int(pin(self))

    def __float__(self) -> float:
        return float(pin(self))

    def __hash__(self) -> int:
        return hash(pin(self))

    def __repr__(self) -> str:
        return repr(pin(self))

    def __format__(self, spec: str) -> str:
        return format(pin(self), spec)

    def __reduce__(self) -> tuple[Any, ...]:
        return pin, (pin(self),)

    def __eq__(self, other: object) -> bool:
        is_equal = self is other or _decide(_EQUAL, operator.eq, self, other)
        if is_equal and type(other) is type(self.value):
            self.is_pinned = True
        return is_equal

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __lt__(self, other: Any) -> bool:
        return _decide(_LESS, operator.lt, self, other)

    def __gt__(self, other: Any) -> bool:
        return _decide(_LESS, operator.lt, other, self)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __neg__(self) -> Any:
        return (
            _simplest(self.operands[0])
            if self.template == "-{}" and self.trace.is_open
            else _apply("-{}", operator.neg, self)
        )

    def __abs__(self) -> Any:
        return _apply("abs({})", abs, self)

    def __divmod__(self, other: Any) -> Any:
        return _apply("{} // {}", operator.floordiv, self, other), _apply(
            "{} % {}", operator.mod, self, other
        )

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def bit_length(self) -> Any:
        return _apply("{}.bit_length()", int.bit_length, self)


def _define_operator(name: str, sign: str, left_identity: int | None, right_identity: int | None) -> None:
    template, function = f"{{}} {sign} {{}}", getattr(operator, f"__{name}__")

    def method(left: Any, right: Any) -> Any:
        if not isinstance(left, _NUMBERS) or not isinstance(right, _NUMBERS):
            return NotImplemented
        left, right = _simplest(left), _simplest(right)
        if name == "floordiv" and isinstance(left, Symbol) and not isinstance(left.value, int):
            return _apply(template, function, left, right)  # `// 1` rounds a float down
        for constant, other, identity in ((left, right, left_identity), (right, left, right_identity)):
            if type(constant) in (int, bool) and constant == identity:
                return other
            if name == "mul" and type(constant) in (int, bool) and constant == 0:
                return 0
        return _apply(template, function, left, right)

    setattr(Symbol, f"__{name}__", method)
    setattr(Symbol, f"__r{name}__", lambda self, other: method(other, self))


_NUMBERS = (Symbol, int, Real)  # asking an abstract class is slow
for _operator in (
    *(("add", "+", 0, 0), ("sub", "-", None, 0), ("mul", "*", 1, 1), ("floordiv", "//", None, 1)),
    *(("mod", "%", None, None), ("truediv", "/", None, None), ("pow", "**", None, 1)),
    *(("lshift", "<<", None, 0), ("rshift", ">>", None, 0), ("and", "&", None, None), ("or", "|", 0, 0)),
):
    _define_operator(*_operator)


class _Trace:
    """What one run of a function computed and decided, in order."""

    def __init__(self) -> None:
        self.symbols: dict[str, Symbol] = {}
        self.guards: dict[str, Symbol] = {}
        self.constants: dict[str, object] = {}
        self.is_open = True

    def symbol(self, template: str, operands: Sequence[Any], value: Any) -> Symbol:
        """Return the symbol for an expression. Its name follows from that alone, in every trace."""
        name = f"v{hash(template.format(*map(self.spelling, operands))) % 2**64:x}"
        if (symbol := self.symbols.get(name)) is None:
            symbol = self.symbols[name] = Symbol(self, name, template, operands, value)
        return symbol

    def spelling(self, operand: Any) -> str:
        if type(operand) is Symbol:
            return operand.name
        if operand is None or type(operand) in (int, bool):
            return repr(operand) if operand is None or operand >= 0 else f"({operand})"
        if type(operand) is float and math.isfinite(operand):
            return f"({operand!r})"
        # A bound method is a new object each time that it is named.
        parts = (operand.__self__, operand.__func__) if isinstance(operand, MethodType) else (operand,)
        self.constants[name := "c" + "_".join(f"{id(part):x}" for part in parts)] = operand
        return name

    def compile(self, inputs: Sequence[Symbol], result: Any, known: frozenset[Fact], exits: _Exits) -> Any:
        """Return the path's function, without the guards that `known` settles and what only they need."""
        guards = [symbol for symbol in self.guards.values() if (symbol.name, symbol.value) not in known]
        uses = Counter(symbol.name for symbol in (*guards, result) if isinstance(symbol, Symbol))
        for symbol in reversed(self.symbols.values()):
            if uses[symbol.name]:
                for operand in symbol.operands:
                    if isinstance(operand, Symbol):
                        uses[operand.name] += 1 + (" if " in symbol.template)  # which names each twice

        texts = {symbol.name: f"x{i}" for i, symbol in enumerate(inputs)}
        lines = [f"[{', '.join(texts.values())}] = numbers"]

        def text(operand: Any) -> str:
            if not isinstance(operand, Symbol):
                return self.spelling(operand)
            if operand.name not in texts:
                texts[operand.name] = inlined = f"({operand.template.format(*map(text, operand.operands))})"
                if uses[operand.name] > 1 or len(inlined) > _INLINED_LENGTH:
                    texts[operand.name] = local = f"x{len(texts)}"
                    lines.append(f"{local} = {inlined}")
            return texts[operand.name]

        for index, guard in enumerate(guards):
            if guard.template in _TESTS:
                test, outcome = "not " * bool(guard.value) + text(guard), str(not guard.value)
            else:
                test, outcome = f"(outcome := {text(guard)}) != {self.spelling(guard.value)}", "outcome"
            lines.append(f"if {test}: return exits[{index}, {outcome}](numbers)")
        lines.append(f"return {text(result)}")

        exits.known, exits.guards = known, [(guard.name, guard.value) for guard in guards]
        namespace: dict[str, Any] = {**self.constants, "exits": exits}
        exec("def path(numbers):\n " + "\n ".join(lines), namespace)
        return namespace["path"]


_current: ContextVar[_Trace | None] = ContextVar("trace", default=None)


def _simplest(value: Any) -> Any:
    """Return a symbol's plain value if guards have fixed it, and anything else as it is."""
    if not isinstance(value, Symbol):
        return value
    if value.is_pinned or (not value.trace.is_open and value._is_constant()):
        return value.value
    if not value.trace.is_open:
        raise RuntimeError("a symbolic size has outlived its trace: pass it through a `deferred` function")
    return value


def _apply(template: str, function: Callable[..., Any], *operands: Any) -> Any:
    """Return `function(*operands)`, as a symbol if an operand is one. `template` is the same in source."""
    trace, given, values = None, [], []
    for operand in operands:
        if type(operand) is Symbol and type(operand := _simplest(operand)) is Symbol:
            trace = operand.trace
            values.append(operand.value)
        else:
            values.append(operand)
        given.append(operand)
    value = function(*values)
    return trace.symbol(template, given, value) if trace else value


def _untraced(function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> T:
    """Call a function that knows nothing of the trace, and that may itself call a `deferred` one."""
    token = _current.set(None)
    try:
        return function(*arguments, **keywords)
    finally:
        _current.reset(token)


def _decide(template: str, function: Callable[..., Any], *operands: Any) -> bool:
    return bool(pin(_apply(template, function, *operands)))


def pin(value: T) -> T:
    """Return a symbol's present value, and guard on it. The value must be hashable."""
    if isinstance(symbol := _simplest(value), Symbol):
        symbol.trace.guards[symbol.name], symbol.is_pinned = symbol, True
        return symbol.value
    return symbol


def _gathered(value: Any, leaf: Callable[[Any], Any] = _simplest) -> Any:
    """Return one symbol for a tuple, list or dataclass that holds symbols, and anything else as it is."""
    kind = type(value)
    if kind is Symbol:
        return leaf(value)
    if kind is tuple or kind is list:
        parts = value
    elif isinstance(value, tuple) and hasattr(kind, "_make"):
        parts = list(value)
    elif is_dataclass(kind):
        names = [field.name for field in fields(value)]
        parts = [getattr(value, name) for name in names]
    else:
        return value
    gathered = [_gathered(part, leaf) for part in parts]
    if all(map(operator.is_, gathered, parts)) and Symbol not in map(type, gathered):
        return value
    blanks = "{}, " * len(gathered)
    if kind is tuple or kind is list:
        return _apply(f"({blanks})" if kind is tuple else f"[{blanks}]", lambda *x: kind(x), *gathered)
    if not isinstance(value, tuple) and any(field.kw_only for field in fields(value)):
        blanks = "".join(f"{name}={{}}, " for name in names)
        return _apply(
            f"{{}}({blanks})",
            lambda _, *x: _untraced(kind, **dict(zip(names, x, strict=True))),
            kind,
            *gathered,
        )
    return _apply(f"{{}}({blanks})", _untraced, kind, *gathered)


def concrete(value: T) -> T:
    """Return a tuple, list or dataclass with plain values for its symbols, and guard on all of them."""
    return _gathered(value, pin)


def present(value: T) -> T:
    """Return what `concrete` does, but with no guard. A traced function's result must not depend on it."""
    return _gathered(value, operator.attrgetter("value"))


def deferred(function: Callable[P, T]) -> Callable[P, T]:
    """Mark a function that a path calls for each shape, on plain values, and that is not itself traced.

    Its arguments may hold symbols in tuples, lists and dataclasses. While tracing, its result is a symbol,
    and a call whose result is never used is dropped. One with no symbol in it is made only once.
    """

    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        if _current.get() is None:
            return function(*arguments, **keywords)
        operands = [*map(_gathered, (*arguments, *keywords.values()))]
        blanks = "{}, " * len(arguments) + "".join(f"{name}={{}}, " for name in keywords)

        def untraced(function: Any, *values: Any) -> T:
            named = dict(zip(keywords, values[len(arguments) :], strict=True))
            return _untraced(function, *values[: len(arguments)], **named)

        return _apply(f"{{}}({blanks})", untraced, function, *operands)

    return call


def minimum(x: Any, y: Any) -> Any:
    """Return the smaller of two numbers, with no guard."""
    if x is y or Symbol not in (type(x), type(y)):
        return min(x, y) if x is not y else x
    return _apply("{0} if {0} < {1} else {1}", min, x, y)


def maximum(x: Any, y: Any) -> Any:
    """Return the larger of two numbers, with no guard."""
    if x is y or Symbol not in (type(x), type(y)):
        return max(x, y) if x is not y else x
    return _apply("{0} if {0} > {1} else {1}", max, x, y)


def item(container: Any, key: Any) -> Any:
    """Return `container[key]`, with no guard on either."""
    if _current.get() is None:
        return container[key]
    return _apply("{}[{}]", partial(_untraced, operator.getitem), _gathered(container), _gathered(key))


def attribute(owner: Any, name: str) -> Any:
    """Return an attribute of what a deferred function gave."""
    return _apply(f"{{}}.{name}", partial(_untraced, operator.attrgetter(name)), owner)


gcd: Callable[..., int] = deferred(math.gcd)
truncate: Callable[[float], int] = deferred(int)


class _Exits(Table[tuple[int, Hashable], Callable[[Sequence[int]], Any]]):
    """The paths that branch off one, by the index of the guard that fails and the value that it meets."""

    known: frozenset[Fact]
    guards: list[Fact]

    def __init__(self, function: Callable[[Sequence[int]], Any]) -> None:
        super().__init__(_MAX_EXITS)
        self.function = function

    def __missing__(self, key: tuple[int, Hashable]) -> Callable[[Sequence[int]], Any]:
        index, outcome = key
        known = self.known.union(self.guards[:index], [(self.guards[index][0], outcome)])
        return partial(_trace, self.function, known, partial(self.keep, key))


@forking.postponed()
def _trace(
    function: Callable[[Sequence[int]], T],
    known: frozenset[Fact],
    keep: Callable[..., Any],
    numbers: Sequence[int],
) -> T:
    """Trace the path that these numbers take, give it to `keep`, and return its result."""
    trace = _Trace()
    inputs = [trace.symbol(f"numbers[{i}]", (), number) for i, number in enumerate(numbers)]
    token = _current.set(trace)
    try:
        result = _gathered(function(tuple(inputs)))  # type: ignore[arg-type]
    finally:
        trace.is_open = False
        _current.reset(token)
    keep(trace.compile(inputs, result, known, _Exits(function)))
    return result.value if isinstance(result, Symbol) else result


class Traced(Generic[T]):
    """A pure function of a fixed count of integers. `traced.run(numbers)` replays it, in microseconds."""

    run: Callable[[Sequence[int]], T]

    def __init__(self, function: Callable[[Sequence[int]], T]) -> None:
        self.run = partial(_trace, function, frozenset(), partial(setattr, self, "run"))
