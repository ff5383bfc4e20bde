"""Sorts the choices of a mixture of experts, applies its gate, and adds up each token's results.

A choice is one of a token's experts. The sort fills one table:

    | offsets: each expert's end row | sources: each row's token | places: each choice's row |
"""

import triton
import triton.language as tl

from anymul.backends.cuda.common.device.ptx.pdl import grid_dependency_wait
from anymul.backends.cuda.toolchain.builtins import given


@triton.jit
def _keys(choices, numbers, experts):
    """Return the sort keys of these choices: the expert, or `experts` for one that is out of range."""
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
def _locate(result, WIDTH: tl.constexpr):
    """Return the block's row of the result, its columns, and which of those are inside."""
    across = tl.cdiv(result.columns, WIDTH)
    columns = tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)
    return (tl.program_id(0) // across).to(tl.int64), columns, columns < result.columns


@triton.jit
def _load(matrix, row, columns, is_inside):
    return tl.load(matrix.pointer + row * matrix.row_stride + columns, is_inside, other=0).to(tl.float32)


@triton.jit
def _store(matrix, row, columns, is_inside, values):
    tl.store(matrix.pointer + row * matrix.row_stride + columns, values.to(matrix.dtype.triton), is_inside)


@triton.jit
def combine(rows, shares, result, places, TOP_K: tl.constexpr, WIDTH: tl.constexpr):
    """Add up one token's rows, each times its share if those are given."""
    token, columns, is_inside = _locate(result, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    grid_dependency_wait()
    for choice in tl.static_range(TOP_K):
        values = _load(rows, tl.load(places + token * TOP_K + choice).to(tl.int64), columns, is_inside)
        if given(shares):
            values *= _load(shares, token, choice * shares.column_stride, token >= 0)
        total += values
    _store(result, token, columns, is_inside, total)


@triton.jit
def swiglu(rows, shares, result, WIDTH: tl.constexpr):
    """Store `silu(gate) * up`, from the two halves of a row, times the row's share if those are given."""
    row, columns, is_inside = _locate(result, WIDTH)
    grid_dependency_wait()
    gate, up = _load(rows, row, columns, is_inside), _load(rows, row, result.columns + columns, is_inside)
    values = gate * tl.sigmoid(gate) * up
    if shares is not None:
        values *= tl.load(shares + row)
    _store(result, row, columns, is_inside, values)


@triton.jit
def swiglu_gradient(rows, shares, by_rows, grad, by_shares, WIDTH: tl.constexpr):
    """Store the gradients of one row of `swiglu`, and of its share."""
    row, total = tl.program_id(0).to(tl.int64), tl.zeros((WIDTH,), tl.float32)
    grid_dependency_wait()
    share = tl.load(shares + row)
    for first in range(0, grad.columns, WIDTH):
        columns = first + tl.arange(0, WIDTH)
        is_inside = columns < grad.columns
        gate, up = _load(rows, row, columns, is_inside), _load(rows, row, grad.columns + columns, is_inside)
        sigmoid, incoming = tl.sigmoid(gate), _load(grad, row, columns, is_inside)
        slope = sigmoid * (1 + gate * (1 - sigmoid))
        _store(by_rows, row, columns, is_inside, incoming * share * up * slope)
        _store(by_rows, row, grad.columns + columns, is_inside, incoming * share * gate * sigmoid)
        total += incoming * gate * sigmoid * up
    tl.store(by_shares + row, tl.sum(total, 0))
