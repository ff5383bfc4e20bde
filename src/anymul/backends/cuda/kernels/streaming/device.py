"""The product of memory-bound shapes. The records that it takes are defined in `cuda.streaming.arguments`.

A block copies its tile of each operand to shared memory as it lies, in aligned vectors. Threads gather
their elements from there, and leave their sums there in the order of C, to be stored in vectors too.
"""

# ruff: noqa: RUF005 (Triton cannot unpack into a tuple)

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anymul.backends.cuda.common.device import epilogue
from anymul.backends.cuda.common.device.elements import convert
from anymul.backends.cuda.common.device.ptx import threads
from anymul.backends.cuda.common.device.ptx.pdl import await_inputs


@triton.jit
def _digits(index, radices: tl.constexpr):
    """The first digit takes whatever the others leave."""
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
    """The global address of a tile, and the place in a stage where its first element goes."""
    address = source.pointer.to(tl.int64)
    for axis in tl.static_range(len(origin)):
        address += origin[axis] * source.strides[axis]
    return address, source.image.offset + (0 if source.image.aligned else address.to(tl.int32) & 15)


@triton.jit
def _copy_vector(source, address, target, room, index):
    image: tl.constexpr = source.image
    digits = _digits(index, image.radices)
    inside = index >= 0
    for level in tl.static_range(len(image.axes)):
        address += digits[level] * source.strides[image.axes[level]]
        target += digits[level] * image.pitches[level]
        inside &= digits[level] < room[image.axes[level]]
    at = 16 * digits[-1] - (target & 15 if image.ragged else 0)
    length = (room[image.run_axis] - 1) * image.run_stride + image.run_item
    nbytes = tl.where(inside, tl.minimum(tl.maximum(length - at, 0), 16), 0)
    threads.start_copy(target + at, address + at, nbytes, index < image.vectors, image.reused)


@triton.jit
def _copy(source, stage, origin, room, thread):
    address, place = _corner(source, origin)
    for first in tl.static_range(0, source.image.vectors, thread.shape[0]):
        _copy_vector(source, address, stage + place, room, first + thread)


@triton.jit
def _fetch(a, b, stage, origin, ends, thread, work: tl.constexpr):
    """Start to fill a stage. Whatever lies past the end of K becomes zero."""
    room = ()
    for axis in tl.static_range(len(origin)):
        room += (tl.minimum(ends[axis] - origin[axis], work.extents[axis]).to(tl.int32),)
    if origin[-1] < ends[-1]:
        _copy(a, stage, origin, room, thread)
        _copy(b, stage, origin, room, thread)
    threads.close_group()


@triton.jit
def _element(x, image: tl.constexpr, IMAGINARY: tl.constexpr, primitive: tl.constexpr):
    x = convert(x, image.dtype, image.read_as).to(primitive.triton)
    if IMAGINARY and not image.dtype.is_complex:
        x = tl.where(False, x, 0)
    elif IMAGINARY and image.conjugate:
        x = -x
    return x


