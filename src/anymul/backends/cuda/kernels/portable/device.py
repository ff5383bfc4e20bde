"""The tiled product in plain Triton, for sm_80 and newer."""

import triton
import triton.language as tl

from anymul.backends.cuda.common.device import (
    accumulators,
    element_guard,
    epilogue,
    groups,
    guard,
    pools,
    scheduler,
    semirings,
    split_k,
)
from anymul.backends.cuda.common.device.decoding import load_quantized_tile
from anymul.backends.cuda.common.device.matrices import batch_offset, elements_in, load_tile
from anymul.backends.cuda.common.device.ptx.pdl import grid_dependency_wait
from anymul.backends.cuda.toolchain import builtins
from anymul.backends.cuda.toolchain.builtins import given


@triton.jit
def _multiply_add(a, b, acc, recipe: tl.constexpr):
    if a.dtype.is_int() and a.dtype != tl.int8:
        acc += tl.sum(a.T[:, :, None] * b.T[:, None, :], 0)
    else:
        acc = tl.dot(a, b.T, acc, "tf32" if recipe.algorithm == "tf32" else "ieee", out_dtype=acc.dtype)
    return acc


@triton.jit
def _load_planes(descriptor, offset, row, k, ROWS: tl.constexpr, DEPTH: tl.constexpr, recipe: tl.constexpr):
    rows = tl.arange(0, elements_in(ROWS, 0, descriptor.dtype, descriptor.side))[:, None]
    columns = tl.arange(0, elements_in(DEPTH, 1, descriptor.dtype, descriptor.side))[None, :]
    if semirings.steps_back(recipe, DEPTH):
        k = tl.minimum(k, descriptor.source.columns - DEPTH)
    if descriptor.transposed:
        rows, columns = rows.T, columns.T  # Triton copies in vectors only along a tile's last axis
    planes = ()
    for plane in tl.static_range(recipe.terms):
        start = offset + plane * descriptor.plane_stride
        tile = load_tile(descriptor.source, start, row, k, rows, columns, descriptor.dtype, descriptor.side)
        if recipe.algorithm == "tf32":
            tile = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [tile], tl.float32, True, 1)
        tile = (tile.T if descriptor.transposed else tile).to(recipe.primitive.triton)
        if tile.dtype == tl.float64 and descriptor.source.dtype.real.itemsize < (
            8 if descriptor.dtype.is_complex else 4
        ):
            # Triton aborts on a float64 product whose operand it can trace back to so narrow a load.
            tile = tl.inline_asm_elementwise("mov.b64 $0, $1;", "=d,d", [tile], tl.float64, False, 1)
        planes += (tile,)
    return planes


