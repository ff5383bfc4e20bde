"""Traces a Python function of the finished sum, once for each combination of argument types."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from anymul import dtypes
from anymul.dtypes import DType
from anymul.epilogues import lowering
from anymul.epilogues.expression import NUMBERS, Expression, lift
from anymul.epilogues.program import Program


@dataclass(frozen=True, eq=False)
class Trace:
    """A function's expression over the leaves `sum`, `array`, `scalar` and `constant`."""

    expression: Expression
    arrays: tuple[int, ...]  # the positions of the arguments that are arrays
    scalars: tuple[int, ...]  # and of those that are numbers
    scalar_types: tuple[type, ...]
    has_complex_scalars: bool


@functools.lru_cache(maxsize=1024)
def trace(function: Callable[..., Any], types: tuple[type, ...], keywords: tuple[str, ...]) -> Trace:
    """Call `function` on stand-ins for arguments of `types`, the last of which go by `keywords`."""
    scalars = tuple(i for i, kind in enumerate(types) if issubclass(kind, NUMBERS))
    arrays = tuple(i for i, kind in enumerate(types) if i not in scalars and kind is not type(None))
    leaves: list[Expression | None] = [None] * len(types)
    for leaf, positions in (("scalar", scalars), ("array", arrays)):
        for index, position in enumerate(positions):
            leaves[position] = Expression(leaf, literal=index)
    split = len(types) - len(keywords)
    try:
        result = function(
            Expression("sum"), *leaves[:split], **dict(zip(keywords, leaves[split:], strict=True))
        )
        expression = lift(result)
    except (TypeError, AttributeError) as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        line = f" at `{frames[0].line}`" if frames and frames[0].line and frames[0].name != "lift" else ""
        name = getattr(function, "__name__", function)
        raise TypeError(f"cannot trace the epilogue {name}{line}: {error}") from error
    scalar_types = tuple(types[position] for position in scalars)
    return Trace(expression, arrays, scalars, scalar_types, any(map(lowering.is_complex, scalar_types)))


class Epilogue:
    """A function of the finished sum, with values for its other parameters."""

    def __init__(
        self, function: Callable[..., Any], arguments: tuple[Any, ...] = (), keywords: tuple[str, ...] = ()
    ) -> None:
        self.function = function
        self.arguments = arguments
        self.keywords = keywords  # the names of the last arguments

    def __call__(self, /, *arguments: Any, **named: Any) -> Epilogue:
        """The epilogue with these values for the parameters after the first."""
        return Epilogue(self.function, (*arguments, *named.values()), tuple(named))

    def __repr__(self) -> str:
        return f"<epilogue {getattr(self.function, '__name__', self.function)}>"

    @property
    def key(self) -> Trace:
        """The same object for every epilogue that differs from this one in values alone."""
        return trace(self.function, tuple(map(type, self.arguments)), self.keywords)

    @property
    def arrays(self) -> tuple[Any, ...]:
        return tuple([self.arguments[position] for position in self.key.arrays])

    def with_arrays(self, arrays: Sequence[Any]) -> Epilogue:
        arguments = list(self.arguments)
        for position, array in zip(self.key.arrays, arrays, strict=True):
            arguments[position] = array
        return Epilogue(self.function, tuple(arguments), self.keywords)

    def lower(
        self, product: DType, array_dtypes: Sequence[DType], default_float: DType = dtypes.float64
    ) -> tuple[Program, DType]:
        """The kernel's program and the result's dtype.

        `default_float` is what the operands' library makes of an integer array times a Python float.
        """
        key = self.key
        return lowering.lower(key.expression, product, array_dtypes, key.scalar_types, default_float)

    def scalars(self, program: Program) -> tuple[float, ...]:
        """The real numbers that a launch of `program` takes."""
        if not program.scalars:
            return ()
        key = self.key
        numbers = [self.arguments[position] for position in key.scalars]
        if key.has_complex_scalars:
            numbers = [part for number in numbers for part in lowering.parts_of(number)]
        if program.dtype.kind == "f":
            return tuple(map(float, numbers))
        return tuple([lowering.checked_integer(number, program.dtype) for number in numbers])


def epilogue(function: Callable[..., Any]) -> Epilogue:
    """Make `function(acc, ...)` an epilogue, which runs on each finished sum inside the kernel.

    Call the result with the other arguments, which are numbers, None, or arrays that broadcast against the
    product, and pass that as `epilogue=`. The function is traced once, so whatever else it reads is frozen.
    """
    if not callable(function):
        raise TypeError(f"an epilogue is made from a function, not from {type(function).__name__}")
    return Epilogue(function)