@triton.jit
def _gather(address, image: tl.constexpr, left, work: tl.constexpr):
    """A thread's elements, by line and then by k. Each part of a complex line counts as a line.

    Those from k = `left` on are zero, unless that is None.
    """
    stored = ()
    for i in tl.static_range(len(image.access.starts)):
        stored += threads.load(address + image.access.starts[i], image.dtype.triton, image.access.width)
    lines = ()
    for i in tl.static_range(len(image.access.ranks) // work.run):
        line = ()
        for k in tl.static_range(work.run):
            x = _element(stored[image.access.ranks[i * work.run + k]], image, i % work.parts, work.primitive)
            line += (x if left is None else tl.where(k < left, x, 0),)
        lines += (line,)
    return lines


@triton.jit
def _row_on_cores(sums, row, columns):
    for k in tl.static_range(len(row)):
        added = ()
        for j in tl.static_range(len(columns)):
            if row[k].dtype.is_floating():
                added += (tl.fma(row[k], columns[j][k], sums[j]),)
            else:
                added += (row[k] * columns[j][k] + sums[j],)
        sums = added
    return sums


@triton.jit
def _rows_on_tensor_cores(upper_sums, lower_sums, upper, lower, columns):
    above, below = (), ()
    for j in tl.static_range(len(columns)):
        four = upper_sums[2 * j : 2 * j + 2] + lower_sums[2 * j : 2 * j + 2]
        four = threads.multiply_add(four, upper, lower, columns[j])
        above, below = above + four[:2], below + four[2:]
    return above, below


@triton.jit
def _step(sums, a: tl.constexpr, b: tl.constexpr, a_address, b_address, left, work: tl.constexpr):
    rows, columns = _gather(a_address, a, left, work), _gather(b_address, b, left, work)
    if work.pair == 2:
        threads.keep_warp_together()
    added = ()
    for i in tl.static_range(0, len(rows), work.pair):
        if work.pair == 1:
            added += (_row_on_cores(sums[i], rows[i], columns),)
        elif i + 1 < len(rows):
            added += _rows_on_tensor_cores(sums[i], sums[i + 1], rows[i], rows[i + 1], columns)
        else:
            added += _rows_on_tensor_cores(sums[i], sums[i], rows[i], rows[i], columns)[:1]
    return added


@triton.jit
def _accumulate(sums, a, b, stage, origin, digits, work: tl.constexpr):
    """Add the products in one stage."""
    a_address = _weighted(stage + _corner(a, origin)[1], digits, a.image.access.weights)
    b_address = _weighted(stage + _corner(b, origin)[1], digits, b.image.access.weights)
    for _ in range(work.steps):
        sums = _step(sums, a.image, b.image, a_address, b_address, None, work)
        a_address, b_address = a_address + a.image.step, b_address + b.image.step
    if work.remainder > 0:
        left = work.remainder - _weighted(0, digits, work.k_weights)
        sums = _step(sums, a.image, b.image, a_address, b_address, left, work)
    return sums


@triton.jit
def _zeros(thread, work: tl.constexpr):
    row, rows = (), ()
    for _ in tl.static_range(work.columns * work.parts * work.pair):
        row += ((thread * 0).to(work.sums.triton),)
    for _ in tl.static_range(work.rows * work.parts):
        rows += (row,)
    return rows


@triton.jit
def _drain_row(totals, sums):
    """Move the sums into the totals, and keep what the totals round away, so that no error builds up."""
    grown, kept = (), ()
    for j in tl.static_range(len(sums)):
        total = totals[j] + sums[j]
        lost = sums[j] - (total - totals[j])
        grown, kept = grown + (total,), kept + (tl.where(tl.abs(lost) < float("inf"), lost, 0),)
    return grown, kept


@triton.jit
def _drain(totals, sums):
    grown, kept = (), ()
    for i in tl.static_range(len(sums)):
        total, rest = _drain_row(totals[i], sums[i])
        grown, kept = grown + (total,), kept + (rest,)
    return grown, kept


@triton.jit
def _along_k(origin, distance):
    return origin[:-1] + (origin[-1] + distance,)


@triton.jit
def _sweep(a, b, memory, origin, grid, thread, digits, work: tl.constexpr):
    """The sums over a K that takes several stages. Splits take turns, so that memory is read in order."""
    for stage in range(work.stages - 1):
        first = _along_k(origin, stage * grid.leap)
        _fetch(a, b, memory + stage * work.stage_bytes, first, grid.sizes, thread, work)
    totals, sums = _zeros(thread, work), _zeros(thread, work)
    trips = tl.cdiv(grid.sizes[-1] - origin[-1], grid.leap).to(tl.int32)
    for trip in range(trips):
        threads.await_groups(work.stages - 2)
        ahead = trip + work.stages - 1
        later = _along_k(origin, ahead * grid.leap)
        _fetch(a, b, memory + ahead % work.stages * work.stage_bytes, later, grid.sizes, thread, work)
        full = memory + trip % work.stages * work.stage_bytes
        sums = _accumulate(sums, a, b, full, _along_k(origin, trip * grid.leap), digits, work)
        if work.period > 0 and ((trip + 1) % work.period == 0 or trip + 1 == trips):
            totals, sums = _drain(totals, sums)
    return totals if work.period > 0 else sums


@triton.jit
def _deposit(sums, memory, digits, wanted, outlet: tl.constexpr, work: tl.constexpr):
    cells = ()
    for i in tl.static_range(work.rows):
        if work.parts == 1:
            cells += sums[i]
        else:
            real, imaginary = sums[2 * i], sums[2 * i + 1]
            for j in tl.static_range(len(real)):
                if j // work.pair % 2 == 0:
                    cells += (real[j] - imaginary[j + work.pair], real[j + work.pair] + imaginary[j])
    deposit: tl.constexpr = outlet.deposit
    address = _weighted(memory + outlet.offset, digits, deposit.access.weights)
    row, column = _weighted(0, digits, deposit.row_weights), _weighted(0, digits, deposit.column_weights)
    COUNT: tl.constexpr = deposit.access.width // outlet.dtype.itemsize
    for i in tl.static_range(len(deposit.access.starts)):
        values = ()
        for j in tl.static_range(COUNT):
            values += (convert(cells[deposit.order[i * COUNT + j]], work.sums, outlet.dtype),)
        inside = (row < deposit.limits[i][0]) & (column < deposit.limits[i][1])
        threads.store(address + deposit.access.starts[i], values, wanted & inside)


@triton.jit
def _collect(address, LANES: tl.constexpr, outlet: tl.constexpr):
    """A vector of cells, each the pairwise sum of what the lanes along K left."""
    cells = ()
    if LANES == 1:
        for at in tl.static_range(0, outlet.vector * outlet.dtype.itemsize, outlet.width):
            cells += threads.load(address + at, outlet.dtype.triton, outlet.width)
    else:
        first = _collect(address, LANES // 2, outlet)
        second = _collect(address + LANES // 2 * outlet.lane_pitch, LANES - LANES // 2, outlet)
        for i in tl.static_range(outlet.vector):
            cells += (first[i] + second[i],)
    return cells


@triton.jit
def _side_by_side(cells, across, FLIP: tl.constexpr):
    joined = cells[0][:, None]
    for i in tl.static_range(len(cells)):
        joined = tl.where(across == i ^ FLIP, cells[i][:, None], joined)
    return joined


@triton.jit
def _emit(result, memory, block, index, across, outlet: tl.constexpr):
    """Store vector number `index` of the tile."""
    inside = index < outlet.vectors
    digits = _digits(tl.minimum(index, outlet.vectors - 1), outlet.radices)
    cells = _collect(_weighted(memory + outlet.offset, digits, outlet.pitches), outlet.lanes, outlet)
    place = ()
    for level in tl.static_range(len(digits)):
        at = digits[level].to(result.c.rows.dtype)
        if outlet.axes[level] is not None:
            at += block[outlet.axes[level]].to(at.dtype) * outlet.radices[level]
        place += (at,)
    matrix = index * 0
    for level in tl.static_range(len(digits) - 2):
        matrix = matrix * result.batch[level] + place[level]
        inside &= place[level] < result.batch[level]
    matrix = tl.where(inside, matrix, 0)[:, None]
    rows = tl.where(inside, place[-2], result.c.rows)[:, None]
    columns = (place[-1] * outlet.vector)[:, None] + across
    sums, others = _side_by_side(cells, across, 0), _side_by_side(cells, across, 1)
    epilogue.put(result, matrix, rows, columns, epilogue.finish(result, matrix, rows, columns, sums, others))


@triton.jit
def _locate(counts, work: tl.constexpr):
    """The block's number along each axis, and where its first tile starts."""
    index, block, origin = tl.program_id(0), (), ()
    for axis in tl.static_range(len(work.extents) - 1, -1, -1):
        block = (index % counts[axis],) + block
        origin = (block[0].to(tl.int64) * work.extents[axis],) + origin
        index //= counts[axis]
    return block, origin


@gluon.jit
def multiply(a, b, grid, result, work: gl.constexpr, outlet: gl.constexpr):
    THREADS: gl.constexpr = 32 * work.warps
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, outlet.vector], [32, 1], [work.warps, 1], [1, 0])
    thread = gl.arange(0, THREADS, gl.SliceLayout(1, LAYOUT))
    across = gl.arange(0, outlet.vector, gl.SliceLayout(0, LAYOUT))[None, :]
    memory = threads.reserve(work.shared)
    block, origin = _locate(grid.counts, work)
    await_inputs()
    if work.stages == 1:
        _fetch(a, b, memory, origin, grid.sizes, thread, work)
        threads.await_groups(0)
    for first in range(0, work.items, THREADS):
        # Spare threads repeat the work of others, which keeps their reads within bounds.
        digits = _digits((first + thread) % work.items, work.radices)
        if work.stages == 1:
            sums = _accumulate(_zeros(thread, work), a, b, memory, origin, digits, work)
        else:
            sums = _sweep(a, b, memory, origin, grid, thread, digits, work)
        if outlet.offset == 0:
            tl.debug_barrier()  # the sums take the operands' place
        _deposit(sums, memory, digits, first + thread < work.items, outlet, work)
    tl.debug_barrier()
    for first in range(0, outlet.vectors, THREADS):
        _emit(result, memory, block, first + thread, across, outlet)


@triton.jit
def add_splits(partials, splits, cells, result, CELLS: tl.constexpr, AT_ONCE: tl.constexpr):
    """Add up to a thousand sums of each cell, in a fixed order, with the threads spread over both."""
    cell = tl.program_id(0) * CELLS + tl.arange(0, CELLS)[None, :]
    sums = tl.zeros((AT_ONCE, CELLS), partials.dtype.element_ty)
    await_inputs()
    for first in range(0, splits, AT_ONCE):
        split = first + tl.arange(0, AT_ONCE)[:, None]
        sums += tl.load(partials + split * cells + cell, (split < splits) & (cell < cells), other=0)
    line = cell // result.c.columns
    matrix = tl.where(cell < cells, line // result.c.rows, 0)
    rows = tl.where(cell < cells, line % result.c.rows, result.c.rows)
    epilogue.store(result, matrix, rows, cell % result.c.columns, tl.sum(sums, 0)[None, :])
