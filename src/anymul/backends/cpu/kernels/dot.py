"""GEMV and skinny GEMM as dot products: vectors run along K, and the larger operand is read in place."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from llvmlite.ir import Module

from anymul.backends.base import ceil_div, power_of_two, require, round_up
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import first_of, loop, when
from anymul.backends.cpu.codegen.gathering import TALLEST
from anymul.backends.cpu.codegen.ir import Index, Value, parts_of
from anymul.backends.cpu.codegen.layouts import SPECIALISED_ELEMENTS, StaticView, is_short, reading_cycles
from anymul.backends.cpu.codegen.matrices import Matrix
from anymul.backends.cpu.codegen.memory import CACHE_LINE, Variable
from anymul.backends.cpu.codegen.microkernel import MicroTile, horizontal_sums, repeated_part
from anymul.backends.cpu.codegen.primitives import EMULATED_PAIRS, Encoder, Primitive, fallback_order, native
from anymul.backends.cpu.codegen.quantized.matrix import (
    LONGEST_RUN,
    SHORTEST_RUN,
    QuantizedMatrix,
    decoding_cycles,
)
from anymul.backends.cpu.codegen.quantized.pairs import PairMatrix, quickest_order
from anymul.backends.cpu.codegen.tasks import BATCH, COLUMNS, DEPTH, ROWS, Signature, Task, define_task
from anymul.backends.cpu.kernels.base import (
    TASK_CYCLES,
    CpuConfig,
    CpuKernel,
    elements,
    grid,
    k_slices,
    lanes_for,
    less,
    rough_cycles,
    slice_length,
    splits_near,
)
from anymul.backends.cpu.machine import CORES, L1_BYTES, L2_BYTES, memory_cycles, overlapped
from anymul.backends.cpu.runtime.compiler import Code
from anymul.backends.cpu.runtime.jobs import Job, task_count, useful_threads
from anymul.backends.cpu.runtime.scheduler import WORKSPACE_BYTES
from anymul.backends.decomposition import oriented
from anymul.core.dtypes import FP8, bool_, float32, int32
from anymul.core.problem import Feature, Problem
from anymul.core.symbolic import deferred, maximum, minimum

_CHAIN = 32  # products that a lane sums before they join the total, and totals in a slice of K
_MOST_ROWS = 64
_LEAST_SHARE = 16  # columns that are worth a core
_PREFETCHED_BYTES = 6 << 10  # ahead in a quantised B, whose rows may be short
_TALL_TILES = (6, 4), (8, 3)  # each tile decodes a quantised B again
# Cycles, and bytes loaded in one by where the operands' reused part fits.
_L1_RATE, _L2_RATE, _L3_RATE = 41, 36, 24
_LEAST_STEP, _LOAD_SHARE, _CONVERTED_LOAD = 3, 0.9, 0.5
_FP8_LOAD = 4  # cycles to convert a vector, which each tile does again
_COPIED_ROW = 25
_TILE, _ONE_STEP_TILE, _SHUFFLE, _SCATTERED_STORE = 32, 8, 0.15, 1.2


@dataclass(frozen=True)
class DotConfig(CpuConfig):
    rows: int  # of the tile in registers
    columns: int  # at most; each is a stream from memory


class _Variant(NamedTuple):
    primitive: Primitive
    rows: int
    columns: int
    lanes: int
    is_whole: bool  # N is at least the tile's width
    one_step: bool  # a vector holds all of K


class Dot(CpuKernel[DotConfig]):
    name = "dot"
    features = CpuKernel.features | Feature.GATHER | Feature.QUANTIZED
    runtime_fields = ("split", "rows", "columns")
    samples = (
        *((m, n, 64) for m, n in itertools.product((1, 2, 512, 4, 3, 6), repeat=2)),
        (1, 1, 2**16),
        *((m, 512, 2**14) for m in (2, 4)),
        (4, 16, 512),
    )

    def defaults(self, problem: Problem) -> Iterator[DotConfig]:
        """Yield the tile with the most rows, and then the most columns, in each way to split K."""
        if (
            problem.k <= _CHAIN
            and Feature.GATHER in problem.features
            and problem.count < max(problem.m, problem.n)
        ):
            return iter(())  # the blocked kernel is faster on a gate
        configs = list(self.tunable(problem))
        if Feature.QUANTIZED in problem.features:
            return iter(configs)
        tile = max((config.rows, config.columns) for config in configs)
        return (config for config in configs if (config.rows, config.columns) == tile)

    def tunable(self, problem: Problem) -> Iterator[DotConfig]:
        transposed = problem.m > problem.n and Feature.QUANTIZED not in problem.features
        m, n = (problem.n, problem.m) if transposed else (problem.m, problem.n)
        require(m <= _MOST_ROWS, f"M or N must be at most {_MOST_ROWS}")
        b = problem.a.T if transposed else problem.b
        require(
            b.column_major or n <= 4 or abs(b.row_stride) <= abs(b.column_stride),
            "the larger operand must run along K",
        )
        problem = oriented(problem, transposed)
        longest = 2 * _CHAIN * _CHAIN * self._primitive(problem).lanes(self.isa)
        splits = splits_near(problem, [longest, longest // 4], shortest=1024)
        if Feature.GATHER in problem.features:  # a task tabulates all of its K
            splits = [x for x in splits if (x or problem.k) <= TALLEST] or [TALLEST]
        most_sums = self.isa.registers // 2 // parts_of(problem.dtype)
        widths = (1,) if n == 1 else (4,) if n <= 4 else (4, 8)
        tiles = [tile for tile in itertools.product((1, 2, 4), widths) if math.prod(tile) <= most_sums]
        if Feature.QUANTIZED in problem.features:  # each column keeps its group's scales in registers
            tiles = [(rows, min(4, most_sums // rows)) for rows in (1, 2, 4)]
            tiles += _TALL_TILES if self.isa.has("avx512f") else ()
            if n >= _LEAST_SHARE * CORES:  # a slice of a row would lie apart from its scales
                splits = [min(splits) and max(splits)]
        for (rows, columns), split in itertools.product(tiles, splits):
            if rows < 2 * m:
                yield DotConfig(rows, columns, transposed=transposed, split=split)

    def cost(self, problem: Problem, config: DotConfig) -> tuple[float, int]:
        primitive, rows, columns, lanes, _, one_step = self._variant(
            problem, config, self._primitive(problem)
        )
        a, b, copies = problem.a, problem.b, _copies_a(problem, config)
        per_step, sums = lanes * primitive.group, rows * parts_of(problem.dtype) * columns
        reused = (problem.m + columns) * (config.split or problem.k) * b.dtype.itemsize
        loaded = (rows * a.dtype.itemsize + columns * b.dtype.itemsize) * per_step
        rate = _L1_RATE if reused <= L1_BYTES else _L2_RATE if reused <= L2_BYTES // 2 else _L3_RATE
        bound = max(sums * primitive.cycles, loaded / rate, _LEAST_STEP)

        def step(count: int) -> float:
            left = 1 if copies else reading_cycles(self.isa, a, per_step, count)
            right = reading_cycles(self.isa, b.T, per_step, count)
            right += _CONVERTED_LOAD * (b.dtype is not primitive.element)
            decoding = columns * decoding_cycles(problem, primitive.element)
            decoding += _FP8_LOAD * (rows * (a.dtype in FP8) + columns * (b.dtype in FP8))
            return max(bound, _LOAD_SHARE * (rows * left + columns * right)) + decoding

        (whole, rest), slices = divmod(problem.k, per_step), k_slices(problem, config)
        summing = _SHUFFLE * rows * power_of_two(columns) * lanes.bit_length()
        summing += _ONE_STEP_TILE if one_step else _TILE
        storing = 0 if problem.c.row_major else _SCATTERED_STORE * rows * columns
        tile = (whole and whole * step(per_step)) + (rest and step(rest)) + slices * (summing + storing)
        tiles = problem.count * ceil_div(problem.n, columns)
        moving = memory_cycles(problem.nbytes, problem.nbytes)
        cycles = TASK_CYCLES + overlapped(tiles * ceil_div(problem.m, rows) * tile, moving)
        sharers = ceil_div(min(CORES, tiles), problem.count * slices)  # each reads the whole of A
        cycles += (sharers - 1) * memory_cycles(a.nbytes, problem.nbytes)
        return cycles + copies * sharers * problem.count * problem.m * (
            problem.k + _COPIED_ROW
        ), tiles * slices

    def attempts(self, problem: Problem, config: DotConfig) -> Sequence[Job]:
        first = self._primitive(problem)
        order = [first, EMULATED_PAIRS] if first.is_guarded else [first]
        return [self._job(problem, config, primitive) for primitive in order]

    def _job(self, problem: Problem, config: DotConfig, primitive: Primitive) -> Job:
        copies = _copies_a(problem, config)
        steps = ceil_div(problem.k, primitive.lanes(self.isa) * primitive.group) + _ONE_STEP_TILE
        cycles = rough_cycles(problem, primitive, problem.m * problem.n * steps)
        # Each task copies A or tabulates for itself, so then there is only one for each thread.
        prepares = copies or Feature.GATHER in problem.features
        tasks = deferred(useful_threads)(cycles) if prepares else task_count(cycles)
        products = problem.count * k_slices(problem, config)
        width = round_up(ceil_div(problem.n, ceil_div(tasks, products)), config.columns)
        if Feature.GATHER in problem.features:
            width = minimum(width, TALLEST)
        axes = grid(problem, config, problem.m, width, ceil_div(products, tasks))
        signature = Signature.along_k(problem)
        code = Code(self.isa, _generate, (signature, self._variant(problem, config, primitive), copies))
        # The hardware's prefetcher keeps up only where there is little else to do.
        prefetch = less(2, problem.m * parts_of(problem.dtype)) & less(L2_BYTES, problem.b.nbytes)
        ahead = maximum(config.columns, _PREFETCHED_BYTES // maximum(abs(problem.b.column_stride), 1))
        return Job(code, problem.views, axes, cycles, problem.epilogue, (prefetch, ahead))

    def _variant(self, problem: Problem, config: DotConfig, primitive: Primitive) -> _Variant:
        sizes = problem.n, problem.k, elements(problem)
        return _variant(primitive, primitive.lanes(self.isa), config.rows, config.columns, *sizes)

    def _primitive(self, problem: Problem) -> Primitive:
        """Return the first primitive to try. Where memory sets the speed, a guarded one gains nothing."""
        if Feature.QUANTIZED in problem.features:
            return fallback_order(self.isa, problem)[0]
        counted = replace(problem, dtype=int32) if problem.dtype is bool_ else problem  # bits need packing
        general = native(self.isa, problem.dtype)
        usable = (
            x for x in fallback_order(self.isa, counted) if not (x.is_guarded or x.offset or x.by_halves)
        )
        best = next(usable, general)
        is_tiny = best is not general and problem.k <= general.lanes(self.isa)
        return (
            general
            if is_tiny and elements(problem) >= SPECIALISED_ELEMENTS and problem.dtype.is_exact
            else best
        )


@deferred
def _variant(
    primitive: Primitive, lanes: int, rows: int, columns: int, n: int, k: int, size: int
) -> _Variant:
    """Specialise a large product to a tiny N or K. That drops only additions of zero, and changes no bit."""
    steps = -(-k // primitive.group)
    if rows == columns == 1 and primitive.group == 1 and steps > _CHAIN * lanes:
        lanes *= 2  # a lone sum would wait for itself
    if size < SPECIALISED_ELEMENTS or (n >= columns and steps > lanes):
        columns = 2 if (rows, n) == (1, 2) else columns  # half of the tile would be repeats
        return _Variant(primitive, rows, columns, lanes, n >= columns, False)
    if primitive.group == 1:
        lanes = lanes_for(k, lanes)
    return _Variant(primitive, rows, min(n, columns), lanes, True, steps <= lanes)


def _copies_a(problem: Problem, config: DotConfig) -> bool:
    """Return whether A is first copied, so that K runs along its rows, or to encode it for a quantised B."""
    a = problem.a
    if Feature.QUANTIZED in problem.features and not (a.row_major and a.dtype is float32):
        return problem.m * (slice_length(problem, config) + LONGEST_RUN) * float32.itemsize <= WORKSPACE_BYTES
    if a.row_major or (is_short(StaticView.of(a).column_stride) and problem.n <= 4 * config.columns):
        return False
    return problem.m * slice_length(problem, config) * a.dtype.itemsize <= WORKSPACE_BYTES


def _generate(module: Module, name: str, signature: Signature, variant: _Variant, copies: bool) -> None:
    rows, columns = variant.rows, variant.columns
    with define_task(module, name, signature) as task:
        m, n = map(task.extent, (ROWS, COLUMNS))
        task.decode_for(variant.primitive)
        if isinstance(task.b, PairMatrix):
            task.b = replace(task.b, order=quickest_order(task.b.encoding))
        # The tile of a narrow last task moves back into the task before, so the tables must start there.
        first = ir.minimum(n - columns, 0) if variant.is_whole else 0
        task.a = task.tabulated(task.a, ROWS, DEPTH)
        task.b, task.c = (
            task.tabulated(matrix, axis, None).T.tabulated(task.start(COLUMNS), first, n - first).T
            for matrix, axis in ((task.b, DEPTH), (task.c, ROWS))
        )
        with loop(task.extent(BATCH)) as batch:
            a, b = task.a.at(batch=batch), task.b.T.at(batch=batch)
            a = _copy_of_a(task, a, variant) if copies else a
            with loop(n, columns) as next_column, loop(m, rows) as row:
                # A tile that overhangs repeats the last row or column, but a whole one moves back instead.
                left = [a.at(ir.minimum(row + index, m - 1)) for index in range(rows)]
                column: Index = ir.minimum(next_column, n - columns) if variant.is_whole else 0
                if variant.is_whole:
                    right = list(itertools.accumulate([1] * (columns - 1), type(b).at, initial=b.at(column)))
                else:
                    right = [b.at(ir.minimum(index, n - 1)) for index in range(columns)]
                for index, sums in enumerate(_dot_products(task, variant, left, right, row, copies)):
                    with when(row + index < m):
                        task.store(sums, columns if variant.is_whole else n, row + index, column, batch)


def _copy_of_a(task: Task, a: Matrix, variant: _Variant) -> Matrix:
    """Copy A to the workspace with K along its rows, and return the copy."""
    k, lanes = task.extent(DEPTH), max(1, ir.target.get().vector_bytes // 2 // a.dtype.itemsize)
    copy, encode = Matrix(task.workspace.view(a.dtype), k), None
    if isinstance(task.b, QuantizedMatrix):  # whose decoding keeps the vector units busy
        lanes, element = variant.lanes * variant.primitive.group, variant.primitive.element
        encode = Encoder(variant.primitive, 0, task.dtype, a.dtype, lanes)
        # The odd cache line keeps the rows out of each other's sets.
        line = CACHE_LINE // element.itemsize
        copy = Matrix(task.workspace.view(element), (k + (line - 1)) & -line | line)
    with loop(task.extent(ROWS)) as row, loop(k, lanes) as start:
        values = a.at(row, start).read(lanes, k - start)
        if encode:
            copy.at(row, start).start.store(_in_order_of_b(task, encode(values)))
        else:
            copy.at(row, start).write(values, k - start)
    if encode:
        _check(task, variant, [encode])
    return copy


def _in_order_of_b(task: Task, values: Value) -> Value:
    return values.shuffle(task.b.order) if isinstance(task.b, PairMatrix) else values


def _check(task: Task, variant: _Variant, encoders: Sequence[Encoder]) -> None:
    for encode in encoders if variant.primitive.is_guarded else ():
        task.abandon_if(encode.misfit())


def _dot_products(
    task: Task, variant: _Variant, left: list[Matrix], right: list[Matrix], top: Value, copies: bool
) -> list[Value]:
    """Return, for each row of A, a vector of its dot products with the columns of B."""
    primitive, lanes, dtype = variant.primitive, variant.lanes, task.dtype.accumulator
    k, per_step = task.extent(DEPTH), lanes * primitive.group
    encoders = [
        Encoder(primitive, side, task.dtype, x.dtype, per_step) for side, x in enumerate((task.a, task.b))
    ]
    is_encoded = copies and isinstance(task.b, QuantizedMatrix)

    def read_a(row: Matrix, count: Value | None) -> Value:
        return (
            row.read(per_step) if is_encoded else _in_order_of_b(task, encoders[0](row.read(per_step, count)))
        )

    totals = [[Variable(ir.constant(0, dtype, lanes)) for _ in right] for _ in left]

    run = task.b.run_length(per_step)
    shortest = SHORTEST_RUN if isinstance(task.b, QuantizedMatrix) else run
    burst = task.b.burst_length(per_step) if isinstance(task.b, QuantizedMatrix) else per_step

    def step(
        tile: MicroTile, start: Index, count: Value | None, right: Sequence[Matrix] = right, run: int = run
    ) -> None:
        """Multiply a whole run, or with a `count` part of one vector."""
        rows, columns = ([each.at(0, start).run() for each in matrices] for matrices in (left, right))

        def multiply(offset: int, first: int, last: int) -> None:
            a = [read_a(each.at(0, offset), count).view(primitive.packed) for each in rows]
            b = (encoders[1](each.at(0, offset).read(per_step, count)) for each in columns[first:last])
            tile.step(partial(repeated_part, a), [each.view(primitive.packed) for each in b], first=first)

        if count is not None:
            return multiply(0, 0, len(right))
        width = 1 if burst > per_step else len(right)
        for begin, first, offset in itertools.product(
            range(0, run, burst), range(0, len(right), width), range(0, burst, per_step)
        ):
            multiply(begin + offset, first, first + width)

    def keep(tile: MicroTile) -> None:
        for row, sums in zip(totals, tile.sums(), strict=True):
            for total, value in zip(row, sums, strict=True):
                total.value = task.add(total.value, value.cast(dtype))

    if variant.one_step:
        tile = MicroTile(primitive, len(left), len(right), lanes)
        step(tile, 0, k)
        _check(task, variant, encoders[is_encoded:])
        return [horizontal_sums(row, task.add) for row in tile.sums()]

    def chain(tile: MicroTile, begin: Value, prefetched: list[Matrix]) -> None:
        end = ir.minimum(begin + _CHAIN * per_step, whole)
        widened = [column.with_fields_widened(begin, end, _CHAIN * per_step) for column in decoded]
        with loop(end & -run, run, start=begin) as start:
            for column in prefetched:
                column.at(ahead, start).prefetch(run, level=2)
            step(tile, start, None, widened or right)
        if shortest < run:
            with when((end & shortest).differs(0)):
                step(tile, end - shortest, None, widened, shortest)

    # Only the first tile of rows prefetches the next columns, since their addresses crowd the registers.
    whole, prefetches = k & -shortest, task.constants[0].differs(0) & top.equals(0)
    decoded = [column for column in right if isinstance(column, QuantizedMatrix)]
    ahead = task.constants[1] if decoded else len(right)
    for column in decoded:
        column.at(ahead).prefetch_scales()
    with loop(whole, _CHAIN * per_step) as begin:
        task.leave_if_stopped()
        tile = MicroTile(primitive, len(left), len(right), lanes)
        if decoded:  # its rows are too short for the hardware's prefetcher
            chain(tile, begin, right)
        else:
            first_of([(prefetches, partial(chain, tile, begin, right))], partial(chain, tile, begin, []))
        keep(tile)
    with when(whole < k):
        tile = MicroTile(primitive, len(left), len(right), lanes)
        with loop(k, per_step, start=whole) if decoded else nullcontext(whole) as start:
            step(tile, start, k - start)
        keep(tile)
    _check(task, variant, encoders[is_encoded:])
    return _sums_by_row(task, [[total.value for total in row] for row in totals])


def _sums_by_row(task: Task, tile: list[list[Value]]) -> list[Value]:
    """Return the sums of each vector's lanes. Those of all the rows share their shuffles."""
    sums, width = horizontal_sums([*itertools.chain(*tile)], task.add), len(tile[0])
    lanes = [lane % width for lane in range(power_of_two(width))]
    return [sums.shuffle(row * width + lane for lane in lanes) for row in range(len(tile))]
