"""What the scoreboard needs from a device: operands, peers and a stopwatch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from anymul import accuracy
from anymul.backends.base import Device
from anymul.bench.cases import Case
from anymul.bench.rigs import pytorch
from anymul.timing import Call, Stopwatch

Pair = tuple[Any, Any]
Operands = tuple[Any, ...]  # a pair, and the addend of a case that fuses


class Peer(NamedTuple):
    """Another library's way to the same product.

    `prepare(case, *operands)` converts the operands, untimed, and returns the call to time. It, or the call,
    raises if the library is missing or cannot do the case.
    """

    prepare: Callable[..., Call]
    fuses: bool = False  # it does the work of `gemm` and `linear` too
    usual: bool = True  # it runs without being asked for
    compiles: bool = True  # its first call may be slower than the rest


class Rig(ABC):
    """The part of the scoreboard that differs between kinds of device."""

    peers: Mapping[str, Peer]
    libraries: Mapping[str, Callable[[Any], Any]] = {}  # each turns an operand into one library's array
    budget: float  # seconds of timing for a case, by default
    careful_budget: float

    def __init__(self, device: Device) -> None:
        self.device = device

    @property
    def copy_bandwidth(self) -> float:
        """Bytes a second that a plain copy reads and writes."""
        return self.device.bandwidth

    @abstractmethod
    def notes(self) -> dict[str, str]:
        """What a reader needs to know of the peers: their versions and settings."""

    def operands(self, case: Case, seed: int) -> Operands:
        """Fresh data, as the peers and the check take it."""
        if not case.fuses:
            return self.pair(case, seed)
        rows = case.m if case.call == "gemm" else 1
        addend, _ = self.pair(Case(rows, 1, case.n, case.batch, case.dtype), seed + 1)
        return *self.pair(case, seed), addend if case.call == "gemm" else addend[0]

    def pair(self, case: Case, seed: int) -> Pair:
        a, b = accuracy.operands(case.data, case.dtype, case.m, case.n, case.k, case.stack, seed)
        return laid_out(case, a, b, np.ascontiguousarray)

    def rotation(self, case: Case, *operands: Any) -> Sequence[Operands]:
        """The copies of the operands that a timed pass goes through."""
        return [operands]

    def place(self, case: Case, array: Any) -> Any:
        """An operand as anymul is to be given it."""
        return self.libraries[case.arrays](array) if case.arrays else array

    def options(self, case: Case) -> dict[str, Any]:
        return case.options

    def readable(self, array: Any) -> Any:
        """An operand or a result, as something that gives a NumPy array when indexed."""
        return pytorch.Readable(array) if pytorch.is_tensor(array) else np.asarray(array)

    def native(self, case: Case, a: Any, b: Any) -> Call | None:
        """The product against whose error the contract is set, where that is not NumPy's."""
        return None

    @abstractmethod
    def stopwatch(self, case: Case, name: str, calls: Sequence[Call]) -> Stopwatch:
        """Times passes over `calls`, which the contender `name` has for the rotation."""

    @abstractmethod
    def pause(self) -> None:
        """Let the last contender's work die away."""

    def lost(self) -> bool:
        """Whether a failure has left the device unusable for this process."""
        return False


def laid_out(case: Case, a: Any, b: Any, contiguous: Callable[[Any], Any]) -> Pair:
    """Row-major operands, moved to the case's layout."""
    a, b = (
        contiguous(x.mT).mT if letter == "t" else x for x, letter in zip((a, b), case.layout, strict=True)
    )
    return a, a.mT if case.gram else b
