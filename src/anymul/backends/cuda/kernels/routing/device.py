"""Sorts the choices of a mixture of experts, and adds up each token's results.

A choice is one of a token's experts. The sort fills one table:

    | offsets: each expert's end row | sources: each row's token | places: each choice's row |
"""

import triton
import triton.language as tl

from anymul.backends.cuda.common.device.ptx.pdl import grid_dependency_wait


@triton.jit
def _keys(choices, numbers, experts):
    """Return what these choices are sorted by. One of no expert that is here comes after all the others."""
    count, top_k = choices.rows * choices.columns, choices.columns
    pointers = (
        choices.pointer + numbers // top_k * choices.row_stride + numbers % top_k * choices.column_stride
    )
    chosen = tl.load(pointers, numbers < count, other=-1)
    return tl.where((chosen >= 0) & (chosen < experts), chosen, experts).to(tl.int32)


@triton.jit
def sort(choices, table, experts, OWN: tl.constexpr, OTHERS: tl.constexpr):
    """Find `OWN` offsets and places, by counting the choices that come before each."""
    own, count = tl.program_id(0) * OWN + tl.arange(0, OWN), choices.rows * choices.columns
    grid_dependency_wait()
    keys = _keys(choices, own, experts)[:, None]
    places, offsets = tl.zeros((OWN, OTHERS), tl.int32), tl.zeros((OWN, OTHERS), tl.int32)
    for first in range(0, count, OTHERS):
        others = first + tl.arange(0, OTHERS)[None, :]
        other_keys = _keys(choices, others, experts)
        places += ((other_keys < keys) | (other_keys == keys) & (others < own[:, None])).to(tl.int32)
        offsets += (other_keys <= own[:, None]).to(tl.int32)
    place = tl.sum(places, 1)
    tl.store(table + own, tl.sum(offsets, 1), own < experts)
    tl.store(table + experts + place, own // choices.columns, own < count)
    tl.store(table + experts + count + own, place, own < count)


@triton.jit
def combine(rows, shares, result, places, TOP_K: tl.constexpr, WIDTH: tl.constexpr):
    """Add up `WIDTH` columns of one token's rows, each times its share. `TOP_K` is at least their number."""
    across = tl.cdiv(result.columns, WIDTH)
    token, columns = tl.program_id(0) // across, tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)
    choices, is_inside = tl.arange(0, TOP_K)[:, None], columns < result.columns
    is_choice = choices < shares.columns
    grid_dependency_wait()
    place = tl.load(places + token * shares.columns + choices, is_choice, other=0)
    share = tl.load(
        shares.pointer + token * shares.row_stride + choices * shares.column_stride, is_choice, other=0
    )
    values = tl.load(
        rows.pointer + place * rows.row_stride + columns[None, :], is_choice & is_inside[None, :], other=0
    )
    total = tl.sum(values.to(tl.float32) * share.to(tl.float32), 0)
    tl.store(result.pointer + token * result.row_stride + columns, total.to(result.dtype.triton), is_inside)
