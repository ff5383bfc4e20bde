"""A task as its generator sees it: one block of each matrix, and the epilogue store."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from llvmlite.ir import Module

from anymul.backends.cpu.codegen import ir, semirings
from anymul.backends.cpu.codegen.control import function, leave, when
from anymul.backends.cpu.codegen.conversions import convert
from anymul.backends.cpu.codegen.functions import OPERATIONS
from anymul.backends.cpu.codegen.gathering import GatheredMatrix, lane_pattern
from anymul.backends.cpu.codegen.ir import Index, Value
from anymul.backends.cpu.codegen.layouts import StaticView
from anymul.backends.cpu.codegen.matrices import Matrix
from anymul.backends.cpu.codegen.memory import Pointer
from anymul.backends.cpu.codegen.primitives import Primitive
from anymul.backends.cpu.codegen.quantized.matrix import QuantizedMatrix
from anymul.backends.cpu.codegen.quantized.pairs import PairMatrix
from anymul.backends.cpu.runtime.scheduler import WORKSPACE_BYTES
from anymul.core.dtypes import DType, bfloat16, bool_, float64, int32, int64, uint8
from anymul.core.encoding import Encoding
from anymul.core.epilogue.program import Program, Step
from anymul.core.problem import Problem, TensorView, View
from anymul.core.semirings import Semiring, working_type

ROWS, COLUMNS, DEPTH, BATCH = range(4)  # the first axes of a product's grid
STRIDES = 3  # each view's row, column and batch strides lead a task's constants
_FUNCTIONS, _FUNCTION_STEPS = ("exp", "log", "tanh", "erf", "sin", "cos"), 30
# An epilogue that abandons its job at the first element that is false.
ALL_TRUE = Program(int32, (Step("sum", (0,)), Step("expect_true", (0,))), outputs=(1,), scalars=0)


class Signature(NamedTuple):
    """The part of a problem that generated code is specialised to."""

    dtype: DType
    views: tuple[StaticView, ...]
    epilogue: Program | None = None
    semiring: Semiring | None = None

    @staticmethod
    def of(problem: Problem, static: Callable[[View], StaticView] = StaticView.of) -> Signature:
        return Signature(problem.dtype, tuple(map(static, problem.views)), problem.epilogue, problem.semiring)

    @staticmethod
    def along_k(problem: Problem) -> Signature:
        """Return the signature for code whose vectors run along K in both operands."""
        a, b, *rest = problem.views
        views = StaticView.of(a), StaticView.of(b.T).T, *map(StaticView.of, rest)
        return Signature(problem.dtype, views, problem.epilogue)

    def with_patterns(self, problem: Problem, lanes: int) -> Signature:
        """Return the signature for code whose vectors along N start at multiples of their `lanes`."""
        a, *rest = self.views
        for index, view in enumerate(problem.views[1:]):
            if isinstance(view, TensorView) and (pattern := lane_pattern(view, lanes)):
                rest[index] = rest[index]._replace(
                    row_stride=None, column_stride=1, has_runs=False, pattern=pattern
                )
        return self._replace(views=(a, *rest))

    def with_any_strides_of_a(self) -> Signature:
        """Return the signature for code that loads A's elements one by one, at any strides."""
        a, *rest = self.views
        return self._replace(views=(a._replace(row_stride=None, column_stride=None), *rest))


