"""The packing pass: it converts, transposes, pads and splits operands. A job is an `arguments.Packing`.

It is in Gluon so that a block changes layout once, after which a few threads hold each row.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anymul.backends.cuda.common.device import element_guard, guard
from anymul.backends.cuda.common.device.layouts import indices
from anymul.backends.cuda.common.device.matrices import batch_offset, elements_in, load_tile
from anymul.backends.cuda.common.device.ptx.pdl import grid_dependency_wait
from anymul.backends.cuda.common.device.splitting import int8_slices, split_terms
from anymul.backends.cuda.toolchain.builtins import count_of


@gluon.constexpr_function
def _layout(axis, length, run, other_run, most_threads):
    """Return a layout in which threads follow one another along `axis`, and warps along the other axis."""
    run = min(run, length)
    threads = min(length // run, most_threads)
    if axis == 1:
        return gl.BlockedLayout([other_run, run], [32 // threads, threads], [4, 1], [1, 0])
    return gl.BlockedLayout([run, other_run], [threads, 32 // threads], [1, 4], [0, 1])


@gluon.constexpr_function
def _row_layout(columns, run):
    return _layout(1, columns, run, 1, 8)


@gluon.jit
def locate_block(job, index):
    """Return a block's number in the statistics, and its matrix, first row and first k."""
    matrix, index = index // (job.blocks * job.k_blocks), index % (job.blocks * job.k_blocks)
    if job.across_k:
        block, k_block = index % job.blocks, index // job.blocks
    else:
        block, k_block = index // job.k_blocks, index % job.k_blocks
    return (
        (matrix * job.blocks + block) * job.k_blocks + k_block,
        matrix,
        block * job.rows,
        k_block * job.columns,
    )


@gluon.jit
def read_block(job, matrix, row, k):
    """Load a block of the source in coalesced accesses, and return it in `_row_layout`."""
    ROWS: gl.constexpr = elements_in(job.rows, 0, job.dtype, job.side)
    COLUMNS: gl.constexpr = elements_in(job.columns, 1, job.dtype, job.side)
    if job.across_k:
        # Four of K to a thread let the transposition move whole words.
        LAYOUT: gl.constexpr = _layout(0, ROWS, job.vector, 4 if job.vector > 1 else 1, 32)
    elif job.vector * job.source.dtype.itemsize < 16 or job.dtype.is_complex:
        LAYOUT: gl.constexpr = _layout(1, COLUMNS, job.vector, 1, 32)
    else:
        LAYOUT: gl.constexpr = _row_layout(COLUMNS, job.run)
    rows, columns = indices(ROWS, COLUMNS, LAYOUT)
    offset = batch_offset(matrix, job.batch, job.source.batch_strides)
    block = load_tile(job.source, offset, row, k, rows, columns, job.dtype, job.side)
    return gl.convert_layout(block, _row_layout(job.columns, job.run))


@gluon.jit
def _write(job, matrix, row, k, values):
    rows, columns = indices(job.rows, job.columns, _row_layout(job.columns, job.run))
    pointers = (
        job.target.pointer
        + matrix * job.plane_count * job.plane_stride
        + (row + rows) * job.target.row_stride
    )
    inside = (row + rows < job.target.rows) & (k + columns < job.target.columns)
    for plane in gl.static_range(len(values)):
        plane_values = values[plane].to(job.target.dtype.triton, bitcast=True)
        gl.store(pointers + plane * job.plane_stride + k + columns, plane_values, inside)


@gluon.jit
def _wanted(job, matrix, row):
    return job.wanted + matrix * gl.cdiv(job.target.rows, guard.GUARD_BLOCK) + row // guard.GUARD_BLOCK


@gluon.jit
def _interval_rows(job, matrix, row, k):
    """Return where a block's rows have their scales."""
    k_block = (matrix * job.k_blocks + k // job.columns).to(gl.int64)
    rows = row + gl.arange(0, job.rows, gl.SliceLayout(1, _row_layout(job.columns, job.run)))
    return k_block * job.scales_pitch + rows


@gluon.jit
def _pack(job, index):
    """Pack one block: as split terms or int8 slices with their statistics, or else as a plain copy."""
    number, matrix, row, k = locate_block(job, index.to(job.target.rows.dtype))
    x = read_block(job, matrix, row, k)
    if job.by_row:
        pair, words = element_guard.survey(x)
        _write(job, matrix, row, k, pair)
        gl.store(job.scales + _interval_rows(job, matrix, row, k), words)
    elif job.scales is not None:
        stats, top = split_terms.survey(x)
        gl.store(job.statistics + number, stats)
        if job.wanted is not None:
            gl.store(_wanted(job, matrix, row), 0, k == 0)
        if job.wanted is not None and stats & guard.NEEDS_BF16X6 != 0:
            _write(job, matrix, row, k, split_terms.to_bf16x6(x))
        else:
            pair, scales = split_terms.to_fp16x3(x, top)
            _write(job, matrix, row, k, pair)
            gl.store(job.scales + _interval_rows(job, matrix, row, k), scales)
    elif job.statistics is not None:
        values, needed = int8_slices.split(x, job.plane_count)
        _write(job, matrix, row, k, values)
        gl.store(job.statistics + number, needed)
    else:
        _write(job, matrix, row, k, (x.to(job.target.dtype.triton),))


@gluon.jit
def pack(jobs, busy):
    """Run the jobs, one block of an operand to each thread block, and clear the guard's `busy` flags."""
    index = gl.program_id(0)
    grid_dependency_wait()
    if busy is not None and index == 0:
        gl.store(busy + guard.BF16X6_LEVEL, 0)
        gl.store(busy + guard.NATIVE_LEVEL, 0)
    for i in gl.static_range(count_of(jobs)):
        if index >= 0 and index < jobs[i].total:
            _pack(jobs[i], index)
        index -= jobs[i].total


@gluon.jit
def _repack(job):
    for index in range(gl.program_id(0), job.total, gl.num_programs(0)):
        number, matrix, row, k = locate_block(job, index)
        if (
            gl.load(_wanted(job, matrix, row)) != 0
            and gl.load(job.statistics + number) & guard.NEEDS_BF16X6 == 0
        ):
            _write(job, matrix, row, k, split_terms.to_bf16x6(read_block(job, matrix, row, k)))


@gluon.jit
def pack_bf16x6(jobs, busy):
    """Replace FP16x3's terms, once they have been used, by BF16x6's in the rows that the guard asked for."""
    grid_dependency_wait()
    if gl.load(busy + guard.BF16X6_LEVEL) != 0:
        for i in gl.static_range(count_of(jobs)):
            _repack(jobs[i])


@gluon.jit
def pack_if_busy(jobs, busy):
    """Run the jobs unless the word at `busy` is zero. A small grid makes an idle launch cheap."""
    grid_dependency_wait()
    if gl.load(busy) != 0:
        for i in gl.static_range(count_of(jobs)):
            index = gl.program_id(0)
            while index < jobs[i].total:
                _pack(jobs[i], index)
                index += gl.num_programs(0)
