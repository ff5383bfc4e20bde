"""Evaluates a `refinement.Formula` on one row and several columns, and selects each row's neighbours."""

import triton
import triton.language as tl

from anymul.backends.cuda.common.device import epilogue, semirings
from anymul.backends.cuda.common.device.matrices import batch_offset, convert
from anymul.backends.cuda.common.device.ptx.pdl import grid_dependency_wait
from anymul.backends.cuda.toolchain import builtins
from anymul.core import problem

POOL_STRIDE = tl.constexpr(problem.POOL_STRIDE)


@triton.jit
def _run(given, term, arrays):
    """Return the value of the `given` program on these leaves."""
    program: tl.constexpr = given
    values = ()
    for i in tl.static_range(len(program.steps)):
        if program.steps[i].operation == "sum":
            value = term
        elif program.steps[i].operation == "array":
            value = arrays[program.steps[i].arguments[0]]
        elif program.steps[i].operation == "constant":
            value = builtins.scalar(program.steps[i].arguments[0], program.dtype.triton)
        else:
            x = values[program.steps[i].arguments[0]]
            y = values[program.steps[i].arguments[1 % len(program.steps[i].arguments)]]
            z = values[program.steps[i].arguments[-1]]
            value = epilogue.apply(program.steps[i].operation, x, y, z, False)
        values += (value,)
    return values[program.outputs[0]]


@triton.jit
def _fold(pairs, left, right, wanted, known, formula: tl.constexpr, INDEX: tl.constexpr):
    """Return one fold along K, as a column. Sums have two levels, which keeps long ones accurate."""
    WORKING: tl.constexpr = formula.result.dtype.triton
    ADD: tl.constexpr = formula.folds[INDEX].add
    IDENTITY: tl.constexpr = 0.0 if ADD == "add" else float("-inf")
    depth, ks = pairs.a.columns, tl.arange(0, pairs.depth)[None, :]
    total = tl.full((right.shape[0], 1), IDENTITY, WORKING)
    for first in range(0, depth, 128 * pairs.depth):
        acc = tl.full((right.shape[0], pairs.depth), IDENTITY, WORKING)
        for k in tl.range(first, tl.minimum(first + 128 * pairs.depth, depth), pairs.depth):
            start = tl.multiple_of(k, pairs.depth)
            inside = start + ks < depth
            # A is loaded for each column, so that both tiles have one layout and need no shared memory.
            a = tl.load(left + (start + ks) * pairs.a.column_stride, inside & wanted, other=0)
            b = tl.load(right + (start + ks) * pairs.b.column_stride, inside & wanted, other=0)
            a, b = convert(a, pairs.a.dtype, formula.element), convert(b, pairs.b.dtype, formula.element)
            term = semirings.multiply(a, b, formula.multiply, 0, 0).to(WORKING)
            term = _run(formula.folds[INDEX].term, term, (a.to(WORKING), b.to(WORKING)) + known)  # noqa: RUF005
            acc = semirings.add(acc, tl.where(inside, term, IDENTITY), ADD)
        total = semirings.add(total, semirings.add_along(acc, 1, ADD)[:, None], ADD)
    return total


@triton.jit
def _attempt(pairs, left, right, wanted, formula: tl.constexpr):
    known = (pairs.a.columns.to(formula.result.dtype.triton),)
    for index in tl.static_range(len(formula.folds)):
        known += (_fold(pairs, left, right, wanted, known, formula, index),)
    return _run(formula.result, known[0], (known[0], known[0]) + known)  # noqa: RUF005


@triton.jit
def _any(mask):
    return tl.max(mask.to(tl.int32)) > 0


@triton.jit
def evaluate(pairs, matrix, row, columns, wanted):
    """Return the formula's values for one row of A and these columns of B, where they are `wanted`."""
    formula: tl.constexpr = pairs.formula
    left = pairs.a.pointer + batch_offset(matrix, pairs.batch, pairs.a.batch_strides)
    right = pairs.b.pointer + batch_offset(matrix, pairs.batch, pairs.b.batch_strides)
    left += (row + tl.zeros_like(columns))[:, None] * pairs.a.row_stride
    right += columns[:, None] * pairs.b.row_stride
    values = _attempt(pairs, left, right, wanted[:, None], formula)
    if formula.fallback is not None:
        failed = wanted[:, None] & (values != values)
        if _any(failed):
            values = tl.where(failed, _attempt(pairs, left, right, failed, formula.fallback), values)
    return values.reshape(columns.shape[0])


