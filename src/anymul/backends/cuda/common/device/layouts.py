"""Index tensors for Gluon's register layouts."""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def indices(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr):
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return rows[:, None], gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]


class Indices(NamedTuple):
    """Indices as a thread's own part, and a part that the compiler knows for each of its registers.

    Kept apart, they give a few addresses with constants beside them. LLVM would hold one for every element.
    """

    own: tl.tensor
    fixed: tl.tensor


@gluon.constexpr_function
def _register_bits(layout):
    return sum(map(sum, layout.reg_bases))


@gluon.jit
def by_class(slots, COUNT: gl.constexpr, PERIOD: gl.constexpr):
    """Return which of `COUNT` rows takes each position, if rows are sorted by their index modulo `PERIOD`."""
    return slots % (COUNT // PERIOD) * PERIOD + slots // (COUNT // PERIOD)


@gluon.jit
def split_indices(COUNT: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr, PERIOD: gl.constexpr = 1):
    """Return the `Indices` of a tile's rows (`AXIS` 0) or columns, `by_class` if a period is given."""
    slots = gl.expand_dims(gl.arange(0, COUNT, gl.SliceLayout(1 - AXIS, LAYOUT)), 1 - AXIS)
    fixed = slots & _register_bits(gl.to_linear_layout(LAYOUT, slots.shape))
    return Indices(by_class(slots ^ fixed, COUNT, PERIOD), by_class(fixed, COUNT, PERIOD))


@gluon.jit
def settled(address):
    """Return the address unchanged, but opaque to LLVM, which would otherwise fold constants into it."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [address], gl.int32, True, 1)
