"""Float64 products of operands in shared memory, on Hopper's widest instruction for them.

Triton's own `mma_v2` uses one of half the rate after 3.6, so this names the instruction itself. Tensors are
regrouped, at no cost, as [row tile, row warp, column tile, column warp, lane // 4, lane % 4, register].
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

_INSTRUCTION = gl.constexpr(
    "mma.sync.aligned.m16n8k16.row.col.f64.f64.f64.f64 {$0, $1, $2, $3}, "
    "{$4, $5, $6, $7, $8, $9, $10, $11}, {$12, $13, $14, $15}, {$16, $17, $18, $19};"
)
_CONSTRAINTS = gl.constexpr(",".join(["=d"] * 4 + ["d"] * 16))


@gluon.constexpr_function
def _moved(layout, sizes, move, more_registers=()):
    """Return a linear layout in which each bit of a register, lane or warp takes the step `move(*step)`."""
    registers, lanes, warps = (
        [move(*step) for step in steps] for steps in (layout.reg_bases, layout.lane_bases, layout.warp_bases)
    )
    return gl.DistributedLinearLayout([*more_registers, *registers], lanes, warps, [], sizes)


@gluon.constexpr_function
def _reordered(layout, side):
    """Return the layout with bits 1 and 2 of K exchanged.

    Any order of K will do if both operands share it, and in this one a 64-byte swizzle has no bank conflict
    in either orientation.
    """
    order = {2: 4, 4: 2}
    return _moved(layout, layout.shape, lambda i, j: [order.get(i, i), j] if side else [i, order.get(j, j)])


@gluon.constexpr_function
def _compacted(layout, transposed):
    """Return a layout that gives each thread both parts of the complex numbers behind its share of B."""
    depth, columns = layout.shape
    if transposed:
        return _moved(layout, [depth // 2, columns], lambda k, n: [k // 2, n & ~1], [[0, 1]])
    return _moved(layout, [depth, columns // 2], lambda k, n: [k & ~1, n // 2], [[1, 0]])


@gluon.jit
def _expand(right, k: gl.constexpr, descriptor, LAYOUT: gl.constexpr):
    """Load 16 rows of the real form of B, in which each complex element is [[re, im], [-im, re]]."""
    ELEMENTS: gl.constexpr = LAYOUT.shape[1] // 2
    if descriptor.transposed:
        parts = right.slice(k // 2, 8).load(_compacted(LAYOUT, True)).reshape(8, 1, ELEMENTS, 1, 2)
    else:
        parts = right.slice(k, 16).load(_compacted(LAYOUT, False))
        parts = parts.reshape(8, 1, 2, ELEMENTS, 1).permute(0, 1, 3, 4, 2)
    row = gl.arange(0, 16, gl.SliceLayout(1, LAYOUT))[:, None] % 2
    column = gl.arange(0, 2 * ELEMENTS, gl.SliceLayout(0, LAYOUT))[None, :] % 2
    is_real = (row == column).reshape(8, 2, ELEMENTS, 2)
    # Negating by a flip of the sign leaves the float64 units to the products.
    sign = ((column > row if descriptor.conjugate else row > column).to(gl.int64) << 63).reshape(
        8, 2, ELEMENTS, 2
    )
    real, imaginary = parts.to(gl.int64, bitcast=True).split()
    real = gl.convert_layout(real, is_real.type.layout, assert_trivial=True)
    imaginary = gl.convert_layout(imaginary, is_real.type.layout, assert_trivial=True)
    return (gl.where(is_real, real, imaginary) ^ sign).to(gl.float64, bitcast=True)


@gluon.jit
def multiply_add(acc, left, right, descriptor):
    """Add `left @ right` to `acc` in float64. `descriptor` is the one that `right` came from."""
    ACC: gl.constexpr = acc.type.layout
    DOWN: gl.constexpr = ACC.warps_per_cta[0]
    ACROSS: gl.constexpr = ACC.warps_per_cta[1]
    M: gl.constexpr = acc.shape[0] // (16 * DOWN)
    N: gl.constexpr = acc.shape[1] // (8 * ACROSS)
    GROUPED: gl.constexpr = gl.BlockedLayout(
        [1, 1, 1, 1, 1, 1, 4], [1, 1, 1, 1, 8, 4, 1], [1, DOWN, 1, ACROSS, 1, 1, 1], [6, 5, 4, 3, 2, 1, 0]
    )
    c = acc.reshape(M * DOWN, 2, 8, N * ACROSS, 4, 2).permute(0, 3, 2, 4, 1, 5)
    c = gl.convert_layout(c.reshape(M, DOWN, N, ACROSS, 8, 4, 4), GROUPED, assert_trivial=True)
    LEFT: gl.constexpr = _reordered(
        gl.to_linear_layout(gl.DotOperandLayout(0, ACC, 1), [acc.shape[0], 16]), 0
    )
    RIGHT: gl.constexpr = _reordered(
        gl.to_linear_layout(gl.DotOperandLayout(1, ACC, 1), [16, acc.shape[1]]), 1
    )
    DEPTH: gl.constexpr = left.shape[1]
    for k in gl.static_range(0, DEPTH, 16):
        b = (
            _expand(right, k, descriptor, RIGHT)
            if descriptor.compact
            else right.slice(k, 16).load(RIGHT).to(gl.float64)
        )
        b = b.reshape(2, 2, 2, 2, N * ACROSS, 8).permute(4, 5, 1, 3, 0, 2)
        b = gl.convert_layout(b.reshape(1, 1, N, ACROSS, 8, 4, 4), GROUPED, assert_trivial=True)
        a = left.slice(k, 16, 1).load(LEFT).to(gl.float64).reshape(M * DOWN, 2, 8, 2, 2, 2, 2)
        first, second = a.permute(0, 2, 4, 6, 5, 1, 3).reshape(M, DOWN, 1, 1, 8, 4, 4, 2).split()
        first = gl.convert_layout(first, GROUPED, assert_trivial=True)
        second = gl.convert_layout(second, GROUPED, assert_trivial=True)
        c = gl.inline_asm_elementwise(_INSTRUCTION, _CONSTRAINTS, [first, second, b, c], gl.float64, False, 4)
    fence_async_shared()  # a barrier alone lets TMA overwrite what a queued load has yet to read
    c = c.reshape(M * DOWN, N * ACROSS, 8, 4, 2, 2).permute(0, 4, 2, 1, 3, 5)
    return gl.convert_layout(c.reshape(acc.shape[0], acc.shape[1]), ACC, assert_trivial=True)