@triton.jit
def _first_of_pool(pool, POOLING: tl.constexpr):
    return pool // POOL_STRIDE * (POOL_STRIDE * POOLING) + pool % POOL_STRIDE


@triton.jit
def recompute(pairs, c, across, POOLING: tl.constexpr, WIDTH: tl.constexpr, PAIRS: tl.constexpr):
    """Compute a pool of C, or PAIRS of its elements, or if WIDTH is more, the NaN ones among so many."""
    piece, row = (tl.program_id(0) % across).to(c.columns.dtype), tl.program_id(0) // across
    matrix, row = row // c.rows, row % c.rows
    start = c.pointer + batch_offset(matrix, pairs.batch, c.batch_strides) + row * c.row_stride
    grid_dependency_wait()
    if POOLING > 1:
        members = _first_of_pool(piece, POOLING) + POOL_STRIDE * tl.arange(0, POOLING)
        distances = evaluate(pairs, matrix, row, members, members < c.columns)
        distances = tl.where(members < c.columns, distances, float("inf"))
        tl.store(start + piece * c.column_stride, semirings.add_along(distances, 0, "minimum"))
    elif WIDTH == PAIRS:
        columns = piece * PAIRS + tl.arange(0, PAIRS)
        values = evaluate(pairs, matrix, row, columns, columns < c.columns)
        tl.store(start + columns * c.column_stride, values, columns < c.columns)
    else:
        scanned = piece * WIDTH + tl.arange(0, WIDTH)
        held = tl.load(start + scanned * c.column_stride, scanned < c.columns, other=0)
        first = tl.min(tl.where(held != held, scanned, c.columns))
        while first < c.columns:
            columns = first + tl.arange(0, PAIRS)
            inside = columns < tl.minimum(c.columns, (piece + 1) * WIDTH)
            old = tl.load(start + columns * c.column_stride, inside, other=0)
            tl.store(
                start + columns * c.column_stride,
                evaluate(pairs, matrix, row, columns, old != old),
                old != old,
            )
            first = tl.min(tl.where((held != held) & (scanned >= first + PAIRS), scanned, c.columns))


# Distances are ranked as integer keys. The greatest marks an empty place, and the one before it is NaN.


@triton.constexpr_function
def _greatest(dtype):
    return 2 ** (dtype.primitive_bitwidth - 1) - 1


@triton.jit
def _flipped(bits):
    """Return a float's bits as a key, or a key as those bits."""
    return tl.where(bits < 0, bits ^ _greatest(bits.dtype), bits)


@triton.jit
def _first(keys, indices):
    """Return the least key, and the least index that has it."""
    key = tl.min(keys)
    return key, tl.min(tl.where(keys == key, indices, _greatest(indices.dtype)))


@triton.jit
def _last(keys, indices):
    key = tl.max(keys)
    return key, tl.max(tl.where(keys == key, indices, -_greatest(indices.dtype)))


@triton.jit
def _precedes(key, index, other_key, other_index):
    return (key < other_key) | ((key == other_key) & (index < other_index))


@triton.jit
def _load_bounds(start, pools, count):
    """Return these pools' bounds: finite or -inf, and +inf only past the last."""
    inside = pools < count
    bounds = tl.load(start + pools, inside, other=0)
    bounds = tl.where(bounds == bounds, tl.minimum(bounds, 3e38), float("-inf"))
    return tl.where(inside, bounds, float("inf"))


@triton.jit
def _merge(keys, indices, worst, worst_index, new_keys, new_indices):
    """Let each new neighbour that precedes the worst one take its place."""
    best, best_index = _first(new_keys, new_indices)
    while _precedes(best, best_index, worst, worst_index) & (best != _greatest(keys.dtype)):
        place = (indices == worst_index) & (keys == worst)
        keys, indices = tl.where(place, best, keys), tl.where(place, best_index, indices)
        new_keys = tl.where(new_indices == best_index, _greatest(keys.dtype), new_keys)
        worst, worst_index = _last(keys, indices)
        best, best_index = _first(new_keys, new_indices)
    return keys, indices, worst, worst_index


