"""The Hopper GEMM: persistent and warp-specialised, on TMA and wgmma.

    global memory        ring of stages          consumers
    A, B --TMA--> [ stage 0 | stage 1 | ... ] --wgmma--> warpgroup 0: rows 0-63   --epilogue--> C
            ^          | full barrier ------------------> warpgroup 1: rows 64-127 --epilogue--> C
       producer warp <-- empty barrier <------------------------'

One warp produces; four do, for an A that TMA cannot address. The consumers never wait for each other, so one
can promote or store its accumulators while another keeps the tensor cores busy. For a long epilogue that is
not enough. In ping-pong, as in CUTLASS, two warpgroups each take whole tiles, and a barrier orders their
loops:

    warpgroup 0:  | multiply 0 | store 0    | multiply 2 | store 2    |
    warpgroup 1:               | multiply 1 | store 1    | multiply 3 |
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

from anymul.backends.cuda.common.device import accumulators, groups, guard, pools, scheduler
from anymul.backends.cuda.common.device.layouts import indices
from anymul.backends.cuda.common.device.ptx import warps
from anymul.backends.cuda.common.device.ptx.pdl import grid_dependency_wait, grid_dependency_wait_after
from anymul.backends.cuda.kernels.hopper.device import clusters, edges, inline_fp16x3, mma, stores
from anymul.backends.cuda.kernels.hopper.device.mma import Ring, accumulator_layout, as_matrix, row_layout
from anymul.backends.cuda.toolchain.builtins import each, given, stage_layout
from anymul.backends.cuda.toolchain.versions import barrier, copy_to_shared


class WorkItem(NamedTuple):
    """A tile with its range of K, and which planes of the operands it multiplies."""

    item: Any
    matrix: Any
    row: Any
    column: Any
    start: Any
    stop: Any
    a_place: Any
    a_slices: Any
    b_place: Any
    b_slices: Any
    edge: Any  # of its group: the end of a run of M, or the start of a run of K


@gluon.jit
def _corner(descriptor, matrix, row, k):
    top, left = (k, row) if descriptor.transposed else (row, k)
    return matrix, top // (1 + descriptor.compact), left


@gluon.jit
def _top(row, GROUP: gl.constexpr, schedule, sizes: gl.constexpr):
    """Return the first row of a warpgroup's part of the tile that is scheduled at `row`."""
    return edges.shifted(row + GROUP * sizes.rows, schedule.m, sizes.rows, sizes.shifts_rows)


@gluon.jit
def allocate(descriptor, dtype: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, DEPTH: gl.constexpr):
    HEIGHT: gl.constexpr = (DEPTH if descriptor.transposed else ROWS) // (1 + descriptor.compact)
    WIDTH: gl.constexpr = ROWS if descriptor.transposed else DEPTH
    return gl.allocate_shared_memory(dtype, [COUNT, 1, HEIGHT, WIDTH], stage_layout(HEIGHT, WIDTH, dtype))


