"""The tiled product for Hopper in one launch, on operands whose lines start anywhere.

One warpgroup fills a ring of stages with the `images` of A and B. One turns B's into the planes that wgmma
reads. The others each read 64 rows of A's into registers, multiply, and store their own sums.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma_wait,
)

from anymul.backends.cuda.common.device import epilogue, scheduler, sectors, split_terms
from anymul.backends.cuda.common.device.ptx import threads, warps
from anymul.backends.cuda.common.device.ptx.pdl import await_inputs_after
from anymul.backends.cuda.kernels.hopper.device import mma
from anymul.backends.cuda.kernels.unaligned.device import row_classes

# Each stage's barriers.
_FULL, _CONVERTED, _EMPTY = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)


@gluon.jit
def _barrier(memory, step, KIND: gl.constexpr, shape: gl.constexpr):
    return memory + shape.barriers + 8 * (KIND * shape.stages + step % shape.stages)


@gluon.jit
def _await(memory, step, KIND: gl.constexpr, shape: gl.constexpr):
    """Steps count from `shape.stages`, so that the stages before the first are empty."""
    warps.wait(_barrier(memory, step, KIND, shape), ~(step // shape.stages) & 1)


@gluon.jit
def _images(memory, step, shape: gl.constexpr):
    """Where the step's images of A and B lie."""
    stage = memory + step % shape.stages * shape.stage_bytes
    return stage, stage + shape.a.nbytes


@gluon.jit
def _locate(schedule, item):
    work = scheduler.locate(schedule, item)
    await_inputs_after(work[0] + work[1] + work[2] + work[3] + work[4])
    return work


@gluon.jit
def _corner(source, schedule, matrix, line, k):
    """A tile's first line in memory, and its first cell."""
    first = scheduler.place(source, schedule, matrix)
    return (first + k, line) if source.transposed else (first + line, k)


