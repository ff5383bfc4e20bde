"""The launches and records of the guard of residue arithmetic. Its programs are `programs.scaling`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anymul.backends.base import ceil_div
from anymul.backends.cuda.common.arguments import DIGIT_CELL, GUARD_CELL, NATIVE, TRIPLES, WORD, Gate
from anymul.backends.cuda.common.views import numbers
from anymul.backends.cuda.kernels.residues.moduli import Rung
from anymul.backends.cuda.kernels.residues.packing import Factor
from anymul.backends.cuda.steps import Arena, Number, Pointer, Step
from anymul.core import dtypes
from anymul.core.problem import Problem

RESIDUES, FALLBACK = TRIPLES, NATIVE  # the tiers whose launches end at once if they have no cell
COUNTED = 3  # the word of `busy` that says whether integers are split into digits, and those counted
SUMS = 4  # of a part of a line: square roots, magnitudes, squares, and the lowest bit
GRADES = 3  # of a cell of lines: length, error and evenness
_MOST_PARTS = 16
_LONGEST_LINE = 2.0**62  # so that each entry fits two words


class Side(NamedTuple):
    """What the guard knows of an operand. A cell is `DIGIT_CELL` lines, so no panel cuts one."""

    places: tuple[Number, ...]
    lines: Number
    cells: Number
    total: Number  # cells of all the distinct matrices
    pitch: Number
    wanted: Pointer  # [matrix, cell]: how many planes
    grades: Pointer | None = None  # [matrix, cell, grade]; of integers, [matrix, cell] counts of digits
    sums: Pointer | None = None  # [matrix, part, sum, line]
    scales: Pointer | None = None  # [matrix, line]


class Ruling(NamedTuple):
    """The guard's decisions, for each square of C with the side `GUARD_CELL`."""

    a: Side
    b: Side
    down: Number
    across: Number
    busy: Pointer  # for each tier, whether it has a square
    tiers: Pointer  # [matrix, row, column, part], because the fallback's columns count real numbers
    needs: Pointer  # [matrix, row, column]: how many planes, or 0 for a square that is not rebuilt
    products: Pointer  # [matrix, plane, row, column]: RESIDUES where that plane is multiplied
    slots: int
    parts: int  # of a cell: 2 if it is complex
    mirrors: bool
    price: Number | None  # of a product of residues, where one of digits costs 100

    def gate(self, tier: int, column: int = 0) -> Gate:
        """For a launch whose first column is this one of C."""
        verdicts, parts = (self.products, 1) if tier == RESIDUES else (self.tiers, self.parts)
        across, verdicts = Number(parts * self.across.value), verdicts.advanced(parts * column // GUARD_CELL)
        return Gate(tier, None, None, None, self.down, across, verdicts, self.busy, 0)  # type: ignore[arg-type]


def mirrors(problem: Problem) -> bool:
    return problem.symmetric and not (problem.dtype.is_complex or problem.modulus)


def reserve(problem: Problem, factors: Sequence[Factor], slots: int, arena: Arena) -> tuple[Ruling, int]:
    """A ruling, and how many words from `busy` on have to be cleared before it is made."""
    busy, sides = arena.reserve(WORD, 4), []
    for factor in factors:
        cells = ceil_div(factor.view.rows, DIGIT_CELL)
        lines, each, total = numbers((factor.view.rows, cells, factor.matrices * cells))
        pitch, wanted = Number(cells * DIGIT_CELL, True, 16), arena.reserve(WORD, total.value)
        sides.append(Side(numbers(factor.places), lines, each, total, pitch, wanted))
    flags = (arena.nbytes - busy.offset) // WORD.itemsize
    if not problem.dtype.is_exact:
        sides = [
            side._replace(
                grades=arena.reserve(dtypes.float64, side.total.value * GRADES),
                sums=arena.reserve(dtypes.float64, side.total.value * DIGIT_CELL * SUMS * _parts(problem)[0]),
                scales=arena.reserve(dtypes.float64, side.total.value * DIGIT_CELL),
            )
            for side in sides
        ]
    down, across = Number(ceil_div(problem.m, GUARD_CELL)), Number(ceil_div(problem.n, GUARD_CELL))
    parts = 1 + problem.dtype.is_complex
    tiers, needs, products = (
        arena.reserve(WORD, problem.count * down.value * across.value * each) for each in (parts, 1, slots)
    )
    ruling = Ruling(
        sides[0], sides[-1], down, across, busy, tiers, needs, products, slots, parts, mirrors(problem), None
    )
    return ruling, flags


def terms(problem: Problem) -> int:
    """The real products in one sum."""
    return problem.k * (1 + problem.dtype.is_complex)


def _parts(problem: Problem) -> tuple[int, int]:
    """Into how many parts the survey cuts a line, and the blocks in each."""
    blocks = ceil_div(terms(problem), 128)
    span = max(min(4, blocks), ceil_div(blocks, _MOST_PARTS))
    return ceil_div(blocks, span), span


def grading(ruling: Ruling, factors: Sequence[Factor], rungs: Sequence[Rung]) -> Iterator[Step]:
    """Scale each line of floats to the length that one of the last two rungs has room for."""
    problem = factors[0].problem
    (parts, span), sides, jobs = _parts(problem), (ruling.a, ruling.b)[: len(factors)], []
    for factor, side in zip(factors, sides, strict=True):
        job = factor.job(0, problem.k, ruling.busy, 0)
        total = Number(factor.matrices * job.blocks.value * parts)
        jobs.append(job._replace(chunks=Number(parts), total=total, notes=side.sums, scales_pitch=side.pitch))
    yield Step(
        "kernels.residues.device.guard.survey",
        (tuple(jobs), Number(span)),
        sum(job.total.value for job in jobs),
        registers=96,
    )
    targets = tuple(min(rung.limit**0.5, _LONGEST_LINE) * (1 - 2**-10) for rung in rungs[-2:])
    arguments = sides, Number(parts), Number(terms(problem)), targets
    yield Step(
        "kernels.residues.device.guard.grade", arguments, sum(side.total.value for side in sides), warps=8
    )


def glance(ruling: Ruling, a: Factor, b: Factor) -> Step:
    arguments = a.source(0, a.problem.k), b.source(0, a.problem.k), ruling.busy.advanced(COUNTED)
    return Step("kernels.residues.device.guard.glance", (*arguments, a.read_as, b.read_as), 1)


def judgement(problem: Problem, ruling: Ruling, rungs: Sequence[Rung]) -> Step:
    arguments = ruling, numbers(problem.batch), tuple(rungs), 1 << (ruling.slots - 1).bit_length()
    return Step(
        "kernels.residues.device.guard.judge",
        arguments,
        problem.count * ruling.down.value * ruling.across.value,
        warps=1,
    )
