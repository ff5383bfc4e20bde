"""The GEMM and GEMV of memory-bound shapes. `layout` draws how a tile lies in shared memory.

A block copies its tile of each operand to shared memory as it lies, in aligned vectors. Threads gather their
elements from there, and leave their accumulators there in the order of C, to be stored in vectors too.
"""

# ruff: noqa: RUF005 (Triton cannot unpack into a tuple)

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anymul.backends.cuda.common.device import epilogue
from anymul.backends.cuda.common.device.matrices import convert
from anymul.backends.cuda.common.device.ptx import threads
from anymul.backends.cuda.common.device.ptx.pdl import grid_dependency_wait
from anymul.backends.cuda.toolchain import builtins


@triton.jit
def _digits(index, radices: tl.constexpr):
    """Return the digits of `index` in a mixed radix. The first takes whatever the others leave."""
    digits = ()
    for i in tl.static_range(len(radices) - 1, 0, -1):
        digits = (index % radices[i],) + digits
        index //= radices[i]
    return (index,) + digits


@triton.jit
def _weighted(start, digits, weights: tl.constexpr):
    for i in tl.static_range(len(weights)):
        start += digits[i] * weights[i]
    return start


@triton.jit
def _corner(source, origin):
    """Return the global address of a tile, and the place in a stage where its first element goes."""
    address = source.pointer.to(tl.int64)
    for axis in tl.static_range(len(origin)):
        address += origin[axis] * source.strides[axis]
    return address, source.smem.offset + (0 if source.smem.aligned else address.to(tl.int32) & 15)


@triton.jit
def _copy_vector(source, address, target, room, index):
    smem: tl.constexpr = source.smem
    digits = _digits(index, smem.radices)
    inside = index >= 0
    for dim in tl.static_range(len(smem.axes)):
        address += digits[dim] * source.strides[smem.axes[dim]]
        target += digits[dim] * smem.pitches[dim]
        inside &= digits[dim] < room[smem.axes[dim]]
    at = 16 * digits[-1] - (target & 15 if smem.ragged else 0)
    length = (room[smem.run_axis] - 1) * smem.run_stride + smem.run_item
    nbytes = tl.where(inside, tl.minimum(tl.maximum(length - at, 0), 16), 0)
    threads.start_copy(target + at, address + at, nbytes, index < smem.vectors, smem.reused)


@triton.jit
def _copy(source, stage, origin, room, thread):
    address, place = _corner(source, origin)
    for first in tl.static_range(0, source.smem.vectors, thread.shape[0]):
        _copy_vector(source, address, stage + place, room, first + thread)


@triton.jit
def _fetch(a, b, stage, origin, ends, thread, loop: tl.constexpr):
    """Start to fill a stage. Whatever lies past the end of K becomes zero."""
    room = ()
    for axis in tl.static_range(len(origin)):
        room += (tl.minimum(ends[axis] - origin[axis], loop.extents[axis]).to(tl.int32),)
    if origin[-1] < ends[-1]:
        _copy(a, stage, origin, room, thread)
        _copy(b, stage, origin, room, thread)
    threads.close_group()


@triton.jit
def _element(x, smem: tl.constexpr, IMAGINARY: tl.constexpr, primitive: tl.constexpr):
    x = convert(x, smem.dtype, smem.read_as).to(primitive.triton)
    if IMAGINARY and not smem.dtype.is_complex:
        x = tl.where(False, x, 0)
    elif IMAGINARY and smem.conjugate:
        x = -x
    return x