@gluon.jit
def _produce(a, b, schedule, memory, shape: gl.constexpr):
    warp, step = warps.uniform(warps.thread_in(4) // 32), shape.stages
    for item in range(gl.program_id(0), schedule.items, gl.num_programs(0)):
        matrix, row, column, start, stop = _locate(schedule, item)
        for k in range(start, stop, shape.depth):
            a_image, b_image = _images(memory, step, shape)
            filled = _barrier(memory, step, _FULL, shape)
            _await(memory, step - shape.stages, _EMPTY, shape)
            row_classes.fetch(b, _corner(b, schedule, matrix, column, k), warp, b_image, filled, shape.b)
            row_classes.fetch(a, _corner(a, schedule, matrix, row, k), warp, a_image, filled, shape.a)
            step += 1


@gluon.jit
def _read(source, line, memory, lines, ks, left, image: gl.constexpr):
    """Past the end of K, which is `left` away, an image holds whatever comes next in memory."""
    if source.transposed:
        x = row_classes.read(source, line, memory, ks, lines, image)
    else:
        x = row_classes.read(source, line, memory, lines, ks, image)
    if left < (image.lines if source.transposed else image.cells):
        warps.meet()  # which keeps this a branch
        x = gl.where(ks.fixed < left - ks.own, x, 0)
    return x


@gluon.jit
def _split(x, lines, count, recipe: gl.constexpr):
    """The planes, and whether they lose anything of the first `count` lines, anywhere in the warp.

    They do where a value is not finite, or so small that its last bits lie below bfloat16's least.
    """
    parts, is_lossy = (x,), False
    if recipe.inline:
        high, middle, low = split_terms.thirds(x)
        parts = high.to(gl.bfloat16), middle.to(gl.bfloat16), low.to(gl.bfloat16)
        rest = low.to(gl.int32, bitcast=True)
        is_lossy = warps.any_bits(rest, 0xFFFF)
        if is_lossy:  # what lies past the edge must not decide the bits of the result
            is_lossy = warps.any_bits(gl.where(lines.own + lines.fixed < count, rest, 0), 0xFFFF)
    return parts, is_lossy


@gluon.constexpr_function
def _converting_layout(depth, columns, transposed):
    """For B as K by N. A warp reads along a line of the image, and each thread writes eight lines at once."""
    along = min(4, (columns if transposed else depth) // 32)
    if transposed:
        return gl.BlockedLayout([8, 1], [1, 32], [4 // along, along], [0, 1])
    return gl.BlockedLayout([1, 8], [32, 1], [along, 4 // along], [1, 0])


@gluon.jit
def _convert(a, b, schedule, memory, b_planes, recipe: gl.constexpr, shape: gl.constexpr):
    LAYOUT: gl.constexpr = _converting_layout(shape.depth, schedule.columns, b.transposed)
    ks = row_classes.indices(shape.depth, 0, LAYOUT, shape.k_period)
    columns = row_classes.indices(schedule.columns, 1, LAYOUT)
    flag, step = memory + shape.flags + warps.thread_in(4) // 32, shape.stages
    for item in range(gl.program_id(0), schedule.items, gl.num_programs(0)):
        matrix, _, column, start, stop = _locate(schedule, item)
        line = _corner(b, schedule, matrix, column, start)[0]
        for k in range(start, stop, shape.depth):
            _await(memory, step, _FULL, shape)
            x = _read(b, line, _images(memory, step, shape)[1], columns, ks, stop - k, shape.b)
            parts, is_lossy = _split(x, columns, schedule.n - column, recipe)
            _await(memory, step - 2, _EMPTY, shape)  # the planes have two slots
            for plane in gl.static_range(recipe.planes):
                b_planes.index(step % 2 * recipe.planes + plane).store(parts[plane])
            if recipe.inline:
                threads.store(flag + step % 2 * 4, (is_lossy.to(gl.int8),), True)
            fence_async_shared()
            warps.arrive(_barrier(memory, step, _CONVERTED, shape))
            step += 1


@gluon.jit
def _on_cores(sums, a, b, a_line, b_line, memory, step, count, shape: gl.constexpr):
    """A stage in float32's own arithmetic."""
    LAYOUT: gl.constexpr = sums.type.layout
    rows = row_classes.indices(sums.shape[0], 0, LAYOUT, shape.row_period)
    columns = row_classes.indices(sums.shape[1], 1, LAYOUT)
    a_image, b_image = _images(memory, step, shape)
    sums = gl.zeros_like(sums)
    for k in range(gl.minimum(count, shape.depth)):
        left = _read(a, a_line, a_image, rows, row_classes.Indices(k, 0), shape.depth, shape.a)
        sums += left * _read(b, b_line, b_image, columns, row_classes.Indices(k, 0), shape.depth, shape.b)
    return sums


@gluon.jit
def _read_a(a, line, rows, ks, memory, step, left, shape: gl.constexpr):
    _await(memory, step, _FULL, shape)
    return _read(a, line, _images(memory, step, shape)[0], rows, ks, left, shape.a)


@gluon.jit
def _sweep(a, b, schedule, work, memory, b_planes, step, recipe: gl.constexpr, shape: gl.constexpr):
    """A tile's sums. The next stage of A is read early, unless wgmma is still reading its registers."""
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, schedule.columns, 16])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, LAYOUT, 2)
    rows = row_classes.indices(schedule.rows, 0, LEFT, shape.row_period)
    ks = row_classes.indices(shape.depth, 1, LEFT, shape.k_period)
    matrix, row, column, start, stop = work
    a_line, b_line = (
        _corner(a, schedule, matrix, row, start)[0],
        _corner(b, schedule, matrix, column, start)[0],
    )
    total = gl.zeros((schedule.rows, schedule.columns), gl.float32, LAYOUT)
    x = _read_a(a, a_line, rows, ks, memory, step, stop - start, shape)
    for left in range(stop - start, 0, -shape.depth):
        parts, is_lossy = _split(x, rows, schedule.m - row, recipe)
        _await(memory, step, _CONVERTED, shape)
        if shape.takes_turns:
            warps.take_turn()
        right = ()
        for plane in gl.static_range(recipe.planes):
            right += (b_planes.index(step % 2 * recipe.planes + plane),)
        pending = mma.start_planes(total, parts, right)
        if shape.takes_turns:
            warps.give_turn()
        if recipe.inline and left > shape.depth:
            x = _read_a(a, a_line, rows, ks, memory, step + 1, left - shape.depth, shape)
        if recipe.inline:
            is_lossy |= warps.uniform(threads.load(memory + shape.flags + step % 2 * 4, gl.int32, 4)[0]) != 0
        sums = warpgroup_mma_wait(0, deps=(pending,) + parts)[0]  # noqa: RUF005
        if recipe.inline:
            if is_lossy:
                sums = _on_cores(sums, a, b, a_line, b_line, memory, step, left, shape)
            sums += total
        total = sums
        warps.arrive(_barrier(memory, step, _EMPTY, shape))
        step += 1
        if not recipe.inline and left > shape.depth:
            x = _read_a(a, a_line, rows, ks, memory, step, left - shape.depth, shape)
    return total, step


@gluon.jit
def _consume(a, b, schedule, result, memory, b_planes, recipe: gl.constexpr, shape: gl.constexpr):
    if shape.takes_turns and warps.thread_in(gl.num_warps()) >= 32 * gl.num_warps() - 128:
        warps.give_turn()
    step = shape.stages
    for item in range(gl.program_id(0), schedule.items, gl.num_programs(0)):
        work = _locate(schedule, item)
        sums, step = _sweep(a, b, schedule, work, memory, b_planes, step, recipe, shape)
        _finish(sums, schedule, result, item, work[0], work[1], work[2], memory, shape)


@gluon.jit
def _finish(sums, schedule, result, item, matrix, row, column, memory, shape: gl.constexpr):
    LAYOUT: gl.constexpr = sums.type.layout
    down = row_classes.indices(schedule.rows, 0, LAYOUT, shape.row_period)
    across = row_classes.indices(schedule.columns, 1, LAYOUT)
    rows, columns = down.own + down.fixed, across.own + across.fixed
    if schedule.partials is not None:
        scheduler.store_partial(schedule, item, row, column, rows, columns, sums)
    elif shape.staging_bytes > 0:
        pieces = epilogue.finish(result, matrix, row + rows, column + columns, sums, sums)
        staging = memory + shape.staging
        sectors.store(
            pieces, result.c, result.batch, matrix, row, column, schedule.overlap, staging, shape.row_period
        )
    else:
        epilogue.store(result, matrix, row + rows, column + columns, sums)


@gluon.jit
def multiply(maps, a, b, schedule, result, recipe: gl.constexpr, shape: gl.constexpr):
    """`result` is None if K is split."""
    PLANE: gl.constexpr = recipe.primitive.triton
    SHARED: gl.constexpr = gl.NVMMASharedLayout.get_default_for(
        [shape.depth, schedule.columns], PLANE, transposed=b.transposed
    )
    b_planes = gl.allocate_shared_memory(PLANE, [2 * recipe.planes, shape.depth, schedule.columns], SHARED)
    memory, index = warps.room(shape.nbytes), warps.thread_in(gl.num_warps())
    kind = index // shape.stages
    arrivals = gl.where(kind == _FULL, 2 * shape.a.period, gl.where(kind == _CONVERTED, 4, gl.num_warps()))
    warps.set_up(memory + shape.barriers + 8 * index, arrivals, kind <= _EMPTY)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consume, (a, b, schedule, result, memory, b_planes, recipe, shape)),
            (_convert, (a, b, schedule, memory, b_planes, recipe, shape)),
            (_produce, (a, b, schedule, memory, shape)),
        ],
        [4, 4],
        [shape.converting_registers, shape.fetching_registers],
    )
