"""The fused search for Euclidean, cosine and inner-product neighbours.

x, y --> rounded to 16 bits --> one product on the tensor cores, --> selection: exact distances for the
         (or read in place)     which keeps two values of a pool     columns that the bounds leave open
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from anymul.backends.base import ceil_div, round_up
from anymul.backends.cuda.common.arguments import WORD, Matrix
from anymul.backends.cuda.common.operands import is_mappable, padded
from anymul.backends.cuda.common.product import Tiling
from anymul.backends.cuda.kernels.hopper.arguments import HopperTiling
from anymul.backends.cuda.kernels.refinement import launches
from anymul.backends.cuda.kernels.refinement.arguments import CENTRE, Rounding, Selection
from anymul.backends.cuda.steps import Arena, Number, Pointer, Scalar, Step, relocated
from anymul.backends.refinement import Screening
from anymul.core import dtypes
from anymul.core.dtypes import DType
from anymul.core.operands import Slot, first_scalar
from anymul.core.problem import Problem, View, dense
from anymul.core.semirings import COSINE, INNER

if TYPE_CHECKING:
    from anymul.backends.cuda.device import CudaDevice

_PROGRAMS = launches.PROGRAMS + "rounding."
_WIDEST_TILE = 256
_MMA_DEPTH = 16  # rounded rows are padded with zeros to a multiple of this
_SAMPLES, _SAMPLE_DEPTH = 64, 128  # rows that give the frame, and their coordinates at a time
_ROUNDED_ELEMENTS = 2048  # that a block rounds at a time
_POOLINGS = (16, 32, 64)
_ONE_TILE_ROWS = 128  # so few rows are screened in one pass over y
_FEW_DEPTH = 64
_BAND = 64  # rows of tiles in a raster group


def pooling(device: CudaDevice, m: int, n: int, k: int) -> int:
    """Return the columns of a pool. A pool that holds two neighbours is computed whole, so few should."""
    fitting = _POOLINGS if device.card.capability == 90 and m > _ONE_TILE_ROWS else _POOLINGS[:-1]
    return next((each for each in reversed(fitting) if 8 * k * each <= n), fitting[0])


def steps(device: CudaDevice, screening: Screening, arena: Arena) -> list[Step]:
    """Return the launches of `Screener.screen`."""
    problem, metric = screening.problem, screening.metric
    x, y = (launches.matrix(problem, slot) for slot in (Slot.A, Slot.B))
    is_few, rounding = problem.m <= _ONE_TILE_ROWS, _rounding(screening, arena)
    selection = _selection(device, screening, arena)
    found = [Step(_PROGRAMS + "find_frame", (y, rounding, _SAMPLES, _SAMPLE_DEPTH), 1, warps=8)]

    def copy_of(view: View, always: bool) -> Matrix | None:
        is_changed = rounding.frame or metric is COSINE or view.dtype is not rounding.narrow
        return _copy(view, rounding.narrow, arena) if always or is_changed or not is_mappable(view) else None

    if left := copy_of(problem.a, is_few):
        squares, errors = (arena.reserve(dtypes.float32, problem.m) for _ in range(2))
        rounding = rounding._replace(squares=squares, errors=errors)
        found.append(_rounding_step(x, left, None, rounding, problem.m))
    if is_few:
        rows, depth = 64 if problem.m <= 64 else _ONE_TILE_ROWS, 16 if problem.k <= 16 else _FEW_DEPTH
        tile = Tiling("narrow", rows, 128, depth, 1, rows // 16)
        arguments = left, y, selection, rounding, tile, not rounding.narrow.holds(y.dtype)
        found.append(
            Step(_PROGRAMS + "screen_few", arguments, ceil_div(y.rows.value, tile.columns), tile.warps)
        )
    else:
        right, columns = copy_of(problem.b.T, False), round_up(y.rows.value, _WIDEST_TILE)
        terms = arena.reserve(dtypes.float32, columns)
        found.append(_rounding_step(y, right, terms, rounding, columns))
        found += _product_steps(device, problem, (left, right), terms, selection, arena)
    return [*found, launches.selection_step(problem, screening.formula, selection, rounding)]


def _rounding(screening: Screening, arena: Arena) -> Rounding:
    """Choose float16 for its digits wherever the points' range is known, and otherwise bfloat16."""
    problem, metric = screening.problem, screening.metric
    points = problem.a.dtype, problem.b.dtype
    is_half = dtypes.float16 in points and all(map(dtypes.float16.holds, points))
    is_unit = metric is COSINE and problem.m > _ONE_TILE_ROWS
    narrow, frame = dtypes.float16 if is_half or is_unit else dtypes.bfloat16, None
    if metric not in (COSINE, INNER) and not narrow.holds(problem.b.dtype):
        narrow, frame = (
            dtypes.float16,
            arena.reserve(problem.dtype, CENTRE + round_up(problem.k, _SAMPLE_DEPTH)),
        )
    return Rounding(frame, None, None, arena.reserve(WORD, 2), metric.name, problem.dtype, narrow)


