"""A tiny matrix applied to a few axes of a large tensor, as a quantum gate is to a state.

The code is specialised to M and K, and to where those axes lie among a vector's lanes. Memory is always moved
in whole vectors, and shuffles sort their elements into rows:

    in memory   | k0 k1 k0 k1 | k0 k1 k0 k1 |      rows   k0 k0 k0 k0
                  n0 n0 n1 n1   n2 n2 n3 n3               k1 k1 k1 k1
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from llvmlite.ir import Module

from anymul.backends.base import ceil_div, power_of_two, require, round_up
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import either, loop
from anymul.backends.cpu.codegen.conversions import convert, convert_operand
from anymul.backends.cpu.codegen.gathering import TALLEST, lane_pattern
from anymul.backends.cpu.codegen.ir import Value
from anymul.backends.cpu.codegen.layouts import SPECIALISED_ELEMENTS
from anymul.backends.cpu.codegen.matrices import Matrix
from anymul.backends.cpu.codegen.memory import CACHE_LINE, STREAMED_BYTES, fence_streams
from anymul.backends.cpu.codegen.microkernel import MicroTile
from anymul.backends.cpu.codegen.primitives import Primitive, native
from anymul.backends.cpu.codegen.tasks import COLUMNS, DEPTH, ROWS, Signature, define_task
from anymul.backends.cpu.kernels.base import TASK_CYCLES, CpuConfig, CpuKernel, elements, grid, rough_cycles
from anymul.backends.cpu.machine import L3_BYTES, memory_cycles
from anymul.backends.cpu.runtime.compiler import Code
from anymul.backends.cpu.runtime.jobs import Job, task_count
from anymul.backends.decomposition import oriented
from anymul.core.problem import Feature, Problem, TensorView, View
from anymul.core.symbolic import minimum

_LARGEST = 8  # of M and K
_LEAST_COLUMNS = 1024
_LEAST_ELEMENTS = 2 * SPECIALISED_ELEMENTS  # of a plain product, for which other kernels need no compile
_ACCUMULATORS = 8  # at a time
_VECTOR, _TABLES = 2.0, 600  # cycles: to find and move one vector; for a task to start
_IN_ORDER_SHARE = 0.8  # of memory's usual time


@dataclass(frozen=True)
class GateConfig(CpuConfig):
    """The code follows from the problem, and no field changes a bit."""


class _Group(NamedTuple):
    """Rows of B or C that share their vectors in memory."""

    rows: tuple[int, ...]
    offsets: tuple[tuple[int, ...], ...]  # of each row's lanes, from the first row's first

    def in_memory(self) -> list[int]:
        return sorted(itertools.chain(*self.offsets))


class _Variant(NamedTuple):
    primitive: Primitive
    m: int
    k: int
    b: tuple[_Group, ...]
    c: tuple[_Group, ...]
    streams: bool  # C is too large for the caches, and its stores bypass them


class Gate(CpuKernel[GateConfig]):
    name = "gate"
    features = Feature.GATHER

    def specialisations(self, problem: Problem) -> Iterator[GateConfig]:
        if Feature.GATHER in problem.features or elements(problem) >= _LEAST_ELEMENTS:
            yield from self.tunable(problem)

    def tunable(self, problem: Problem) -> Iterator[GateConfig]:
        """Yield a config for a class whose members may be gates. Only `accepts` knows their axes."""
        turned = oriented(problem, transposed := problem.m > problem.n)
        is_gate = 1 < turned.m <= _LARGEST and 1 < turned.k <= _LARGEST and turned.n >= _LEAST_COLUMNS
        runs_across = turned.b.row_major and turned.c.row_major
        needs_few_shuffles = runs_across or max(turned.m, turned.k) <= _LARGEST // 2
        if is_gate and (needs_few_shuffles or Feature.GATHER in problem.features):
            yield GateConfig(transposed=transposed)

    def candidates(self, problem: Problem) -> Iterable[GateConfig]:
        configs = [config for config in self.tunable(problem) if self.accepts(problem, config)]
        require(configs, f"K and one side must be 2 to {_LARGEST}, and the other many whole vectors")
        return configs

    def accepts(self, problem: Problem, config: GateConfig) -> bool:
        variant = self._variant(_as_tensors(oriented(problem, config.transposed)))
        return bool(variant.b and variant.c)

    def cost(self, problem: Problem, config: GateConfig) -> tuple[float, int]:
        primitive = native(self.isa, problem.dtype)
        vector = (
            problem.m * problem.k * primitive.parts * primitive.cycles + (problem.m + problem.k) * _VECTOR
        )
        matrix = TASK_CYCLES + _TABLES + problem.n / primitive.lanes(self.isa) * vector
        moving = _IN_ORDER_SHARE * memory_cycles(problem.nbytes, problem.nbytes)
        return max(problem.count * matrix, moving), problem.count * problem.n

    def attempts(self, problem: Problem, config: GateConfig) -> Sequence[Job]:
        problem = _as_tensors(problem)
        variant = self._variant(problem)
        lanes = variant.primitive.lanes(self.isa)
        cycles = rough_cycles(problem, variant.primitive, problem.m * problem.k * problem.n // lanes)
        width = round_up(ceil_div(problem.n, ceil_div(task_count(cycles), problem.count)), lanes)
        axes = grid(problem, config, problem.m, minimum(width, TALLEST))
        code = Code(self.isa, _generate, (Signature.of(problem).with_patterns(problem, lanes), variant))
        return [Job(code, problem.views, axes, cycles)]

    def _variant(self, problem: Problem) -> _Variant:
        primitive = native(self.isa, problem.dtype)
        lanes = primitive.lanes(self.isa)
        b, c = (_groups(view, lanes) for view in (problem.b, problem.c))
        # Non-temporal stores that take turns among parts of cache lines are several times slower on Zen 3.
        is_whole = lanes * problem.c.dtype.itemsize % CACHE_LINE == 0 and not problem.c.conjugate
        streams = self.isa.is_x86 and is_whole and bool(problem.c.nbytes > L3_BYTES)
        return _Variant(primitive, int(problem.m), int(problem.k), b, c, streams)


def _as_tensors(problem: Problem) -> Problem:
    """Return the problem with every view a `TensorView`, so that one binary serves whatever axes merge."""

    def tensor(view: View) -> View:
        if isinstance(view, TensorView):
            return view
        return TensorView(view.dtype, view.shape, view.strides, view.aligned, view.conjugate)

    return problem.with_views(tensor(problem.a), tensor(problem.b), tensor)


def _groups(view: View, lanes: int) -> tuple[_Group, ...]:
    """Return the rows in groups that each fill whole vectors of memory, or () if they do not."""
    assert isinstance(view, TensorView)
    if not (pattern := lane_pattern(view, lanes)):
        return ()
    # An axis that lies among the lanes gives a row's offset. The others give its group.
    places: list[tuple[int, int]] = [(0, 0)]
    for length, stride in view.sides[0]:
        near, length = int(stride) if 0 < stride < max(pattern) else 0, int(length)
        steps = [(0, index * near) if near else (index, 0) for index in range(length)]
        places = [(group * length + far, offset + step) for group, offset in places for far, step in steps]
    groups = []
    for group in sorted({group for group, _ in places}):
        rows = tuple(row for row, place in enumerate(places) if place[0] == group)
        groups.append(_Group(rows, tuple(tuple(places[row][1] + x for x in pattern) for row in rows)))
    memory = groups[0].in_memory()
    is_whole = all(x == memory[index - index % lanes] + index % lanes for index, x in enumerate(memory))
    return tuple(groups) if is_whole else ()


def _generate(module: Module, name: str, signature: Signature, variant: _Variant) -> None:
    primitive, m, k = variant[:3]
    lanes, height = primitive.lanes(ir.target.get()), _ACCUMULATORS // primitive.parts
    with define_task(module, name, signature) as task:
        a, b = task.tabulated(task.a, ROWS, DEPTH), task.tabulated(task.b, DEPTH, COLUMNS)
        c = task.tabulated(task.c, ROWS, COLUMNS)
        gate = {
            (row, step, part): convert_operand(
                a.at(row, step).part(part), task.dtype.real, primitive.packed.real
            )
            for row, step, part in itertools.product(range(m), range(k), range(primitive.parts))
        }

        def entry(top: int, step: int, row: int, part: int) -> Value:
            return gate[top + row, step, part]

        sources, targets = ([x.at(group.rows[0]) for group in y] for x, y in ((b, variant.b), (c, variant.c)))
        with loop(task.extent(COLUMNS), lanes) as column:
            right: dict[int, Value] = {}
            for group, source in zip(variant.b, sources, strict=True):
                right |= _read(group, source, column)
            sums: list[Value] = []
            for top in range(0, m, height):
                tile = MicroTile(primitive, min(height, m - top), 1, lanes)
                for step in range(k):
                    vector = convert_operand(right[step], task.dtype, primitive.packed)
                    tile.step(partial(entry, top, step), [vector])
                sums += (convert(total, c.dtype) for (total,) in tile.sums())
            for group, target in zip(variant.c, targets, strict=True):
                _write(group, target, column, [sums[row] for row in group.rows], variant.streams)
        if variant.streams:
            fence_streams()


def _vectors(group: _Group, first: Matrix, column: Value, prefetch: bool = True) -> list[Matrix]:
    """Return where a group's vectors lie in memory, and `prefetch` those of a later column."""
    starts, later = group.in_memory()[:: len(group.offsets[0])], first.at(0, column + first.lookahead).start
    for offset in starts if prefetch else ():
        (later + offset).prefetch()
    start = first.at(0, column).start
    return [Matrix(start + offset, 0, conjugate=first.conjugate) for offset in starts]


def _joined(vectors: list[Value]) -> Value:
    return ir.concatenate(vectors + vectors[:1] * (power_of_two(len(vectors)) - len(vectors)))


def _read(group: _Group, first: Matrix, column: Value) -> dict[int, Value]:
    """Return a vector of each of the group's rows."""
    memory, lanes = group.in_memory(), len(group.offsets[0])
    values = _joined([place.read(lanes) for place in _vectors(group, first, column)])
    return {
        row: values.shuffle(map(memory.index, x)) for row, x in zip(group.rows, group.offsets, strict=True)
    }


def _write(group: _Group, first: Matrix, column: Value, rows: list[Value], streams: bool) -> None:
    order, lanes = [*itertools.chain(*group.offsets)], rows[0].lanes
    values, memory = _joined(rows), group.in_memory()
    for index, place in enumerate(_vectors(group, first, column, prefetch=not streams)):
        vector = values.shuffle(map(order.index, memory[index * lanes :][:lanes]))
        if not streams:
            place.write(vector, lanes)
            continue
        with either((place.start.address & (STREAMED_BYTES - 1)).equals(0)) as (aligned, unaligned):
            with aligned:
                place.start.store_streaming(vector)
            with unaligned:
                place.write(vector, lanes)
