"""The Hopper GEMM of a quantised operand: persistent and warp-specialised, on TMA and wgmma.

Only wgmma's left operand can be in registers, where a weight is decoded. So the transpose is computed, as in
Machete: a tile's rows are the weight's, and its columns are rows of x.

    x      --TMA--> [ stages  ] ----------------------------> wgmma --> epilogue
    codes  --TMA--> [ stages  ] --+--> decode --> registers ----^
    fields --TMA--> [ windows ] --'

With split-K, each block of a cluster takes one slice of one tile, and they add their sums in shared memory.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from anymul.backends.cuda.common.device import scheduler
from anymul.backends.cuda.common.device.matrices import batch_offset
from anymul.backends.cuda.common.device.ptx import warps
from anymul.backends.cuda.common.device.ptx.pdl import grid_dependency_wait
from anymul.backends.cuda.kernels.hopper.device import stores
from anymul.backends.cuda.kernels.hopper.device.main_loop import WorkItem, allocate
from anymul.backends.cuda.kernels.quantized.device import mma, pipeline, ptx, results
from anymul.backends.cuda.toolchain.builtins import each, given


@gluon.jit
def _locate(item, source, schedule, sizes: gl.constexpr):
    if sizes.reduces:
        matrix, row, column = scheduler.tile_origin(schedule, ptx.special("clusterid.x"))
        split = ptx.special("cluster_ctarank")
        start = (split * source.stages + gl.minimum(split, source.longer)) * sizes.depth
        stop = gl.minimum(start + (source.stages + (split < source.longer)) * sizes.depth, schedule.k)
    else:
        matrix, row, column, start, stop = scheduler.locate(schedule, item)
    left = batch_offset(matrix, schedule.batch, source.left_places)
    right = batch_offset(matrix, schedule.batch, source.right_places)
    return WorkItem(item, matrix, row, column, gl.to_tensor(start), stop, left, 1, right, 1, stop)


@gluon.jit
def _await_previous_launch(work):
    """Wait, once the item is located. Without a use that it cannot move, ptxas puts the divisions off."""
    warps.run("@$1 nanosleep.u32 0;", ",b", (work.row + work.column + work.stop < 0,))
    grid_dependency_wait()


@gluon.jit
def _fetch(source, schedule, memory, SIDE: gl.constexpr, sizes: gl.constexpr):
    """Run the warp that loads one side of each of the block's items."""
    zero = gl.to_tensor(0)
    ring = zero, zero, zero
    items = gl.program_id(0) + 1 if sizes.reduces else schedule.items
    for item in range(gl.program_id(0), items, 1 if sizes.reduces else gl.num_programs(0)):
        work = _locate(item, source, schedule, sizes)
        if SIDE == 0 and sizes.swap and item == gl.program_id(0):
            pipeline.prefetch(work, source, sizes)
        _await_previous_launch(work)
        ring = pipeline.produce(ring, work, source, memory, SIDE, sizes)


@gluon.jit
def _produce(source, schedule, sizes: gl.constexpr):
    """Run the producer's warpgroup, of which two warps fetch."""
    if sizes.reduces:
        results.declare_ready(source.splits)
    warp = warps.uniform(warps.thread_in(4) >> 5)
    for side in gl.static_range(2):
        if warp == side:
            _fetch(source, schedule, pipeline.base(sizes), side, sizes)


@gluon.jit
def _sums(ring, work, source, memory, top, part, sizes: gl.constexpr):
    """Multiply a warpgroup's share of an item: the rows from `top` on, and one part of each stage's K."""
    _await_previous_launch(work)
    if sizes.weights is None:
        acc, ring = mma.in_fp8(ring, work, source, memory, top, sizes)
    elif sizes.copied > 0:
        acc, ring = mma.in_float32(ring, work, source, memory, top, part, sizes)
    else:
        acc, ring = mma.with_decoding(ring, work, source, memory, top, part, sizes)
    return acc, ring


@gluon.jit
def _consume_a_slice(source, schedule, result, sizes: gl.constexpr):
    """Run all the warpgroups that multiply the block's slice of a tile."""
    if sizes.sums > 0:
        results.declare_ready(source.splits)
    memory, zero = pipeline.base(sizes), gl.to_tensor(0)
    group = warps.uniform(warps.thread_in(4 * sizes.groups) >> 7) if sizes.groups > 1 else zero
    top, part = group // sizes.parts * (64 * sizes.blocks), group % sizes.parts
    work = _locate(gl.program_id(0), source, schedule, sizes)
    acc, _ = _sums((zero, zero, zero), work, source, memory, top, part, sizes)
    results.reduce(acc, work, top, part, source, result, memory, sizes)


@gluon.jit
def _consume_tiles(source, schedule, result, c_descriptor, sizes: gl.constexpr, GROUP: gl.constexpr):
    """Run one warpgroup of a persistent block."""
    memory, staging, zero = pipeline.base(sizes), None, gl.to_tensor(0)
    ring, top = (zero, zero, zero), zero + GROUP * 64 * sizes.blocks
    if not sizes.swap and GROUP == 1:
        mma.pass_turn(zero + GROUP)
    if given(c_descriptor):
        staging = allocate(
            c_descriptor, c_descriptor.source.dtype, sizes.store.buffers, 64, sizes.store.piece
        )
    for item in range(gl.program_id(0), schedule.items, gl.num_programs(0)):
        work = _locate(item, source, schedule, sizes)
        acc, ring = _sums(ring, work, source, memory, top, zero, sizes)
        for block in gl.static_range(sizes.blocks):
            tile, first = (results.as_tensor(acc[block], sizes.recipe.primitive),), top + 64 * block
            stores.finish(
                tile, work, first, schedule, result, c_descriptor, staging, sizes.recipe, sizes.store
            )
    if given(c_descriptor):
        tma.store_wait(0)


@gluon.jit
def _take_part(source, schedule, result, c_descriptor, sizes: gl.constexpr, ROLE: gl.constexpr):
    if len(sizes.registers) - 1 == ROLE:
        _produce(source, schedule, sizes)
    elif sizes.reduces:
        _consume_a_slice(source, schedule, result, sizes)
    else:
        _consume_tiles(source, schedule, result, c_descriptor, sizes, ROLE)


@gluon.jit
def multiply(
    left, right, left_fields, right_fields, source, schedule, result, c_descriptor, sizes: gl.constexpr
):
    """Compute the schedule's tiles. The first four arguments are tensor maps, reached by their addresses."""
    ROLES: gl.constexpr = len(sizes.registers)
    pipeline.set_up(sizes)
    fence_async_shared()
    warps.run("fence.mbarrier_init.release.cluster;", "", ())
    gl.warp_specialize(
        [(_take_part, (source, schedule, result, c_descriptor, sizes, role)) for role in each(ROLES)],
        [4 for _ in each(ROLES - 1)],
        [sizes.registers[i + 1] for i in each(ROLES - 1)],
    )
