"""Traces a Python function of the finished sum, once for each combination of argument types."""

from __future__ import annotations

import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anymul.core.dtypes import DType
from anymul.core.epilogue import integers, lowering, recording
from anymul.core.epilogue.expression import NUMBERS, Expression, lift
from anymul.core.epilogue.inference import Context
from anymul.core.epilogue.lowering import Lowered
from anymul.core.epilogue.program import Program

Function = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Trace:
    """A function's expression over the leaves `sum`, `array`, `scalar` and `constant`."""

    expression: Expression
    arrays: tuple[int, ...]  # the positions of the arguments that are arrays
    scalars: tuple[int, ...]  # and of those that are numbers
    scalar_types: tuple[type, ...]
    has_complex_scalars: bool


@functools.lru_cache(maxsize=1024)
def trace(function: Function, activation: Function | None, keywords: tuple[str, ...], *types: type) -> Trace:
    """Call `function` on stand-ins for arguments of `types`, the last of which go by `keywords`."""
    scalars = tuple(i for i, kind in enumerate(types) if issubclass(kind, NUMBERS))
    arrays = tuple(i for i, kind in enumerate(types) if i not in scalars and kind is not type(None))
    expression = express(function, activation, keywords, len(types), arrays, scalars)
    scalar_types = tuple(types[position] for position in scalars)
    return Trace(expression, arrays, scalars, scalar_types, any(map(lowering.is_complex, scalar_types)))


def express(
    function: Function,
    activation: Function | None,
    keywords: tuple[str, ...],
    count: int,
    arrays: Sequence[int],
    scalars: Sequence[int],
) -> Expression:
    """What `function` makes of the sum and `count` arguments: leaves at the given positions, or else None."""
    leaves: list[Expression | None] = [None] * count
    for leaf, positions in (("scalar", scalars), ("array", arrays)):
        for index, position in enumerate(positions):
            leaves[position] = Expression(leaf, literal=index)
    split = count - len(keywords)
    named = dict(zip(keywords, leaves[split:], strict=True))
    expression = _called(function, Expression("sum"), *leaves[:split], **named)
    return expression if activation is None else _called(activation, expression)


def _called(function: Function, /, *arguments: Any, **named: Any) -> Expression:
    try:
        return lift(function(*arguments, **named))
    except (TypeError, AttributeError) as error:
        # The user's own line names what Python's message may not, such as a function of `math`.
        frames = traceback.extract_tb(error.__traceback__)[1:2]
        own = getattr(function, "__name__", None)
        line = "".join(f" at `{frame.line}`" for frame in frames if frame.line and frame.name == own)
        raise TypeError(f"cannot trace {own or function}{line}: {error}") from error


@functools.lru_cache(maxsize=1024)
def _lowered(key: Trace, context: Context) -> Lowered:
    return lowering.lower(key.expression, context)


