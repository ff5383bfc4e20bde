"""The tiled product in plain Triton, for sm_80 and newer."""

import triton
import triton.language as tl

from anymul.backends.cuda.common.device import epilogue, guard, scheduler
from anymul.backends.cuda.common.device.matrices import batch_offset, cells_in, load_tile
from anymul.backends.cuda.common.device.ptx.pdl import await_inputs
from anymul.backends.cuda.toolchain.builtins import given


@triton.jit
def _multiply_add(a, b, sums, recipe: tl.constexpr):
    if a.dtype.is_int() and a.dtype != tl.int8:
        sums += tl.sum(a.T[:, :, None] * b.T[:, None, :], 0)
    else:
        sums = tl.dot(a, b.T, sums, "tf32" if recipe.name == "tf32" else "ieee", out_dtype=sums.dtype)
    return sums


@triton.jit
def _load_planes(feed, offset, line, k, LINES: tl.constexpr, DEPTH: tl.constexpr, recipe: tl.constexpr):
    rows = tl.arange(0, cells_in(LINES, 0, feed.dtype, feed.side))[:, None]
    columns = tl.arange(0, cells_in(DEPTH, 1, feed.dtype, feed.side))[None, :]
    if feed.transposed:
        rows, columns = rows.T, columns.T  # Triton copies in vectors only along a tile's last axis
    planes = ()
    for plane in tl.static_range(recipe.planes):
        start = offset + plane * feed.plane_stride
        tile = load_tile(feed.source, start, line, k, rows, columns, feed.dtype, feed.side)
        if recipe.name == "tf32":
            tile = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [tile], tl.float32, True, 1)
        tile = (tile.T if feed.transposed else tile).to(recipe.primitive.triton)
        if tile.dtype == tl.float64 and feed.source.dtype.real.itemsize < (8 if feed.dtype.is_complex else 4):
            # Triton aborts on a float64 product whose operand it can trace back to so narrow a load.
            tile = tl.inline_asm_elementwise("mov.b64 $0, $1;", "=d,d", [tile], tl.float64, False, 1)
        planes += (tile,)
    return planes


@triton.jit
def _sweep(total, a, b, schedule, work, a_digit, b_digit, recipe: tl.constexpr, DEPTH: tl.constexpr):
    """Add one pass along K to `total`."""
    matrix, row, column, start, stop = work
    a_offset = batch_offset(matrix, schedule.batch, a.source.batch_strides) + a_digit * a.plane_stride
    b_offset = batch_offset(matrix, schedule.batch, b.source.batch_strides) + b_digit * b.plane_stride
    high = tl.zeros(total.shape, recipe.primitive.accumulator.triton)
    low = tl.zeros_like(high)
    for k in range(start, stop, DEPTH):
        k = tl.multiple_of(k, DEPTH)
        left = _load_planes(a, a_offset, row, k, schedule.rows, DEPTH, recipe)
        right = _load_planes(b, b_offset, column, k, schedule.columns, DEPTH, recipe)
        for order in tl.static_range(recipe.planes - 1, 0, -1):
            for i in tl.static_range(order + 1):
                low = _multiply_add(left[i], right[order - i], low, recipe)
        high = _multiply_add(left[0], right[0], high, recipe)
        if recipe.chunk > 0 and ((k + DEPTH) % recipe.chunk == 0 or k + DEPTH >= stop):
            row_scales, column_scales = None, None
            if recipe.scaled:
                rows, columns = row + tl.arange(0, schedule.rows), column + tl.arange(0, schedule.columns)
                row_scales = scheduler.load_scales(
                    a, schedule, scheduler.place(a, schedule, matrix), rows, k, recipe
                )
                column_scales = scheduler.load_scales(
                    b, schedule, scheduler.place(b, schedule, matrix), columns, k, recipe
                )
            total = scheduler.drain(total, high, low, row_scales, column_scales, recipe)
            high, low = tl.zeros_like(high), tl.zeros_like(low)
    if recipe.chunk == 0:
        total += high.to(total.dtype)
    return total


@triton.jit
def _compute(a, b, schedule, result, gate, item, recipe: tl.constexpr, DEPTH: tl.constexpr):
    work = scheduler.locate(schedule, item)
    matrix, row, column = work[:3]
    if guard.admits(gate, schedule, matrix, row, column):
        total = tl.zeros((schedule.rows, schedule.columns), recipe.sums.triton)
        if recipe.orders == 1:
            total = _sweep(total, a, b, schedule, work, 0, 0, recipe, DEPTH)
        else:
            _, a_digits = scheduler.planes_at(a, schedule, matrix, row)
            _, b_digits = scheduler.planes_at(b, schedule, matrix, column)
            for order in range(scheduler.digit_orders(a_digits, b_digits, recipe) - 1, -1, -1):
                total <<= 8
                first, last = scheduler.digit_pairs(order, a_digits, b_digits)
                for i in range(first, last):
                    total = _sweep(total, a, b, schedule, work, i, order - i, recipe, DEPTH)

        rows, columns = tl.arange(0, schedule.rows)[:, None], tl.arange(0, schedule.columns)[None, :]
        if schedule.partials is not None:
            scheduler.store_partial(schedule, item, row, column, rows, columns, total)
        else:
            epilogue.store(result, matrix, row + rows, column + columns, total)


@triton.jit
def multiply(a, b, schedule, result, gate, recipe: tl.constexpr, DEPTH: tl.constexpr):
    """One block to an item, except behind a gate, where few blocks make an idle launch cheap."""
    block = tl.program_id(0).to(schedule.items.dtype)
    await_inputs()
    if not given(gate):
        _compute(a, b, schedule, result, gate, block, recipe, DEPTH)
    elif guard.is_open(gate):
        for item in range(block, schedule.items, tl.num_programs(0)):
            _compute(a, b, schedule, result, gate, item, recipe, DEPTH)
