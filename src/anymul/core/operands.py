"""The arrays of a launch, and the slot that each takes among its arguments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from anymul.core.problem import Problem, View


class Slot(IntEnum):
    """A position in `launch(stream, *arguments)`, counted after the stream."""

    A = 0
    B = 1
    C = 2
    SCRATCH = 3  # None where the kernel asked for none
    EXTRAS = 4  # the first of the epilogue's arrays; its scalars follow them


@dataclass(frozen=True)
class Operand:
    """An array that a kernel reads or writes: how it lies in memory, and the slot of its address."""

    view: View
    slot: int


def operands(problem: Problem) -> list[Operand]:
    """Return A, B, C and the epilogue's arrays, in the order of `problem.views`."""
    slots = (Slot.A, Slot.B, Slot.C, *range(Slot.EXTRAS, first_scalar(problem)))
    return list(map(Operand, problem.views, slots))


def first_scalar(problem: Problem) -> int:
    """Return the slot of the epilogue's first number."""
    return Slot.EXTRAS + len(problem.extras)


def arguments(addresses: Sequence[Any], scratch: Any = None, scalars: Sequence[Any] = ()) -> tuple[Any, ...]:
    """Put the addresses of a problem's `operands`, its scratch and its scalars in their slots."""
    return (*addresses[: Slot.SCRATCH], scratch, *addresses[Slot.SCRATCH :], *scalars)
