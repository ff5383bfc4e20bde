"""The consumer loop of inline FP16x3: the weights are A, and are split as they leave shared memory.

B, the caller's rows, comes split and scaled from the packing pass. A stage is one interval. Its three
products have an accumulator each, so that the bits would be the same with the operands on each other's sides.
To fit the registers, the tile's columns are multiplied in pieces:

    tensor cores  | upper 0 | lower 0 | leading 0 | upper 1   | lower 1   | leading 1 |
    warpgroup                         | cross 0   | + leading | + total 0 | cross 1   | + leading, + total 1 |

Of the two split terms, `leading` is A's high times B's high, `upper` A's high times B's low, and `lower` A's
low times B's high. `cross` is `upper + lower`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from anymul.backends.cuda.common.device import element_guard, guard
from anymul.backends.cuda.common.device.ptx import warps
from anymul.backends.cuda.common.device.splitting import split_terms
from anymul.backends.cuda.kernels.hopper.device import mma


@gluon.jit
def _in_pairs(CODE: gl.constexpr, halves):
    """Return for each two neighbours in a row a zero, and the word that `CODE` makes from `both`."""
    TEXT: gl.constexpr = "{ .reg .b32 both, bound; mov.b32 both, $2; mov.b32 $1, 0; " + CODE + " }"
    return gl.inline_asm_elementwise(TEXT, "=r,=r,r", [halves], gl.int32, True, 2)


@gluon.jit
def _survey(x):
    """Return the terms, scales and words of `element_guard.survey`, in half the instructions."""
    terms, largest, top = element_guard.split(x)
    # The bounds are float16's bits. A comparison that holds gives 0xFFFF in its half of the word.
    masks = _in_pairs(
        "abs.f16x2 both, both; mov.b32 bound, 0x54005400; set.gt.u32.f16x2 $0, both, bound;", terms[0]
    )
    # With L and H true low and high halves, the negated sum is L + 2^16 (H - L). `strong` is L + H.
    negated = -gl.sum(masks, 1)
    strong = (2 * negated + (negated >> 16)) & 0xFF
    lows = gl.reduce(_in_pairs("mov.b32 $0, both;", terms[1]), 1, guard.either)
    faint = gl.zeros_like(strong)
    tiny = _in_pairs(
        "abs.f16x2 both, both; mov.b32 bound, 0x08000800; set.le.u32.f16x2 $0, both, bound;", terms[0]
    )
    if warps.any_bits(tiny, -1):
        faint = element_guard.faint_count(x, top)
    return (
        terms,
        split_terms.unscaling(top),
        element_guard.word(largest, top, strong, faint, lows != 0, x.shape[1]),
    )


@gluon.jit
def _now(x):
    """Return `x`, computed at this point. Put off, its arithmetic would keep its accumulators alive."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [x], gl.float32, False, 1)


@gluon.jit
def _start(like, left, ring, stage, PIECE: gl.constexpr, A_TERM: gl.constexpr, B_TERM: gl.constexpr):
    WIDTH: gl.constexpr = like.shape[1]
    right = mma.as_matrix(ring.b.index(2 * stage + B_TERM), False).slice(PIECE * WIDTH, WIDTH)
    return mma.start_afresh(like, left[A_TERM], right.permute((1, 0)))


@gluon.jit
def _add_stage(totals, left, row_scales, column_scales, ring, stage, recipe: gl.constexpr):
    """Add one stage's product to each piece. An accumulator that falls free starts on the next piece."""
    like, added = totals[0], ()
    WIDTH: gl.constexpr = like.shape[1]
    upper, lower = _start(like, left, ring, stage, 0, 0, 1), _start(like, left, ring, stage, 0, 1, 0)
    for piece in gl.static_range(len(totals)):
        leading = _start(like, left, ring, stage, piece, 0, 0)
        upper, lower, _ = warpgroup_mma_wait(1, deps=(upper, lower, left[1]))
        cross = _now(upper + lower)
        if piece + 1 < len(totals):
            upper = _start(like, left, ring, stage, piece + 1, 0, 1)
        leading, _ = warpgroup_mma_wait(1 if piece + 1 < len(totals) else 0, deps=(leading, left[0]))
        sums = _now(gl.fma(cross, gl.full_like(cross, recipe.low_weight), leading))
        if piece + 1 < len(totals):
            lower = _start(like, left, ring, stage, piece + 1, 1, 0)
        sums *= column_scales.slice(piece * WIDTH, WIDTH).load(gl.SliceLayout(0, like.type.layout))[None, :]
        added += (_now(gl.fma(sums, row_scales[:, None].broadcast_to(like.shape), totals[piece])),)
    return added


