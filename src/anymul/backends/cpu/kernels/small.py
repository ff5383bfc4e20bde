"""Batched GEMM of small matrices of any shape, with few binaries. `tiny` is its twin for one shape.

A task takes a few matrices at a time, which stay in the L1 cache, and runs each tile through all of them:

    group of matrices   convert A and B, or transpose B, into the workspace if need be
      rows, columns     the tile's masks and offsets are worked out once
        matrix
          k             the microkernel, with one chain
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

from llvmlite.ir import Module

from anymul.backends.base import ceil_div, require
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import first_of, loop, when
from anymul.backends.cpu.codegen.conversions import convert_operand
from anymul.backends.cpu.codegen.ir import Index, Value
from anymul.backends.cpu.codegen.layouts import StaticView, writing_cycles
from anymul.backends.cpu.codegen.matrices import Matrix
from anymul.backends.cpu.codegen.memory import Pointer
from anymul.backends.cpu.codegen.microkernel import MicroTile
from anymul.backends.cpu.codegen.packing import transpose
from anymul.backends.cpu.codegen.primitives import Primitive, native
from anymul.backends.cpu.codegen.tasks import BATCH, COLUMNS, DEPTH, ROWS, Signature, Task, define_task
from anymul.backends.cpu.isa import InstructionSet
from anymul.backends.cpu.kernels.base import TASK_CYCLES, CpuConfig, CpuKernel, grid, rough_cycles
from anymul.backends.cpu.machine import L1_BYTES, memory_cycles, overlapped
from anymul.backends.cpu.runtime.compiler import Code
from anymul.backends.cpu.runtime.jobs import Job, task_count
from anymul.backends.cpu.runtime.scheduler import WORKSPACE_BYTES
from anymul.core.dtypes import DType
from anymul.core.problem import Problem
from anymul.core.symbolic import deferred, maximum, minimum

_DEEPEST, _WIDEST = 64, 32  # K is one chain, and B stays in the L1 cache
_TALLEST, _LARGEST_GROUP = 256, 64  # of a task, and of a group: their copies fit the workspace
_TILE_ROWS = (2, 3, 4, 5, 6)
_LEAST_MASKED_BYTES = 16  # the shortest vector that has a masked load
_ACCUMULATORS = 12  # of the 16 registers that every processor has
# Cycles.
_LEAST_STEP = 2.5  # a k-step waits for the one before, less what the next matrix hides of that
_TILE, _PARTIAL_STORE = 15, 0.5  # for each matrix; for each row of less than a vector
_COPIED_VECTOR, _SQUARE, _TRANSPOSED_VECTOR, _GATHERED_ELEMENT = 1.5, 5, 2.5, 1.5


@dataclass(frozen=True)
class SmallConfig(CpuConfig):
    """The tile follows from M and N, and changes no bit."""


class _Variant(NamedTuple):
    primitive: Primitive
    rows: int
    lanes: int
    vectors: int  # one is masked to N; more lie inside N, and overlap where they must


class Small(CpuKernel[SmallConfig]):
    name = "small"
    samples = tuple((m, n, 8) for n in (32, 24, 16, 12, 8, 6, 4, 2, 1) for m in range(6, 0, -1))

    def defaults(self, problem: Problem) -> Iterator[SmallConfig]:
        require(problem.k <= _DEEPEST, f"K must be at most {_DEEPEST}")
        require(problem.n <= _WIDEST, f"N must be at most {_WIDEST}")
        yield SmallConfig()

    def cost(self, problem: Problem, config: SmallConfig) -> tuple[float, int]:
        m, n, k, (a, b, c, *_) = problem.m, problem.n, problem.k, problem.views
        primitive, rows, lanes, vectors = _variant(self.isa, problem.dtype, m, n)
        step = max(
            rows * primitive.parts * vectors * primitive.cycles,
            (rows * primitive.parts + vectors) / 2,
            _LEAST_STEP,
        )
        storing = vectors * writing_cycles(self.isa, c, lanes) + _PARTIAL_STORE * (
            n < lanes and not self.isa.masks_stores
        )
        tiles = ceil_div(m, rows) * ceil_div(n, lanes * vectors)
        matrix = tiles * (_TILE + k * step + rows * storing)
        converted = m * k * (a.dtype is not primitive.packed) + k * n * (b.dtype is not primitive.packed)
        matrix += converted * _COPIED_VECTOR / primitive.lanes(self.isa)
        if not b.row_major:
            matrix += ceil_div(n, lanes) * ceil_div(k, lanes) * (_SQUARE + lanes * _TRANSPOSED_VECTOR)
            matrix += _GATHERED_ELEMENT * n * k * (not b.column_major)
        computing = problem.count * matrix + TASK_CYCLES * problem.count // (1, *problem.batch)[-1]
        return overlapped(computing, memory_cycles(problem.nbytes, problem.nbytes)), problem.count * ceil_div(
            m, rows
        )

    def attempts(self, problem: Problem, config: SmallConfig) -> Sequence[Job]:
        primitive, m, n, k = native(self.isa, problem.dtype), problem.m, problem.n, problem.k
        cycles = rough_cycles(problem, primitive, m * ceil_div(n, primitive.lanes(self.isa)) * (k + 2))
        tasks = task_count(cycles)
        height = minimum(ceil_div(m, ceil_div(tasks, problem.count)), _TALLEST)
        matrix_bytes = (height * (k + n) + k * n) * primitive.packed.itemsize
        group = minimum(maximum(L1_BYTES // 2 // matrix_bytes, 1), _LARGEST_GROUP)
        signature = Signature.of(problem, StaticView.contiguity)
        if problem.a.dtype is primitive.packed:
            signature = signature.with_any_strides_of_a()
        variant = deferred(_variant)(self.isa, problem.dtype, m, n)
        axes = grid(problem, config, height, n, ceil_div(problem.count, tasks))
        code = Code(self.isa, _generate, (signature, variant))
        return [Job(code, problem.views, axes, cycles, problem.epilogue, (group,))]


def _variant(isa: InstructionSet, dtype: DType, m: int, n: int) -> _Variant:
    primitive = native(isa, dtype)
    lanes = primitive.lanes(isa)
    rows, vectors = _tile(min(m, _TALLEST), -(-n // lanes), primitive.parts)
    return _Variant(primitive, rows, lanes // 2 if 2 * n <= lanes else lanes, vectors)


@cache
def _tile(m: int, vectors: int, parts: int) -> tuple[int, int]:
    """Return the rows and vectors of the tile that covers a matrix with the fewest loads and products."""
    widths = (1,) if vectors == 1 else (2, 3)
    tiles = [(x // parts, y) for x in _TILE_ROWS for y in widths if x % parts == 0 and x * y <= _ACCUMULATORS]

    def work(tile: tuple[int, int]) -> int:
        rows, width = tile
        return ceil_div(m, rows) * ceil_div(vectors, width) * (rows * parts + 1) * (width + 1)

    return min(tiles, key=work)


def _generate(module: Module, name: str, signature: Signature, variant: _Variant) -> None:
    primitive, rows, lanes, vectors = variant
    with define_task(module, name, signature) as task:
        m, n, k, batch = map(task.extent, (ROWS, COLUMNS, DEPTH, BATCH))
        group = task.constants[0]
        with loop(batch, group) as first:
            count = ir.minimum(batch - first, group)
            a, b = _operands(task, variant, first, count)
            # A copy may be read past the end of a row, since those lanes are never stored.
            read = b.reader(lanes, n if vectors == 1 and _is_read_in_place(task.b, variant) else None)
            with loop(m, rows) as top, loop(n, vectors * lanes) as left:
                tile_rows = [ir.minimum(top + i, m - 1) for i in range(rows)]  # the last may repeat
                columns = [
                    ir.minimum(left + i * lanes, n - lanes) if vectors > 1 else 0 for i in range(vectors)
                ]
                a_rows, b_columns = [a.at(row) for row in tile_rows], [b.at(0, x) for x in columns]
                c_rows = [task.at(row, 0, first) for row in tile_rows]
                with loop(count) as matrix:
                    tile = MicroTile(primitive, rows, vectors, lanes)
                    with loop(k) as step:
                        right = [read(column.at(step, 0, matrix)) for column in b_columns]
                        tile.step(lambda row, part: a_rows[row].at(0, step, matrix).part(part), right)
                    _store(variant, tile.sums(), c_rows, columns, n, matrix)


def _store(
    variant: _Variant,
    sums: list[list[Value]],
    rows: list[Task],
    columns: Sequence[Index],
    n: Value,
    matrix: Value,
) -> None:
    def store(count: Index) -> None:
        for row, vectors in zip(rows, sums, strict=True):
            for column, vector in zip(columns, vectors, strict=True):
                row.store(vector, count, 0, column, matrix)

    lanes, isa = variant.lanes, ir.target.get()
    if variant.vectors > 1:
        store(lanes)
    elif isa.masks_stores or not rows[0].c.row_major:
        store(n)
    else:  # one branch for the whole tile, to plain stores for each N that the variant serves
        least = 1 if lanes < variant.primitive.lanes(isa) else lanes // 2 + 1
        first_of([(n.equals(x), partial(store, x)) for x in range(least, lanes)], partial(store, lanes))


def _is_read_in_place(b: Matrix, variant: _Variant) -> bool:
    stays_inside = variant.vectors > 1 or ir.target.get().masks(b.dtype.itemsize)
    return b.row_major and b.dtype is variant.primitive.packed and stays_inside


def _operands(task: Task, variant: _Variant, first: Value, count: Value) -> tuple[Matrix, Matrix]:
    """Return a group's A and row-major B in the multiplier's type, copied to the workspace if need be."""
    m, n, k = map(task.extent, (ROWS, COLUMNS, DEPTH))
    a, b, packed = task.a.at(batch=first), task.b.at(batch=first), variant.primitive.packed
    region = WORKSPACE_BYTES // 4 // packed.itemsize
    for_a, for_b, for_transpose = (task.workspace.view(packed) + i * region for i in range(3))
    if a.dtype is not packed:
        a = (
            _copied(task, for_a, a.T, (count, k, m)).T
            if a.T.row_major
            else _copied(task, for_a, a, (count, m, k))
        )
    if b.row_major:
        return a, b if _is_read_in_place(b, variant) else _copied(task, for_b, b, (count, k, n))
    columns = b.T if b.dtype is packed else _copied(task, for_b, b.T, (count, n, k))
    return a, _transposed(for_transpose, columns, (count, n, k), variant.lanes)


def _copied(task: Task, start: Pointer, source: Matrix, shape: Sequence[Value]) -> Matrix:
    """Convert a few matrices to `start`, and return the copy."""
    (count, rows, columns), lanes = shape, ir.target.get().vector_bytes // start.dtype.itemsize
    copy = Matrix(start, columns, 1, rows * columns)
    if source.row_major:  # matrices without gaps are converted as one long row
        is_dense = columns.equals(source.row_stride) & (rows * columns).equals(source.batch_stride)
        columns = ir.select(is_dense, count * rows * columns, columns)
        count, rows = ir.select(is_dense, 1, count), ir.select(is_dense, 1, rows)
    whole = columns & -lanes
    with loop(count) as matrix, loop(rows) as row:
        given, target = source.at(row, 0, matrix), copy.at(row, 0, matrix).start

        def move(column: Value, length: Value | None) -> None:
            values = given.at(0, column).read(lanes, length)
            (target + column).store(convert_operand(values, task.dtype, start.dtype))

        with loop(whole, lanes) as column:
            move(column, None)
        with when(whole < columns):
            move(whole, columns - whole)
    return copy


def _transposed(start: Pointer, source: Matrix, shape: Sequence[Value], lanes: int) -> Matrix:
    """Transpose a few matrices to `start`, in whole squares, and return the copy."""
    count, rows, columns = shape
    stride = (rows + (lanes - 1)) & -lanes
    copy = Matrix(start, stride, 1, ((columns + (lanes - 1)) & -lanes) * stride)
    with loop(columns, lanes) as column, loop(rows, lanes) as top:
        square = [source.at(ir.minimum(top + i, rows - 1), column) for i in range(lanes)]
        target, left = copy.at(column, top), columns - column

        def move(width: int) -> None:
            read = source.reader(width, left)
            with loop(count) as matrix:
                values = [read(row.at(batch=matrix)) for row in square]
                for i, vector in enumerate(transpose(values)):
                    target.at(i, 0, matrix).start.store(vector)

        narrower = [x for x in (lanes // 4, lanes // 2) if x * start.dtype.itemsize >= _LEAST_MASKED_BYTES]
        first_of([(left <= x, partial(move, x)) for x in narrower], partial(move, lanes))
    return copy
