"""The tiled product for Hopper: persistent and warp-specialised, on TMA and wgmma.

One warp fills a ring of stages in shared memory; four do, for an A that TMA cannot address. Each warpgroup
multiplies its own band of the tile's rows and never waits for the others, so one can drain or store its sums
while another keeps the tensor cores busy. For a long epilogue that is not enough, so two warpgroups can also
take turns, each with a whole tile.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
)

from anymul.backends.cuda.common.device import guard, scheduler
from anymul.backends.cuda.common.device.ptx import warps
from anymul.backends.cuda.common.device.ptx.pdl import await_inputs, await_inputs_after
from anymul.backends.cuda.kernels.hopper.device import clusters, mma, stores
from anymul.backends.cuda.kernels.hopper.device.mma import (
    Ring,
    as_matrix,
    lines_layout,
    stage_layout,
    sums_layout,
)
from anymul.backends.cuda.toolchain.builtins import given
from anymul.backends.cuda.toolchain.versions import barrier, copy_to_shared


class Work(NamedTuple):
    """An item, and which planes of the operands it multiplies."""

    item: Any
    matrix: Any
    row: Any
    column: Any
    start: Any
    stop: Any
    a_place: Any
    a_digits: Any
    b_place: Any
    b_digits: Any


@gluon.jit
def _corner(feed, matrix, line, k):
    top, left = (k, line) if feed.transposed else (line, k)
    return matrix, top // (1 + feed.compact), left


@gluon.jit
def _allocate(feed, dtype: gl.constexpr, COUNT: gl.constexpr, LINES: gl.constexpr, DEPTH: gl.constexpr):
    HEIGHT: gl.constexpr = (DEPTH if feed.transposed else LINES) // (1 + feed.compact)
    WIDTH: gl.constexpr = LINES if feed.transposed else DEPTH
    return gl.allocate_shared_memory(dtype, [COUNT, 1, HEIGHT, WIDTH], stage_layout(HEIGHT, WIDTH, dtype))


@gluon.jit
def _gather(matrix, corner, buffer):
    """Copy a block that the copy engine cannot address, an element at a time."""
    offset, top, left = corner
    LAYOUT: gl.constexpr = lines_layout(buffer.shape[1], 1)
    rows = gl.arange(0, 16, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    pointers = matrix.pointer + rows * matrix.row_stride + columns * matrix.column_stride
    HEIGHT: gl.constexpr = buffer.shape[0]
    for first in gl.static_range(0, HEIGHT, 16):
        start = offset + (top + first) * matrix.row_stride + left * matrix.column_stride
        inside = (rows < matrix.rows - top - first) & (columns < matrix.columns - left)
        copy_to_shared(buffer.slice(first, 16), pointers + start, inside)


@gluon.jit
def _await_room(ring, step, shape: gl.constexpr):
    stage = step % shape.stages
    mbarrier.wait(ring.empty.index(stage), (step // shape.stages & 1) ^ 1)
    return stage


@gluon.jit
def _fill(step, a, b, a_first, b_first, work, k, schedule, ring, recipe: gl.constexpr, shape: gl.constexpr):
    """`a_first` and `b_first` are the matrices of the first planes, or for a gathered A its offset."""
    stage = _await_room(ring, step, shape)
    filled = ring.full.index(stage)
    if shape.gathers:
        for group in gl.static_range(shape.groups):
            corner = _corner(a, a_first, work.row + group * shape.rows, k)
            _gather(a.source, corner, as_matrix(ring.a.index(stage * shape.groups + group), False))
        async_copy.mbarrier_arrive(filled)
        barrier()  # the stage must know of every thread's copies before its one arrival
    LINES: gl.constexpr = shape.rim + (0 if shape.gathers else shape.groups * shape.copied_rows)
    CELLS: gl.constexpr = LINES * shape.depth + ring.b.shape[2] * ring.b.shape[3]
    mbarrier.expect(filled, recipe.stored_planes * CELLS * ring.b.dtype.primitive_bitwidth // 8)
    for plane in gl.static_range(recipe.stored_planes):
        slot = stage * recipe.stored_planes + plane
        for group in gl.static_range(0 if shape.gathers else shape.groups):
            corner = _corner(a, a_first + plane, work.row + group * shape.rows, k)
            buffer = ring.a.index(slot * shape.groups + group)
            clusters.copy(a.source, corner, filled, buffer, step + group, schedule, 0)
        corner = _corner(b, b_first + plane, work.column, k)
        clusters.copy(b.source, corner, filled, ring.b.index(slot), step, schedule, 1)
    if shape.rim > 0:
        corner = _corner(b, b_first, work.column + shape.columns, k)
        clusters.copy(b.rim, corner, filled, ring.rim.index(stage), step + 1, schedule, 1)


@gluon.jit
def _produce(step, work, a, b, schedule, ring, recipe: gl.constexpr, shape: gl.constexpr):
    for order in range(scheduler.digit_orders(work.a_digits, work.b_digits, recipe) - 1, -1, -1):
        first, last = scheduler.digit_pairs(order, work.a_digits, work.b_digits)
        for i in range(first, last):
            a_first, b_first = work.a_place * a.slots + i, work.b_place * b.slots + order - i
            for k in range(work.start, work.stop, shape.depth):
                _fill(step, a, b, a_first, b_first, work, k, schedule, ring, recipe, shape)
                step += 1
    return step


@gluon.jit
def _sums(step, work, a, b, schedule, ring, recipe: gl.constexpr, shape: gl.constexpr, ROLE: gl.constexpr):
    """A warpgroup's part of a tile, as a tuple of tensors that lie side by side."""
    LAYOUT: gl.constexpr = sums_layout(shape.columns, recipe.primitive)
    total = gl.zeros((shape.rows, shape.columns), recipe.sums.triton, LAYOUT)
    high = gl.zeros((shape.rows, shape.columns), recipe.primitive.accumulator.triton, LAYOUT)
    if shape.rim > 0:
        low = gl.zeros((shape.rows, shape.rim), total.dtype, sums_layout(shape.rim, recipe.primitive))
    else:
        low = high
    for order in range(scheduler.digit_orders(work.a_digits, work.b_digits, recipe) - 1, -1, -1):
        first, last = scheduler.digit_pairs(order, work.a_digits, work.b_digits)
        count = (last - first) * gl.cdiv(work.stop - work.start, shape.depth)
        if recipe.orders > 1:
            total <<= 8
        if recipe.inline:
            total, step = mma.with_splitting(total, step, count, a, b, ring, shape, ROLE)
        elif recipe.primitive.itemsize == 8:
            total, step = mma.in_float64(total, step, count, a, b, ring, recipe, shape, ROLE)
        elif recipe.chunk == 0:
            total, low, step = mma.by_wgmma(total, low, step, count, a, b, ring, recipe, shape, ROLE)
        else:
            for done in range(0, count, recipe.chunk // shape.depth):
                row_scales, column_scales = None, None
                if recipe.scaled:
                    k = work.start + done * shape.depth
                    lines = work.row + ROLE * shape.rows + gl.arange(0, shape.rows, gl.SliceLayout(1, LAYOUT))
                    row_scales = scheduler.load_scales(a, schedule, work.a_place, lines, k, recipe)
                    lines = work.column + gl.arange(0, shape.columns, gl.SliceLayout(0, LAYOUT))
                    column_scales = scheduler.load_scales(b, schedule, work.b_place, lines, k, recipe)
                length = gl.minimum(count - done, recipe.chunk // shape.depth)
                high, low, step = mma.by_wgmma(high, low, step, length, a, b, ring, recipe, shape, ROLE)
                total = scheduler.drain(total, high, low, row_scales, column_scales, recipe)
    return (total, low) if shape.rim > 0 else (total,), step


@gluon.jit
def _walk(
    a, b, schedule, result, outlet, gate, ring, recipe: gl.constexpr, shape: gl.constexpr, ROLE: gl.constexpr
):
    """Fetch or multiply each of the block's items. `step` counts the stages that have gone round the ring."""
    FETCHES: gl.constexpr = shape.groups * shape.teams == ROLE
    TEAM: gl.constexpr = 0 if FETCHES else ROLE // shape.groups
    SIZES: gl.constexpr = shape.finishing
    staging = None
    if given(outlet) and not FETCHES:
        staging = _allocate(outlet, outlet.source.dtype, SIZES.buffers, shape.rows, SIZES.piece)
    elif SIZES.span > 0 and not FETCHES:
        staging = warps.room(shape.room) + ROLE * SIZES.group_bytes
    step = TEAM * gl.cdiv(schedule.k, shape.depth)
    first = gl.program_id(0) + TEAM * gl.num_programs(0)
    for item in range(first, schedule.items, gl.num_programs(0) * (1 if FETCHES else shape.teams)):
        matrix, row, column, start, stop = scheduler.locate(schedule, item)
        await_inputs_after(matrix + row + column + start + stop)
        if guard.admits(gate, schedule, matrix, row, column):
            a_place, a_digits = scheduler.planes_at(a, schedule, matrix, row)
            b_place, b_digits = scheduler.planes_at(b, schedule, matrix, column)
            work = Work(item, matrix, row, column, start, stop, a_place, a_digits, b_place, b_digits)
            if FETCHES:
                step = _produce(step, work, a, b, schedule, ring, recipe, shape)
            else:
                sums, step = _sums(step, work, a, b, schedule, ring, recipe, shape, ROLE)
                top = ROLE % shape.groups * shape.rows
                stores.finish(sums, work, top, schedule, result, outlet, staging, recipe, SIZES)
    if FETCHES and shape.cluster > 1:
        for late in range(step, step + shape.stages):  # the other blocks have yet to arrive at its barriers
            _await_room(ring, late, shape)
    if given(outlet) and not FETCHES:
        tma.store_wait(0)


@gluon.jit
def _take_part(
    a, b, schedule, result, outlet, gate, ring, recipe: gl.constexpr, shape: gl.constexpr, ROLE: gl.constexpr
):
    """The warpgroups that multiply come first, then the warps that fetch, and last any that are idle."""
    if shape.cluster > 1:
        clusters.meet()
    if shape.groups * shape.teams >= ROLE:
        _walk(a, b, schedule, result, outlet, gate, ring, recipe, shape, ROLE)


@gl._core.builtin
def _each(count, _semantic=None):
    """`range`, for a comprehension."""
    return gl.tuple([gl.constexpr(i) for i in range(count)])


@gluon.jit
def multiply(a, b, schedule, result, outlet, gate, recipe: gl.constexpr, shape: gl.constexpr):
    """`outlet` is C as a tensor map, where it can be one. `result` is None if every tile is split."""
    full = gl.allocate_shared_memory(gl.int64, [shape.stages, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [shape.stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(shape.stages):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=shape.groups * shape.cluster)
    turn, rim = (), ()
    if shape.teams > 1:
        turn = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
        mbarrier.init(turn, count=1)
    fence_async_shared()
    SLOTS: gl.constexpr = shape.stages * recipe.stored_planes
    a_type: gl.constexpr = b.source.dtype if shape.gathers else a.source.dtype
    left = _allocate(a, a_type, SLOTS * shape.groups, shape.rows, shape.depth)
    right = _allocate(b, b.source.dtype, SLOTS, shape.columns, shape.depth)
    if shape.rim > 0:
        rim = _allocate(b, b.source.dtype, SLOTS, shape.rim, shape.depth)
    ring = Ring(left, right, rim, full, empty, turn)
    if given(gate):
        await_inputs()  # otherwise each warp waits only once it has worked out its first tile
    if guard.is_open(gate):
        gl.warp_specialize(
            [
                (_take_part, (a, b, schedule, result, outlet, gate, ring, recipe, shape, role))
                for role in _each(len(shape.roles))
            ],
            [shape.roles[i + 1].warps for i in _each(len(shape.roles) - 1)],
            [shape.roles[i + 1].registers for i in _each(len(shape.roles) - 1)],
        )
