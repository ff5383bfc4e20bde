"""The structs of refinement's programs. A field with a plain Python type is a compile-time constant."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from anymul.backends.cuda.common.arguments import Matrix
from anymul.backends.cuda.steps import Number, Pointer, Scalar
from anymul.backends.refinement import Formula
from anymul.core.dtypes import DType
from anymul.core.epilogue.program import Program

PADDING = 1e38  # the term of a column past the last
CENTRE = 4  # where it starts in the frame


class Pairs(NamedTuple):
    """The operands as `elements.evaluate` reads them: K runs along the rows of both."""

    a: Matrix
    b: Matrix
    batch: tuple[Number, ...]
    formula: Formula
    depth: int  # of K at a time


class Rounding(NamedTuple):
    """How the screen rounds one side's points, and where it notes what that did."""

    frame: Pointer | None  # a power of two that multiplies the points, and then a centre that is subtracted
    squares: Pointer | None  # each rounded point's squared norm; with None the selection sums it itself
    errors: Pointer | None  # each one's distance from its rounded self
    extremes: Pointer  # the greatest error and the greatest squared norm among the columns
    metric: str
    working: DType
    narrow: DType


class Selection(NamedTuple):
    """The filter's bounds, and the neighbours that are chosen by them."""

    bounds: Matrix
    distances: Matrix
    indices: Matrix
    pools: Number  # in a row
    first: Scalar  # the index of the first column
    threshold: Program | None  # for plain minima; the screen's words have a `Rounding` instead
    resumes: bool
    pooling: int
    adjacent: int  # columns of a pool that lie side by side


@dataclass(frozen=True)
class SelectionSizes:
    """How much a block holds at a time."""

    lanes: int  # pools
    batch: int  # exact distances
    capacity: int  # neighbours
