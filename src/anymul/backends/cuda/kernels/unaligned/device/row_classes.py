"""Brings tiles into shared memory through the copy engine, although their lines start off its boundaries.

Lines that are a `period` apart, 16 bytes' worth of elements, start equally far past a boundary. Each such
class of lines is one aligned copy, a vector wider than the tile. That gives the tile's image: class after
class, with each line at its own shift. Threads read it an element at a time.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anymul.backends.cuda.common.device.ptx import threads, warps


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
    """Which of `COUNT` lines takes each slot, if they go class after class."""
    return slots % (COUNT // PERIOD) * PERIOD + slots // (COUNT // PERIOD)


@gluon.jit
def indices(COUNT: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr, PERIOD: gl.constexpr = 1):
    """The rows (`AXIS` 0) or columns of a tile, `by_class` if a period is given."""
    slots = gl.expand_dims(gl.arange(0, COUNT, gl.SliceLayout(1 - AXIS, LAYOUT)), 1 - AXIS)
    fixed = slots & _register_bits(gl.to_linear_layout(LAYOUT, slots.shape))
    return Indices(by_class(slots ^ fixed, COUNT, PERIOD), by_class(fixed, COUNT, PERIOD))


@gluon.jit
def settled(address):
    """The same value, hidden from LLVM, which would otherwise fold constants into it."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [address], gl.int32, True, 1)


@gluon.jit
def fetch(source, corner, warp, target, filled, image: gl.constexpr):
    """Start one of four warps' share of the copies of the tile at this line and cell of a `Lines`."""
    line, cell = corner
    longer, shorter = warps.map_address(source.first_map), warps.map_address(source.first_map + 1)
    for first in gl.static_range(0, image.period, 4):
        index = (line + first + warp).to(gl.uint32)
        group, member = (index // image.period).to(gl.int32), (index % image.period).to(gl.int32)
        words = (member * source.pitch + cell).to(gl.uint32) // image.period * 2
        tensor_map = gl.where(member < source.longer_classes, longer, shorter)
        warps.copy(
            target + (first + warp) * image.class_bytes, tensor_map, words, group, image.copied_bytes, filled
        )


@gluon.jit
def read(source, line, memory, lines, cells, image: gl.constexpr):
    """Elements from the image of a tile whose first line is `line`, and whose first cell is aligned."""
    member = (lines.own | lines.fixed) & image.period - 1
    shift = (line + member) * source.pitch & image.period - 1
    base = member * image.class_bytes + lines.own // image.period * image.pitch
    base += (shift + cells.own) * image.dtype.itemsize
    offset = lines.fixed // image.period * image.pitch + cells.fixed * image.dtype.itemsize
    return threads.load(settled(memory + base) + offset, image.dtype.triton, image.dtype.itemsize)[0]
