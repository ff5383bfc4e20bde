"""Splits integers into int8 slices (Ozaki scheme I), and counts how many each block of rows needs."""

import triton
import triton.language as tl

from anymul.backends.cuda.common.device.accumulators import ROW_BLOCK
from anymul.backends.cuda.common.device.ptx.pdl import grid_dependency_wait
from anymul.backends.cuda.toolchain.builtins import count_of


@triton.jit
def split(x, COUNT: tl.constexpr):
    """Return `COUNT` signed base-256 digits of each integer, lowest first, and how many are needed."""
    # Adding 128 to each slice and taking it away again, without the carries, leaves signed slices.
    BIAS: tl.constexpr = (256**COUNT - 1) // 255 * 128
    digits = ((x.to(tl.uint64 if COUNT > 4 else tl.uint32) + BIAS) ^ BIAS) & (256**COUNT - 1)
    largest = tl.max(tl.max(digits, 1), 0)
    planes, needed = (), 1
    for plane in tl.static_range(COUNT):
        planes += ((digits >> 8 * plane).to(tl.int8),)
        needed = tl.where(largest >> 8 * plane != 0, plane + 1, needed)
    return planes, needed


@triton.jit
def _count_slices(job, index):
    """Count the slices of row block `index` if the job has one, and return how many row blocks it has."""
    row_blocks = tl.cdiv(job.target.rows, ROW_BLOCK)
    total = job.total // (job.blocks * job.k_blocks) * row_blocks
    if index >= 0 and index < total:
        first = index % row_blocks * (ROW_BLOCK // job.rows)
        statistics = job.statistics + (index // row_blocks * job.blocks + first) * job.k_blocks
        length = tl.minimum(job.blocks - first, ROW_BLOCK // job.rows) * job.k_blocks
        counts = tl.full((512,), 1, tl.int32)
        for start in range(0, length, 512):
            at = start + tl.arange(0, 512)
            counts = tl.maximum(counts, tl.load(statistics + at, at < length, other=1))
        tl.store(job.counts + index, tl.max(counts))
    return total


@triton.jit
def count_slices(jobs):
    """Record the most slices that each row block needs, from the counts of the packing pass's blocks."""
    index = tl.program_id(0)
    grid_dependency_wait()
    for i in tl.static_range(count_of(jobs)):
        index -= _count_slices(jobs[i], index)
