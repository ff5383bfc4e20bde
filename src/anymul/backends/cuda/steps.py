"""A launch as data: which program runs, on what grid, with which arguments.

An argument is one of the classes below, a tuple of arguments, or else a compile-time constant.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from anymul.backends.base import round_up
from anymul.core.dtypes import DType
from anymul.core.operands import Slot
from anymul.core.problem import ALIGNMENT


@dataclass(frozen=True)
class Pointer:
    slot: int
    dtype: DType
    aligned: bool = True
    offset: int = 0  # bytes

    def advanced(self, elements: int) -> Pointer:
        step = elements * self.dtype.itemsize
        return replace(self, offset=self.offset + step, aligned=self.aligned and step % ALIGNMENT == 0)


@dataclass(frozen=True)
class Number:
    """An integer that is fixed for the plan and unknown to the compiler, which sees only the other fields."""

    value: int
    wide: bool = False
    divisor: int = 1


@dataclass(frozen=True)
class Scalar:
    """A number that is given anew at each launch."""

    slot: int
    dtype: DType


@dataclass(frozen=True)
class TensorMap:
    """A stack of row-major matrices as TMA sees it. Strides count elements."""

    pointer: Pointer
    shape: tuple[int, int, int]
    strides: tuple[int, int]
    block: tuple[int, int]
    rounds: bool = False  # float32 to tf32, as it is read
    rows: int | None = None  # copy only this many of a block's rows, and leave the rest as they are
    columns: int | None = None  # copy this many, into the memory that follows the block if need be


Parameter = Pointer | Number | Scalar | TensorMap


@dataclass(frozen=True)
class Step:
    """One launch of a program."""

    program: str  # "module.function" within this back end
    arguments: tuple[Any, ...]
    blocks: int
    warps: int = 4
    stages: int = 1
    registers: int | None = None  # a cap for each thread
    room: int = 0  # bytes of shared memory past the compiler's, for `ptx.warps.room`
    reserved: int = 0  # bytes of shared memory to ask for at least, which keeps blocks from crowding
    cluster: int = 1  # consecutive blocks that run together, and can reach each other's shared memory
    contracts: bool = True  # the compiler may fuse a multiply and an add, as it sees fit for each binary

    def leaves(self) -> Iterator[tuple[tuple[int, ...], Any]]:
        """Yield each argument that is not a tuple, in order, with the indices that lead to it."""
        return _leaves(self.arguments, ())

    def parameters(self) -> list[Parameter]:
        return _parameters(self.arguments, [])

    def specialisation(self) -> tuple[object, ...]:
        """Return all that the compiler is told of the step."""
        return self.program, _known(self.arguments), self.warps, self.stages, self.registers, self.contracts


def _leaves(value: Any, path: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from _leaves(item, (*path, index))
    else:
        yield path, value


def _parameters(arguments: tuple[Any, ...], found: list[Parameter]) -> list[Parameter]:
    for argument in arguments:
        if isinstance(argument, tuple):
            _parameters(argument, found)
        elif isinstance(argument, Parameter):
            found.append(argument)
    return found


def _known(argument: Any) -> object:
    match argument:
        case Number():
            return "number", argument.wide, argument.divisor
        case tuple():
            return "tuple", *map(_known, argument)
        case Pointer():
            return "pointer", argument.dtype, argument.aligned
        case Scalar():
            return "scalar", argument.dtype
        case TensorMap():
            return "map", argument.pointer.dtype, argument.block
    return argument


class Arena:
    """Lays arrays out in a launch's scratch memory."""

    def __init__(self) -> None:
        self.nbytes = 0

    def reserve(self, dtype: DType, elements: int) -> Pointer:
        pointer = Pointer(Slot.SCRATCH, dtype, offset=self.nbytes)
        self.nbytes += round_up(elements * dtype.itemsize, 256)
        return pointer


def relocated(argument: Any, homes: dict[int, Pointer]) -> Any:
    """Return an argument of a nested problem's step, with each slot in `homes` moved to that pointer."""
    match argument:
        case tuple():
            items = [relocated(item, homes) for item in argument]
            return argument._make(items) if hasattr(argument, "_make") else tuple(items)
        case TensorMap():
            return replace(argument, pointer=relocated(argument.pointer, homes))
        case Pointer(slot=slot) if slot in homes:
            return replace(argument, slot=homes[slot].slot, offset=homes[slot].offset + argument.offset)
    return argument


def volume(sizes: tuple[Number, ...]) -> int:
    """Return the product of the numbers' values."""
    return math.prod(size.value for size in sizes)
