"""The packing pass, which converts, transposes, pads and splits operands into planes in scratch memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from anymul.backends.base import ceil_div
from anymul.backends.cuda.common import views
from anymul.backends.cuda.common.arguments import GUARD_BLOCK, ROW_BLOCK, WORD, Packing
from anymul.backends.cuda.common.operands import GemmOperand
from anymul.backends.cuda.common.views import numbers
from anymul.backends.cuda.steps import Arena, Number, Pointer, Step, volume
from anymul.core import dtypes
from anymul.core.problem import ALIGNMENT
from anymul.numerics import recipes
from anymul.numerics.recipes import Fp16x3, InlineFp16x3

_BLOCK_BYTES = 16 << 10  # of the source, for one block of the pass
_REGISTERS = 96  # five blocks to an SM, so that some load while others compute


def job(operand: GemmOperand, target: Pointer, plane_count: int, block: tuple[int, int], run: int) -> Packing:
    """Describe a pass that reads the operand in blocks of this many rows by real numbers along K."""
    plane, wide = operand.plane(), views.needs_wide_indices(operand.problem)
    parts = 2 if operand.read_as.is_complex and not operand.is_expanded else 1  # in an element of the plane
    blocks, k_blocks = ceil_div(plane.rows, block[0]), ceil_div(parts * plane.columns, block[1])
    return Packing(
        source=operand.matrix(),
        batch=numbers(operand.distinct, wide),
        target=views.matrix(plane, target, wide),
        plane_stride=Number(plane.rows * plane.columns, True, ALIGNMENT // plane.dtype.itemsize),
        blocks=Number(blocks),
        k_blocks=Number(k_blocks),
        total=Number(operand.matrices * blocks * k_blocks, wide),
        rows=block[0],
        columns=block[1],
        plane_count=plane_count,
        dtype=operand.read_as,
        side=operand.side if operand.is_expanded else 0,
        across_k=operand.is_across_k,
        vector=1 if operand.view.dtype.is_complex else operand.vector,
        run=run,
    )


def reserve(operand: GemmOperand, arena: Arena, with_bf16x6: bool) -> Packing:
    """Reserve the planes and statistics that the operand's recipe needs, and return the job that fills them.

    `with_bf16x6` leaves room for a third term, for the float32 guard's middle level.
    """
    plane, matrices = operand.plane(), operand.matrices
    plane_count = recipes.BF16X6.terms if with_bf16x6 else operand.planes
    target = arena.reserve(plane.dtype, matrices * plane_count * plane.rows * plane.columns)
    run = min(32 // operand.read_as.real.itemsize, ALIGNMENT // plane.dtype.itemsize)
    made = job(operand, target, plane_count, _block(operand), run)
    if operand.planes > 1 and isinstance(operand.recipe, InlineFp16x3):
        pitch = ceil_div(operand.rows, made.rows) * made.rows
        words = arena.reserve(WORD, matrices * made.k_blocks.value * pitch)
        made = made._replace(scales=words, scales_pitch=Number(pitch, divisor=16), by_row=True)
    elif operand.planes > 1:
        made = made._replace(statistics=arena.reserve(WORD, made.total.value))
    if operand.recipe.slices[operand.side] > 1:
        made = made._replace(counts=arena.reserve(WORD, matrices * ceil_div(operand.rows, ROW_BLOCK)))
    if isinstance(operand.recipe, Fp16x3):
        blocks = ceil_div(operand.rows, GUARD_BLOCK)
        made = made._replace(
            scales=arena.reserve(dtypes.bfloat16, matrices * made.k_blocks.value * blocks * GUARD_BLOCK),
            scales_pitch=Number(blocks * GUARD_BLOCK, divisor=16),
            wanted=arena.reserve(WORD, matrices * blocks) if with_bf16x6 else None,
        )
    return made


def _block(operand: GemmOperand) -> tuple[int, int]:
    if isinstance(operand.recipe, Fp16x3):
        return 32, operand.recipe.interval
    if operand.planes > 1 and isinstance(operand.recipe, InlineFp16x3):
        return 64, operand.recipe.interval
    dtype = operand.view.dtype
    in_vectors = operand.vector * dtype.itemsize == ALIGNMENT
    elements = _BLOCK_BYTES // max(dtype.real.itemsize, operand.read_as.real.itemsize, 2 if in_vectors else 4)
    columns = 64 if operand.is_across_k or operand.depth <= 64 else 128
    return elements // columns, columns


def blocks(jobs: Sequence[Packing]) -> int:
    return sum(job.total.value for job in jobs)


def pack_step(jobs: tuple[Packing, ...], busy: Pointer | None) -> Step:
    """Return the launch that runs the jobs, and clears the float32 guard's `busy` flags."""
    return Step("common.device.packing.pack", (jobs, busy), blocks(jobs), registers=_REGISTERS)


def pack_if_busy_step(
    jobs: tuple[Packing, ...], flag: Pointer, grid: int, registers: int = _REGISTERS
) -> Step:
    """Return a launch of `grid` blocks that runs the jobs unless the word at `flag` is zero."""
    return Step("common.device.packing.pack_if_busy", (jobs, flag), grid, registers=registers)


def count_steps(jobs: Sequence[Packing]) -> Iterator[Step]:
    """Yield the launch that counts the int8 slices in use, if an operand can have several."""
    if counted := tuple(job for job in jobs if job.counts):
        grid = sum(volume(job.batch) * ceil_div(job.target.rows.value, ROW_BLOCK) for job in counted)
        yield Step("common.device.splitting.int8_slices.count_slices", (counted,), grid)
