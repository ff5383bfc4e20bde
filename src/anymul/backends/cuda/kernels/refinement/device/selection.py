"""Selects each row's neighbours: computes the columns that the bounds leave open, and keeps the best.

The bounds are each pool's minimum, or from the screen the words of `common.device.pools`.
"""

import triton
import triton.language as tl

from anymul.backends.cuda.common.device.ptx import threads
from anymul.backends.cuda.common.device.ptx.pdl import grid_dependency_wait
from anymul.backends.cuda.kernels.refinement.device import rounding as screen
from anymul.backends.cuda.kernels.refinement.device.elements import any_of, evaluate, member, run
from anymul.backends.cuda.toolchain.builtins import given

# Distances are ranked as integer keys. The greatest marks an empty place, and the one before it is NaN.


@triton.constexpr_function
def _greatest(dtype):
    return 2 ** (dtype.primitive_bitwidth - 1) - 1


@triton.constexpr_function
def _bits(number):
    return number.bit_length()


@triton.jit
def _flipped(bits):
    """Return a float's bits as a key, or a key as those bits."""
    return tl.where(bits < 0, bits ^ _greatest(bits.dtype), bits)


@triton.jit
def _as_keys(values):
    return _flipped(values.to(tl.int32 if values.dtype == tl.float32 else tl.int64, bitcast=True))


@triton.jit
def _as_floats(keys):
    return _flipped(keys).to(tl.float32 if keys.dtype == tl.int32 else tl.float64, bitcast=True)


@triton.jit
def _first(keys, indices):
    """Return the least key, and the least index that has it."""
    key = tl.min(keys)
    return key, tl.min(tl.where(keys == key, indices, _greatest(indices.dtype)))


@triton.jit
def _precedes(key, index, other_key, other_index):
    return (key < other_key) | ((key == other_key) & (index < other_index))


