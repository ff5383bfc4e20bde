"""The jobs of a search. Each is a function of a `Kind`, a variant, and numbers that may be symbolic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from anymul.backends.base import Launch, ceil_div, round_up
from anymul.backends.cpu.codegen.amx.primitives import AmxPrimitive
from anymul.backends.cpu.codegen.layouts import StaticView
from anymul.backends.cpu.codegen.tasks import Signature
from anymul.backends.cpu.isa import InstructionSet
from anymul.backends.cpu.kernels.blocked.amx import configs as amx
from anymul.backends.cpu.kernels.blocked.blocking import BlockedConfig, Blocking
from anymul.backends.cpu.kernels.blocked.kernel import default_tile
from anymul.backends.cpu.kernels.refinement import assignment, elements, points, quantization, selection
from anymul.backends.cpu.kernels.refinement.screens import Screen
from anymul.backends.cpu.kernels.refinement.selection import FIRST_COLUMN
from anymul.backends.cpu.kernels.refinement.strip import GROUP, WIDEST
from anymul.backends.cpu.machine import L2_BYTES
from anymul.backends.cpu.runtime.compiler import Code
from anymul.backends.cpu.runtime.jobs import Axis, Job, task_count
from anymul.backends.refinement import Formula, index_type
from anymul.core.dtypes import DType, float32, int32
from anymul.core.epilogue.program import Program
from anymul.core.problem import Problem, View
from anymul.core.semirings import Semiring
from anymul.core.symbolic import Traced, maximum, minimum

BLOCK_BYTES = min(L2_BYTES // 2, 1 << 20)  # of packed B
_DEEPEST_BYTES = 4096  # of a column in one block of K
_CHAIN = 256  # of a float sum. The thresholds allow for any order
_UNSCREENED_ROWS = 64  # of a task, which stay in the cache while y passes


class Kind(NamedTuple):
    """The searches that differ only in their numbers."""

    isa: InstructionSet
    metric: Semiring
    x: DType
    y: DType
    formula: Formula
    threshold: Program

    @property
    def dtype(self) -> DType:
        return self.formula.result.dtype


class Panel(NamedTuple):
    """The numbers of a job on some rows of x and y."""

    m: int
    n: int
    d: int
    k: int
    x_row: int  # strides
    x_column: int
    y_row: int
    y_column: int
    height: int  # of a task
    width: int  # of a slice
    slices: int
    most_doubts: int
    may_abandon: int


Planner = Callable[[Kind, Any, Sequence[int]], Job]


@cache
def planners(kind: Kind) -> Callable[[Planner, Any], Traced[Launch]]:
    """Return a function from one of the planners below, and its variant, to the traced maker of launches."""
    return cache(lambda plan, variant: Traced(partial(_launcher, plan, kind, variant)))


def _launcher(plan: Planner, kind: Kind, variant: Any, numbers: Sequence[int]) -> Launch:
    return plan(kind, variant, numbers).launcher()


def _signature(dtype: DType, views: Sequence[View], **fields: Any) -> Signature:
    return Signature(dtype, tuple(map(StaticView.of, views)), **fields)


def _integers(screen: Screen, count: int, d: int) -> View:
    assert screen.integers
    return View(screen.integers, (count, d), (round_up(d, quantization.WIDTH), 1))


def _statistics(count: int) -> View:
    padded = round_up(count, quantization.PADDING)
    return View(float32, (len(quantization.STATISTICS), padded), (padded, 1))


def centre(kind: Kind, _: None, numbers: Sequence[int]) -> Job:
    """Return the job that finds the centre of a sample of y."""
    count, d, *strides = numbers
    views = (*[View(kind.y, (count, d), tuple(strides))] * 2, View(kind.dtype, (1, d), (0, 1)))
    code = Code(kind.isa, quantization.generate_centre, (_signature(kind.dtype, views), kind.metric))
    return Job(code, views, [Axis(count, count, (0, 0, 0))], count * elements.cycles(d), constants=(d,))


def quantize(kind: Kind, variant: tuple[Screen, DType], numbers: Sequence[int]) -> Job:
    """Return the job that rounds a panel of points to a screen's integers, and takes their statistics."""
    (screen, dtype), (count, d, *strides, largest) = variant, numbers
    integers, cycles = _integers(screen, count, d), 3 * count * elements.cycles(d)
    given = View(dtype, (count, d), tuple(strides)), View(kind.dtype, (1, d), (0, 1))
    views = (*given, integers, _statistics(count))
    rounding = quantization.Rounding(kind.metric, screen.primitive.narrow_sums is not None)
    code = Code(kind.isa, quantization.generate, (_signature(kind.dtype, views), rounding))
    height = round_up(ceil_div(count, task_count(cycles / 4)), quantization.PADDING)
    axis = Axis.along(count, height, (strides[0], 0, integers.row_stride, 1))
    return Job(code, views, [axis], cycles, constants=(d, largest))


class _Array(NamedTuple):
    """An array of a job, and how far it moves for a row of x, and for a slice of y."""

    view: View
    by_row: int
    by_slice: int