class Task:
    """The arguments of a generated task, which the scheduler calls once for each block of a job's grid."""

    def __init__(self, signature: Signature, parameters: list[Pointer]) -> None:
        words, self._ranges, constants, self.workspace, self._status = parameters
        self.dtype, self._epilogue = signature.dtype, signature.epilogue
        self.semiring = signature.semiring
        matrices, self.constants = [], constants + STRIDES * len(signature.views)
        for index, view in enumerate(signature.views):
            strides = constants + STRIDES * index
            row_stride = strides[0] if view.row_stride is None else view.row_stride
            column_stride = strides[1] if view.column_stride is None else view.column_stride
            start = Pointer.at(words[index], view.dtype)
            matrices.append(Matrix(start, row_stride, column_stride, strides[2], view.conjugate))
            if view.is_gathered:
                tables = (self.workspace.view(uint8) + WORKSPACE_BYTES).view(int64)
                matrices[-1] = GatheredMatrix.of(matrices[-1], view, index, tables, self.constants)
                self.constants += 4
        self.a, self.b, self.c, *self.extras = matrices
        self._extents: dict[int, Value] = {}
        self._clean_ups: list[Callable[[], None]] = []
        self.scalars = [] if not self._epilogue else _scalars(self._epilogue, words + len(matrices))
        if isinstance(self.a.dtype, Encoding):
            self.a = self._quantized(self.a, constants[0]).T
        if isinstance(self.b.dtype, Encoding):
            self.b = self._quantized(self.b, constants[STRIDES + 1])

    def _quantized(self, b: Matrix, pitch: Value) -> Matrix:
        """Return B, or A transposed, as a matrix that decodes. The whole of K then leads the constants."""
        k, self.constants = self.constants[0], self.constants + 1
        decoding = QuantizedMatrix.of(b.start, pitch, self.start(DEPTH), k, self.dtype)
        return replace(decoding, batch_stride=b.batch_stride)

    def decode_for(self, primitive: Primitive) -> None:
        """Have a quantised operand decoded to the primitive's elements."""
        self.a, self.b = (
            PairMatrix(**vars(x), is_guarded=primitive.is_guarded)
            if isinstance(x, QuantizedMatrix) and primitive.element is bfloat16
            else x
            for x in (self.a, self.b)
        )

    @property
    def epilogue_steps(self) -> int:
        """The epilogue's length, in which a function such as `exp` counts as its own steps."""
        steps = self._epilogue.steps if self._epilogue else ()
        return sum(_FUNCTION_STEPS if step.operation in _FUNCTIONS else 1 for step in steps)

    @property
    def T(self) -> Task:
        """The same task with C and the epilogue's arrays transposed."""
        turned = copy.copy(self)
        turned.c, *turned.extras = (matrix.T for matrix in (self.c, *self.extras))
        return turned

    def at(self, row: Index, column: Index = 0, batch: Index = 0) -> Task:
        """Return the same task with C and the epilogue's arrays starting at that element."""
        moved = copy.copy(self)
        moved.c, *moved.extras = (matrix.at(row, column, batch) for matrix in (self.c, *self.extras))
        return moved

    def start(self, axis: int) -> Value:
        """Return where this task's block begins along an axis of the job."""
        return self._ranges[2 * axis]

    def extent(self, axis: int) -> Value:
        """Return the length of this task's block along an axis of the job."""
        return self._extents[axis] if axis in self._extents else self._ranges[2 * axis + 1]

    def part(self, axis: int, extent: Value, matrices: Sequence[Matrix]) -> Task:
        """Return the task on other blocks of its arrays, which have this length along an axis."""
        part = copy.copy(self)
        part.a, part.b, part.c, *part.extras = matrices
        part._extents = self._extents | {axis: extent}
        return part

    def tabulated(self, matrix: Matrix, rows: int | None, columns: int | None) -> Matrix:
        """Return the matrix ready for use along the sides for which an axis of the job is named."""
        for axis in (rows, columns):
            matrix = (matrix if axis is None else matrix.tabulated(self.start(axis), 0, self.extent(axis))).T
        return matrix

    def abandon_if(self, condition: Value) -> None:
        """Stop the whole job, which then returns a status of 1."""
        with when(condition):
            self._status.update_shared("xchg", 1)
            self._leave()

    def leave_if_stopped(self) -> None:
        with when(self._status.load_shared().differs(0)):
            self._leave()

    @contextmanager
    def finishing_with(self, clean_up: Callable[[], None]) -> Iterator[None]:
        """Generate `clean_up` at the end of a block, and wherever the task stops within it."""
        self._clean_ups.append(clean_up)
        yield
        self._clean_ups.pop()()

    def _leave(self) -> None:
        for clean_up in reversed(self._clean_ups):
            clean_up()
        leave()

    def add(self, x: Value, y: Value) -> Value:
        """Add partial sums. Those of a bool product are joined by `or`, since a count could wrap."""
        if self.semiring:
            ordered = working_type(self.dtype) if x.dtype.is_exact else x.dtype
            return semirings.add(str(self.semiring.add), x.view(ordered), y.view(ordered)).view(x.dtype)
        return x | y if self.dtype is bool_ else x + y

    def store(self, sums: Value, count: Index, row: Index, column: Index, batch: Index = 0) -> None:
        """Apply the epilogue to `count` sums of a row, and store them in C."""
        if program := self._epilogue:
            extras = [extra.at(row, column, batch) for extra in self.extras]
            sums = self._evaluate(
                program, convert(sums, self.dtype) if self.dtype.is_exact else sums, extras, count
            )
        self.c.at(row, column, batch).write(convert(sums, self.c.dtype), count)

    def _evaluate(self, program: Program, sums: Value, extras: list[Matrix], count: Index) -> Value:
        dtype, lanes = program.dtype, sums.lanes

        def part_of(value: Value, part: int) -> Value:
            return convert(value.parts()[part], dtype) if part < ir.parts_of(value.dtype) else number(0)

        def number(value: float) -> Value:
            return ir.constant(value, dtype, lanes)

        def expect_true(value: Value) -> Value:
            self.abandon_if((value.equals(0) & self.c.start.mask(count, lanes)).any())
            return value

        leaves: dict[str, Callable[..., Value]] = {
            "sum": lambda part: part_of(sums, part),
            "array": lambda index, part: part_of(extras[index].read(lanes, count), part),
            "scalar": lambda index: self.scalars[index].broadcast(lanes),
            "constant": number,
            "expect_true": expect_true,
        }
        parts = program.evaluate(OPERATIONS | leaves)
        return (
            parts[0]
            if len(parts) == 1
            else ir.interleave(*(convert(part, self.c.dtype.real) for part in parts))
        )


def _scalars(program: Program, words: Pointer) -> list[Value]:
    """Load the epilogue's numbers, once: the compiler cannot know that no store changes them."""
    given = words.view(int64 if program.dtype.is_exact else float64)
    return [given[index].cast(program.dtype) for index in range(program.scalars)]


@contextmanager
def define_task(module: Module, name: str, signature: Signature) -> Iterator[Task]:
    with function(module, name, *[Pointer] * 5) as parameters:
        yield Task(signature, parameters)