@triton.jit
def _stage(high, low, a, b, offsets, schedule, work, k, recipe: tl.constexpr, DEPTH: tl.constexpr):
    """Add one stage's products: that of the leading terms to `high`, and the others to `low`."""
    if not schedule.ragged_k:
        k = tl.multiple_of(k, DEPTH)
    left = _load_planes(a, offsets[0], work[1], k, schedule.rows, DEPTH, recipe)
    if b.quantized:
        right = (load_quantized_tile(b.source, offsets[1], work[2], k, schedule.columns, DEPTH, b.dtype),)
    else:
        right = _load_planes(b, offsets[1], work[2], k, schedule.columns, DEPTH, recipe)
    for order in tl.static_range(recipe.terms - 1, 0, -1):
        for i in tl.static_range(order + 1):
            low = _multiply_add(left[i], right[order - i], low, recipe)
    if recipe.algorithm == "semiring":
        high = semirings.multiply_add(left[0], right[0], high, schedule.k - k, recipe)
    elif recipe.commutes:  # complex: what A's real and imaginary parts contribute would change places
        a_real, a_imaginary = left[0].reshape(schedule.rows, DEPTH // 2, 2).split()
        b_real, b_imaginary = right[0].reshape(schedule.columns, DEPTH // 2, 2).split()
        high = _multiply_add(a_real, b_real, high, recipe)
        low = _multiply_add(a_imaginary, b_imaginary, low, recipe)
    else:
        high = _multiply_add(left[0], right[0], high, recipe)
    return high, low


@triton.jit
def _promote(total, high, low, a, b, schedule, work, k, recipe: tl.constexpr):
    """Add the sums of the interval that holds `k` to `total`."""
    matrix, row, column = work[:3]
    row_scales, column_scales = None, None
    if recipe.algorithm == "fp16x3":
        rows, columns = row + tl.arange(0, schedule.rows), column + tl.arange(0, schedule.columns)
        row_scales = accumulators.load_scales(
            a, schedule, scheduler.place(a, schedule, matrix), rows, k, recipe
        )
        column_scales = accumulators.load_scales(
            b, schedule, scheduler.place(b, schedule, matrix), columns, k, recipe
        )
    return accumulators.promote(total, high, low, row_scales, column_scales, recipe)


@triton.jit
def _sweep(total, a, b, schedule, work, a_slice, b_slice, recipe: tl.constexpr, DEPTH: tl.constexpr):
    """Add one pass along K to `total`."""
    matrix, _, _, start, stop = work
    offsets = (
        batch_offset(matrix, schedule.batch, a.source.batch_strides) + a_slice * a.plane_stride,
        batch_offset(matrix, schedule.batch, b.source.batch_strides) + b_slice * b.plane_stride,
    )
    origin = 0
    if schedule.ragged_k:
        # Move the operands so that they end where the run does. Their own masks then cut it off.
        shift = schedule.groups.length * schedule.groups.parts - stop
        offsets = (
            offsets[0] - shift // (2 if a.dtype.is_complex else 1) * a.source.column_stride,
            offsets[1] - shift // (2 if b.dtype.is_complex else 1) * b.source.column_stride,
        )
        start, stop = start + shift, stop + shift
        origin = start
    if recipe.algorithm == "semiring":
        zeros = total  # which holds the identity
    else:
        zeros = tl.zeros(total.shape, recipe.primitive.accumulator.triton)
    high, low = zeros, zeros
    if recipe.terms > 1 and builtins.has_tensor_memory():
        # Triton 3.9 fails to place an accumulator in tensor memory if a branch of the loop clears it.
        for first in range(start, stop, recipe.interval):
            high, low = zeros, zeros
            for k in range(first, tl.minimum(first + recipe.interval, stop), DEPTH):
                high, low = _stage(high, low, a, b, offsets, schedule, work, k, recipe, DEPTH)
            total = _promote(total, high, low, a, b, schedule, work, first, recipe)
    else:
        # Triton pipelines the loads of a loop that has no `dot` only if it is asked to.
        STAGES: tl.constexpr = 3 if recipe.algorithm == "semiring" and DEPTH > 4 else None
        for k in tl.range(start, stop, DEPTH, num_stages=STAGES):
            high, low = _stage(high, low, a, b, offsets, schedule, work, k, recipe, DEPTH)
            if recipe.interval > 0 and ((k - origin + DEPTH) % recipe.interval == 0 or k + DEPTH >= stop):
                total = _promote(total, high, low, a, b, schedule, work, k, recipe)
                high, low = zeros, zeros
    if recipe.interval == 0 and recipe.algorithm == "semiring":
        total = high
    elif recipe.interval == 0:
        total += (high + low if recipe.commutes else high).to(total.dtype)
    return total


@triton.jit
def _compute(
    a,
    b,
    schedule,
    result,
    predicate,
    item,
    cursor,
    recipe: tl.constexpr,
    DEPTH: tl.constexpr,
    POOLING: tl.constexpr,
):
    """Multiply one work item if the guard admits it, and store its tile or its split-K partial sums."""
    rows, columns = tl.arange(0, schedule.rows)[:, None], tl.arange(0, schedule.columns)[None, :]
    if schedule.ragged_m:
        matrix, row, column, start, stop, end = scheduler.locate_in_groups(schedule, cursor, item)
        down, across = groups.own(schedule.groups, result, row + rows, column + columns, end)
    else:
        matrix, row, column, start, stop = scheduler.locate(schedule, item)
        down, across = row + rows, column + columns
    work = matrix, row, column, start, stop
    if given(schedule.guard):
        rejected = element_guard.rejected(schedule, matrix, down, across)
        is_admitted = tl.max(rejected.to(tl.int32)) != 0
        down = tl.where(rejected, down, result.c.rows)
    else:
        is_admitted = guard.admits(predicate, schedule, matrix, row, column)
    if is_admitted:
        total = tl.zeros((schedule.rows, schedule.columns), recipe.accumulator.triton)
        if recipe.algorithm == "semiring":
            tiles = semirings.identities(schedule.rows, schedule.columns, recipe)
            total = semirings.as_matrix(_sweep(tiles, a, b, schedule, work, 0, 0, recipe, DEPTH))
        elif schedule.span > 0:
            for k in range(start, stop, schedule.span):
                span = matrix, row, column, k, tl.minimum(k + schedule.span, stop)
                total += _sweep(tl.zeros(total.shape, total.dtype), a, b, schedule, span, 0, 0, recipe, DEPTH)
        elif recipe.orders == 1:
            total = _sweep(total, a, b, schedule, work, 0, 0, recipe, DEPTH)
        else:
            _, a_slices = accumulators.planes_at(a, schedule, matrix, row)
            _, b_slices = accumulators.planes_at(b, schedule, matrix, column)
            for order in range(accumulators.slice_orders(a_slices, b_slices, recipe) - 1, -1, -1):
                total <<= 8
                first, last = accumulators.slice_pairs(order, a_slices, b_slices)
                for i in range(first, last):
                    total = _sweep(total, a, b, schedule, work, i, order - i, recipe, DEPTH)

        if schedule.partials is not None:
            split_k.store_partial(schedule, item, row, column, rows, columns, total)
        elif POOLING > 1 and result.c.dtype.is_exact:
            values = pools.load_terms(result, column + columns) - total
            pools.store_tile(result.c, row + rows, column, values, POOLING)
        elif POOLING > 1:
            semirings.store_pooled(result, matrix, row + rows, column, total, POOLING)
        else:
            epilogue.store(result, matrix, down, across, total)


@triton.jit
def multiply(
    a, b, schedule, result, predicate, recipe: tl.constexpr, DEPTH: tl.constexpr, POOLING: tl.constexpr
):
    """Compute one work item, or under a tile predicate several, so that an idle launch has few blocks."""
    block = tl.program_id(0).to(schedule.items.dtype)
    grid_dependency_wait()
    if not (given(predicate) or given(schedule.guard) or schedule.ragged_m):
        _compute(a, b, schedule, result, predicate, block, None, recipe, DEPTH, POOLING)
    elif element_guard.is_open(schedule.guard) if given(schedule.guard) else guard.is_open(predicate):
        if schedule.ragged_m:
            lanes = tl.arange(0, groups.CHUNK)
            cursor = groups.first_cursor(schedule, lanes)
            for item in range(block, schedule.items, tl.num_programs(0)):
                cursor = groups.advance(schedule, cursor, item, lanes)
                if item < cursor.reach * schedule.across:
                    _compute(a, b, schedule, result, predicate, item, cursor, recipe, DEPTH, POOLING)
            groups.clear(schedule, cursor, result, lanes, tl.arange(0, 8)[:, None], lanes[None, :])
        else:
            for item in range(block, schedule.items, tl.num_programs(0)):
                _compute(a, b, schedule, result, predicate, item, None, recipe, DEPTH, POOLING)
