"""Loads tiles through TMA although their rows start off its 16-byte boundaries.

Rows that are a `period` apart, 16 bytes' worth of elements, start equally far past a boundary. Each such
class of rows is one aligned copy, a vector wider than the tile. In shared memory the classes follow one
another, with each row at its own shift, and threads read them an element at a time. For float32 with
a pitch of 1 modulo 4:

    class 0  | row 0  xxxxxxxx.... | row 4  xxxxxxxx.... | ...
    class 1  | row 1  .xxxxxxxx... | row 5  .xxxxxxxx... | ...
    ...
    class 3  | row 3  ...xxxxxxxx. | row 7  ...xxxxxxxx. | ...
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anymul.backends.cuda.common.device.layouts import settled
from anymul.backends.cuda.common.device.ptx import threads, warps


@gluon.jit
def fetch(source, corner, warp, target, filled, smem: gl.constexpr):
    """Start one of four warps' share of the copies of the tile at this row and column of a `RowMaps`."""
    row, column = corner
    longer, shorter = warps.map_address(source.first_map), warps.map_address(source.first_map + 1)
    for first in gl.static_range(0, smem.period, 4):
        index = (row + first + warp).to(gl.uint32)
        group, member = (index // smem.period).to(gl.int32), (index % smem.period).to(gl.int32)
        words = (member * source.pitch + column).to(gl.uint32) // smem.period * 2
        tensor_map = gl.where(member < source.longer_classes, longer, shorter)
        warps.expect(filled, smem.copied_bytes)
        warps.copy(target + (first + warp) * smem.class_bytes, tensor_map, words, group, 0, filled)


@gluon.jit
def read(source, row, memory, rows, columns, smem: gl.constexpr):
    """Load elements from a staged tile that starts at `row`, and whose first column is aligned."""
    member = (rows.own | rows.fixed) & smem.period - 1
    shift = (row + member) * source.pitch & smem.period - 1
    base = member * smem.class_bytes + rows.own // smem.period * smem.pitch
    base += (shift + columns.own) * smem.dtype.itemsize
    offset = rows.fixed // smem.period * smem.pitch + columns.fixed * smem.dtype.itemsize
    return threads.load(settled(memory + base) + offset, smem.dtype.triton, smem.dtype.itemsize)[0]
