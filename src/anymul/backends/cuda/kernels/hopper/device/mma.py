"""The Hopper kernel's consumer loops. Each multiplies the next `count` stages into the accumulators."""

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

from anymul.backends.cuda.common.device import accumulators
from anymul.backends.cuda.common.device.splitting import split_terms
from anymul.backends.cuda.kernels.hopper.device import clusters, float64
from anymul.backends.cuda.toolchain.versions import barrier


class Ring(NamedTuple):
    """The stages in shared memory, and their barriers."""

    a: Any
    b: Any
    n_remainder: Any  # B's columns past a power of two
    full: Any
    empty: Any
    ping_pong: Any  # the mbarrier that orders the two warpgroups' main loops


@gluon.constexpr_function
def accumulator_layout(columns, primitive):
    if primitive.itemsize == 8:
        return gl.NVMMADistributedLayout(
            [2, 0], [1, 4] if columns > 64 else [2, 2] if columns > 16 else [4, 1], [16, 8]
        )
    width = min(columns, 128) if primitive.is_exact else columns  # Triton 3.6 aborts on int8 at width 256
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 32 // primitive.itemsize.value])


@gluon.constexpr_function
def row_layout(columns, vector):
    """Return a layout in which each warp takes consecutive elements of a row."""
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
def await_stage(ring, step, sizes: gl.constexpr):
    stage = step % sizes.stages
    mbarrier.wait(ring.full.index(stage), step // sizes.stages & 1)
    return stage


@gluon.jit
def release(ring, step, sizes: gl.constexpr, pred=True):
    clusters.arrive(ring.empty.index(step % sizes.stages), sizes.cluster, pred)


@gluon.jit
def by_wgmma(
    high, low, step, count, a, b, ring, recipe: gl.constexpr, sizes: gl.constexpr, ROLE: gl.constexpr
):
    """Multiply the next `count` stages, releasing each once the one after it is under way.

    `low` sums the products of the lesser terms, or else the tile's N remainder.
    """
    HAS_LOW: gl.constexpr = recipe.terms > 1 or sizes.n_remainder > 0
    if sizes.alternates:
        mbarrier.wait(ring.ping_pong, 1 - ROLE)
    high_acc, low_acc = warpgroup_mma_init(high), warpgroup_mma_init(low)
    for n in range(count):
        stage = await_stage(ring, step, sizes)
        if sizes.gathers:
            fence_async_shared()  # or wgmma might not see what `cp.async` wrote
        left, right = (), ()
        for plane in gl.static_range(recipe.terms):
            index = stage * recipe.terms + plane
            left += (as_matrix(ring.a.index(index * sizes.groups + ROLE % sizes.groups), a.transposed),)
            right += (_right(ring.b.index(index), b),)
        keep = n > 0 if recipe.interval > 0 or sizes.pooling > 1 else True
        for order in gl.static_range(recipe.terms - 1, 0, -1):
            for i in gl.static_range(order + 1):
                keep_low = keep if order == recipe.terms - 1 and i == 0 else True
                low_acc = warpgroup_mma(left[i], right[order - i], low_acc, use_acc=keep_low, is_async=True)
        high_acc = warpgroup_mma(left[0], right[0], high_acc, use_acc=keep, is_async=True)
        if sizes.n_remainder > 0:
            low_acc = warpgroup_mma(left[0], _right(ring.n_remainder.index(stage), b), low_acc, is_async=True)
        if HAS_LOW:
            high, low = warpgroup_mma_wait(
                recipe.products + (sizes.n_remainder > 0), deps=(high_acc, low_acc)
            )
            high_acc, low_acc = warpgroup_mma_init(high), warpgroup_mma_init(low)
        else:
            high_acc = warpgroup_mma_init(warpgroup_mma_wait(1, deps=(high_acc,)))
        release(ring, step + sizes.stages - 1, sizes, n > 0)
        step += 1
    if sizes.alternates:
        mbarrier.arrive(
            ring.ping_pong
        )  # before the last products are done, so that the tensor cores never pause
    if HAS_LOW:
        high, low = warpgroup_mma_wait(0, deps=(high_acc, low_acc))
    else:
        high = warpgroup_mma_wait(0, deps=(high_acc,))
    release(ring, step - 1, sizes)
    return high, low, step + (sizes.tiles_in_flight - 1) * count


@gluon.jit
def by_halves(step, count, ring, recipe: gl.constexpr, sizes: gl.constexpr, GROUP: gl.constexpr):
    """Return the two halves of a wide fp8 tile, which take turns in the accumulator that is promoted."""
    HALF: gl.constexpr = sizes.columns // 2
    acc = gl.zeros((sizes.rows, HALF), gl.float32, accumulator_layout(HALF, recipe.primitive))
    first, second = acc, acc
    for _ in range(count):
        stage = await_stage(ring, step, sizes)
        left = as_matrix(ring.a.index(stage * sizes.groups + GROUP), False)
        right = as_matrix(ring.b.index(stage), False)
        acc = warpgroup_mma(left, right.slice(0, HALF).permute((1, 0)), acc, use_acc=False, is_async=True)
        acc = warpgroup_mma_wait(0, deps=(acc,))
        first += acc
        acc = warpgroup_mma(left, right.slice(HALF, HALF).permute((1, 0)), acc, use_acc=False, is_async=True)
        acc = warpgroup_mma_wait(0, deps=(acc,))
        release(ring, step, sizes)
        second += acc
        step += 1
    return (first, second), step


@gluon.jit
def in_float64(acc, step, count, a, b, ring, recipe: gl.constexpr, sizes: gl.constexpr, GROUP: gl.constexpr):
    """Multiply float64 stages by `mma.sync`, as wgmma has none. With promotion each is summed apart."""
    for _ in range(count):
        stage = await_stage(ring, step, sizes)
        left = as_matrix(ring.a.index(stage * sizes.groups + GROUP), a.transposed)
        right = _right(ring.b.index(stage), b)
        if recipe.interval > 0:
            acc += float64.multiply_add(gl.zeros_like(acc), left, right, b)
        else:
            acc = float64.multiply_add(acc, left, right, b)
        release(ring, step, sizes)
        step += 1
    return acc, step


@gluon.jit
def start_afresh(like, left, right):
    """Start `left @ right` in a new accumulator of the type of `like`."""
    return warpgroup_mma(left, right, warpgroup_mma_init(gl.zeros_like(like)), use_acc=False, is_async=True)


@gluon.jit
def _start_commuting_products(like, left, right):
    """Start BF16x6's products, with those that change places with the operands in accumulators apart."""
    upper = warpgroup_mma(left[0], right[1], start_afresh(like, left[0], right[2]), is_async=True)
    lower = warpgroup_mma(left[1], right[0], start_afresh(like, left[2], right[0]), is_async=True)
    upper, lower, _, _, _ = warpgroup_mma_wait(0, deps=(upper, lower, left[0], left[1], left[2]))
    pending = warpgroup_mma(left[1], right[1], warpgroup_mma_init(upper + lower), is_async=True)
    return warpgroup_mma(left[0], right[0], pending, is_async=True)


@gluon.jit
def skip(step, count, ring, sizes: gl.constexpr):
    """Release the next `count` stages unread."""
    for _ in range(count):
        await_stage(ring, step, sizes)
        release(ring, step, sizes)
        step += 1
    return step


@gluon.jit
def with_splitting(
    total, step, count, a, b, ring, recipe: gl.constexpr, sizes: gl.constexpr, GROUP: gl.constexpr
):
    """Multiply float32 stages by BF16x6, splitting A's terms into registers and B's into shared memory."""
    LAYOUT: gl.constexpr = total.type.layout
    B_SHAPE: gl.constexpr = [ring.b.shape[2], ring.b.shape[3]]
    B_LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for(B_SHAPE, gl.bfloat16)
    b_planes = gl.allocate_shared_memory(gl.bfloat16, [3, B_SHAPE[0], B_SHAPE[1]], B_LAYOUT)
    for _ in range(count):
        stage = await_stage(ring, step, sizes)
        parts = split_terms.to_bf16x6(as_matrix(ring.b.index(stage), False).load(row_layout(B_SHAPE[1], 4)))
        right = ()
        for i in gl.static_range(3):
            b_planes.index(i).store(parts[i])
            right += (b_planes.index(i) if b.transposed else b_planes.index(i).permute((1, 0)),)
        whole_left = as_matrix(ring.a.index(stage * sizes.groups + GROUP), a.transposed)
        left = split_terms.to_bf16x6(whole_left.load(gl.DotOperandLayout(0, LAYOUT, 2)))
        fence_async_shared()
        barrier()

        if recipe.commutes:
            pending = _start_commuting_products(total, left, right)
        else:
            pending = accumulators.start_products(total, left, right)
        acc, _, _, _ = warpgroup_mma_wait(0, deps=(pending, left[0], left[1], left[2]))

        # Splitting an infinity makes NaN, and the lift can overflow: both show in the sums.
        if gl.sum(gl.sum(acc * 0, 1), 0) == 0:
            total += acc * (1 / split_terms.LIFT**2)
        else:
            wide = gl.convert_layout(total, gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8])).to(gl.float64)
            wide = float64.multiply_add(wide, whole_left, _right(ring.b.index(stage), b), b)
            redone = gl.convert_layout(wide.to(gl.float32), LAYOUT)
            if recipe.by_element:
                total = gl.where(acc * 0 == 0, total + acc * (1 / split_terms.LIFT**2), redone)
            else:
                total = redone
        release(ring, step, sizes)
        step += 1
    return total, step
