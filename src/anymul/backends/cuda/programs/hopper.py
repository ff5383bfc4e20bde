"""The tiled product for Hopper: persistent and warp-specialised, on TMA and wgmma.

One warp fills a ring of stages in shared memory; four do, for an A that TMA cannot address. Each warpgroup
multiplies its own band of the tile's rows and never waits for the others, so one can drain or store its sums
while another keeps the tensor cores busy.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
)

from anymul.backends.cuda import records
from anymul.backends.cuda.programs import guard, results, stages, tiles
from anymul.backends.cuda.programs.constants import given
from anymul.backends.cuda.programs.ordering import await_inputs, await_inputs_after
from anymul.backends.cuda.programs.stages import as_matrix, lines_layout, stage_layout, sums_layout
from anymul.backends.cuda.programs.versions import barrier, copy_to_shared, tma_load, tma_store

ROWS = gl.constexpr(records.GROUP_ROWS)


@gluon.jit
def _corner(feed, line, k):
    return (k, line) if feed.transposed else (line, k)


@gluon.jit
def _allocate(feed, dtype: gl.constexpr, COUNT: gl.constexpr, LINES: gl.constexpr, DEPTH: gl.constexpr):
    HEIGHT: gl.constexpr = DEPTH if feed.transposed else LINES
    WIDTH: gl.constexpr = LINES if feed.transposed else DEPTH
    return gl.allocate_shared_memory(dtype, [COUNT, 1, HEIGHT, WIDTH], stage_layout(HEIGHT, WIDTH, dtype))


@gluon.jit
def _gather(matrix, offset, top, left, buffer):
    """Copy a block that the copy engine cannot address, an element at a time."""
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
def _fill(stage, a, b, a_first, b_first, row, column, k, ring, recipe: gl.constexpr, shape: gl.constexpr):
    """`a_first` and `b_first` are the matrices of the first planes, or for a gathered A its offset."""
    a_buffers, b_buffers, full, _ = ring
    filled = full.index(stage)
    if shape.gathers:
        for group in gl.static_range(shape.groups):
            top, left = _corner(a, row + group * ROWS, k)
            _gather(
                a.source, a_first, top, left, as_matrix(a_buffers.index(stage * shape.groups + group), False)
            )
        async_copy.mbarrier_arrive(filled)
        barrier()  # the stage must know of every thread's copies before its one arrival
    LINES: gl.constexpr = b_buffers.shape[3 if b.transposed else 2] + (
        0 if shape.gathers else shape.groups * shape.copied_rows
    )
    mbarrier.expect(
        filled, recipe.stored_planes * LINES * shape.depth * b_buffers.dtype.primitive_bitwidth // 8
    )
    for plane in gl.static_range(recipe.stored_planes):
        slot = stage * recipe.stored_planes + plane
        for group in gl.static_range(0 if shape.gathers else shape.groups):
            top, left = _corner(a, row + group * ROWS, k)
            tma_load(
                a.source, [a_first + plane, top, left], filled, a_buffers.index(slot * shape.groups + group)
            )
        top, left = _corner(b, column, k)
        tma_load(b.source, [b_first + plane, top, left], filled, b_buffers.index(slot))


@gluon.jit
def _produce(a, b, schedule, gate, ring, recipe: gl.constexpr, shape: gl.constexpr):
    _, _, _, empty = ring
    step = 0
    for item in range(gl.program_id(0), schedule.items, gl.num_programs(0)):
        matrix, row, column, start, stop = tiles.locate(schedule, item)
        await_inputs_after(matrix + row + column + start + stop)
        if guard.admits(gate, schedule, matrix, row, column):
            a_place, a_digits = tiles.planes_at(a, schedule, matrix, row)
            b_place, b_digits = tiles.planes_at(b, schedule, matrix, column)
            for order in range(tiles.digit_orders(a_digits, b_digits, recipe) - 1, -1, -1):
                first, last = tiles.digit_pairs(order, a_digits, b_digits)
                for i in range(first, last):
                    a_first, b_first = a_place * a.slots + i, b_place * b.slots + order - i
                    for k in range(start, stop, shape.depth):
                        stage = step % shape.stages
                        mbarrier.wait(empty.index(stage), (step // shape.stages & 1) ^ 1)
                        _fill(stage, a, b, a_first, b_first, row, column, k, ring, recipe, shape)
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
            as_matrix(buffer, outlet.transposed).store(parts[0])
            fence_async_shared()
            top, left = _corner(outlet, row, left)
            tma_store(outlet.source, [tiles.place(outlet, result, matrix), top, left], buffer)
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
    LAYOUT: gl.constexpr = sums_layout(schedule.columns, recipe.primitive)
    staging = None
    if given(outlet):
        staging = _allocate(outlet, outlet.source.dtype, shape.buffers, ROWS, shape.piece)
    step = 0
    for item in range(gl.program_id(0), schedule.items, gl.num_programs(0)):
        matrix, row, column, start, stop = tiles.locate(schedule, item)
        await_inputs_after(matrix + row + column + start + stop)
        if guard.admits(gate, schedule, matrix, row, column):
            a_place, a_digits = tiles.planes_at(a, schedule, matrix, row)
            b_place, b_digits = tiles.planes_at(b, schedule, matrix, column)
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
def _take_part(
    a, b, schedule, result, outlet, gate, ring, recipe: gl.constexpr, shape: gl.constexpr, ROLE: gl.constexpr
):
    if shape.groups > ROLE:
        _consume(a, b, schedule, result, outlet, gate, ring, recipe, shape, ROLE)
    else:
        _produce(a, b, schedule, gate, ring, recipe, shape)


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
        mbarrier.init(empty.index(stage), count=shape.groups)
    fence_async_shared()
    SLOTS: gl.constexpr = shape.stages * recipe.stored_planes
    a_buffers = _allocate(
        a, b.source.dtype if shape.gathers else a.source.dtype, SLOTS * shape.groups, ROWS, shape.depth
    )
    ring = a_buffers, _allocate(b, b.source.dtype, SLOTS, schedule.columns, shape.depth), full, empty
    if given(gate):
        await_inputs()  # otherwise each warp waits only once it has worked out its first tile
    if guard.is_open(gate):
        gl.warp_specialize(
            [
                (_take_part, (a, b, schedule, result, outlet, gate, ring, recipe, shape, role))
                for role in _each(shape.groups + 1)
            ],
            [4 if i + 1 < shape.groups or shape.gathers else 1 for i in _each(shape.groups)],
            [
                shape.registers if i + 1 < shape.groups else shape.producer_registers
                for i in _each(shape.groups)
            ],
        )