@gluon.jit
def _report(a_words, b_words, rows, columns, end, work, schedule, recipe: gl.constexpr):
    """Store the words of a span, and call for the fallback unless the tile's worst pair of rows passes."""
    span, ranges = work.start // recipe.span, schedule.guard
    a_words, b_words = element_guard.closed(a_words), element_guard.closed(b_words)
    gl.store(element_guard.words_at(ranges.a, schedule, work.matrix, span, rows), a_words, rows < schedule.m)
    gl.store(element_guard.words_at(ranges.b, schedule, work.matrix, span, columns), b_words, columns < end)
    rejected = element_guard.rejects(a_words, gl.reduce(b_words, 0, guard.either))
    gl.store(ranges.busy + guard.NATIVE_LEVEL + rows * 0, 1, rejected)


@gluon.jit
def multiply(
    step, work, a, b, schedule, ring, recipe: gl.constexpr, sizes: gl.constexpr, GROUP: gl.constexpr
):
    """Return a warpgroup's part of a tile over one span, as pieces side by side, and the next step."""
    LAYOUT: gl.constexpr = mma.accumulator_layout(sizes.width, recipe.primitive)
    LEFT: gl.constexpr = gl.DotOperandLayout(0, LAYOUT, 2)
    end = work.edge if schedule.ragged_m else schedule.n
    rows = work.row + GROUP * sizes.rows + gl.arange(0, sizes.rows, gl.SliceLayout(1, LEFT))
    columns = work.column + gl.arange(0, sizes.columns, gl.BlockedLayout([1], [32], [4], [0]))
    a_words, b_words = rows * 0, columns * 0
    first = gl.zeros((sizes.rows, sizes.width), gl.float32, LAYOUT)
    second = first
    column_scales = gl.allocate_shared_memory(
        gl.float32, [sizes.columns], gl.SwizzledSharedLayout(1, 1, 1, [0])
    )
    interval = work.b_place * gl.cdiv(schedule.k, sizes.depth) + work.start // sizes.depth
    pointers = b.scales + interval.to(gl.int64) * b.pitch + columns
    coming = gl.load(pointers, columns < end, other=0)
    for k in range(work.start, work.stop, sizes.depth):
        column_scales.store(element_guard.scale_in(coming))
        b_words |= coming
        pointers += b.pitch
        coming = gl.load(
            pointers, (columns < end) & (k + sizes.depth < work.stop), other=0
        )  # L2 takes half a stage
        stage = mma.await_stage(ring, step, sizes)
        whole = mma.as_matrix(ring.a.index(stage * sizes.groups + GROUP), a.transposed).load(LEFT)
        left, scales, words = _survey(whole)
        a_words |= words
        scales = gl.convert_layout(scales, gl.SliceLayout(1, LAYOUT), assert_trivial=True)
        if sizes.columns > sizes.width and (not schedule.ragged_m or work.column + sizes.width < end):
            first, second = _add_stage((first, second), left, scales, column_scales, ring, stage, recipe)
        else:
            first = _add_stage((first,), left, scales, column_scales, ring, stage, recipe)[0]
        mma.release(ring, step, sizes)
        step += 1
    _report(a_words, b_words, rows, columns, end, work, schedule, recipe)
    return (first, second) if sizes.columns > sizes.width else (first,), step
