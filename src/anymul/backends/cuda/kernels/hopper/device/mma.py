"""The ways in which a warpgroup of the Hopper program multiplies its next `count` stages into its sums."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from anymul.backends.cuda.common.device import split_terms
from anymul.backends.cuda.kernels.hopper.device import clusters, float64
from anymul.backends.cuda.toolchain.versions import barrier

# Scaled up by this, even a subnormal float32 splits into three planes without loss.
_LIFT = gl.constexpr(2.0**24)


class Ring(NamedTuple):
    """The stages in shared memory, and their barriers."""

    a: Any
    b: Any
    rim: Any  # B's columns past a power of two
    full: Any
    empty: Any
    turn: Any  # passes between warpgroups that have tiles of their own


@gluon.constexpr_function
def stage_layout(height, width, dtype):
    """How a tensor map's block lies in shared memory. `doubles` says why float64 differs."""
    layout = gl.NVMMASharedLayout.get_default_for([1, height, width], dtype)
    return gl.NVMMASharedLayout(64, 64, rank=3) if dtype.is_fp64() else layout


@gluon.constexpr_function
def sums_layout(columns, primitive):
    if primitive.itemsize == 8:
        return gl.NVMMADistributedLayout(
            [2, 0], [1, 4] if columns > 64 else [2, 2] if columns > 16 else [4, 1], [16, 8]
        )
    width = min(columns, 128) if primitive.is_exact else columns  # Triton 3.6 aborts on int8 at width 256
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 32 // primitive.itemsize.value])