class Epilogue:
    """A function of the finished sum, with values for its other parameters."""

    __slots__ = ("_arrays", "_key", "activation", "arguments", "function", "keywords")
    _arrays: tuple[Any, ...]

    def __init__(
        self,
        function: Function,
        arguments: tuple[Any, ...] = (),
        keywords: tuple[str, ...] = (),
        activation: Function | None = None,
    ) -> None:
        self.function = function
        self.arguments = arguments
        self.keywords = keywords  # the names of the last arguments
        self.activation = activation  # applied to what `function` returns
        self._key: Trace | None = None

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        """The epilogue with these values for the parameters after the first."""
        if arguments and type(arguments[0]) is Expression:  # called by another, which is being traced
            return self.function(*arguments, **named)
        if named:
            return Epilogue(self.function, (*arguments, *named.values()), tuple(named))
        return Epilogue(self.function, arguments)

    def __repr__(self) -> str:
        return f"<epilogue {getattr(self.function, '__name__', self.function)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the traced expression, so that lambdas and closures travel with the values that they read.

        A function that may still be given arguments cannot be traced yet, and is pickled by name.
        """
        if not self.arguments and _awaits_arguments(self.function):
            _name_through_its_epilogue(self.function)
            return Epilogue, (self.function, (), (), self.activation)
        key, nodes = self.key, recording.dumps(recording.nodes_of(self.key.expression))
        recorded = recording.Recorded(nodes, key.arrays, key.scalars, self.keywords)
        return Epilogue, (recorded, self.arguments, self.keywords)

    def _trace(self) -> Trace:
        arguments = self.arguments
        key = trace(self.function, self.activation, self.keywords, *map(type, arguments))
        self._arrays = tuple(map(arguments.__getitem__, key.arrays))
        self._key = key
        return key

    @property
    def key(self) -> Trace:
        """The same object for every epilogue that differs from this one in values alone."""
        return self._key or self._trace()

    @property
    def arrays(self) -> tuple[Any, ...]:
        if self._key is None:
            self._trace()
        return self._arrays

    @property
    def numbers(self) -> list[Any]:
        return [self.arguments[position] for position in self.key.scalars]

    def with_arrays(self, arrays: Sequence[Any]) -> Epilogue:
        arguments = list(self.arguments)
        for position, array in zip(self.key.arrays, arrays, strict=True):
            arguments[position] = array
        return Epilogue(self.function, tuple(arguments), self.keywords, self.activation)

    def without_values(self) -> Epilogue:
        """Return an epilogue that can only be lowered, and so keeps no array alive."""
        bare = Epilogue(self.function)
        bare._key, bare._arrays = self.key, ()
        return bare

    def lowered(self, context: Context) -> Lowered:
        """The kernel's program and its dtypes."""
        return _lowered(self.key, context)

    def lower(self, product: DType, array_dtypes: Sequence[DType]) -> tuple[Program, DType]:
        """The program and the result's dtype, for NumPy arrays and `dtype=product`."""
        program, types = self.lowered(Context(product, tuple(array_dtypes), self.key.scalar_types))
        return program, types.result

    def scalars(self, program: Program) -> tuple[float, ...]:
        """The real numbers that a launch of `program` takes."""
        if not program.scalars:
            return ()
        numbers = self.numbers
        if self.key.has_complex_scalars:
            numbers = [part for number in numbers for part in lowering.parts_of(number)]
        if program.dtype.kind == "f":
            return tuple(map(float, numbers))
        # The program knows the signedness of NumPy's integers, and needs only their bits.
        return tuple(
            [
                (integers.wrapped if isinstance(number, np.integer) else integers.checked)(
                    number, program.dtype
                )
                for number in numbers
            ]
        )


def _awaits_arguments(function: Function) -> bool:
    """Whether the function has parameters after `acc`. Defaults stand for them if it has no name to go by."""
    if isinstance(function, recording.Recorded):
        return False
    _, *others = inspect.signature(function).parameters.values()
    if "<" in getattr(function, "__qualname__", ""):
        return any(parameter.default is parameter.empty for parameter in others)
    return bool(others)


def _name_through_its_epilogue(function: Function) -> None:
    """Let `pickle` find a decorated function, whose own name in its module now holds the `Epilogue`."""
    found: Any = sys.modules.get(getattr(function, "__module__", ""))
    for name in getattr(function, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    if isinstance(found, Epilogue) and found.function is function:
        function.__qualname__ += ".function"


def epilogue(function: Function) -> Epilogue:
    """Make `function(acc, ...)` an epilogue, which runs on each finished sum inside the kernel.

    Call the result with the other arguments, which are numbers, None, or arrays that broadcast against the
    product, and pass that as `epilogue=`. The function is traced once, so whatever else it reads is frozen.
    """
    if not callable(function):
        raise TypeError(f"an epilogue is made from a function, not from {type(function).__name__}")
    return Epilogue(function)
