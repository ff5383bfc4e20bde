"""The scratch memory and launches of the residue kernel's guard."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from anymul.backends.base import ceil_div
from anymul.backends.cuda.common.arguments import GUARD_BLOCK, ROW_BLOCK, WORD
from anymul.backends.cuda.common.operands import GemmOperand
from anymul.backends.cuda.common.views import numbers
from anymul.backends.cuda.kernels.residues.arguments import (
    COUNTED,
    GRADES,
    SUMS,
    Decisions,
    OperandStatistics,
)
from anymul.backends.cuda.kernels.residues.moduli import CrtTable
from anymul.backends.cuda.kernels.residues.packing import residue_job
from anymul.backends.cuda.steps import Arena, Number, Step
from anymul.core import dtypes
from anymul.core.problem import Problem
from anymul.core.symbolic import maximum, minimum

_MOST_PARTS = 16
_LONGEST_ROW = 2.0**62  # so that each entry fits two words


def mirrors(problem: Problem) -> bool:
    return problem.symmetric and not (problem.dtype.is_complex or problem.modulus)


def reserve(
    problem: Problem, operands: Sequence[GemmOperand], plane_count: int, arena: Arena
) -> tuple[Decisions, int]:
    """Reserve the `Decisions`. Return them, and how many words from `busy` on must be cleared first."""
    busy, sides = arena.reserve(WORD, 4), []
    for operand in operands:
        blocks = ceil_div(operand.view.rows, ROW_BLOCK)
        rows, each, total = numbers((operand.view.rows, blocks, operand.matrices * blocks))
        pitch, wanted = Number(blocks * ROW_BLOCK, True, 16), arena.reserve(WORD, total.value)
        sides.append(OperandStatistics(numbers(operand.places), rows, each, total, pitch, wanted))
    flags = (arena.nbytes - busy.offset) // WORD.itemsize
    if not problem.dtype.is_exact:
        sides = [
            side._replace(
                grades=arena.reserve(dtypes.float64, side.total.value * GRADES),
                sums=arena.reserve(dtypes.float64, side.total.value * ROW_BLOCK * SUMS * _parts(problem)[0]),
                scales=arena.reserve(dtypes.float64, side.total.value * ROW_BLOCK),
            )
            for side in sides
        ]
    down, across = Number(ceil_div(problem.m, GUARD_BLOCK)), Number(ceil_div(problem.n, GUARD_BLOCK))
    parts = 1 + problem.dtype.is_complex
    levels, needs, products = (
        arena.reserve(WORD, problem.count * down.value * across.value * each)
        for each in (parts, 1, plane_count)
    )
    decisions = Decisions(
        sides[0],
        sides[-1],
        down,
        across,
        busy,
        levels,
        needs,
        products,
        plane_count,
        parts,
        mirrors(problem),
        None,
    )
    return decisions, flags


def terms(problem: Problem) -> int:
    """Return the number of real products in one sum."""
    return problem.k * (1 + problem.dtype.is_complex)


def _parts(problem: Problem) -> tuple[int, int]:
    """Return into how many parts the survey cuts a row, and the blocks in each."""
    blocks = ceil_div(terms(problem), 128)
    span = maximum(minimum(4, blocks), ceil_div(blocks, _MOST_PARTS))
    return ceil_div(blocks, span), span


def grading(
    decisions: Decisions, operands: Sequence[GemmOperand], crts: Sequence[CrtTable]
) -> Iterator[Step]:
    """Yield the launches that scale each row of floats to the length that the moduli have room for."""
    problem = operands[0].problem
    (parts, span), sides, jobs = _parts(problem), (decisions.a, decisions.b)[: len(operands)], []
    for operand, side in zip(operands, sides, strict=True):
        job = residue_job(operand, decisions.busy, 0)
        total = Number(operand.matrices * job.blocks.value * parts)
        jobs.append(
            job._replace(k_blocks=Number(parts), total=total, statistics=side.sums, scales_pitch=side.pitch)
        )
    yield Step(
        "kernels.residues.device.guard.survey",
        (tuple(jobs), Number(span)),
        sum(job.total.value for job in jobs),
        registers=96,
    )
    targets = tuple(min(crt.limit**0.5, _LONGEST_ROW) * (1 - 2**-10) for crt in crts[-2:])
    arguments = sides, Number(parts), Number(terms(problem)), targets
    yield Step(
        "kernels.residues.device.guard.grade", arguments, sum(side.total.value for side in sides), warps=8
    )


def sample_widths(decisions: Decisions, a: GemmOperand, b: GemmOperand) -> Step:
    arguments = a.matrix(), b.matrix(), decisions.busy.advanced(COUNTED)
    return Step("kernels.residues.device.guard.sample_widths", (*arguments, a.read_as, b.read_as), 1)


def decision_step(problem: Problem, decisions: Decisions, crts: Sequence[CrtTable]) -> Step:
    arguments = decisions, numbers(problem.batch), tuple(crts), 1 << (decisions.plane_count - 1).bit_length()
    return Step(
        "kernels.residues.device.guard.decide",
        arguments,
        problem.count * decisions.down.value * decisions.across.value,
        warps=1,
    )