@triton.jit
def _may_hold_nearer(pairs, bound, index, worst, worst_index, threshold: tl.constexpr):
    """Return whether a pool with this bound, whose first column has this index, has to be computed."""
    depth = pairs.a.columns.to(bound.dtype)
    limit = _run(threshold, _flipped(worst).to(bound.dtype, bitcast=True), (depth, depth, depth))
    return (bound < float("inf")) & (((bound > limit) | ((bound == limit) & (index > worst_index))) == 0)


@triton.jit
def select(
    pairs, bounds, distances, neighbours, count, first, threshold: tl.constexpr, RESUMES: tl.constexpr,
    POOLING: tl.constexpr, WIDTH: tl.constexpr, CAPACITY: tl.constexpr,
):  # fmt: skip
    """Compute one row's pools in the order of their bounds, until no other can hold a nearer column.

    A first round takes the best pool of each lane, which often leaves none for the rounds over all of them.
    """
    KEY: tl.constexpr = neighbours.dtype.triton
    EMPTY: tl.constexpr = _greatest(KEY)
    row, lanes, places = tl.program_id(0), tl.arange(0, WIDTH), tl.arange(0, CAPACITY)
    start, k, n = bounds.pointer + row * bounds.row_stride, neighbours.columns, pairs.b.rows
    distance_at = distances.pointer + row * distances.row_stride
    index_at = neighbours.pointer + row * neighbours.row_stride
    grid_dependency_wait()
    keys, indices = tl.full((CAPACITY,), EMPTY, KEY), (-1 - places).to(KEY)
    if first > 0:
        keys = _flipped(tl.load(distance_at + places, places < k, other=0).to(KEY, bitcast=True))
        indices = tl.load(index_at + places, places < k, other=0)
    keys = tl.where(places < k, keys, -EMPTY)
    worst, worst_index = _last(keys, indices)
    if RESUMES:
        earlier, earlier_index = (
            _flipped(tl.load(distance_at - 1).to(KEY, bitcast=True)),
            tl.load(index_at - 1),
        )

    best, best_pools = _load_bounds(start, lanes, count), lanes
    second = tl.full((WIDTH,), float("inf"), best.dtype)
    for step in tl.range(WIDTH, count, WIDTH, loop_unroll_factor=2):
        others = _load_bounds(start, step + lanes, count)
        second = tl.minimum(second, tl.maximum(best, others))
        best, best_pools = tl.minimum(best, others), tl.where(others < best, step + lanes, best_pools)
    least_of_rest = tl.min(second)

    offset = tl.zeros_like(count) - WIDTH
    while offset < count:
        waiting, pools = best, best_pools
        if offset >= 0:
            pools = offset + lanes
            waiting = tl.where(pools == best_pools, float("inf"), _load_bounds(start, pools, count))
        bound, pool = _first(waiting, pools)
        while _may_hold_nearer(
            pairs, bound, first + _first_of_pool(pool, POOLING), worst, worst_index, threshold
        ):
            columns = _first_of_pool(pool.to(n.dtype), POOLING) + POOL_STRIDE * tl.arange(0, POOLING)
            values, found = evaluate(pairs, 0, row, columns, columns < n), (first + columns).to(KEY)
            found_keys = tl.where(values == 0, 0, _flipped(values.to(KEY, bitcast=True)))
            found_keys = tl.where(columns < n, tl.where(values == values, found_keys, EMPTY - 1), EMPTY)
            if RESUMES:
                found_keys = tl.where(_precedes(earlier, earlier_index, found_keys, found), found_keys, EMPTY)
            keys, indices, worst, worst_index = _merge(keys, indices, worst, worst_index, found_keys, found)
            waiting = tl.where(pools == pool, float("inf"), waiting)
            bound, pool = _first(waiting, pools)
        is_open = _may_hold_nearer(pairs, least_of_rest, first, worst, worst_index, threshold)
        offset = tl.where(is_open, offset + WIDTH, count)

    for place in range(k):
        tl.store(distance_at + (k - 1 - place), _flipped(worst).to(distances.dtype.triton, bitcast=True))
        tl.store(index_at + (k - 1 - place), worst_index)
        keys = tl.where((indices == worst_index) & (keys == worst), -EMPTY, keys)
        worst, worst_index = _last(keys, indices)
