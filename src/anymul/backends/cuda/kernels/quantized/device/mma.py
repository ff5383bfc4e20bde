"""The consumer loops. Each returns a warpgroup's sums for each of its blocks of 64 rows, and the ring."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anymul.backends.cuda.common.device.ptx import threads, warps
from anymul.backends.cuda.kernels.quantized.device import fragments, pipeline, ptx
from anymul.backends.cuda.toolchain.builtins import each

_CHUNK = gl.constexpr(64)  # of K: a swizzled row of x, and what is decoded between two waits for wgmma
_TURNS = gl.constexpr(11)  # the first of two named barriers


@gluon.jit
def first_row(top):
    """Return the thread's row of an accumulator that starts at `top`. Its other row lies 8 below."""
    thread = warps.thread_in(4)
    return top + (thread >> 5) * 16 + (thread >> 2 & 7)


@gluon.jit
def _zeros(sizes: gl.constexpr):
    zero = gl.to_tensor(0.0)
    return ptx.pinned([zero for _ in each(sizes.sides[1].rows // 2)])


@gluon.jit
def _stage(ring, memory, part, sizes: gl.constexpr):
    """Return the addresses of a warpgroup's part of a stage's codes and of its x, and that of the window."""
    LEFT: gl.constexpr = sizes.sides[0]
    stage = memory + ring[0] * sizes.stage_bytes
    codes = stage + LEFT.offset + part * ((sizes.stage_bytes - LEFT.offset) // sizes.parts)
    return codes, stage + part * (LEFT.offset // sizes.parts), memory + ring[2] * sizes.window_bytes


@gluon.jit
def _codes(buffer, row, INDEX: gl.constexpr, sizes: gl.constexpr):
    """Load the thread's bytes of its two rows, for one chunk. Those of each block follow the one before's."""
    LEFT: gl.constexpr = sizes.sides[0]
    CHUNKS: gl.constexpr = sizes.part_depth // _CHUNK
    UNITS: gl.constexpr = LEFT.width // CHUNKS // 16
    swizzled, rows = row * LEFT.width + (ptx.lane() & 3) * 2, ()
    swizzled ^= swizzled >> 3 & LEFT.width - 16
    for below in gl.static_range(INDEX // CHUNKS * 64, INDEX // CHUNKS * 64 + 16, 8):
        units = ()
        for unit in gl.static_range(INDEX % CHUNKS * UNITS, (INDEX % CHUNKS + 1) * UNITS):
            units += (fragments.load_pairs(buffer + (swizzled ^ 16 * unit) + below * LEFT.width),)
        rows += (units,)
    return rows


@gluon.jit
def _steps(address, source, window_k, k, stop, sizes: gl.constexpr):
    """Return a row's `factors` and high bits, for the four steps of each chunk.

    Two levels of scales take more work, so each of the row's four threads then does a quarter of it.
    """
    FIELDS: gl.constexpr = sizes.sides[0].fields
    WEIGHTS: gl.constexpr = sizes.weights
    STEPS: gl.constexpr = sizes.part_depth // 16
    OWN: gl.constexpr = FIELDS[WEIGHTS.scales].depth // 16
    fields, own, steps = (), (), ()
    for i in gl.static_range(len(FIELDS)):
        first = k + (ptx.lane() & 3) * FIELDS[i].depth if OWN < STEPS and FIELDS[i].depth == 16 * OWN else k
        fields += (pipeline.load_field(address, source.left_starts[i], window_k, first, FIELDS[i]),)
    for step in gl.static_range(OWN):
        entries = ()
        for i in gl.static_range(len(FIELDS)):
            entries += (fields[i][step],)
        own += (fragments.factors(entries, WEIGHTS),)
    for step in gl.static_range(STEPS):
        scaling = (
            fragments.from_neighbour(own[step % OWN], step // OWN, WEIGHTS) if OWN < STEPS else own[step]
        )
        if sizes.grain < sizes.depth:  # x is zero past K, but what stands in the scales' place may be NaN
            scaling = fragments.where(k + 16 * step // sizes.grain * sizes.grain < stop, scaling)
        steps += ((scaling, fields[0][step] if WEIGHTS.encoding.levels.bits == 6 else k),)
    return [steps[4 * i : 4 * i + 4] for i in each(STEPS // 4)]


@gluon.jit
def _start(acc, codes, upper, lower, entry, x, sizes: gl.constexpr):
    """Decode a chunk, and start its products. A step of K is 32 bytes of x, or 2 in its descriptor."""
    upper = fragments.decode_row(codes[0], upper, entry, sizes.weights)
    lower = fragments.decode_row(codes[1], lower, entry, sizes.weights)
    ptx.wgmma_fence()
    for i in gl.static_range(4):
        registers = upper[i][0], lower[i][0], upper[i][1], lower[i][1]
        acc = ptx.wgmma(acc, registers, x + 2 * i, 1, sizes.weights.rounded.name)
    ptx.wgmma_commit()
    return acc


@gluon.jit
def with_decoding(ring, work, source, memory, top, part, sizes: gl.constexpr):
    """Multiply codes by 16-bit x. Each chunk is decoded while wgmma reads the one before."""
    CHUNKS: gl.constexpr = sizes.part_depth // _CHUNK
    LAST: gl.constexpr = sizes.blocks * CHUNKS - 1
    row, entry = first_row(top), fragments.table(sizes.weights.encoding)
    acc, window_k = [_zeros(sizes) for _ in each(sizes.blocks)], work.start
    for k in range(work.start, work.stop, sizes.depth):
        buffer, x, window = _stage(ring, memory, part, sizes)
        pipeline.await_full(ring, memory, sizes)
        codes, rows, sums, own_k = _codes(buffer, row, 0, sizes), (), (), k + part * sizes.part_depth
        for i in gl.static_range(2 * sizes.blocks):  # first, since a division may call a function
            fields = window + (row + i // 2 * 64 + i % 2 * 8) * 16
            rows += (_steps(fields, source, window_k, own_k, work.stop, sizes),)
        for block in gl.static_range(sizes.blocks):
            total = acc[block]
            for chunk in gl.static_range(CHUNKS):
                present, box = codes, ptx.descriptor(x) + chunk * 8 * sizes.sides[1].rows
                if block * CHUNKS + chunk < LAST:
                    codes = _codes(buffer, row, block * CHUNKS + chunk + 1, sizes)
                total = _start(
                    total, present, rows[2 * block][chunk], rows[2 * block + 1][chunk], entry, box, sizes
                )
                # ptxas would serialise every wgmma if one still read registers at the loop's end.
                ptx.wgmma_wait(1 if block * CHUNKS + chunk < LAST else 0)
            sums += (total,)
        acc = sums
        pipeline.release(ring, memory, sizes)
        ring, window_k = pipeline.advanced(ring, window_k, k, work.stop, sizes)
    return [ptx.pinned(acc[block]) for block in each(sizes.blocks)], ring


@gluon.jit
def _pair_of_x(buffer, ROW: gl.constexpr, K: gl.constexpr, sizes: gl.constexpr):
    """Load the thread's two neighbours among a row's eight from `K` on, as float32."""
    DTYPE: gl.constexpr = sizes.x.triton
    SIZE: gl.constexpr = sizes.x.itemsize
    SWIZZLED: gl.constexpr = K * SIZE % 128 ^ 16 * ROW
    own = (ptx.lane() & 3) * 2 * SIZE ^ SWIZZLED % (8 * SIZE)
    address = buffer + own + (K * SIZE // 128 * 1024 + 128 * ROW + SWIZZLED - SWIZZLED % (8 * SIZE))
    pair = threads.load(address, DTYPE, 8) if SIZE == 4 else threads.load(address, gl.uint32, 4)[0]
    return fragments.widened(pair, DTYPE)


@gluon.jit
def _with_products(sums, pairs, buffer, K: gl.constexpr, sizes: gl.constexpr):
    """Add the products of a pair of weights from each of the thread's rows, with each row of x."""
    DTYPE: gl.constexpr = sizes.weights.rounded.triton
    weights, added = [fragments.widened(pair, DTYPE) for pair in pairs], ()
    for row in gl.static_range(sizes.copied):
        x = _pair_of_x(buffer, row, K, sizes)
        for i in gl.static_range(2):
            total = ptx.multiply_add(weights[i][0], x[0], sums[2 * row + i])
            added += (ptx.multiply_add(weights[i][1], x[1], total),)
    return added


@gluon.jit
def _as_accumulator(sums):
    """Add the sums of the four threads that share two rows, and deal them out as wgmma would."""
    zero, t = gl.to_tensor(0.0), ptx.lane() & 3
    totals, acc = [fragments.total_of_neighbours(sums[i]) for i in each(len(sums))], ()
    for i in gl.static_range(4):
        own = zero
        for row in gl.static_range(i % 2, len(sums) // 2, 2):
            own = gl.where(t == row // 2, totals[2 * row + i // 2], own)
        acc += (own,)
    return acc


@gluon.jit
def in_float32(ring, work, source, memory, top, part, sizes: gl.constexpr):
    """Multiply codes by up to eight rows of x on the CUDA cores. Each stage's sums are promoted."""
    zero = gl.to_tensor(0.0)
    row, entry = first_row(top), fragments.table(sizes.weights.encoding)
    acc, window_k = [zero for _ in each(2 * sizes.copied)], work.start
    for k in range(work.start, work.stop, sizes.depth):
        buffer, x, window = _stage(ring, memory, part, sizes)
        pipeline.await_full(ring, memory, sizes)
        own_k, sums = k + part * sizes.part_depth, [zero for _ in each(len(acc))]
        above = _steps(window + row * 16, source, window_k, own_k, work.stop, sizes)
        below = _steps(window + (row + 8) * 16, source, window_k, own_k, work.stop, sizes)
        for chunk in gl.static_range(len(above)):
            codes = _codes(buffer, row, chunk, sizes)
            upper = fragments.decode_row(codes[0], above[chunk], entry, sizes.weights)
            lower = fragments.decode_row(codes[1], below[chunk], entry, sizes.weights)
            for i in gl.static_range(8):
                pairs = upper[i // 2][i % 2], lower[i // 2][i % 2]
                sums = _with_products(sums, pairs, x, chunk * _CHUNK + 8 * i, sizes)
        pipeline.release(ring, memory, sizes)
        acc = [acc[i] + sums[i] for i in each(len(acc))]
        ring, window_k = pipeline.advanced(ring, window_k, k, work.stop, sizes)
    return (_as_accumulator(acc),), ring


@gluon.jit
def _scale(address):
    return threads.load(address, gl.float32, 4)[0]


@gluon.jit
def _are_equal(scales, top, sizes: gl.constexpr):
    """Whether the tile's columns all have one scale, as a weight's blocks do. A thread looks at one."""
    own = _scale(scales + (warps.thread_in(4) & sizes.sides[1].rows - 1) * 16)
    agree = ptx.all_of_warpgroup(own == _scale(scales), 9 + top // (64 * sizes.blocks))
    return warps.uniform(agree.to(gl.int32)) != 0


@gluon.jit
def _promoted(total, partial, upper, lower, columns):
    """Add a stage's sums, times the scales of their rows and columns."""
    sums = ()
    for i in gl.static_range(len(total)):
        column = columns[(i // 4 * 2 + i % 2) % len(columns)]
        sums += (ptx.multiply_add(partial[i], (lower if i // 2 % 2 else upper) * column, total[i]),)
    return sums


@gluon.jit
def _column_scales(scales, sizes: gl.constexpr):
    first = scales + (ptx.lane() & 3) * 2 * 16
    return [_scale(first + (i // 2 * 8 + i % 2) * 16) for i in each(sizes.sides[1].rows // 4)]


@gluon.jit
def _await_turn(group):
    warps.run("bar.sync $1, 256;", ",r", (_TURNS + group,))


@gluon.jit
def pass_turn(group):
    """Let the other warpgroup start its products. In step, the two would leave the tensor cores idle."""
    warps.run("bar.arrive $1, 256;", ",r", (_TURNS + 1 - group,))


@gluon.jit
def in_fp8(ring, work, source, memory, top, sizes: gl.constexpr):
    """Multiply e4m3 codes on the fp8 units, and promote each stage's sums by its scales, as DeepGEMM does.

    In the large tiles, which are not swapped, the two warpgroups take turns.
    """
    LEFT: gl.constexpr = sizes.sides[0]
    RIGHT: gl.constexpr = sizes.sides[1]
    group = top // (64 * sizes.blocks)
    acc, partial, window_k = [_zeros(sizes) for _ in each(sizes.blocks)], _zeros(sizes), work.start
    for k in range(work.start, work.stop, sizes.depth):
        buffer, window = memory + ring[0] * sizes.stage_bytes, memory + ring[2] * sizes.window_bytes
        rows = window + pipeline.entry_offset(source.left_starts[0], window_k, k, LEFT.fields[0])
        scales = window + pipeline.entry_offset(source.right_starts[0], window_k, k, RIGHT.fields[0])
        left, right, sums = ptx.descriptor(buffer + LEFT.offset + top * 128), ptx.descriptor(buffer), ()
        pipeline.await_full(ring, memory, sizes)
        for block in gl.static_range(sizes.blocks):
            if not sizes.swap:
                _await_turn(group)
            ptx.wgmma_fence()
            for step in gl.static_range(4):
                codes = (left + (block * 64 * 8 + 2 * step),)
                partial = ptx.wgmma(partial, codes, right + 2 * step, min(step, 1), "float8_e4m3fn")
            ptx.wgmma_commit()
            if not sizes.swap:
                pass_turn(group)
            own = rows + (first_row(top) + 64 * block) * 16
            upper, lower = _scale(own), _scale(own + 8 * 16)
            if block == 0:
                columns = _column_scales(scales, sizes) if sizes.swap else (_scale(scales),)
                are_known = True if sizes.swap else _are_equal(scales, top, sizes)
            ptx.wgmma_wait(0)
            partial = ptx.pinned(partial)
            if are_known:
                if block == sizes.blocks - 1:
                    pipeline.release(ring, memory, sizes)
                total = _promoted(acc[block], partial, upper, lower, columns)
            else:
                total = _promoted(acc[block], partial, upper, lower, _column_scales(scales, sizes))
                if block == sizes.blocks - 1:
                    pipeline.release(ring, memory, sizes)
            sums += (total,)
        acc = sums
        ring, window_k = pipeline.advanced(ring, window_k, k, work.stop, sizes)
    return acc, ring
