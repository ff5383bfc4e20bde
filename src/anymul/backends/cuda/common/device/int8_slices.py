"""Signed base-256 digits of integers, and how many of them each cell of lines needs."""

import triton
import triton.language as tl

from anymul.backends.cuda.common import arguments
from anymul.backends.cuda.common.device.ptx.pdl import await_inputs
from anymul.backends.cuda.toolchain.builtins import count_of

DIGIT_CELL = tl.constexpr(arguments.DIGIT_CELL)


@triton.jit
def split(x, COUNT: tl.constexpr):
    """The planes of `COUNT` digits, lowest first, and how many of them are needed."""
    # Adding 128 to each digit and taking it away again, without the carries, leaves signed digits.
    BIAS: tl.constexpr = (256**COUNT - 1) // 255 * 128
    digits = ((x.to(tl.uint64 if COUNT > 4 else tl.uint32) + BIAS) ^ BIAS) & (256**COUNT - 1)
    largest = tl.max(tl.max(digits, 1), 0)
    planes, needed = (), 1
    for plane in tl.static_range(COUNT):
        planes += ((digits >> 8 * plane).to(tl.int8),)
        needed = tl.where(largest >> 8 * plane != 0, plane + 1, needed)
    return planes, needed


@triton.jit
def _count_digits(job, index):
    """Survey cell `index` if the job has one, and return how many cells it has."""
    cells = tl.cdiv(job.target.rows, DIGIT_CELL)
    total = job.total // (job.blocks * job.chunks) * cells
    if index >= 0 and index < total:
        first = index % cells * (DIGIT_CELL // job.rows)
        notes = job.notes + (index // cells * job.blocks + first) * job.chunks
        length = tl.minimum(job.blocks - first, DIGIT_CELL // job.rows) * job.chunks
        counts = tl.full((512,), 1, tl.int32)
        for start in range(0, length, 512):
            at = start + tl.arange(0, 512)
            counts = tl.maximum(counts, tl.load(notes + at, at < length, other=1))
        tl.store(job.counts + index, tl.max(counts))
    return total


@triton.jit
def count_digits(jobs):
    """The most digits in each cell of lines, from those of its blocks."""
    index = tl.program_id(0)
    await_inputs()
    for i in tl.static_range(count_of(jobs)):
        index -= _count_digits(jobs[i], index)