@gluon.jit
def _gather(matrix, corner, buffer):
    """Copy a block that TMA cannot address, an element at a time."""
    offset, top, left = corner
    LAYOUT: gl.constexpr = row_layout(buffer.shape[1], 1)
    rows = gl.arange(0, 16, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    pointers = matrix.pointer + rows * matrix.row_stride + columns * matrix.column_stride
    HEIGHT: gl.constexpr = buffer.shape[0]
    for first in gl.static_range(0, HEIGHT, 16):
        start = offset + (top + first) * matrix.row_stride + left * matrix.column_stride
        inside = (rows < matrix.rows - top - first) & (columns < matrix.columns - left)
        copy_to_shared(buffer.slice(first, 16), pointers + start, inside)


@gluon.jit
def _find_rows(matrix, work, sizes: gl.constexpr):
    """Return where the tile's rows of an indexed A lie, for each warpgroup, or -1 past the group's end."""
    found = ()
    for group in gl.static_range(sizes.groups):
        rows, _ = indices(sizes.rows, sizes.depth, row_layout(sizes.depth, 8))
        rows += work.row + group * sizes.rows
        found += (gl.load(matrix.row_index + rows, rows < work.edge, other=-1).to(gl.int32),)
    return found


@gluon.jit
def _gather_rows(matrix, rows, k, buffer):
    """Copy a block of the rows that `_find_rows` gave, a vector at a time."""
    _, columns = indices(buffer.shape[0], buffer.shape[1], row_layout(buffer.shape[1], 8))
    pointers = matrix.pointer + rows * matrix.row_stride + columns
    copy_to_shared(buffer, pointers + k, (rows >= 0) & (columns < matrix.columns - k))


@gluon.jit
def _await_room(ring, step, sizes: gl.constexpr):
    stage = step % sizes.stages
    mbarrier.wait(ring.empty.index(stage), (step // sizes.stages & 1) ^ 1)
    return stage


@gluon.jit
def _fill(step, a, b, a_first, b_first, work, k, schedule, ring, recipe: gl.constexpr, sizes: gl.constexpr):
    """Start the loads of one stage. `a_first` and `b_first` number the first planes; a gathered A's is an
    offset, or its indexed rows.
    """
    stage = _await_room(ring, step, sizes)
    filled = ring.full.index(stage)
    if sizes.gathers:
        for group in gl.static_range(sizes.groups):
            block = as_matrix(ring.a.index(stage * sizes.groups + group), False)
            if sizes.indexed:
                _gather_rows(a.source, a_first[group], k, block)
            else:
                _gather(a.source, _corner(a, a_first, _top(work.row, group, schedule, sizes), k), block)
        async_copy.mbarrier_arrive(filled)
        barrier()  # the stage must know of every thread's copies before its one arrival
    ROWS: gl.constexpr = sizes.n_remainder + (0 if sizes.gathers else sizes.groups * sizes.copied_rows)
    ELEMENTS: gl.constexpr = ROWS * sizes.depth + ring.b.shape[2] * ring.b.shape[3]
    mbarrier.expect(filled, recipe.stored_terms * ELEMENTS * ring.b.dtype.primitive_bitwidth // 8)
    for plane in gl.static_range(recipe.stored_terms):
        index = stage * recipe.stored_terms + plane
        for group in gl.static_range(0 if sizes.gathers or plane >= recipe.left_terms else sizes.groups):
            corner = _corner(a, a_first + plane, _top(work.row, group, schedule, sizes), k)
            buffer = ring.a.index((stage * recipe.left_terms + plane) * sizes.groups + group)
            clusters.copy(a.source, corner, filled, buffer, step + group, schedule, 0)
        corner = _corner(b, b_first + plane, work.column, k)
        clusters.copy(b.source, corner, filled, ring.b.index(index), step, schedule, 1)
    if sizes.n_remainder > 0:
        corner = _corner(b, b_first, work.column + sizes.columns, k)
        clusters.copy(b.n_remainder, corner, filled, ring.n_remainder.index(stage), step + 1, schedule, 1)


@gluon.jit
def _produce(step, work, a, b, schedule, ring, recipe: gl.constexpr, sizes: gl.constexpr):
    for order in range(accumulators.slice_orders(work.a_slices, work.b_slices, recipe) - 1, -1, -1):
        first, last = accumulators.slice_pairs(order, work.a_slices, work.b_slices)
        for i in range(first, last):
            a_first, b_first = work.a_place * a.plane_count + i, work.b_place * b.plane_count + order - i
            if sizes.indexed:
                a_first = _find_rows(a.source, work, sizes)
            for k in range(work.start, work.stop, sizes.depth):
                if schedule.ragged_k:  # the maps are stacks of windows along K
                    window = gl.maximum(k, work.edge)
                    _fill(step, a, b, window, window, work, k - window, schedule, ring, recipe, sizes)
                else:
                    _fill(step, a, b, a_first, b_first, work, k, schedule, ring, recipe, sizes)
                step += 1
    return step


@gluon.jit
def _accumulate(
    step, work, a, b, schedule, ring, recipe: gl.constexpr, sizes: gl.constexpr, ROLE: gl.constexpr
):
    """Return a warpgroup's part of a tile as a tuple of tensors that lie side by side, and the next step."""
    LAYOUT: gl.constexpr = accumulator_layout(sizes.columns, recipe.primitive)
    total = gl.zeros((sizes.rows, sizes.columns), recipe.accumulator.triton, LAYOUT)
    high = gl.zeros((sizes.rows, sizes.columns), recipe.primitive.accumulator.triton, LAYOUT)
    if sizes.n_remainder > 0:
        low = gl.zeros(
            (sizes.rows, sizes.n_remainder),
            total.dtype,
            accumulator_layout(sizes.n_remainder, recipe.primitive),
        )
    else:
        low = high
    for order in range(accumulators.slice_orders(work.a_slices, work.b_slices, recipe) - 1, -1, -1):
        first, last = accumulators.slice_pairs(order, work.a_slices, work.b_slices)
        count = (last - first) * gl.cdiv(work.stop - work.start, sizes.depth)
        if recipe.orders > 1:
            total <<= 8
        if recipe.algorithm == "inline bf16x6":
            total, step = mma.with_splitting(total, step, count, a, b, ring, recipe, sizes, ROLE)
        elif recipe.primitive.itemsize == 8:
            total, step = mma.in_float64(total, step, count, a, b, ring, recipe, sizes, ROLE)
        elif recipe.interval == 0:
            total, low, step = mma.by_wgmma(total, low, step, count, a, b, ring, recipe, sizes, ROLE)
        else:
            for done in range(0, count, recipe.interval // sizes.depth):
                row_scales, column_scales = None, None
                if recipe.algorithm == "fp16x3":
                    k = work.start + done * sizes.depth
                    rows = work.row + ROLE * sizes.rows + gl.arange(0, sizes.rows, gl.SliceLayout(1, LAYOUT))
                    row_scales = accumulators.load_scales(a, schedule, work.a_place, rows, k, recipe)
                    rows = work.column + gl.arange(0, sizes.columns, gl.SliceLayout(0, LAYOUT))
                    column_scales = accumulators.load_scales(b, schedule, work.b_place, rows, k, recipe)
                length = gl.minimum(count - done, recipe.interval // sizes.depth)
                high, low, step = mma.by_wgmma(high, low, step, length, a, b, ring, recipe, sizes, ROLE)
                total = accumulators.promote(total, high, low, row_scales, column_scales, recipe)
    return (total, low) if sizes.n_remainder > 0 else (total,), step


@gluon.jit
def _sum_span(
    step, work, a, b, schedule, ring, recipe: gl.constexpr, sizes: gl.constexpr, ROLE: gl.constexpr
):
    if recipe.algorithm == "inline fp16x3":
        acc, step = inline_fp16x3.multiply(step, work, a, b, schedule, ring, recipe, sizes, ROLE)
    elif recipe.interval > 0 and sizes.columns == 256:
        acc, step = mma.by_halves(
            step, gl.cdiv(work.stop - work.start, sizes.depth), ring, recipe, sizes, ROLE
        )
    else:
        acc, step = _accumulate(step, work, a, b, schedule, ring, recipe, sizes, ROLE)
    return acc, step


@gluon.jit
def _sum_spans(
    step, work, a, b, schedule, ring, recipe: gl.constexpr, sizes: gl.constexpr, ROLE: gl.constexpr
):
    """Add up the spans of a range of K. The registers are full, so the sum so far waits in global memory."""
    acc = (
        gl.zeros(
            (sizes.rows, sizes.width),
            recipe.accumulator.triton,
            accumulator_layout(sizes.width, recipe.primitive),
        ),
    )
    if sizes.width < schedule.columns:
        REST: gl.constexpr = schedule.columns - sizes.width
        acc += (gl.zeros((sizes.rows, REST), acc[0].dtype, accumulator_layout(REST, recipe.primitive)),)
    for start in range(work.start, work.stop, schedule.span):
        stop = gl.minimum(start + schedule.span, work.stop)
        span = WorkItem(
            work.item,
            work.matrix,
            work.row,
            work.column,
            start,
            stop,
            work.a_place,
            work.a_slices,
            work.b_place,
            work.b_slices,
            work.edge,
        )
        acc, step = _sum_span(step, span, a, b, schedule, ring, recipe, sizes, ROLE)
        acc = stores.carry(acc, schedule, ROLE, start > work.start, stop < work.stop)
    return acc, step


@gluon.jit
def _refill_b(step, b, column, k, schedule, ring, sizes: gl.constexpr):
    stage = _await_room(ring, step, sizes)
    filled = ring.full.index(stage)
    mbarrier.expect(filled, sizes.columns * sizes.depth * ring.b.dtype.primitive_bitwidth // 8)
    clusters.copy(b.source, _corner(b, 0, column, k), filled, ring.b.index(stage), step, schedule, 1)


@gluon.jit
def _pool_run(
    step, work, a, b, schedule, result, ring, recipe: gl.constexpr, sizes: gl.constexpr, ROLE: gl.constexpr
):
    """Fetch a run of tiles, or multiply and pool them. Each product overwrites the accumulator."""
    first, count = work.column * schedule.run, gl.cdiv(schedule.k, sizes.depth)
    stop, row = gl.minimum(first + schedule.run * sizes.columns, schedule.n), work.row + ROLE * sizes.rows
    if sizes.groups == ROLE:
        # If the ring holds whole tiles, A's stages are still in place after its first lap.
        lap = step + sizes.stages if sizes.stages % count == 0 else step + count * schedule.run
        for column in range(first, stop, sizes.columns):
            tile = WorkItem(work.item, 0, work.row, column, 0, schedule.k, 0, 1, 0, 1, 0)
            for k in range(0, schedule.k, sizes.depth):
                if step < lap:
                    _fill(step, a, b, 0, 0, tile, k, schedule, ring, recipe, sizes)
                else:
                    _refill_b(step, b, column, k, schedule, ring, sizes)
                step += 1
    else:
        LAYOUT: gl.constexpr = accumulator_layout(sizes.columns, recipe.primitive)
        acc = gl.zeros((sizes.rows, sizes.columns), gl.float32, LAYOUT)
        for column in range(first, stop, sizes.columns):
            terms = pools.load_terms(result, column + gl.arange(0, sizes.columns, gl.SliceLayout(0, LAYOUT)))
            acc, _, step = mma.by_wgmma(acc, acc, step, count, a, b, ring, recipe, sizes, ROLE)
            if row < schedule.m:  # the branch also keeps ptxas from holding the last stage until the end
                acc = terms[None, :] - acc  # in place, since the loop keeps its registers
                stores.pool(acc, row, column, result)
    return step


@gluon.jit
def _walk(
    a,
    b,
    schedule,
    result,
    c_descriptor,
    predicate,
    ring,
    recipe: gl.constexpr,
    sizes: gl.constexpr,
    ROLE: gl.constexpr,
):
    """Fetch or multiply each of the block's items. `step` counts the stages that have gone round the ring."""
    FETCHES: gl.constexpr = sizes.groups * sizes.tiles_in_flight == ROLE
    TILE: gl.constexpr = 0 if FETCHES else ROLE // sizes.groups
    STORE: gl.constexpr = sizes.store
    staging = None
    if given(c_descriptor) and not FETCHES:
        staging = allocate(c_descriptor, c_descriptor.source.dtype, STORE.buffers, sizes.rows, STORE.piece)
    elif STORE.span > 0 and not FETCHES:
        staging = warps.room(sizes.room) + ROLE * STORE.group_bytes
    step = TILE * gl.cdiv(schedule.k, sizes.depth)
    first = gl.program_id(0) + TILE * gl.num_programs(0)
    if schedule.ragged_m:  # each warp has the whole chunk
        lanes = gl.arange(
            0, groups.CHUNK, gl.BlockedLayout([groups.CHUNK // 32], [32], [gl.num_warps()], [0])
        )
        cursor = groups.first_cursor(schedule, lanes)
    for item in range(first, schedule.items, gl.num_programs(0) * (1 if FETCHES else sizes.tiles_in_flight)):
        if schedule.ragged_m:
            cursor = groups.advance(schedule, cursor, item, lanes)
            matrix, row, column, start, stop, edge = scheduler.locate_in_groups(schedule, cursor, item)
            is_admitted = item < cursor.reach * schedule.across
        else:
            matrix, row, column, start, stop = scheduler.locate(schedule, item)
            grid_dependency_wait_after(matrix + row + column + start + stop)
            edge, is_admitted = start, guard.admits(predicate, schedule, matrix, row, column)
        if is_admitted:
            a_place, a_slices = accumulators.planes_at(a, schedule, matrix, row)
            b_place, b_slices = accumulators.planes_at(b, schedule, matrix, column)
            if schedule.ragged_k:  # zeros before the run make it whole stages, and at least one
                start = stop - gl.maximum(gl.cdiv(stop - start, sizes.depth), 1) * sizes.depth
            column = edges.shifted(column, schedule.n, schedule.columns, sizes.shifts_columns)
            if sizes.shifts_rows and not FETCHES:  # as if the whole tile had moved with this warpgroup
                row = _top(row, ROLE % sizes.groups, schedule, sizes) - ROLE % sizes.groups * sizes.rows
            work = WorkItem(
                item, matrix, row, column, start, stop, a_place, a_slices, b_place, b_slices, edge
            )
            if sizes.pooling > 1:
                step = _pool_run(step, work, a, b, schedule, result, ring, recipe, sizes, ROLE)
            elif FETCHES:
                step = _produce(step, work, a, b, schedule, ring, recipe, sizes)
            elif (
                ROLE > 0
                and schedule.ragged_m
                and not schedule.groups.swapped
                and row + ROLE * sizes.rows >= edge
            ):
                step = mma.skip(step, gl.cdiv(stop, sizes.depth), ring, sizes)
            else:
                if schedule.span > 0:
                    acc, step = _sum_spans(step, work, a, b, schedule, ring, recipe, sizes, ROLE)
                else:
                    acc, step = _sum_span(step, work, a, b, schedule, ring, recipe, sizes, ROLE)
                top = ROLE % sizes.groups * sizes.rows
                stores.finish(acc, work, top, schedule, result, c_descriptor, staging, recipe, STORE)
    if schedule.ragged_m and ROLE == 0:
        rows, columns = indices(8, 128, row_layout(128, 4))
        groups.clear(schedule, cursor, result, lanes, rows, columns)
    if FETCHES and sizes.cluster > 1:
        for late in range(step, step + sizes.stages):  # the other blocks have yet to arrive at its barriers
            _await_room(ring, late, sizes)
    if given(c_descriptor) and not FETCHES:
        tma.store_wait(0)


@gluon.jit
def _take_part(
    a,
    b,
    schedule,
    result,
    c_descriptor,
    predicate,
    ring,
    recipe: gl.constexpr,
    sizes: gl.constexpr,
    ROLE: gl.constexpr,
):
    """Run one role. The consumer warpgroups come first, then the producer, and last any idle warps."""
    if sizes.cluster > 1:
        clusters.meet()
    if sizes.groups * sizes.tiles_in_flight >= ROLE:
        _walk(a, b, schedule, result, c_descriptor, predicate, ring, recipe, sizes, ROLE)


@gluon.jit
def multiply(a, b, schedule, result, c_descriptor, predicate, recipe: gl.constexpr, sizes: gl.constexpr):
    """Compute the schedule's tiles. `c_descriptor` is for TMA stores; `result` is None if all tiles are
    split.
    """
    full = gl.allocate_shared_memory(gl.int64, [sizes.stages, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [sizes.stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(sizes.stages):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=sizes.groups * sizes.cluster)
    ping_pong, n_remainder = (), ()
    if sizes.alternates:
        ping_pong = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
        mbarrier.init(ping_pong, count=1)
    fence_async_shared()
    BUFFERS: gl.constexpr = sizes.stages * recipe.stored_terms
    a_type: gl.constexpr = b.source.dtype if sizes.gathers else a.source.dtype
    left = allocate(a, a_type, sizes.stages * recipe.left_terms * sizes.groups, sizes.rows, sizes.depth)
    right = allocate(b, b.source.dtype, BUFFERS, sizes.columns, sizes.depth)
    if sizes.n_remainder > 0:
        n_remainder = allocate(b, b.source.dtype, BUFFERS, sizes.n_remainder, sizes.depth)
    ring = Ring(left, right, n_remainder, full, empty, ping_pong)
    if given(predicate) or given(schedule.groups):
        grid_dependency_wait()  # otherwise each warp waits only once it has worked out its first tile
    if guard.is_open(predicate):
        gl.warp_specialize(
            [
                (_take_part, (a, b, schedule, result, c_descriptor, predicate, ring, recipe, sizes, role))
                for role in each(len(sizes.roles))
            ],
            [sizes.roles[i + 1].warps for i in each(len(sizes.roles) - 1)],
            [sizes.roles[i + 1].registers for i in each(len(sizes.roles) - 1)],
        )