def _selection(device: CudaDevice, screening: Screening, arena: Arena) -> Selection:
    """Reserve the pools' words, and describe them with the results."""
    problem = screening.problem
    (m, k), n = problem.c.shape, problem.b.columns
    size = pooling(device, m, n, k)
    count, room = Number(ceil_div(n, 4 * size) * 4, False, 4), round_up(n, _WIDEST_TILE) // size
    is_turned = launches.takes_rows_together(count.value, k, screening.resumes)
    pitch = Number(round_up(m, 4) if is_turned else room, True, 4)
    strides: tuple[Any, Any] = (1, pitch) if is_turned else (pitch, 1)
    pointer = arena.reserve(dtypes.uint64, round_up(m, 4) * room)
    words = Matrix(pointer, Number(m), count, *strides, (), dtypes.uint64)
    distances, indices = (launches.matrix(problem, slot) for slot in (Slot.C, Slot.EXTRAS))
    first = Scalar(first_scalar(problem), dtypes.int64)
    return Selection(words, distances, indices, count, first, None, screening.resumes, size, 2)


def _copy(points: View, narrow: DType, arena: Arena) -> Matrix:
    width = round_up(points.columns, _MMA_DEPTH)
    pitch = padded(2 * width) // 2
    sizes = Number(points.rows), Number(width, False, _MMA_DEPTH), Number(pitch, True, _MMA_DEPTH)
    return Matrix(arena.reserve(narrow, points.rows * pitch), *sizes, 1, (), narrow)


def _rounding_step(
    points: Matrix, copy: Matrix | None, terms: Pointer | None, rounding: Rounding, count: int
) -> Step:
    depth = 16 if points.columns.value <= 16 else 64 if points.columns.value <= 64 else 128
    rows = _ROUNDED_ELEMENTS // depth
    return Step(
        _PROGRAMS + "round_points", (points, copy, terms, rounding, rows, depth), ceil_div(count, rows)
    )


def _product_steps(
    device: CudaDevice,
    problem: Problem,
    copies: tuple[Matrix | None, Matrix | None],
    terms: Pointer,
    selection: Selection,
    arena: Arena,
) -> list[Step]:
    """Return the launches of the pooled product, which reads each side's copy if it has one."""
    homes: dict[int, Pointer] = {Slot.C: selection.bounds.pointer, Slot.EXTRAS: terms}
    sides = []
    for slot, view, copy in zip((Slot.A, Slot.B), (problem.a, problem.b.T), copies, strict=True):
        if copy:
            homes[slot], width = copy.pointer, copy.columns.value if all(copies) else problem.k
            view = dense(copy.dtype, ()).with_axes([(view.rows, _value(copy.row_stride)), (width, 1)])
        sides.append(view)
    (a, b), words = sides, selection.bounds
    c = View(dtypes.uint64, (a.rows, b.rows), (_value(words.row_stride), _value(words.column_stride)))
    extras = (dense(dtypes.float32, (1, b.rows)).with_axes([(a.rows, 0), (b.rows, 1)]),)
    product = Problem(a, b.T, c, a.dtype, extras=extras, pooling=selection.pooling)
    kernel: Any = device.kernel("hopper" if device.card.capability == 90 else "general")
    found = kernel.steps(product, _tiling(device, product), arena)
    return [replace(step, arguments=relocated(step.arguments, homes)) for step in found]


def _value(stride: Number | int | None) -> int:
    return stride.value if isinstance(stride, Number) else stride or 0


def _tiling(device: CudaDevice, problem: Problem) -> Tiling:
    depth = 16 if problem.k <= 16 else 32 if problem.k <= 32 else 64
    band = 1 if problem.n <= 12 * _WIDEST_TILE else _BAND
    if device.card.capability == 90:
        stages = 4 if depth == 64 else 8
        return HopperTiling("narrow", 128, _WIDEST_TILE, depth, stages, 8, band=band)
    return Tiling("narrow", 128, 128, depth, 3, 8, band=band)
