"""Evaluates a `refinement.Formula` on one row and several columns."""

import triton
import triton.language as tl

from anymul.backends.cuda.common.device import epilogue, semirings
from anymul.backends.cuda.common.device.matrices import batch_offset, convert
from anymul.backends.cuda.common.device.ptx.pdl import grid_dependency_wait
from anymul.backends.cuda.toolchain import builtins
from anymul.core import problem

POOL_STRIDE = tl.constexpr(problem.POOL_STRIDE)


@triton.jit
def run(given, term, arrays):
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
def _in_pairs(terms, ADD: tl.constexpr):
    """Fold each row as a tree, so that every program gets the same bits, whatever its layout."""
    for _ in tl.static_range(5):
        if terms.shape[1] > 1:
            terms = semirings.add_along(terms.reshape(terms.shape[0], terms.shape[1] // 2, 2), 2, ADD)
    return terms


@triton.jit
def _add_terms(
    acc, pairs, left, right, k, known, formula: tl.constexpr, INDEX: tl.constexpr, CUT: tl.constexpr
):
    """Add the terms of one stage. Only the last is CUT, since masks double the instructions."""
    WORKING: tl.constexpr = formula.result.dtype.triton
    ks = tl.multiple_of(k, pairs.depth) + tl.arange(0, pairs.depth)[None, :]
    # A is loaded for each column, so that both tiles have one layout and need no shared memory.
    left, right = left + ks * pairs.a.column_stride, right + ks * pairs.b.column_stride
    if CUT:
        a, b = tl.load(left, ks < pairs.a.columns, other=0), tl.load(right, ks < pairs.b.columns, other=0)
    else:
        a, b = tl.load(left), tl.load(right)
    a, b = convert(a, pairs.a.dtype, formula.element), convert(b, pairs.b.dtype, formula.element)
    term = semirings.multiply(a, b, formula.multiply, 0, 0).to(WORKING)
    term = run(formula.folds[INDEX].term, term, (a.to(WORKING), b.to(WORKING)) + known)  # noqa: RUF005
    total = semirings.add(acc, term, formula.folds[INDEX].add)
    return tl.where(ks < pairs.a.columns, total, acc) if CUT else total


@triton.jit
def _fold(pairs, left, right, known, formula: tl.constexpr, INDEX: tl.constexpr, IS_FALLBACK: tl.constexpr):
    """Return one fold along K, as a column. Sums have two levels, which keeps long ones accurate."""
    WORKING: tl.constexpr = formula.result.dtype.triton
    ADD: tl.constexpr = formula.folds[INDEX].add
    IDENTITY: tl.constexpr = 0.0 if ADD == "add" else float("-inf")
    total = tl.full((right.shape[0], 1), IDENTITY, WORKING)
    for first in range(0, pairs.a.columns, 128 * pairs.depth):
        acc = tl.full((right.shape[0], pairs.depth), IDENTITY, WORKING)
        stop = tl.minimum(first + 128 * pairs.depth, pairs.a.columns)
        whole = first
        if not IS_FALLBACK:  # which is too rare to repay the code
            whole = stop & -pairs.depth
            for k in range(first, whole, pairs.depth):
                acc = _add_terms(acc, pairs, left, right, k, known, formula, INDEX, False)
        for k in range(whole, stop, pairs.depth):
            acc = _add_terms(acc, pairs, left, right, k, known, formula, INDEX, True)
        total = semirings.add(total, _in_pairs(acc, ADD), ADD)
    return total


@triton.jit
def _attempt(pairs, left, right, formula: tl.constexpr, IS_FALLBACK: tl.constexpr):
    known = (pairs.a.columns.to(formula.result.dtype.triton),)
    for index in tl.static_range(len(formula.folds)):
        known += (_fold(pairs, left, right, known, formula, index, IS_FALLBACK),)
    return run(formula.result, known[0], (known[0], known[0]) + known)  # noqa: RUF005


@triton.jit
def any_of(mask):
    return tl.max(mask.to(tl.int32)) > 0


@triton.jit
def evaluate(pairs, matrix, row, columns, wanted):
    """Return the formula's values for these columns of B, where `wanted`, and one row of A or one each."""
    formula: tl.constexpr = pairs.formula
    left = pairs.a.pointer + batch_offset(matrix, pairs.batch, pairs.a.batch_strides)
    right = pairs.b.pointer + batch_offset(matrix, pairs.batch, pairs.b.batch_strides)
    left += (row + tl.zeros_like(columns))[:, None] * pairs.a.row_stride
    right += tl.where(wanted, columns, 0)[:, None] * pairs.b.row_stride
    values = _attempt(pairs, left, right, formula, False)
    if formula.fallback is not None:
        failed = wanted[:, None] & (values != values)
        if any_of(failed):
            values = tl.where(failed, _attempt(pairs, left, right, formula.fallback, True), values)
    return values.reshape(columns.shape[0])


@triton.jit
def member(pool, place, POOLING: tl.constexpr, ADJACENT: tl.constexpr):
    """Return the column at this place of a pool, of which ADJACENT columns lie side by side."""
    POOLS: tl.constexpr = POOL_STRIDE // ADJACENT
    start = (pool & -POOLS) * POOLING + (pool & POOLS - 1) * ADJACENT
    return start + (place & -ADJACENT) * POOLS + (place & ADJACENT - 1)


@triton.jit
def recompute(pairs, c, across, POOLING: tl.constexpr, WIDTH: tl.constexpr, PAIRS: tl.constexpr):
    """Compute a pool of C, or PAIRS of its elements, or if WIDTH is more, the NaN ones among so many."""
    piece, row = (tl.program_id(0) % across).to(c.columns.dtype), tl.program_id(0) // across
    if POOLING > 1:  # the few rows of a search read each column together
        piece, row = (tl.program_id(0) // c.rows).to(c.columns.dtype), tl.program_id(0) % c.rows
    matrix, row = row // c.rows, row % c.rows
    start = c.pointer + batch_offset(matrix, pairs.batch, c.batch_strides) + row * c.row_stride
    grid_dependency_wait()
    if POOLING > 1:
        members = member(piece, tl.arange(0, POOLING), POOLING, 1)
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
