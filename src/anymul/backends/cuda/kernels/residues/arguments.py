"""The residue kernel's configs, and the arguments that its programs take."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from anymul.backends.cuda.common.arguments import GUARD_BLOCK, TilePredicate
from anymul.backends.cuda.common.product import Tiling
from anymul.backends.cuda.steps import Number, Pointer

# The guard's levels, which are also words of `Decisions.busy`. A level with no block ends at once.
RESIDUES, FALLBACK = 1, 2
COUNTED = 3  # the word of `busy` that says whether integers are split into slices, and those counted
SUMS = 4  # of a part of a row: square roots, magnitudes, squares, and the lowest bit
GRADES = 3  # of a row block: length, error and evenness


@dataclass(frozen=True)
class ResidueConfig:
    """How much of the problem has its residues held at one time."""

    stretch: int  # the length of a slice of K
    strip: int  # of N, or 0 for all. Strips are only for one unsymmetric matrix, in one slice of K


@dataclass(frozen=True)
class GuardedConfig(Tiling, ResidueConfig):
    """A config with the tiling of the `fallback` kernel, which takes the blocks that the guard rejects."""

    fallback: str = ""


class BarrettModulus(NamedTuple):
    value: Number
    reciprocal: Number  # in units of 2**-64


class OperandStatistics(NamedTuple):
    """What the guard records of an operand, for each block of `ROW_BLOCK` rows, which no panel cuts."""

    places: tuple[Number, ...]
    rows: Number
    blocks: Number
    total: Number  # row blocks of all the distinct matrices
    pitch: Number
    wanted: Pointer  # [matrix, row block]: how many planes
    grades: Pointer | None = (
        None  # [matrix, row block, grade]; of integers, [matrix, row block] counts of slices
    )
    sums: Pointer | None = None  # [matrix, part, sum, row]
    scales: Pointer | None = None  # [matrix, row]


class Decisions(NamedTuple):
    """The guard's decisions, for each guard block of C."""

    a: OperandStatistics
    b: OperandStatistics
    down: Number
    across: Number
    busy: Pointer  # for each fallback level, whether it has a block
    levels: Pointer  # [matrix, row, column, part], because the fallback's columns count real numbers
    needs: Pointer  # [matrix, row, column]: how many planes, or 0 for a block that is not reconstructed
    products: Pointer  # [matrix, plane, row, column]: RESIDUES where that plane is multiplied
    plane_count: int
    parts: int  # of an element: 2 if it is complex
    mirrors: bool
    price: Number | None  # of a product of residues, where one of slices costs 100

    def predicate(self, level: int, column: int = 0) -> TilePredicate:
        """Return the tile predicate of a level's launch, whose first column is this one of C."""
        levels, parts = (self.products, 1) if level == RESIDUES else (self.levels, self.parts)
        across, levels = Number(parts * self.across.value), levels.advanced(parts * column // GUARD_BLOCK)
        return TilePredicate(level, None, self.down, across, levels, self.busy)


class Reconstruction(NamedTuple):
    """The residues of the sums, [matrix, plane, row, column], in blocks of `rows` by `columns`."""

    residues: Pointer
    plane_stride: Number
    pitch: Number
    first: Number  # the column of C at which they start
    down: Number
    across: Number
    total: Number
    decisions: Decisions | None
    modulus: BarrettModulus | None
    plane_count: int
    rows: int
    columns: int
    run: int  # residues that a thread reads side by side
    vector: int  # real numbers that it stores side by side
