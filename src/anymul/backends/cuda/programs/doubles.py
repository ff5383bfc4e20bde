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
def _operand_layout(layout, axis):
    """Any order of K will do if both operands share it. With its bits 1 and 2 exchanged, a 64-byte swizzle
    has no bank conflict in either orientation."""

    def exchanged(bases):
        return [[{2: 4, 4: 2}.get(x, x) if i == axis else x for i, x in enumerate(basis)] for basis in bases]

    return gl.DistributedLinearLayout(
        exchanged(layout.reg_bases), exchanged(layout.lane_bases), layout.warp_bases, [], layout.shape
    )


@gluon.jit
def _load(matrix, SIDE: gl.constexpr, SUMS: gl.constexpr):
    usual: gl.constexpr = gl.to_linear_layout(gl.DotOperandLayout(SIDE, SUMS, 1), matrix.shape)
    return matrix.load(_operand_layout(usual, 1 - SIDE)).to(gl.float64)


@gluon.jit
def multiply_add(sums, left, right):
    SUMS: gl.constexpr = sums.type.layout
    DOWN: gl.constexpr = SUMS.warps_per_cta[0]
    ACROSS: gl.constexpr = SUMS.warps_per_cta[1]
    M: gl.constexpr = sums.shape[0] // (16 * DOWN)
    N: gl.constexpr = sums.shape[1] // (8 * ACROSS)
    GROUPED: gl.constexpr = gl.BlockedLayout(
        [1, 1, 1, 1, 1, 1, 4], [1, 1, 1, 1, 8, 4, 1], [1, DOWN, 1, ACROSS, 1, 1, 1], [6, 5, 4, 3, 2, 1, 0]
    )
    c = sums.reshape(M * DOWN, 2, 8, N * ACROSS, 4, 2).permute(0, 3, 2, 4, 1, 5)
    c = gl.convert_layout(c.reshape(M, DOWN, N, ACROSS, 8, 4, 4), GROUPED, assert_trivial=True)
    DEPTH: gl.constexpr = left.shape[1]
    for k in gl.static_range(0, DEPTH, 16):
        b = _load(right.slice(k, 16, 0), 1, SUMS).reshape(2, 2, 2, 2, N * ACROSS, 8).permute(4, 5, 1, 3, 0, 2)
        b = gl.convert_layout(b.reshape(1, 1, N, ACROSS, 8, 4, 4), GROUPED, assert_trivial=True)
        a = _load(left.slice(k, 16, 1), 0, SUMS).reshape(M * DOWN, 2, 8, 2, 2, 2, 2)
        first, second = a.permute(0, 2, 4, 6, 5, 1, 3).reshape(M, DOWN, 1, 1, 8, 4, 4, 2).split()
        first = gl.convert_layout(first, GROUPED, assert_trivial=True)
        second = gl.convert_layout(second, GROUPED, assert_trivial=True)
        c = gl.inline_asm_elementwise(_INSTRUCTION, _CONSTRAINTS, [first, second, b, c], gl.float64, False, 4)
    fence_async_shared()  # a barrier alone lets the copy engine overwrite what a queued load has yet to read
    c = c.reshape(M * DOWN, N * ACROSS, 8, 4, 2, 2).permute(0, 4, 2, 1, 3, 5)
    return gl.convert_layout(c.reshape(sums.shape[0], sums.shape[1]), SUMS, assert_trivial=True)
