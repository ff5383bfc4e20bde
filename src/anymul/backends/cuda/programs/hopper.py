"""The tiled product for Hopper: persistent and warp-specialised, on TMA and wgmma.

One warp fills a ring of stages in shared memory. Each warpgroup multiplies its own band of the tile's rows
and never waits for the other, so one can drain or store its sums while the other keeps the tensor cores busy.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
)

from anymul.backends.cuda.programs import guard, results, stages, tiles
from anymul.backends.cuda.programs.constants import given
from anymul.backends.cuda.programs.ordering import await_inputs, await_inputs_after
from anymul.backends.cuda.programs.stages import as_matrix, lines_layout, sums_layout

# Triton renamed these after 3.6.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@gluon.jit
def _fetch(feed, matrix, line, k, barrier, buffer):
    tma_load(feed.source, [matrix, k, line] if feed.transposed else [matrix, line, k], barrier, buffer)


@gluon.jit
def _produce(a, b, schedule, gate, ring, recipe: gl.constexpr, shape: gl.constexpr):
    a_buffers, b_buffers, full, empty = ring
    STAGE_BYTES: gl.constexpr = recipe.stored_planes * (
        shape.groups * a.source.block_type.nbytes + b.source.block_type.nbytes
    )
    step = 0
    for item in range(gl.program_id(0), schedule.items, gl.num_programs(0)):
        matrix, row, column, start, stop = tiles.locate(schedule, item)
        await_inputs_after(matrix + row + column + start + stop)
        if guard.admits(gate, schedule, matrix, row, column):
            a_place, b_place = tiles.place(a, schedule, matrix), tiles.place(b, schedule, matrix)
            a_digits, b_digits = tiles.digit_count(a, a_place, row), tiles.digit_count(b, b_place, column)
            for order in range(tiles.digit_orders(a_digits, b_digits, recipe) - 1, -1, -1):
                first, last = tiles.digit_pairs(order, a_digits, b_digits)
                for i in range(first, last):
                    a_first, b_first = a_place * a.slots + i, b_place * b.slots + order - i
                    for k in range(start, stop, shape.depth):
                        stage = step % shape.stages
                        mbarrier.wait(empty.index(stage), (step // shape.stages & 1) ^ 1)
                        filled = full.index(stage)
                        mbarrier.expect(filled, STAGE_BYTES)
                        for plane in gl.static_range(recipe.stored_planes):
                            slot = stage * recipe.stored_planes + plane
                            for group in gl.static_range(shape.groups):
                                line = row + group * (schedule.rows // shape.groups)
                                _fetch(
                                    a,
                                    a_first + plane,
                                    line,
                                    k,
                                    filled,
                                    a_buffers.index(slot * shape.groups + group),
                                )
                            _fetch(b, b_first + plane, column, k, filled, b_buffers.index(slot))
                        step += 1


@gluon.jit
def _pieces(sums, WIDTH: gl.constexpr, primitive: gl.constexpr):
    """The sums cut into runs of `WIDTH` columns, which costs no data movement."""
    if sums.shape[1] == WIDTH:
        pieces = (gl.convert_layout(sums, sums_layout(WIDTH, primitive)),)
    else:
        left, right = sums.reshape(sums.shape[0], 2, sums.shape[1] // 2).permute(0, 2, 1).split()
        pieces = _pieces(left, WIDTH, primitive) + _pieces(right, WIDTH, primitive)
    return pieces


@gluon.jit
def _indices(tile):
    rows = gl.arange(0, tile.shape[0], gl.SliceLayout(1, tile.type.layout))
    return rows[:, None], gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))[None, :]


@gluon.jit
def _store(sums, matrix, row, column, result, outlet, staging, recipe: gl.constexpr, shape: gl.constexpr):
    pieces = _pieces(sums, shape.piece, recipe.primitive)
    rows, columns = _indices(pieces[0])
    for i in gl.static_range(len(pieces)):
        left = column + i * shape.piece
        others = pieces[i]
        if result.product.is_complex:
            others = gl.convert_layout(results.neighbours(others), others.type.layout)
        parts = results.finish(result, matrix, row + rows, left + columns, pieces[i], others)
        if given(outlet):
            buffer = staging.index(i % shape.buffers)
            tma.store_wait(shape.buffers - 1)
            as_matrix(buffer, False).store(parts[0])
            fence_async_shared()
            tma_store(outlet.source, [tiles.place(outlet, result, matrix), row, left], buffer)
        elif shape.vector > 0:
            values = gl.convert_layout(parts[0], lines_layout(shape.piece, shape.vector))
            down, across = _indices(values)
            results.put(result, matrix, row + down, left + across, (values,))
        else:
            results.put(result, matrix, row + rows, left + columns, parts)


@gluon.jit
def _consume(
    a, b, schedule, result, outlet, gate, ring, recipe: gl.constexpr, shape: gl.constexpr, GROUP: gl.constexpr
):
    ROWS: gl.constexpr = schedule.rows // shape.groups
    LAYOUT: gl.constexpr = sums_layout(schedule.columns, recipe.primitive)
    staging = None
    if given(outlet):
        c = outlet.source
        staging = gl.allocate_shared_memory(c.dtype, [shape.buffers, 1, ROWS, shape.piece], c.layout)
    step = 0
    for item in range(gl.program_id(0), schedule.items, gl.num_programs(0)):
        matrix, row, column, start, stop = tiles.locate(schedule, item)
        await_inputs_after(matrix + row + column + start + stop)
        if guard.admits(gate, schedule, matrix, row, column):
            a_place, b_place = tiles.place(a, schedule, matrix), tiles.place(b, schedule, matrix)
            a_digits, b_digits = tiles.digit_count(a, a_place, row), tiles.digit_count(b, b_place, column)
            total = gl.zeros((ROWS, schedule.columns), recipe.sums.triton, LAYOUT)
            high = gl.zeros((ROWS, schedule.columns), recipe.primitive.accumulator.triton, LAYOUT)
            low = high
            for order in range(tiles.digit_orders(a_digits, b_digits, recipe) - 1, -1, -1):
                first, last = tiles.digit_pairs(order, a_digits, b_digits)
                count = (last - first) * gl.cdiv(stop - start, shape.depth)
                if recipe.orders > 1:
                    total <<= 8
                if recipe.inline:
                    total, step = stages.with_splitting(total, step, count, a, b, ring, shape, GROUP)
                elif recipe.primitive.itemsize == 8:
                    total, step = stages.in_float64(total, step, count, a, b, ring, shape, GROUP)
                elif recipe.chunk == 0:
                    total, low, step = stages.by_wgmma(
                        total, low, step, count, a, b, ring, recipe, shape, GROUP
                    )
                else:
                    for done in range(0, count, recipe.chunk // shape.depth):
                        row_scales, column_scales = None, None
                        if recipe.scaled:
                            k = start + done * shape.depth
                            lines = row + GROUP * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
                            row_scales = tiles.load_scales(a, schedule, a_place, lines, k, recipe)
                            lines = column + gl.arange(0, schedule.columns, gl.SliceLayout(0, LAYOUT))
                            column_scales = tiles.load_scales(b, schedule, b_place, lines, k, recipe)
                        length = gl.minimum(count - done, recipe.chunk // shape.depth)
                        high, low, step = stages.by_wgmma(
                            high, low, step, length, a, b, ring, recipe, shape, GROUP
                        )
                        total = tiles.drain(total, high, low, row_scales, column_scales, recipe)

            if schedule.partials is not None and (not given(result) or item >= schedule.whole):
                rows, columns = _indices(total)
                tiles.store_partial(schedule, item, row, column, GROUP * ROWS + rows, columns, total)
            elif given(result):
                _store(total, matrix, row + GROUP * ROWS, column, result, outlet, staging, recipe, shape)
    if given(outlet):
        tma.store_wait(0)


@gluon.jit
def _allocate(source, COUNT: gl.constexpr):
    return gl.allocate_shared_memory(
        source.dtype, [COUNT, 1, source.block_type.shape[1], source.block_type.shape[2]], source.layout
    )


@gluon.jit
def multiply(a, b, schedule, result, outlet, gate, recipe: gl.constexpr, shape: gl.constexpr):
    """`outlet` is C as a tensor map, where it can be one. `result` is None if every tile is split."""
    full = gl.allocate_shared_memory(gl.int64, [shape.stages, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [shape.stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(shape.stages):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=shape.groups)
    fence_async_shared()
    slots: gl.constexpr = shape.stages * recipe.stored_planes
    ring = _allocate(a.source, slots * shape.groups), _allocate(b.source, slots), full, empty
    if given(gate):
        await_inputs()  # otherwise each warp waits only once it has worked out its first tile
    if guard.is_open(gate):
        if shape.groups == 1:
            gl.warp_specialize(
                [
                    (_consume, (a, b, schedule, result, outlet, gate, ring, recipe, shape, 0)),
                    (_produce, (a, b, schedule, gate, ring, recipe, shape)),
                ],
                [1],
                [40],
            )
        else:
            gl.warp_specialize(
                [
                    (_consume, (a, b, schedule, result, outlet, gate, ring, recipe, shape, 0)),
                    (_consume, (a, b, schedule, result, outlet, gate, ring, recipe, shape, 1)),
                    (_produce, (a, b, schedule, gate, ring, recipe, shape)),
                ],
                [4, 1],
                [232, 40],
            )