@triton.jit
def _gather(address, smem: tl.constexpr, left, loop: tl.constexpr):
    """Load a thread's elements, by row and then by k. Each part of a complex row counts as a row.

    Those from k = `left` on are zero, unless that is None.
    """
    stored = ()
    for i in tl.static_range(len(smem.access.starts)):
        stored += threads.load(address + smem.access.starts[i], smem.dtype.triton, smem.access.width)
    rows = ()
    for i in tl.static_range(len(smem.access.ranks) // loop.run):
        row = ()
        for k in tl.static_range(loop.run):
            x = _element(stored[smem.access.ranks[i * loop.run + k]], smem, i % loop.parts, loop.primitive)
            row += (x if left is None else tl.where(k < left, x, 0),)
        rows += (row,)
    return rows


@triton.jit
def _row_on_cores(acc, row, columns):
    for k in tl.static_range(len(row)):
        added = ()
        for j in tl.static_range(len(columns)):
            if row[k].dtype.is_floating():
                added += (tl.fma(row[k], columns[j][k], acc[j]),)
            else:
                added += (row[k] * columns[j][k] + acc[j],)
        acc = added
    return acc


@triton.jit
def _rows_on_tensor_cores(upper_acc, lower_acc, upper, lower, columns):
    above, below = (), ()
    for j in tl.static_range(len(columns)):
        four = upper_acc[2 * j : 2 * j + 2] + lower_acc[2 * j : 2 * j + 2]
        four = threads.multiply_add(four, upper, lower, columns[j])
        above, below = above + four[:2], below + four[2:]
    return above, below


@triton.jit
def _step(acc, a: tl.constexpr, b: tl.constexpr, a_address, b_address, left, loop: tl.constexpr):
    rows, columns = _gather(a_address, a, left, loop), _gather(b_address, b, left, loop)
    if loop.pair == 2:
        builtins.keep_warp_together()
    added = ()
    for i in tl.static_range(0, len(rows), loop.pair):
        if loop.pair == 1:
            added += (_row_on_cores(acc[i], rows[i], columns),)
        elif i + 1 < len(rows):
            added += _rows_on_tensor_cores(acc[i], acc[i + 1], rows[i], rows[i + 1], columns)
        else:
            added += _rows_on_tensor_cores(acc[i], acc[i], rows[i], rows[i], columns)[:1]
    return added


@triton.jit
def _accumulate(acc, a, b, stage, origin, digits, loop: tl.constexpr):
    """Add the products in one stage."""
    a_address = _weighted(stage + _corner(a, origin)[1], digits, a.smem.access.weights)
    b_address = _weighted(stage + _corner(b, origin)[1], digits, b.smem.access.weights)
    for _ in range(loop.steps):
        acc = _step(acc, a.smem, b.smem, a_address, b_address, None, loop)
        a_address, b_address = a_address + a.smem.step, b_address + b.smem.step
    if loop.remainder > 0:
        left = loop.remainder - _weighted(0, digits, loop.k_weights)
        acc = _step(acc, a.smem, b.smem, a_address, b_address, left, loop)
    return acc


@triton.jit
def _zeros(thread, loop: tl.constexpr):
    row, rows = (), ()
    for _ in tl.static_range(loop.columns * loop.parts * loop.pair):
        row += ((thread * 0).to(loop.accumulator.triton),)
    for _ in tl.static_range(loop.rows * loop.parts):
        rows += (row,)
    return rows


@triton.jit
def _promote_row(totals, acc):
    """Add the accumulators to the totals, and keep what that rounds away (compensated summation)."""
    grown, kept = (), ()
    for j in tl.static_range(len(acc)):
        total = totals[j] + acc[j]
        lost = acc[j] - (total - totals[j])
        grown, kept = grown + (total,), kept + (tl.where(tl.abs(lost) < float("inf"), lost, 0),)
    return grown, kept


@triton.jit
def _promote(totals, acc):
    grown, kept = (), ()
    for i in tl.static_range(len(acc)):
        total, rest = _promote_row(totals[i], acc[i])
        grown, kept = grown + (total,), kept + (rest,)
    return grown, kept


@triton.jit
def _along_k(origin, distance):
    return origin[:-1] + (origin[-1] + distance,)


@triton.jit
def _sweep(a, b, memory, origin, grid, thread, digits, loop: tl.constexpr):
    """Return the sums over a K of several stages. Split-K slices interleave, to read memory in order."""
    for stage in range(loop.stages - 1):
        first = _along_k(origin, stage * grid.leap)
        _fetch(a, b, memory + stage * loop.stage_bytes, first, grid.sizes, thread, loop)
    totals, acc = _zeros(thread, loop), _zeros(thread, loop)
    trips = tl.cdiv(grid.sizes[-1] - origin[-1], grid.leap).to(tl.int32)
    for trip in range(trips):
        threads.await_groups(loop.stages - 2)
        ahead = trip + loop.stages - 1
        later = _along_k(origin, ahead * grid.leap)
        _fetch(a, b, memory + ahead % loop.stages * loop.stage_bytes, later, grid.sizes, thread, loop)
        full = memory + trip % loop.stages * loop.stage_bytes
        acc = _accumulate(acc, a, b, full, _along_k(origin, trip * grid.leap), digits, loop)
        if loop.period > 0 and ((trip + 1) % loop.period == 0 or trip + 1 == trips):
            totals, acc = _promote(totals, acc)
    return totals if loop.period > 0 else acc


@triton.jit
def _deposit(acc, memory, digits, wanted, store_layout: tl.constexpr, loop: tl.constexpr):
    """Write a thread's accumulators to shared memory, in the order of C."""
    elements = ()
    for i in tl.static_range(loop.rows):
        if loop.parts == 1:
            elements += acc[i]
        else:
            real, imaginary = acc[2 * i], acc[2 * i + 1]
            for j in tl.static_range(len(real)):
                if j // loop.pair % 2 == 0:
                    elements += (real[j] - imaginary[j + loop.pair], real[j + loop.pair] + imaginary[j])
    deposit: tl.constexpr = store_layout.deposit
    address = _weighted(memory + store_layout.offset, digits, deposit.access.weights)
    row, column = _weighted(0, digits, deposit.row_weights), _weighted(0, digits, deposit.column_weights)
    COUNT: tl.constexpr = deposit.access.width // store_layout.dtype.itemsize
    for i in tl.static_range(len(deposit.access.starts)):
        values = ()
        for j in tl.static_range(COUNT):
            values += (convert(elements[deposit.order[i * COUNT + j]], loop.accumulator, store_layout.dtype),)
        inside = (row < deposit.limits[i][0]) & (column < deposit.limits[i][1])
        threads.store(address + deposit.access.starts[i], values, wanted & inside)


@triton.jit
def _collect(address, LANES: tl.constexpr, store_layout: tl.constexpr):
    """Load a vector of results, each the pairwise sum of what the lanes along K left."""
    elements = ()
    if LANES == 1:
        for at in tl.static_range(0, store_layout.vector * store_layout.dtype.itemsize, store_layout.width):
            elements += threads.load(address + at, store_layout.dtype.triton, store_layout.width)
    else:
        first = _collect(address, LANES // 2, store_layout)
        second = _collect(address + LANES // 2 * store_layout.lane_pitch, LANES - LANES // 2, store_layout)
        for i in tl.static_range(store_layout.vector):
            elements += (first[i] + second[i],)
    return elements


@triton.jit
def _side_by_side(elements, across, FLIP: tl.constexpr):
    joined = elements[0][:, None]
    for i in tl.static_range(len(elements)):
        joined = tl.where(across == i ^ FLIP, elements[i][:, None], joined)
    return joined


@triton.jit
def _emit(result, memory, block, index, across, store_layout: tl.constexpr):
    """Store vector number `index` of the tile."""
    inside = index < store_layout.vectors
    digits = _digits(tl.minimum(index, store_layout.vectors - 1), store_layout.radices)
    elements = _collect(
        _weighted(memory + store_layout.offset, digits, store_layout.pitches),
        store_layout.lanes,
        store_layout,
    )
    place = ()
    for dim in tl.static_range(len(digits)):
        at = digits[dim].to(result.c.rows.dtype)
        if store_layout.axes[dim] is not None:
            at += block[store_layout.axes[dim]].to(at.dtype) * store_layout.radices[dim]
        place += (at,)
    matrix = index * 0
    for dim in tl.static_range(len(digits) - 2):
        matrix = matrix * result.batch[dim] + place[dim]
        inside &= place[dim] < result.batch[dim]
    matrix = tl.where(inside, matrix, 0)[:, None]
    rows = tl.where(inside, place[-2], result.c.rows)[:, None]
    columns = (place[-1] * store_layout.vector)[:, None] + across
    acc, others = _side_by_side(elements, across, 0), _side_by_side(elements, across, 1)
    epilogue.put(result, matrix, rows, columns, epilogue.finish(result, matrix, rows, columns, acc, others))


@triton.jit
def _locate(counts, loop: tl.constexpr):
    """Return the block's number along each axis, and where its first tile starts."""
    index, block, origin = tl.program_id(0), (), ()
    for axis in tl.static_range(len(loop.extents) - 1, -1, -1):
        block = (index % counts[axis],) + block
        origin = (block[0].to(tl.int64) * loop.extents[axis],) + origin
        index //= counts[axis]
    return block, origin


@gluon.jit
def multiply(a, b, grid, result, loop: gl.constexpr, store_layout: gl.constexpr):
    """Compute one tile of C, or one split-K slice of it."""
    THREADS: gl.constexpr = 32 * loop.warps
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, store_layout.vector], [32, 1], [loop.warps, 1], [1, 0])
    thread = gl.arange(0, THREADS, gl.SliceLayout(1, LAYOUT))
    across = gl.arange(0, store_layout.vector, gl.SliceLayout(0, LAYOUT))[None, :]
    memory = threads.reserve(loop.shared)
    block, origin = _locate(grid.counts, loop)
    grid_dependency_wait()
    if loop.stages == 1:
        _fetch(a, b, memory, origin, grid.sizes, thread, loop)
        threads.await_groups(0)
    for first in range(0, loop.items, THREADS):
        # Spare threads repeat the work of others, which keeps their reads within bounds.
        digits = _digits((first + thread) % loop.items, loop.radices)
        if loop.stages == 1:
            acc = _accumulate(_zeros(thread, loop), a, b, memory, origin, digits, loop)
        else:
            acc = _sweep(a, b, memory, origin, grid, thread, digits, loop)
        if store_layout.offset == 0:
            tl.debug_barrier()  # the sums take the operands' place
        _deposit(acc, memory, digits, first + thread < loop.items, store_layout, loop)
    tl.debug_barrier()
    for first in range(0, store_layout.vectors, THREADS):
        _emit(result, memory, block, first + thread, across, store_layout)
