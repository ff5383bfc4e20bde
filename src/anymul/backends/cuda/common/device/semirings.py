"""A semiring's operations, the multiply-add step of its main loop, and the epilogue that pools a row."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from anymul.backends.cuda.common.device import epilogue
from anymul.core import problem
from anymul.numerics.recipes import SHALLOW_FOLD

POOL_STRIDE = tl.constexpr(problem.POOL_STRIDE)


@triton.jit
def multiply(a, b, operation: tl.constexpr, LOWEST: tl.constexpr, HIGHEST: tl.constexpr):
    """Return the terms. Integer sums saturate at the two limits, and integer differences are unsigned."""
    if operation == "add" and a.dtype.is_floating():
        terms = a + b
    elif operation == "add":
        lowest, highest = tl.full((), LOWEST, a.dtype), tl.full((), HIGHEST, a.dtype)
        zero = tl.zeros_like(a)
        terms = a + tl.maximum(tl.minimum(b, highest - tl.maximum(a, zero)), lowest - tl.minimum(a, zero))
    elif operation == "minimum":
        terms = _least(a, b)
    elif operation == "not_equal":
        terms = (a != b).to(a.dtype)
    elif operation == "differing_bits":
        terms = libdevice.popc((a ^ b) & 255)
    elif operation == "squared_difference":
        terms = (a - b) * (a - b)
    elif a.dtype.is_floating():
        terms = tl.abs(a - b)
    else:
        terms = (tl.maximum(a, b) - tl.minimum(a, b)).to(tl.uint64)
    return terms


@triton.jit
def _least(x, y):
    return tl.minimum(x, y, tl.PropagateNan.ALL)


@triton.jit
def _greatest(x, y):
    return tl.maximum(x, y, tl.PropagateNan.ALL)


@triton.jit
def add(x, y, operation: tl.constexpr):
    if operation == "add":
        total = x + y
    elif operation == "minimum":
        total = _least(x, y)
    else:
        total = _greatest(x, y)
    return total


@triton.jit
def add_along(terms, axis: tl.constexpr, operation: tl.constexpr):
    if operation == "add":
        total = tl.sum(terms, axis)
    elif operation == "minimum":
        total = tl.reduce(terms, axis, _least)
    else:
        total = tl.reduce(terms, axis, _greatest)
    return total


@triton.jit
def identities(ROWS: tl.constexpr, COLUMNS: tl.constexpr, recipe: tl.constexpr):
    """Return a tile's empty accumulators, as [row in thread, column in thread, thread row, thread column].

    Triton lays the 128 threads along the last axes, so each gets a register tile of 8 by 4. Its columns lie
    POOL_STRIDE apart, so that they share a pool.
    """
    return tl.full((8, 4, ROWS // 8, COLUMNS // 4), recipe.identity, recipe.accumulator.triton)


@triton.constexpr_function
def steps_back(recipe, depth):
    """Whether the last stage starts early enough to be whole. A minimum or maximum may take a term twice."""
    return recipe.algorithm == "semiring" and recipe.identity != 0 and depth > SHALLOW_FOLD


@triton.jit
def multiply_add(a, b, acc, remaining, recipe: tl.constexpr):
    """Add the terms of one stage to `identities`. Only the first `remaining` columns of `a` and `b` count."""
    DEPTH: tl.constexpr = a.shape[1]
    if recipe.identity != 0 and not steps_back(recipe, DEPTH):
        a = tl.where(tl.arange(0, DEPTH)[None, :] < remaining, a, tl.full((), recipe.identity, a.dtype))
    left = a.T.reshape(DEPTH, acc.shape[0], acc.shape[2])[:, :, None, :, None]
    runs = b.T.reshape(DEPTH, acc.shape[3] // POOL_STRIDE, acc.shape[1], POOL_STRIDE).permute(0, 2, 1, 3)
    right = runs.reshape(DEPTH, acc.shape[1], acc.shape[3])[:, None, :, None, :]
    terms = multiply(left, right, recipe.multiply, recipe.limits[0], recipe.limits[1])
    return add(acc, add_along(terms, 0, recipe.add), recipe.add)


@triton.jit
def as_matrix(acc):
    """Return `identities` as rows by columns."""
    runs = acc.reshape(acc.shape[0], acc.shape[1], acc.shape[2], acc.shape[3] // POOL_STRIDE, POOL_STRIDE)
    return runs.permute(0, 2, 3, 1, 4).reshape(acc.shape[0] * acc.shape[2], acc.shape[1] * acc.shape[3])


@triton.jit
def store_pooled(result, matrix, rows, column, acc, POOLING: tl.constexpr):
    """Apply the epilogue to the tile that starts at `column`, and store the minimum of each pool."""
    WIDTH: tl.constexpr = acc.shape[1]
    columns = column + tl.arange(0, WIDTH)[None, :]
    values = epilogue.finish(result, matrix, rows, columns, acc, acc)[0]
    values = tl.where(columns < result.c.columns, values, float("inf"))
    runs = values.reshape(acc.shape[0], WIDTH // (POOLING * POOL_STRIDE), POOLING, POOL_STRIDE)
    # Triton's default layout keeps a first axis within each thread.
    minima = add_along(runs.permute(2, 0, 1, 3), 0, "minimum").reshape(acc.shape[0], WIDTH // POOLING)
    pools = column // POOLING + tl.arange(0, WIDTH // POOLING)[None, :]
    epilogue.put(result, matrix, rows, pools, (minima,))
