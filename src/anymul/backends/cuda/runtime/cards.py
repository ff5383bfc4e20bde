"""What the cost model and the kernels need to know of a GPU."""

from __future__ import annotations

from dataclasses import dataclass, replace

from anymul.core import dtypes
from anymul.core.dtypes import DType


@dataclass(frozen=True)
class Card:
    capability: int  # 90 for sm_90
    sms: int
    shared: int  # the most bytes of shared memory for one block
    bandwidth: float  # bytes a second
    l2: int  # bytes
    clock: float  # sustained under load, in hertz
    # Multiply-adds a cycle on one SM:
    half_rate: int  # 16-bit floats on the tensor cores
    single_rate: int
    double_rate: int

    def rate(self, primitive: DType, tensor_cores: bool = True) -> float:
        """Return the multiply-adds a second of one SM."""
        if primitive.real is dtypes.float64:
            per_cycle = self.double_rate
        elif primitive.is_exact and primitive.itemsize > 1:
            per_cycle = 256 // primitive.itemsize**2 * 4
        elif tensor_cores:
            per_cycle = 2 * self.half_rate // primitive.real.itemsize
        else:
            per_cycle = self.single_rate
        return per_cycle * self.clock

    def with_double_ratio(self, ratio: int) -> Card:
        """Return the card with the float64 rate of one whose float32 is `ratio` times as fast.

        The ratio is that of the CUDA cores. Only where it is small are there fast float64 tensor cores too.
        """
        return replace(self, double_rate=max(1, self.single_rate // ratio)) if ratio > 4 else self


# One representative of each architecture, from the makers' data sheets. A real card supplies its own
# SM count, memory, cache and float64 rate.
_REPRESENTATIVES = (
    Card(80, 108, 166912, 2.0e12, 40 << 20, 1.41e9, 1024, 64, 64),
    Card(86, 82, 101376, 0.94e12, 6 << 20, 1.7e9, 256, 128, 2),
    Card(89, 128, 101376, 1.0e12, 72 << 20, 2.5e9, 256, 128, 2),
    Card(90, 132, 232448, 3.35e12, 50 << 20, 1.755e9, 2048, 128, 128),
    Card(100, 148, 232448, 8.0e12, 126 << 20, 1.8e9, 1024, 128, 64),
    Card(103, 148, 232448, 8.0e12, 126 << 20, 1.8e9, 1024, 128, 2),
    Card(110, 20, 232448, 0.27e12, 32 << 20, 1.5e9, 1024, 128, 2),
    Card(120, 170, 101376, 1.8e12, 96 << 20, 2.4e9, 256, 128, 2),
)
OLDEST = _REPRESENTATIVES[0].capability


def representative(capability: int) -> Card:
    known = [card for card in _REPRESENTATIVES if card.capability <= capability] or _REPRESENTATIVES[:1]
    return replace(known[-1], capability=capability)
