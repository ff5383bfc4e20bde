"""Refinement: computing single elements of a product exactly, each from its row of A and column of B.

A tiled kernel is fast, but a formula such as `|x|^2 + |y|^2 - 2 x.y` does not always meet the contract. So it
serves as a filter, and each back end's `Refiner` computes just the elements that the filter leaves open.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

from anymul.core.dtypes import DType, int32, int64
from anymul.core.epilogue.program import Program, Step
from anymul.core.problem import POOL_STRIDE, Problem, View
from anymul.core.semirings import Semiring

# Tells a launcher the types of a search's two scalars.
SEARCH_SCALARS = Program(int64, (Step("sum", (0,)),), outputs=(0,), scalars=2)


@dataclass(frozen=True)
class Fold:
    """One pass along K, which joins each element's `term` by "add" or "maximum"."""

    term: Program
    add: str


@dataclass(frozen=True)
class Formula:
    """An element as a function of one or more folds.

    In each program the leaf `sum` is the semiring's `multiply(a, b)` on the `element` type. The arrays are
    a, b, K, and then the value of each earlier fold. `result` reads only K and the folds.
    """

    multiply: str
    element: DType
    folds: tuple[Fold, ...]
    result: Program
    fallback: Formula | None = None  # for the elements whose result is NaN


class Search(NamedTuple):
    """Adds B's columns to each row's nearest neighbours.

    The problem's C holds the filter's lower bounds, pooled as the problem says, with NaN for none. Its two
    extras are the (m, k) distances and indices, whose integers have the distances' width. The launch's
    scalars are the index of B's first column, and whether these columns are the last. Until then the extras
    are in a form of the back end's own, and columns must come in ascending order.
    """

    problem: Problem
    formula: Formula
    threshold: Program  # from a row's k-th distance, and K: a bound from which a column cannot be nearer
    resumes: bool = False  # only columns count that rank after the one just before the extras


class Screening(NamedTuple):
    """A `Search` for a metric of the ordinary product, in which the back end filters too.

    The problem's C holds the distances, and its one extra the indices. The launch takes scratch.
    """

    problem: Problem
    metric: Semiring
    formula: Formula
    resumes: bool


class Query(NamedTuple):
    """A whole call of `nearest`. The launch's C is (2, m, k): the distances, and then the indices."""

    metric: Semiring
    x: View  # (m, d)
    y: View  # (n, d)
    k: int
    formula: Formula  # of the exact distance, whose dtype is the result's
    threshold: Program  # as a `Search` has it
    limit: int  # bytes of scratch

    @property
    def exact(self) -> str:
        return f"{self.metric}'s own formula in {self.formula.result.dtype}"


class Screener(ABC):
    """A back end's own filter for the metrics of the ordinary product. The sizes may be symbolic."""

    @abstractmethod
    def pairs(self, nbytes: int, rows: int, columns: int, k: int) -> int:
        """Return the size of a panel whose bounds take so many bytes."""

    @abstractmethod
    def screen(self, request: Screening) -> tuple[Any, int]:
        """Return the launch and its bytes of scratch."""


class Refiner(ABC):
    """A back end's kernels for single elements. Their sizes may be symbolic."""

    def recipe(self, query: Query) -> str:
        """Return in words how a search rules columns out, and how it computes the rest."""
        return f"lower bounds where they help; {query.exact} on the columns that they do not rule out"

    @abstractmethod
    def recompute(self, problem: Problem, formula: Formula, everything: bool) -> Any:
        """Return the launch that computes the elements of C that are NaN, or `everything`."""


class WholeRefiner(Refiner):
    """A refiner that cuts a search into panels itself."""

    @abstractmethod
    def search(self, query: Query) -> tuple[Any, int]:
        """Return the launch and its bytes of scratch. The sizes are plain numbers."""


class PanelRefiner(Refiner):
    """A refiner that is given a search one panel at a time."""

    most_neighbours: int | None = None  # of one search, where it has a limit
    bounds_bytes: int = 16 << 20  # the size of a panel of bounds that serves it best
    screener: Screener | None = None

    def pooling(self, columns: int) -> int:
        """Return how many of so many columns should share one bound."""
        return 1

    @abstractmethod
    def select(self, search: Search) -> Any:
        """Return the launch of one panel's search."""


def index_type(dtype: DType) -> DType:
    """Return the type of the indices that go with distances of this dtype."""
    return int64 if dtype.itemsize == 8 else int32


def pooled_columns(columns: int, pooling: int) -> int:
    """Return the room that a row of pooled bounds needs, since kernels store whole tiles of them."""
    whole = 32 * POOL_STRIDE
    return -(-columns // whole) * (whole // pooling)
