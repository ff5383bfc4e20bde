"""An epilogue as the back ends see it: straight-line arithmetic on one real type."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

from anymul.core.dtypes import DType
from anymul.core.epilogue import elementary
from anymul.core.epilogue.expression import Expression, fold

Value = TypeVar("Value")


class Step(NamedTuple):
    """One operation. Every value, a comparison's 1 or 0 too, has the program's dtype.

    Leaves, whose `arguments` are literal:
        sum(part)           the finished sum; part 0 is real and part 1 imaginary
        array(index, part)  this element of `Problem.extras[index]`
        scalar(index)       a number given at launch
        constant(value)
    The `arguments` of the rest are the positions of earlier steps:
        add, subtract, multiply, negative, less, less_equal, equal
        minimum, maximum    NaN if either side is
        where(condition, yes, no)  the condition holds unless it is 0
        divide, round (half to even), exp, log, sqrt, tanh, erf  in float programs only
        sin, cos            likewise; `Program.evaluate` has formulas for a back end that lacks them
    """

    operation: str
    arguments: tuple[float, ...]


LEAVES = ("sum", "array", "scalar", "constant")


@dataclass(frozen=True, eq=False)
class Program:
    dtype: DType  # int32, int64, uint64, float32 or float64; leaves are converted to it
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]  # the step that holds each part of the result, to be converted to its dtype
    scalars: int  # how many numbers a launch passes, as Python ints or floats to match dtype

    @cached_property
    def _text(self) -> str:
        """What programs are compared by. As numbers, 0.0 would equal -0.0 and NaN would equal nothing."""
        return repr(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    @property
    def is_identity(self) -> bool:
        """Whether each part of the result is that part of the sum."""
        return all(self.steps[step] == Step("sum", (part,)) for part, step in enumerate(self.outputs))

    def evaluate(self, operations: Mapping[str, Callable[..., Value]]) -> Sequence[Value]:
        """The parts of the result, given a back end's function for each leaf and operation."""
        values: list[Value] = []
        for operation, arguments in self.steps:
            inputs = arguments if operation in LEAVES else [values[int(position)] for position in arguments]
            if operation in operations:
                values.append(operations[operation](*inputs))
            else:
                values.append(self._by_formula(operation, values[int(arguments[0])], operations))
        return [values[position] for position in self.outputs]

    def _by_formula(self, operation: str, x: Value, operations: Mapping[str, Callable[..., Value]]) -> Value:
        def visit(node: Expression, operands: list[Value]) -> Value:
            if node.operation == "constant":
                return operations["constant"](float(node.literal))
            return operations[node.operation.replace("rint", "round")](*operands) if operands else x

        return fold(elementary.FALLBACKS[operation](Expression("sum"), self.dtype), visit)
