"""The pass before a product: it converts, transposes, pads and splits operands. A job is a `records.Packing`.

It is in Gluon so that a block changes layout once, after which a few threads hold each line.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anymul.backends.cuda.common.device import guard, int8_slices, split_terms
from anymul.backends.cuda.common.device.matrices import batch_offset, cells_in, load_tile
from anymul.backends.cuda.common.device.ptx.pdl import await_inputs
from anymul.backends.cuda.toolchain.builtins import count_of


@gluon.constexpr_function
def _layout(axis, length, run, other_run, most_threads):
    """Threads follow one another along `axis`, each with a run of cells; the warps go along the other."""
    run = min(run, length)
    threads = min(length // run, most_threads)
    if axis == 1:
        return gl.BlockedLayout([other_run, run], [32 // threads, threads], [4, 1], [1, 0])
    return gl.BlockedLayout([run, other_run], [threads, 32 // threads], [1, 4], [0, 1])


@gluon.jit
def indices(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr):
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return rows[:, None], gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.constexpr_function
def _lines_layout(columns, run):
    return _layout(1, columns, run, 1, 8)


@gluon.jit
def locate_block(job, index):
    """A block's number in the notes, and its matrix, first line and first k. Blocks follow the source."""
    matrix, index = index // (job.blocks * job.chunks), index % (job.blocks * job.chunks)
    if job.across_k:
        block, chunk = index % job.blocks, index // job.blocks
    else:
        block, chunk = index // job.chunks, index % job.chunks
    return (matrix * job.blocks + block) * job.chunks + chunk, matrix, block * job.rows, chunk * job.columns


@gluon.jit
def read_block(job, matrix, line, k):
    ROWS: gl.constexpr = cells_in(job.rows, 0, job.dtype, job.side)
    COLUMNS: gl.constexpr = cells_in(job.columns, 1, job.dtype, job.side)
    if job.across_k:
        # Four of K to a thread let the transposition move whole words.
        LAYOUT: gl.constexpr = _layout(0, ROWS, job.vector, 4 if job.vector > 1 else 1, 32)
    elif job.vector * job.source.dtype.itemsize < 16 or job.dtype.is_complex:
        LAYOUT: gl.constexpr = _layout(1, COLUMNS, job.vector, 1, 32)
    else:
        LAYOUT: gl.constexpr = _lines_layout(COLUMNS, job.run)
    rows, columns = indices(ROWS, COLUMNS, LAYOUT)
    offset = batch_offset(matrix, job.batch, job.source.batch_strides)
    block = load_tile(job.source, offset, line, k, rows, columns, job.dtype, job.side)
    return gl.convert_layout(block, _lines_layout(job.columns, job.run))


@gluon.jit
def _write(job, matrix, line, k, values):
    rows, columns = indices(job.rows, job.columns, _lines_layout(job.columns, job.run))
    pointers = (
        job.target.pointer + matrix * job.slots * job.plane_stride + (line + rows) * job.target.row_stride
    )
    inside = (line + rows < job.target.rows) & (k + columns < job.target.columns)
    for plane in gl.static_range(len(values)):
        plane_values = values[plane].to(job.target.dtype.triton, bitcast=True)
        gl.store(pointers + plane * job.plane_stride + k + columns, plane_values, inside)


@gluon.jit
def _wanted(job, matrix, line):
    return job.wanted + matrix * gl.cdiv(job.target.rows, guard.CELL) + line // guard.CELL


@gluon.jit
def _pack(job, index):
    number, matrix, line, k = locate_block(job, index.to(job.target.rows.dtype))
    x = read_block(job, matrix, line, k)
    if job.scales is not None:
        note, top = split_terms.survey(x)
        gl.store(job.notes + number, note)
        if job.wanted is not None:
            gl.store(_wanted(job, matrix, line), 0, k == 0)
        if job.wanted is not None and note & guard.UNPAIRED != 0:
            _write(job, matrix, line, k, split_terms.triples(x))
        else:
            pair, scales = split_terms.pairs(x, top)
            _write(job, matrix, line, k, pair)
            chunk = (matrix * job.chunks + k // job.columns).to(gl.int64)
            lines = line + gl.arange(0, job.rows, gl.SliceLayout(1, _lines_layout(job.columns, job.run)))
            gl.store(job.scales + chunk * job.scales_pitch + lines, scales)
    elif job.notes is not None:
        values, needed = int8_slices.split(x, job.slots)
        _write(job, matrix, line, k, values)
        gl.store(job.notes + number, needed)
    else:
        _write(job, matrix, line, k, (x.to(job.target.dtype.triton),))


@gluon.jit
def pack(jobs, busy):
    index = gl.program_id(0)
    await_inputs()
    if busy is not None and index == 0:
        gl.store(busy + guard.TRIPLES, 0)
        gl.store(busy + guard.NATIVE, 0)
    for i in gl.static_range(count_of(jobs)):
        if index >= 0 and index < jobs[i].total:
            _pack(jobs[i], index)
        index -= jobs[i].total


@gluon.jit
def _repack(job):
    for index in range(gl.program_id(0), job.total, gl.num_programs(0)):
        number, matrix, line, k = locate_block(job, index)
        if gl.load(_wanted(job, matrix, line)) != 0 and gl.load(job.notes + number) & guard.UNPAIRED == 0:
            _write(job, matrix, line, k, split_terms.triples(read_block(job, matrix, line, k)))


@gluon.jit
def pack_triples(jobs, busy):
    """Replace pairs by triples in the lines that the guard asked for, once the pairs have been used."""
    await_inputs()
    if gl.load(busy + guard.TRIPLES) != 0:
        for i in gl.static_range(count_of(jobs)):
            _repack(jobs[i])


@gluon.jit
def pack_if_busy(jobs, busy):
    """`pack`, for a main loop that is rarely needed. Few blocks make an idle launch cheap."""
    await_inputs()
    if gl.load(busy) != 0:
        for i in gl.static_range(count_of(jobs)):
            index = gl.program_id(0)
            while index < jobs[i].total:
                _pack(jobs[i], index)
                index += gl.num_programs(0)