@gluon.constexpr_function
def lines_layout(columns, vector):
    """A warp to a run of consecutive cells."""
    across = min(32, columns // vector)
    return gl.BlockedLayout([1, vector], [32 // across, across], [4, 1], [1, 0])


@gluon.jit
def as_matrix(buffer, TRANSPOSE: gl.constexpr):
    matrix = buffer.reshape([buffer.shape[1], buffer.shape[2]])
    return matrix.permute((1, 0)) if TRANSPOSE else matrix


@gluon.jit
def _right(buffer, b):
    return as_matrix(buffer, not b.transposed)


@gluon.jit
def _await_stage(ring, step, shape: gl.constexpr):
    stage = step % shape.stages
    mbarrier.wait(ring.full.index(stage), step // shape.stages & 1)
    return stage


@gluon.jit
def _release(ring, step, shape: gl.constexpr, pred=True):
    clusters.arrive(ring.empty.index(step % shape.stages), shape.cluster, pred)


@gluon.jit
def by_wgmma(
    high, low, step, count, a, b, ring, recipe: gl.constexpr, shape: gl.constexpr, ROLE: gl.constexpr
):
    """Multiply the next `count` stages, each given back once the one after it is under way.

    `low` sums the products of the lesser planes, or else the tile's rim.
    """
    HAS_LOW: gl.constexpr = recipe.planes > 1 or shape.rim > 0
    if shape.teams > 1:
        mbarrier.wait(ring.turn, 1 - ROLE)
    high_sums, low_sums = warpgroup_mma_init(high), warpgroup_mma_init(low)
    for n in range(count):
        stage = _await_stage(ring, step, shape)
        left, right = (), ()
        for plane in gl.static_range(recipe.planes):
            slot = stage * recipe.planes + plane
            left += (as_matrix(ring.a.index(slot * shape.groups + ROLE % shape.groups), a.transposed),)
            right += (_right(ring.b.index(slot), b),)
        keep = n > 0 if recipe.chunk > 0 else True
        for order in gl.static_range(recipe.planes - 1, 0, -1):
            for i in gl.static_range(order + 1):
                keep_low = keep if order == recipe.planes - 1 and i == 0 else True
                low_sums = warpgroup_mma(left[i], right[order - i], low_sums, use_acc=keep_low, is_async=True)
        high_sums = warpgroup_mma(left[0], right[0], high_sums, use_acc=keep, is_async=True)
        if shape.rim > 0:
            low_sums = warpgroup_mma(left[0], _right(ring.rim.index(stage), b), low_sums, is_async=True)
        if HAS_LOW:
            high, low = warpgroup_mma_wait(recipe.products + (shape.rim > 0), deps=(high_sums, low_sums))
            high_sums, low_sums = warpgroup_mma_init(high), warpgroup_mma_init(low)
        else:
            high_sums = warpgroup_mma_init(warpgroup_mma_wait(1, deps=(high_sums,)))
        _release(ring, step + shape.stages - 1, shape, n > 0)
        step += 1
    if shape.teams > 1:
        mbarrier.arrive(ring.turn)  # before the last products are done, so that the tensor cores never pause
    if HAS_LOW:
        high, low = warpgroup_mma_wait(0, deps=(high_sums, low_sums))
    else:
        high = warpgroup_mma_wait(0, deps=(high_sums,))
    _release(ring, step - 1, shape)
    return high, low, step + (shape.teams - 1) * count


@gluon.jit
def in_float64(sums, step, count, a, b, ring, recipe: gl.constexpr, shape: gl.constexpr, GROUP: gl.constexpr):
    """wgmma does not take float64. A recipe with chunks sums each stage apart."""
    for _ in range(count):
        stage = _await_stage(ring, step, shape)
        left = as_matrix(ring.a.index(stage * shape.groups + GROUP), a.transposed)
        right = _right(ring.b.index(stage), b)
        if recipe.chunk > 0:
            sums += float64.multiply_add(gl.zeros_like(sums), left, right, b)
        else:
            sums = float64.multiply_add(sums, left, right, b)
        _release(ring, step, shape)
        step += 1
    return sums, step


@gluon.jit
def start_planes(sums, left, right):
    """Start the products of A's planes, which are in registers, and B's. One plane is added to `sums`.

    More start a sum afresh, with the small products, so that only the last is added to a sum of full size.
    """
    pending = warpgroup_mma_init(gl.zeros_like(sums) if len(left) > 1 else sums)
    for order in gl.static_range(len(left) - 1, -1, -1):
        for i in gl.static_range(order + 1):
            keep = len(left) == 1 or order < len(left) - 1 or i > 0
            pending = warpgroup_mma(left[i], right[order - i], pending, use_acc=keep, is_async=True)
    return pending


@gluon.jit
def with_splitting(total, step, count, a, b, ring, shape: gl.constexpr, GROUP: gl.constexpr):
    """Float32 stages, as three bfloat16 planes: A's in registers, and B's in shared memory."""
    LAYOUT: gl.constexpr = total.type.layout
    B_SHAPE: gl.constexpr = [ring.b.shape[2], ring.b.shape[3]]
    B_LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for(B_SHAPE, gl.bfloat16)
    b_planes = gl.allocate_shared_memory(gl.bfloat16, [3, B_SHAPE[0], B_SHAPE[1]], B_LAYOUT)
    for _ in range(count):
        stage = _await_stage(ring, step, shape)
        parts = split_terms.triples(
            as_matrix(ring.b.index(stage), False).load(lines_layout(B_SHAPE[1], 4)) * _LIFT
        )
        right = ()
        for i in gl.static_range(3):
            b_planes.index(i).store(parts[i])
            right += (b_planes.index(i) if b.transposed else b_planes.index(i).permute((1, 0)),)
        whole_left = as_matrix(ring.a.index(stage * shape.groups + GROUP), a.transposed)
        left = split_terms.triples(whole_left.load(gl.DotOperandLayout(0, LAYOUT, 2)) * _LIFT)
        fence_async_shared()
        barrier()

        pending = start_planes(total, left, right)
        sums, _, _, _ = warpgroup_mma_wait(0, deps=(pending, left[0], left[1], left[2]))

        # Splitting an infinity makes NaN, and the lift can overflow: both show in the sums.
        if gl.sum(gl.sum(sums * 0, 1), 0) == 0:
            total += sums * (1 / _LIFT**2)
        else:
            wide = gl.convert_layout(total, gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8])).to(gl.float64)
            wide = float64.multiply_add(wide, whole_left, _right(ring.b.index(stage), b), b)
            total = gl.convert_layout(wide.to(gl.float32), LAYOUT)
        _release(ring, step, shape)
        step += 1
    return total, step
