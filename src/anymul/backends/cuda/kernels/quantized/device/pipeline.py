"""The ring of stages between the producer warp and the warpgroups that multiply.

    stages   [ right | left ][ right | left ] ...     TMA boxes: x, or codes
    windows  [ fields       ][ fields       ] ...     the scales, zeros and so on of a few stages

A field's window is a few columns of 16 bytes, each with all of the tile's rows. It arrives with its first
stage, and is free when its last is. A `ring` is a stage, its barriers' phase, and a window.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anymul.backends.cuda.common.device.ptx import warps
from anymul.backends.cuda.kernels.quantized.device import fragments, ptx
from anymul.backends.cuda.toolchain.builtins import each

_PREFETCHED = gl.constexpr(1024)  # of K


@gluon.jit
def base(sizes: gl.constexpr):
    """Return the address from which `launch.RingLayout` counts."""
    return warps.room(sizes.room) + 1023 & -1024


@gluon.jit
def set_up(sizes: gl.constexpr):
    thread = warps.thread_in(gl.num_warps())
    for side in gl.static_range(2):
        ptx.prefetch_map(warps.map_address(side))
        if len(sizes.sides[side].fields) > 0:
            ptx.prefetch_map(warps.map_address(2 + side))
    warps.set_up(base(sizes) + sizes.full + 8 * thread, 2, thread < sizes.stages)
    warps.set_up(base(sizes) + sizes.empty + 8 * thread, 4 * sizes.groups, thread <= sizes.stages)


@gluon.jit
def advanced(ring, window_k, k, stop, sizes: gl.constexpr):
    """Return the ring after the stage that starts at `k`, and where its window starts."""
    stage, phase, window = ring
    wraps, k = stage == sizes.stages - 1, k + sizes.depth
    stage, phase = gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)
    if sizes.window_depth == sizes.depth:
        window, window_k = stage, k
    elif k >= gl.minimum(window_k + sizes.window_depth, stop):
        window, window_k = gl.where(window == sizes.windows - 1, 0, window + 1), k
    return (stage, phase, window), window_k


@gluon.jit
def await_full(ring, memory, sizes: gl.constexpr):
    warps.wait(memory + sizes.full + 8 * ring[0], ring[1])


@gluon.jit
def await_empty(ring, memory, sizes: gl.constexpr):
    warps.wait(memory + sizes.empty + 8 * ring[0], ring[1] ^ 1)


@gluon.jit
def release(ring, memory, sizes: gl.constexpr):
    """Give a stage back, once for the warp."""
    warps.arrive(memory + sizes.empty + 8 * ring[0])


@gluon.jit
def _byte(start, k, field: gl.constexpr):
    """Return where in its row a field has the entry for this k."""
    if field.span > 0:
        start += (k.to(gl.uint32) // field.span).to(gl.int32) * field.itemsize
    return start


@gluon.jit
def _window(start, k, stop, field: gl.constexpr):
    """Return the first byte of a field's window, and how many columns it has."""
    first = _byte(start, k, field) & -16
    return first, ((_byte(start, stop - 1, field) - first) >> 4) + 1


@gluon.jit
def entry_offset(start, window_k, k, field: gl.constexpr):
    """Return where in a window the first row has its entry for this k. Rows lie 16 bytes apart."""
    byte = _byte(start, k, field)
    offset = field.offset + (byte & 15)
    if field.columns > 1:
        offset += ((byte & -16) - (_byte(start, window_k, field) & -16)) * field.rows
    return offset


@gluon.jit
def load_field(address, start, window_k, k, field: gl.constexpr):
    """Return a row's entry for each step of 16, over as much of K as the thread looks after."""
    entries = ()
    for ahead in gl.static_range(0, field.depth, field.shared * field.vector):
        entries += fragments.load_entries(address + entry_offset(start, window_k, k + ahead, field), field)
    return [entries[step * len(entries) // (field.depth // 16)] for step in each(field.depth // 16)]


@gluon.jit
def prefetch(work, source, sizes: gl.constexpr):
    """Bring the left side's start into L2. That is safe before the previous launch ends: L2 is coherent."""
    LEFT: gl.constexpr = sizes.sides[0]
    stop = gl.minimum(work.stop, work.start + _PREFETCHED)
    for k in range(work.start, stop, sizes.depth):
        for box in gl.static_range(LEFT.boxes):
            column = (k // sizes.depth * LEFT.boxes + box) * LEFT.width
            ptx.prefetch(warps.map_address(0), column, work.row, work.a_place)
        if k == work.start:
            for i in gl.static_range(len(LEFT.fields)):
                first, count = _window(source.left_starts[i], k, stop, LEFT.fields[i])
                for byte in range(first, first + 16 * count, 64):
                    ptx.prefetch(warps.map_address(2), byte, work.row, work.a_place)


@gluon.jit
def _fill(ring, memory, starts, row, place, window_k, k, stop, SIDE: gl.constexpr, sizes: gl.constexpr):
    """Start one side's copies for a stage, and return the bytes of those that fill a window."""
    OWN: gl.constexpr = sizes.sides[SIDE]
    full, nbytes = memory + sizes.full + 8 * ring[0], gl.to_tensor(0)
    for box in gl.static_range(OWN.boxes):
        target = memory + ring[0] * sizes.stage_bytes + (OWN.offset + box * OWN.box_bytes)
        column = (k // sizes.depth * OWN.boxes + box) * OWN.width
        warps.copy(target, warps.map_address(SIDE), column, row, place, full)
    if k == window_k:
        for i in gl.static_range(len(starts)):
            first, count = _window(starts[i], k, gl.minimum(k + sizes.window_depth, stop), OWN.fields[i])
            window = memory + ring[2] * sizes.window_bytes + OWN.fields[i].offset
            for j in range(count):
                at = window + j * (16 * OWN.rows)
                warps.copy(at, warps.map_address(2 + SIDE), first + 16 * j, row, place, full)
            nbytes += count * (16 * OWN.rows)
    return nbytes


@gluon.jit
def produce(ring, work, source, memory, SIDE: gl.constexpr, sizes: gl.constexpr):
    """Fill one side of the stages of one work item, and return the ring."""
    starts = source.right_starts if SIDE == 1 else source.left_starts
    row, place = (work.column, work.b_place) if SIDE == 1 else (work.row, work.a_place)
    window_k = work.start
    for k in range(work.start, work.stop, sizes.depth):
        await_empty(ring, memory, sizes)
        nbytes = _fill(ring, memory, starts, row, place, window_k, k, work.stop, SIDE, sizes)
        warps.expect(memory + sizes.full + 8 * ring[0], source.box_bytes[SIDE] + nbytes)
        ring, window_k = advanced(ring, window_k, k, work.stop, sizes)
    if len(starts) > 0 and sizes.window_depth > sizes.depth and not sizes.reduces:
        # After a short window, the next item's first may be in use for longer than its stage.
        last = (work.stop - work.start - 1) % sizes.window_depth // sizes.depth + 1
        _drain(ring, sizes.stages - last, memory, sizes)
    return ring


@gluon.jit
def _drain(ring, count, memory, sizes: gl.constexpr):
    """Wait until the next `count` stages are given back."""
    zero = gl.to_tensor(0)
    for _ in range(count):
        await_empty(ring, memory, sizes)
        ring = advanced(ring, zero, zero, zero, sizes)[0]