def _of_points(kind: Kind, panel: Panel, is_quantized: bool) -> list[_Array]:
    """Return C and the extras, as `Points` has them."""
    m, n, d = panel[:3]

    def for_each_slice(dtype: DType, length: int) -> _Array:
        return _Array(View(dtype, (panel.slices, m, length), (m * length, length, 1)), length, m * length)

    heaps = for_each_slice(index_type(kind.dtype), panel.k)
    x = _Array(View(kind.x, (m, d), (panel.x_row, panel.x_column)), panel.x_row, 0)
    y = _Array(View(kind.y, (n, d), (panel.y_row, panel.y_column)), 0, panel.width * panel.y_row)
    if not is_quantized:
        return [heaps, heaps, x, y]
    doubts = for_each_slice(int32, points.doubts_words(panel.most_doubts))
    return [heaps, heaps, x, y, doubts, _Array(_statistics(m), 1, 0), _Array(_statistics(n), 0, panel.width)]


def _grid(arrays: Sequence[_Array], panel: Panel, height: int, width: int) -> list[Axis]:
    return [
        Axis.along(panel.m, height, [each.by_row for each in arrays]),
        Axis(panel.n, width, tuple(each.by_slice for each in arrays)),
        Axis(panel.d, panel.d, (0,) * len(arrays)),
    ]


def search(kind: Kind, screen: Screen | None, numbers: Sequence[int]) -> Job:
    """Return the job that offers a panel of y to the heaps: through a screen, or else every pair."""
    panel = Panel(*numbers)
    (m, n, d, k), rest = panel[:4], _of_points(kind, panel, bool(screen and screen.integers))
    a, b = (
        (_integers(screen, x, d) for x in (m, n))
        if screen and screen.integers
        else (rest[2].view, rest[3].view)
    )
    arrays = [_Array(a, a.row_stride, 0), _Array(b.T, 0, panel.width * b.row_stride), *rest]
    if screen and screen.transposed:
        a, b = b, a
        arrays[:2] = rest[3], rest[2]._replace(view=b.T)
    views = tuple(each.view for each in arrays)
    if screen is None:
        signature = _signature(kind.dtype, views, epilogue=FIRST_COLUMN)
        code = Code(kind.isa, selection.generate_unscreened, (signature, kind.formula))
        axes = _grid(arrays, panel, minimum(panel.height, _UNSCREENED_ROWS), panel.width)
        return Job(code, views, axes, m * n * elements.cycles(d), FIRST_COLUMN, (k,))

    blocking, primitive = _blocking(kind.isa, screen, a, b), screen.primitive
    nc = minimum(maximum(blocking.nc // GROUP, 1) * GROUP, WIDEST)
    nest = blocking.constants()._replace(tiles_prefetch=False, steps_prefetch=False, fetches_b=False)
    constants = (*nest, k, nc, panel.may_abandon, panel.most_doubts)  # as `selection.Constants`
    signature = _signature(screen.dtype, views, epilogue=FIRST_COLUMN, semiring=primitive.semiring)
    variant = selection.Variant(kind.metric, kind.formula, kind.threshold, screen, blocking.variant())
    cycles = m * n * (0.3 + blocking.steps * primitive.cycles / blocking.lanes)
    cycles += (4 * m * k + n) * elements.cycles(d)
    axes = _grid(
        arrays, panel, round_up(panel.height, blocking.nr if screen.transposed else blocking.mr), panel.width
    )
    code = Code(kind.isa, (assignment if screen.transposed else selection).generate, (signature, variant))
    return Job(code, views, axes, cycles, FIRST_COLUMN, constants)


def _blocking(isa: InstructionSet, screen: Screen, a: View, b: View) -> Blocking:
    primitive = screen.primitive
    tile = amx.TILE if isinstance(primitive, AmxPrimitive) else default_tile(isa, primitive)
    is_plain = primitive.reads_in_place and primitive.packed is a.dtype
    depth, pack_left = _DEEPEST_BYTES // primitive.packed.itemsize, not (is_plain and a.row_major)
    config = BlockedConfig(primitive.name, *tile, depth, _CHAIN, BLOCK_BYTES >> 10, pack_left, True)
    sums = View(screen.dtype, (a.rows, b.rows), (0, 1))
    return Blocking(isa, Problem(a, b.T, sums, screen.dtype), config, primitive)


def finish(kind: Kind, is_quantized: bool, numbers: Sequence[int]) -> Job:
    """Return the job that merges each row's slices, settles its doubts, and sorts it."""
    panel = Panel(*numbers)
    rest = _of_points(kind, panel, is_quantized)
    arrays = [*rest[:2], *rest]
    views = tuple(each.view for each in arrays)
    code = Code(kind.isa, points.generate_finish, (_signature(kind.dtype, views), kind.metric, kind.formula))
    each = 30 + 10 * panel.slices + minimum(panel.most_doubts, 4) * elements.cycles(panel.d)
    cycles = panel.m * panel.k * each
    axes = _grid(arrays, panel, ceil_div(panel.m, task_count(cycles)), panel.n)
    return Job(code, views, axes, cycles, constants=(panel.k, panel.slices))