@triton.jit
def _partners(values, STRIDE: tl.constexpr):
    """Return the values with each exchanged for the one whose place differs in the bit STRIDE."""
    pairs = values.reshape(values.shape[0] // (2 * STRIDE), 2, STRIDE)
    return (tl.sum(pairs, 1, keep_dims=True) - pairs).reshape(values.shape[0])


@triton.jit
def _bitonic_merge(keys, indices, RUN: tl.constexpr):
    """Sort each bitonic run of this length. The even runs ascend, and the odd ones descend."""
    places = tl.arange(0, keys.shape[0])
    for step in tl.static_range(1, _bits(RUN)):
        other_keys, other_indices = _partners(keys, RUN >> step), _partners(indices, RUN >> step)
        takes_least = (places & RUN >> step == 0) == (places & RUN == 0)
        swaps = _precedes(other_keys, other_indices, keys, indices) == takes_least
        keys, indices = tl.where(swaps, other_keys, keys), tl.where(swaps, other_indices, indices)
    return keys, indices


@triton.jit
def _with_worst(keys, indices, k):
    """Return the sorted neighbours, and the key and index of the k-th."""
    is_last = tl.arange(0, keys.shape[0]) == k - 1
    return keys, indices, tl.sum(tl.where(is_last, keys, 0)), tl.sum(tl.where(is_last, indices, 0))


@triton.jit
def _merge(keys, indices, new_keys, new_indices):
    """Return the first of the sorted neighbours and some new ones, sorted."""
    COUNT: tl.constexpr = new_keys.shape[0]
    for level in tl.static_range(1, _bits(COUNT)):
        new_keys, new_indices = _bitonic_merge(new_keys, new_indices, 1 << level)
    mirrored = keys.shape[0] - 1 - tl.arange(0, keys.shape[0])
    new_keys = tl.where(mirrored < COUNT, tl.gather(new_keys, mirrored % COUNT, 0), _greatest(keys.dtype))
    new_indices = tl.gather(new_indices, mirrored % COUNT, 0)
    is_nearer = _precedes(new_keys, new_indices, keys, indices)
    keys, indices = tl.where(is_nearer, new_keys, keys), tl.where(is_nearer, new_indices, indices)
    return _bitonic_merge(keys, indices, keys.shape[0])


@triton.jit
def _compute(pairs, selection, row, columns, wanted):
    """Return the keys and indices of these columns. Those that are not `wanted` are empty."""
    KEY: tl.constexpr = selection.indices.dtype.triton
    wanted &= columns < pairs.b.rows
    values, indices = evaluate(pairs, 0, row, columns, wanted), (selection.first + columns).to(KEY)
    keys = tl.where(values == values, tl.where(values == 0, 0, _as_keys(values)), _greatest(KEY) - 1)
    if selection.resumes:
        earlier = tl.load(selection.distances.pointer + row * selection.distances.row_stride - 1)
        earlier_index = tl.load(selection.indices.pointer + row * selection.indices.row_stride - 1)
        wanted &= _precedes(_as_keys(earlier), earlier_index, keys, indices)
    return tl.where(wanted, keys, _greatest(KEY)), indices


@triton.jit
def _bounds_at(selection, row, pools):
    return (
        selection.bounds.pointer + row * selection.bounds.row_stride + pools * selection.bounds.column_stride
    )


@triton.jit
def _unpacked(words):
    """Return the two values in the screen's words.

    NaN, which marks a pool of columns that are too large to be near, becomes a large finite bound.
    """
    least = tl.minimum(words.to(tl.uint32).to(tl.float32, bitcast=True), 3e38)
    return least, tl.minimum((words >> 32).to(tl.uint32).to(tl.float32, bitcast=True), 3e38)


@triton.jit
def _load_bounds(selection, row, pools, wanted):
    """Return two bounds for each pool: on its best column, and on the others. Only unwanted ones are +inf."""
    wanted &= pools < selection.pools
    held = tl.load(_bounds_at(selection, row, pools), wanted, other=0)
    if selection.threshold is None:
        least, second = _unpacked(held)
    else:  # NaN rules nothing out
        least = tl.where(held == held, tl.minimum(held, 3e38), float("-inf"))
        second = least
    return tl.where(wanted, least, float("inf")), tl.where(wanted, second, float("inf"))


@triton.jit
def _limit(pairs, selection, rounding, margins, worst):
    """Return the bound above which a column cannot precede the `worst` neighbour."""
    distance = _as_floats(worst)
    if given(rounding):
        limit = screen.limit(distance, margins, pairs.a.columns, rounding, selection.pooling)
    else:
        depth = pairs.a.columns.to(distance.dtype)
        limit = run(selection.threshold, distance, (depth, depth, depth))
    return limit


@triton.jit
def _is_open(selection, rounding, margins, bounds, pools, limit, worst, worst_index):
    """Return which pools may hold a nearer column. Where none can be nearer than a tie, the index decides."""
    if not given(rounding):
        is_tie = bounds == limit
    elif rounding.metric == "inner":
        is_tie = (margins[0] != margins[0]) & (worst != _greatest(worst.dtype))
    else:
        is_tie = (worst == 0) | ((margins[0] != margins[0]) & (worst != _greatest(worst.dtype)))
    index = selection.first + member(pools, 0, selection.pooling, selection.adjacent)
    return (bounds < float("inf")) & (((bounds > limit) | (is_tie & (index > worst_index))) == 0)


@triton.jit
def _best_place(least, selection):
    return least.to(tl.int32, bitcast=True) & selection.pooling - 1


@triton.jit
def _cut(bounds, k, BATCH: tl.constexpr):
    """Mark the least bounds by bisection: k and a few more, to fill whole batches."""
    most = tl.minimum((k + k // 4 + BATCH - 1) & -BATCH, 2 * k)
    keys = _as_keys(bounds)
    low, high = tl.min(keys), tl.max(tl.where(bounds < float("inf"), keys, -_greatest(keys.dtype)))
    while low < high:
        middle = (low >> 1) + (high >> 1)
        count = tl.sum((keys <= middle).to(tl.int32))
        high = tl.where(2 * count >= k + most, middle, high)
        low = tl.where(count <= most, middle + 1, low)
    return keys <= high


@triton.jit
def _visit(found, pairs, selection, rounding, margins, lanes, queue, sizes: tl.constexpr, is_first):
    """Compute each open pool. Of the screen's, a first visit takes the best column and a second the rest.

    `lanes` holds each lane's least bound, its pool, and the least of its other pools' bounds. The first step
    takes about k of those pools, which brings the limit near its end. The second takes the others, and only
    lanes that are still open are read again. Columns queue in shared memory until they fill a batch.
    """
    SHIFT: tl.constexpr = _bits(selection.pooling - 1)
    shift = tl.where(is_first, 0, SHIFT) if given(rounding) else SHIFT  # from an entry to its columns
    keys, indices, worst, worst_index = found
    best, best_pools, rest = lanes
    row, count, LANES = tl.program_id(0), selection.pools, tl.arange(0, sizes.lanes)
    limit = _limit(pairs, selection, rounding, margins, worst)
    offset, queued = tl.zeros_like(count), tl.zeros_like(count)
    is_open = _is_open(selection, rounding, margins, rest, 0, limit, worst, worst_index)
    is_seed = is_open
    if is_first:
        is_seed = _cut(best, selection.indices.columns, sizes.batch)
        offset -= 2 * sizes.lanes
    else:
        offset = tl.where(any_of(is_open), offset, count)
    while offset < count:
        pools = offset + LANES
        least, bounds = _load_bounds(selection, row, pools, is_open & (offset >= 0))
        if is_first:
            bounds = tl.where(pools == best_pools, float("inf"), least)
            if offset < 0:
                least, pools = best, best_pools
                bounds = tl.where(is_seed == (offset < -sizes.lanes), best, float("inf"))
        wanted = _is_open(selection, rounding, margins, bounds, pools, limit, worst, worst_index)
        added = tl.sum(wanted.to(tl.int32))
        if added > 0:
            entries = pools * selection.pooling
            if given(rounding):
                entries += _best_place(least, selection)
            threads.store(queue + 4 * (queued + tl.cumsum(wanted.to(tl.int32), 0) - 1), (entries,), wanted)
            queued += added
        offset += sizes.lanes
        if (offset <= 0) | (offset >= count) | (queued << shift >= sizes.batch):
            tl.debug_barrier()
            for done in range(0, queued << shift, sizes.batch):
                places = done + tl.arange(0, sizes.batch)
                is_queued = places < queued << shift
                entry = threads.load(queue + 4 * tl.where(is_queued, places >> shift, 0), tl.int32, 4)[0]
                place = tl.where(shift > 0, places, entry) & selection.pooling - 1
                is_queued &= is_first | (place != entry & selection.pooling - 1)
                columns = member(entry >> SHIFT, place, selection.pooling, selection.adjacent)
                new_keys, new_indices = _compute(pairs, selection, row, columns, is_queued)
                if any_of(_precedes(new_keys, new_indices, worst, worst_index)):
                    keys, indices = _merge(keys, indices, new_keys, new_indices)
                    keys, indices, worst, worst_index = _with_worst(keys, indices, selection.indices.columns)
            tl.debug_barrier()
            queued, limit = tl.zeros_like(queued), _limit(pairs, selection, rounding, margins, worst)
            is_open = _is_open(selection, rounding, margins, rest, 0, limit, worst, worst_index)
            if offset >= 0:
                offset = tl.where(any_of(is_open), offset, count)
    return keys, indices, worst, worst_index


@triton.jit
def select(pairs, selection, rounding, sizes: tl.constexpr):
    """Add one row's nearest columns to its neighbours, which the block holds in registers."""
    KEY: tl.constexpr = selection.indices.dtype.triton
    EMPTY: tl.constexpr = _greatest(KEY)
    row, k = tl.program_id(0), selection.indices.columns
    lanes, places = tl.arange(0, sizes.lanes), tl.arange(0, sizes.capacity)
    distance_at = selection.distances.pointer + row * selection.distances.row_stride
    index_at = selection.indices.pointer + row * selection.indices.row_stride
    queue = threads.reserve(4 * (sizes.lanes + sizes.batch))
    grid_dependency_wait()
    keys, indices = tl.full((sizes.capacity,), EMPTY, KEY), tl.zeros((sizes.capacity,), KEY)
    if selection.first > 0:
        keys = _as_keys(tl.load(distance_at + places, places < k, other=0))
        keys, indices = tl.where(places < k, keys, EMPTY), tl.load(index_at + places, places < k, other=0)
    found = _with_worst(keys, indices, k)
    margins = ()
    if given(rounding):
        square, error, worst_error, greatest = screen.load_margins(
            pairs.a, row + tl.arange(0, 1), rounding, 128
        )
        margins = tl.sum(square), tl.sum(error), worst_error, greatest

    best, seconds = _load_bounds(selection, row, lanes, lanes >= 0)
    best_pools, rest = lanes, tl.full((sizes.lanes,), float("inf"), best.dtype)
    for offset in tl.range(sizes.lanes, selection.pools, sizes.lanes, loop_unroll_factor=2):
        least, second = _load_bounds(selection, row, offset + lanes, lanes >= 0)
        rest, seconds = tl.minimum(rest, tl.maximum(best, least)), tl.minimum(seconds, second)
        best, best_pools = tl.minimum(best, least), tl.where(least < best, offset + lanes, best_pools)
    for visit in range(2 if given(rounding) else 1):  # a loop halves the code, and the compile
        held = best, best_pools, tl.where(visit == 0, rest, seconds)
        found = _visit(found, pairs, selection, rounding, margins, held, queue, sizes, visit == 0)

    tl.store(distance_at + places, _as_floats(found[0]), places < k)
    tl.store(index_at + places, found[1], places < k)


@triton.jit
def _settle(pairs, selection, rounding, margins, row, key, index, BATCH: tl.constexpr):
    """Return one row's nearest column, given the best so far. Pools are taken a batch at a time."""
    POOLING: tl.constexpr = selection.pooling
    lanes = tl.arange(0, BATCH)
    for offset in range(0, selection.pools, BATCH):
        pools = offset + lanes
        least, second = _load_bounds(selection, row, pools, lanes >= 0)
        limit = _limit(pairs, selection, rounding, margins, key)
        columns = member(pools, _best_place(least, selection), POOLING, selection.adjacent)
        wanted = _is_open(selection, rounding, margins, least, pools, limit, key, index)
        wanted &= selection.first + columns != index
        is_whole = _is_open(selection, rounding, margins, second, pools, limit, key, index)
        done = tl.zeros_like(selection.pools)  # columns of the first whole pool
        while any_of(wanted | is_whole):
            if not any_of(wanted):
                pool = tl.min(tl.where(is_whole, pools, selection.pools))
                columns, wanted = member(pool, done + lanes, POOLING, selection.adjacent), lanes >= 0
                done = (done + BATCH) % POOLING
                is_whole &= (pools != pool) | (done > 0)
            new_keys, new_indices = _compute(pairs, selection, row, columns, wanted)
            best, best_index = _first(new_keys, new_indices)
            is_nearer = _precedes(best, best_index, key, index)
            key, index = tl.where(is_nearer, best, key), tl.where(is_nearer, best_index, index)
            wanted = lanes < 0
    return key, index


@triton.jit
def _of_row(values, is_row):
    return tl.sum(tl.where(is_row, values, 0))


@triton.jit
def select_one(pairs, selection, rounding, BATCH: tl.constexpr):
    """Find the one nearest column for a batch of rows. It is nearly always the one with the least bound."""
    rows = tl.program_id(0) * BATCH + tl.arange(0, BATCH)
    inside, rows = rows < pairs.a.rows, tl.minimum(rows, pairs.a.rows - 1)
    distance_at = selection.distances.pointer + rows * selection.distances.row_stride
    index_at = selection.indices.pointer + rows * selection.indices.row_stride
    grid_dependency_wait()
    best, pool = tl.full((BATCH,), float("inf"), tl.float32), tl.zeros((BATCH,), tl.int32)
    rest = best
    for offset in tl.range(0, selection.pools, 4, loop_unroll_factor=2):
        for i in tl.static_range(4):
            least, second = _unpacked(tl.load(_bounds_at(selection, rows, offset + i)))
            rest = tl.minimum(tl.minimum(rest, second), tl.maximum(best, least))
            best, pool = tl.minimum(best, least), tl.where(least < best, offset + i, pool)
    margins = screen.load_margins(pairs.a, rows, rounding, 2 * pairs.depth)
    columns = member(pool, _best_place(best, selection), selection.pooling, selection.adjacent)
    key, index = _compute(pairs, selection, rows, columns, rows >= 0)
    if selection.first > 0:
        earlier, earlier_index = _as_keys(tl.load(distance_at)), tl.load(index_at)
        key, index = tl.minimum(key, earlier), tl.where(earlier <= key, earlier_index, index)
    is_void = margins[0] != margins[0]  # all its distances are NaN
    key, index = tl.where(is_void, _greatest(key.dtype) - 1, key), tl.where(is_void, 0, index)

    is_open = inside & (((rest > _limit(pairs, selection, rounding, margins, key)) | is_void) == 0)
    while any_of(is_open):
        row = tl.min(tl.where(is_open, rows, pairs.a.rows))
        is_row = is_open & (rows == row)
        own = _of_row(margins[0], is_row), _of_row(margins[1], is_row), margins[2], margins[3]
        best_key, best_index = _settle(
            pairs, selection, rounding, own, row, _of_row(key, is_row), _of_row(index, is_row), BATCH
        )
        key, index = tl.where(is_row, best_key, key), tl.where(is_row, best_index, index)
        is_open &= rows != row
    tl.store(distance_at, _as_floats(key), inside)
    tl.store(index_at, index, inside)
