"""The Hopper GEMM in one launch, on operands whose rows start anywhere.

    A, B --TMA--> [ ring of stages ] --A--> registers ---------------> wgmma --> epilogue --> C
                                     --B--> [ two slots of planes ] ----^

The producer warpgroup fills the ring, by `row_classes`. A second warpgroup converts each tile of B into the
terms that wgmma reads. The consumers each read 64 rows of A, multiply, and store their own accumulators.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma_wait,
)

from anymul.backends.cuda.common.device import accumulators, epilogue, layouts, scheduler, sectors, split_k
from anymul.backends.cuda.common.device.ptx import threads, warps
from anymul.backends.cuda.common.device.ptx.pdl import grid_dependency_wait_after
from anymul.backends.cuda.common.device.splitting import split_terms
from anymul.backends.cuda.kernels.unaligned.device import row_classes

# Each stage's barriers.
_FULL, _CONVERTED, _EMPTY = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)


@gluon.jit
def _barrier(memory, step, KIND: gl.constexpr, sizes: gl.constexpr):
    return memory + sizes.barriers + 8 * (KIND * sizes.stages + step % sizes.stages)


@gluon.jit
def _await(memory, step, KIND: gl.constexpr, sizes: gl.constexpr):
    """Wait on a step's barrier. Steps count from `sizes.stages`, so that the ring starts out empty."""
    warps.wait(_barrier(memory, step, KIND, sizes), ~(step // sizes.stages) & 1)


@gluon.jit
def _buffers(memory, step, sizes: gl.constexpr):
    """Return where the step's tiles of A and B lie."""
    stage = memory + step % sizes.stages * sizes.stage_bytes
    return stage, stage + sizes.a.nbytes


@gluon.jit
def _locate(schedule, item):
    work = scheduler.locate(schedule, item)
    grid_dependency_wait_after(work[0] + work[1] + work[2] + work[3] + work[4])
    return work


@gluon.jit
def _corner(source, schedule, matrix, row, k):
    """Return a tile's first row and column in memory order."""
    first = scheduler.place(source, schedule, matrix)
    return (first + k, row) if source.transposed else (first + row, k)


@gluon.jit
def _produce(a, b, schedule, memory, sizes: gl.constexpr):
    warp, step = warps.uniform(warps.thread_in(4) // 32), sizes.stages
    for item in range(gl.program_id(0), schedule.items, gl.num_programs(0)):
        matrix, row, column, start, stop = _locate(schedule, item)
        for k in range(start, stop, sizes.depth):
            a_smem, b_smem = _buffers(memory, step, sizes)
            filled = _barrier(memory, step, _FULL, sizes)
            _await(memory, step - sizes.stages, _EMPTY, sizes)
            row_classes.fetch(b, _corner(b, schedule, matrix, column, k), warp, b_smem, filled, sizes.b)
            row_classes.fetch(a, _corner(a, schedule, matrix, row, k), warp, a_smem, filled, sizes.a)
            step += 1


@gluon.jit
def _read(source, row, memory, rows, ks, left, smem: gl.constexpr):
    """Load elements of a staged tile, with zeros past the end of K, which is `left` away."""
    if source.transposed:
        x = row_classes.read(source, row, memory, ks, rows, smem)
    else:
        x = row_classes.read(source, row, memory, rows, ks, smem)
    if left < (smem.rows if source.transposed else smem.columns):
        warps.meet()  # which keeps this a branch
        x = gl.where(ks.fixed < left - ks.own, x, 0)
    return x


@gluon.jit
def _split(x, rows, count, recipe: gl.constexpr):
    """Return the split terms, and whether they lose anything of the first `count` rows, anywhere in the warp.

    They do where a value is not finite, or so small that its last bits lie below bfloat16's least.
    """
    parts, is_lossy = (x,), False
    if recipe.algorithm == "inline bf16x6":
        high, middle, low = split_terms.three_terms(x)
        parts = high.to(gl.bfloat16), middle.to(gl.bfloat16), low.to(gl.bfloat16)
        rest = low.to(gl.int32, bitcast=True)
        is_lossy = warps.any_bits(rest, 0xFFFF)
        if is_lossy:  # what lies past the edge must not decide the bits of the result
            is_lossy = warps.any_bits(gl.where(rows.own + rows.fixed < count, rest, 0), 0xFFFF)
    return parts, is_lossy


@gluon.constexpr_function
def _converting_layout(depth, columns, transposed):
    """Return a layout of B as K by N in which a warp reads along a staged row, and a thread writes eight."""
    along = min(4, (columns if transposed else depth) // 32)
    if transposed:
        return gl.BlockedLayout([8, 1], [1, 32], [4 // along, along], [0, 1])
    return gl.BlockedLayout([1, 8], [32, 1], [along, 4 // along], [1, 0])


@gluon.jit
def _convert(a, b, schedule, memory, b_planes, recipe: gl.constexpr, sizes: gl.constexpr):
    LAYOUT: gl.constexpr = _converting_layout(sizes.depth, schedule.columns, b.transposed)
    ks = layouts.split_indices(sizes.depth, 0, LAYOUT, sizes.k_period)
    columns = layouts.split_indices(schedule.columns, 1, LAYOUT)
    flag, step = memory + sizes.flags + warps.thread_in(4) // 32, sizes.stages
    for item in range(gl.program_id(0), schedule.items, gl.num_programs(0)):
        matrix, _, column, start, stop = _locate(schedule, item)
        row = _corner(b, schedule, matrix, column, start)[0]
        for k in range(start, stop, sizes.depth):
            _await(memory, step, _FULL, sizes)
            x = _read(b, row, _buffers(memory, step, sizes)[1], columns, ks, stop - k, sizes.b)
            parts, is_lossy = _split(x, columns, schedule.n - column, recipe)
            _await(memory, step - 2, _EMPTY, sizes)  # the planes have two slots
            for plane in gl.static_range(recipe.terms):
                b_planes.index(step % 2 * recipe.terms + plane).store(parts[plane])
            if recipe.algorithm == "inline bf16x6":
                threads.store(flag + step % 2 * 4, (is_lossy.to(gl.int8),), True)
            fence_async_shared()
            warps.arrive(_barrier(memory, step, _CONVERTED, sizes))
            step += 1


@gluon.jit
def _on_cores(acc, a, b, a_row, b_row, memory, step, count, sizes: gl.constexpr):
    """Return a stage's product in float32's own arithmetic, on the CUDA cores."""
    LAYOUT: gl.constexpr = acc.type.layout
    rows = layouts.split_indices(acc.shape[0], 0, LAYOUT, sizes.row_period)
    columns = layouts.split_indices(acc.shape[1], 1, LAYOUT)
    a_smem, b_smem = _buffers(memory, step, sizes)
    acc = gl.zeros_like(acc)
    for k in range(gl.minimum(count, sizes.depth)):
        left = _read(a, a_row, a_smem, rows, layouts.Indices(k, 0), sizes.depth, sizes.a)
        acc += left * _read(b, b_row, b_smem, columns, layouts.Indices(k, 0), sizes.depth, sizes.b)
    return acc


@gluon.jit
def _read_a(a, row, rows, ks, memory, step, left, sizes: gl.constexpr):
    _await(memory, step, _FULL, sizes)
    return _read(a, row, _buffers(memory, step, sizes)[0], rows, ks, left, sizes.a)


@gluon.jit
def _sweep(a, b, schedule, work, memory, b_planes, step, recipe: gl.constexpr, sizes: gl.constexpr):
    """Return a tile's sums. The next stage of A is read early, unless wgmma still reads its registers."""
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, schedule.columns, 16])
    SPLITS: gl.constexpr = recipe.algorithm == "inline bf16x6"
    LEFT: gl.constexpr = gl.DotOperandLayout(0, LAYOUT, 2)
    rows = layouts.split_indices(schedule.rows, 0, LEFT, sizes.row_period)
    ks = layouts.split_indices(sizes.depth, 1, LEFT, sizes.k_period)
    matrix, row, column, start, stop = work
    a_row, b_row = (
        _corner(a, schedule, matrix, row, start)[0],
        _corner(b, schedule, matrix, column, start)[0],
    )
    total = gl.zeros((schedule.rows, schedule.columns), gl.float32, LAYOUT)
    x = _read_a(a, a_row, rows, ks, memory, step, stop - start, sizes)
    for left in range(stop - start, 0, -sizes.depth):
        parts, is_lossy = _split(x, rows, schedule.m - row, recipe)
        _await(memory, step, _CONVERTED, sizes)
        if sizes.ping_pong:
            warps.ping_pong_wait()
        right = ()
        for plane in gl.static_range(recipe.terms):
            right += (b_planes.index(step % 2 * recipe.terms + plane),)
        pending = accumulators.start_products(total, parts, right)
        if sizes.ping_pong:
            warps.ping_pong_signal()
        if SPLITS and left > sizes.depth:
            x = _read_a(a, a_row, rows, ks, memory, step + 1, left - sizes.depth, sizes)
        if SPLITS:
            is_lossy |= warps.uniform(threads.load(memory + sizes.flags + step % 2 * 4, gl.int32, 4)[0]) != 0
        acc = warpgroup_mma_wait(0, deps=(pending,) + parts)[0]  # noqa: RUF005
        if SPLITS:
            if is_lossy:
                acc = _on_cores(acc, a, b, a_row, b_row, memory, step, left, sizes)
            acc += total
        total = acc
        warps.arrive(_barrier(memory, step, _EMPTY, sizes))
        step += 1
        if not SPLITS and left > sizes.depth:
            x = _read_a(a, a_row, rows, ks, memory, step, left - sizes.depth, sizes)
    return total, step


@gluon.jit
def _consume(a, b, schedule, result, memory, b_planes, recipe: gl.constexpr, sizes: gl.constexpr):
    if sizes.ping_pong and warps.thread_in(gl.num_warps()) >= 32 * gl.num_warps() - 128:
        warps.ping_pong_signal()
    step = sizes.stages
    for item in range(gl.program_id(0), schedule.items, gl.num_programs(0)):
        work = _locate(schedule, item)
        acc, step = _sweep(a, b, schedule, work, memory, b_planes, step, recipe, sizes)
        _finish(acc, schedule, result, item, work[0], work[1], work[2], memory, sizes)


@gluon.jit
def _finish(acc, schedule, result, item, matrix, row, column, memory, sizes: gl.constexpr):
    LAYOUT: gl.constexpr = acc.type.layout
    down = layouts.split_indices(schedule.rows, 0, LAYOUT, sizes.row_period)
    across = layouts.split_indices(schedule.columns, 1, LAYOUT)
    rows, columns = down.own + down.fixed, across.own + across.fixed
    if schedule.partials is not None:
        split_k.store_partial(schedule, item, row, column, rows, columns, acc)
    elif sizes.staging_bytes > 0:
        pieces = epilogue.finish(result, matrix, row + rows, column + columns, acc, acc)
        staging = memory + sizes.staging
        sectors.store(
            pieces, result.c, result.batch, matrix, row, column, schedule.overlap, staging, sizes.row_period
        )
    else:
        epilogue.store(result, matrix, row + rows, column + columns, acc)


@gluon.jit
def multiply(maps, a, b, schedule, result, recipe: gl.constexpr, sizes: gl.constexpr):
    """Compute the schedule's tiles. `result` is None under split-K."""
    PLANE: gl.constexpr = recipe.primitive.triton
    SHARED: gl.constexpr = gl.NVMMASharedLayout.get_default_for(
        [sizes.depth, schedule.columns], PLANE, transposed=b.transposed
    )
    b_planes = gl.allocate_shared_memory(PLANE, [2 * recipe.terms, sizes.depth, schedule.columns], SHARED)
    memory, index = warps.room(sizes.nbytes), warps.thread_in(gl.num_warps())
    kind = index // sizes.stages
    arrivals = gl.where(kind == _FULL, 2 * sizes.a.period, gl.where(kind == _CONVERTED, 4, gl.num_warps()))
    warps.set_up(memory + sizes.barriers + 8 * index, arrivals, kind <= _EMPTY)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consume, (a, b, schedule, result, memory, b_planes, recipe, sizes)),
            (_convert, (a, b, schedule, memory, b_planes, recipe, sizes)),
            (_produce, (a, b, schedule, memory, sizes)),
        ],
        [4, 4],
        [sizes.converting_registers, sizes.fetching_registers],
    )
