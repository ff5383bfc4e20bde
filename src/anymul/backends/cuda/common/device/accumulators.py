"""What the main loops share: which split terms and slices they multiply, and accumulator promotion."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_init

from anymul.backends.cuda.common import arguments
from anymul.backends.cuda.common.device import scheduler
from anymul.backends.cuda.common.device.splitting import split_terms

ROW_BLOCK = tl.constexpr(arguments.ROW_BLOCK)


@triton.jit
def planes_at(descriptor, schedule, matrix, row):
    """Return an operand's `scheduler.place`, and the number of int8 slices in the row block of `row`."""
    at = scheduler.place(descriptor, schedule, matrix)
    count = 1
    if descriptor.counts is not None:
        count = tl.load(descriptor.counts + at * descriptor.pitch + row // ROW_BLOCK)
    return at, count


@triton.jit
def slice_orders(a_slices, b_slices, recipe: tl.constexpr):
    """Return how many powers of 256 the products of these slices reach."""
    return tl.minimum(a_slices + b_slices - 1, recipe.orders)


@triton.jit
def slice_pairs(order, a_slices, b_slices):
    """Return the range of A's slices i for which B has a slice `order - i`."""
    return tl.maximum(order - b_slices + 1, 0), tl.minimum(order + 1, a_slices)


@triton.jit
def load_scales(descriptor, schedule, place, rows, k, recipe: tl.constexpr):
    """Load these rows' FP16x3 scales for the interval of K that holds `k`."""
    k_block = place * tl.cdiv(schedule.k, recipe.interval) + k // recipe.interval
    return tl.load(descriptor.scales + k_block.to(tl.int64) * descriptor.pitch + rows)


@triton.jit
def promote(total, high, low, row_scales, column_scales, recipe: tl.constexpr):
    """Add the tensor cores' sums of one interval to `total`, with their weights and scales undone."""
    if recipe.terms > 1 or recipe.commutes:
        high += low * recipe.low_weight
    if recipe.algorithm == "fp16x3":
        high = high * column_scales.to(tl.float32)[None, :] * row_scales.to(tl.float32)[:, None]
    if recipe.algorithm == "bf16x6":
        high *= 1 / split_terms.LIFT**2
    return total + high.to(total.dtype)


@gluon.jit
def start_products(acc, left, right):
    """Start the wgmma products of A's terms, which are in registers, and B's. One term is added to `acc`.

    Several start a fresh sum with the small products, so that only the last is added to a sum of full size.
    """
    pending = warpgroup_mma_init(gl.zeros_like(acc) if len(left) > 1 else acc)
    for order in gl.static_range(len(left) - 1, -1, -1):
        for i in gl.static_range(order + 1):
            keep = len(left) == 1 or order < len(left) - 1 or i > 0
            pending = warpgroup_mma(left[i], right[order - i], pending, use_acc=keep, is_async=True)
    return pending
