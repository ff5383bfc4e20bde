"""Takes sums from the threads' registers to C, adding those of a cluster's split-K slices on the way.

Row i of x belongs to the cluster's block of rank `i % splits`. Every block sends it its sums for that row, by
asynchronous stores that need no fence. The owner adds them in the order of their K, so the bits never vary.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anymul.backends.cuda.common.device import epilogue
from anymul.backends.cuda.common.device.ptx import warps
from anymul.backends.cuda.kernels.hopper.device.mma import accumulator_layout
from anymul.backends.cuda.kernels.quantized.device import mma, ptx

_AT_ONCE = gl.constexpr(4)  # slices whose sums are loaded together


@gluon.jit
def _joined(values):
    """Return a tensor with a new axis for each bit of the values' index, the lowest first."""
    if len(values) == 1:
        LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [8, 4], [4, 1], [1, 0])
        joined = gl.full((32, 4), values[0], gl.float32, LAYOUT)
    else:
        joined = gl.join(_joined(values[: len(values) // 2]), _joined(values[len(values) // 2 :]))
    return joined


@gluon.constexpr_function
def _axes(count):
    """Return the shape of `_joined` with its warps apart, and the order that makes it wgmma's accumulator."""
    bits = count.bit_length() - 1
    return (4, 8, 4, *[2] * bits), (0, 4, 1, *range(2 + bits, 4, -1), 2, 3)


@gluon.jit
def as_tensor(acc, primitive: gl.constexpr):
    """Return the threads' accumulators as a tile of 64 rows, which moves no data."""
    tile = _joined(acc).reshape(_axes(len(acc))[0]).permute(_axes(len(acc))[1]).reshape(64, 2 * len(acc))
    return gl.convert_layout(tile, accumulator_layout(2 * len(acc), primitive), assert_trivial=True)


@gluon.jit
def declare_ready(splits):
    """Tell the cluster's blocks that, as far as this warp goes, they may send their sums."""
    if splits > 1:  # outside a cluster, this barrier would be one for the whole block
        warps.run("barrier.cluster.arrive.relaxed;", "", ())


@gluon.jit
def _send(acc, corner, height, rank, source, barrier, sizes: gl.constexpr):
    """Write each sum to the block that owns its row of x. A column of the accumulator is such a row."""
    CODE: gl.constexpr = """{ .reg .b32 at, bar; .reg .pred own, other;
        setp.eq.and.b32 own|other, $3, $4, $5;
        mapa.shared::cluster.u32 at, $1, $3; mapa.shared::cluster.u32 bar, $2, $3;
        @own st.shared.f32 [$1], $6; @own st.shared.f32 [$1+32], $7;
        @other st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [at], $6, [bar];
        @other st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [at+32], $7, [bar]; }"""
    for i in gl.static_range(sizes.sides[1].rows // 4):
        row = (ptx.lane() & 3) * 2 + (i // 2 * 8 + i % 2)
        first = (row * source.inverse >> 16) * source.splits
        address = corner + (first + rank) * (sizes.parts * sizes.sum_pitch)
        for block in gl.static_range(sizes.blocks):
            upper, lower = acc[block][i // 2 * 4 + i % 2], acc[block][i // 2 * 4 + i % 2 + 2]
            operands = address + 256 * block, barrier, row - first, rank, row < height, upper, lower
            warps.run(CODE, ",r,r,r,r,b,f,f", operands)


@gluon.jit
def _received(addresses, wanted):
    """Load runs of four sums, or zeros."""
    CODE: gl.constexpr = """{ .reg .pred p; setp.ne.b32 p, $8, 0; mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0;
        mov.b32 $3, 0; @p ld.shared.v4.f32 {$0, $1, $2, $3}, [$4]; }"""
    KINDS: gl.constexpr = "=&f,=&f,=&f,=&f" + ",r" * 8
    return gl.inline_asm_elementwise(CODE, KINDS, (addresses, wanted.to(gl.int32)), gl.float32, False, 4)


@gluon.constexpr_function
def _row_layout(columns, warps):
    across = min(32, columns // 4)
    return gl.BlockedLayout([1, 4], [32 // across, across], [warps, 1], [1, 0])


@gluon.jit
def reduce(acc, work, top, part, source, result, memory, sizes: gl.constexpr):
    """Add the tile's sums over the cluster, and store them. `result` is of the product as it was asked."""
    WIDTH: gl.constexpr = sizes.sides[0].rows
    LAYOUT: gl.constexpr = _row_layout(WIDTH, 4 * sizes.groups)
    HEIGHT: gl.constexpr = max(sizes.sides[1].rows // 8, 512 * sizes.groups // min(WIDTH, 128))
    buffer, barrier, splits = memory + sizes.sums, memory + sizes.empty + 8 * sizes.stages, source.splits
    height, rank = (
        gl.minimum(result.c.rows - work.column, sizes.sides[1].rows),
        ptx.special("cluster_ctarank"),
    )
    owned, terms = (height - rank + splits - 1) * source.inverse >> 16, splits * sizes.parts
    if sizes.sums == 0:
        declare_ready(splits)
    if splits > 1:
        warps.run("barrier.cluster.wait;", "", ())
    elif sizes.sums == 0:
        warps.run("bar.sync 8, $1;", ",n", (128 * sizes.groups,))
    _send(acc, buffer + part * sizes.sum_pitch + mma.first_row(top) * 4, height, rank, source, barrier, sizes)
    warps.meet()
    warps.expect(barrier, owned * (splits - 1) * (64 * sizes.blocks))  # the bytes of this warp's counterparts
    warps.wait(barrier, 0)

    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    for first in range(0, owned, HEIGHT):
        slots = first + gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT))[:, None]
        addresses = buffer + slots * terms * sizes.sum_pitch + columns * 4
        total = gl.zeros((HEIGHT, WIDTH), gl.float32, LAYOUT)
        for term in range(0, terms, _AT_ONCE):
            for i in gl.static_range(_AT_ONCE):
                total += _received(
                    addresses + (term + i) * sizes.sum_pitch, (slots < owned) & (term + i < terms)
                )
        rows = gl.where(slots < owned, work.column + slots * splits + rank, result.c.rows)
        epilogue.store(result, work.matrix, rows, work.row + columns, total)
