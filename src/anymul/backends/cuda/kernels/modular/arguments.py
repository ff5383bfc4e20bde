"""The modular kernel's config, and the arguments that its program takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from anymul.backends.base import ceil_div
from anymul.backends.cuda.steps import Number, Pointer
from anymul.core.problem import Problem


@dataclass(frozen=True)
class ModularConfig:
    """A thread takes `rows` elements of a column of C. The last three fields divide K."""

    rows: int
    run: int  # of K, that a thread loads before it multiplies
    lanes: int  # in a warp
    warps: int  # in a block
    splits: int  # among blocks


class ModularSchedule(NamedTuple):
    n: Number
    groups: Number  # of rows, in a matrix
    total: Number  # items
    splits: Number | int
    partials: Pointer | None  # [split, matrix, row, column]
    items: int  # in a block
    rows: int
    run: int
    lanes: int
    warps: int
    block_warps: int
    limbs: int


class ShoupModulus(NamedTuple):
    """The constants that reduce limbs by Shoup's method, after 2**63 is added to make them unsigned."""

    value: Number
    start: Number  # takes that away again
    weights: tuple[Number, ...]
    shares: tuple[Number, ...]  # each weight as a 64-bit fraction of the modulus


def item_count(problem: Problem, rows: int) -> int:
    """Return the number of work items, each of which is `rows` elements of a column of C."""
    return problem.count * ceil_div(problem.m, rows) * problem.n


def limb_count(problem: Problem) -> int:
    """Return the 32-bit limbs in a product of two elements."""
    return max(1, problem.a.dtype.itemsize // 2, problem.b.dtype.itemsize // 2)
