"""What the cost models know about this machine. None of it changes with the thread count or the load."""

from __future__ import annotations

import os
from pathlib import Path

from anymul.settings import parse_size

CORES = min(os.cpu_count() or 1, 32)  # of more than these, a process seldom has them all
CLOCK = 3.5e9  # the models count cycles of one core
_HANDOVER_CYCLES = 4000
L1_BYTES = 32 << 10
L3_BYTES = 32 << 20
# For one core, by where the working set fits.
L2_BYTES_PER_CYCLE, _L3_BYTES_PER_CYCLE, MEMORY_BYTES_PER_CYCLE = 48, 20, 11.0
_UNHIDDEN_SHARE = 0.2  # of the shorter of arithmetic and memory traffic
_SIZE_CLASSES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 12, 12, 12)  # each size's, up to the powers of two


def _l2_bytes() -> int:
    try:
        return parse_size(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip() + "iB")
    except (OSError, ValueError):
        return 1 << 20


L2_BYTES = _l2_bytes()


def parallel_seconds(cycles: float, parallelism: int = CORES) -> float:
    """Return the time for work that up to `parallelism` cores can share."""
    return min(cycles, cycles / min(parallelism, CORES) + _HANDOVER_CYCLES) / CLOCK


def overlapped(computing: float, moving: float) -> float:
    """Return the cycles for arithmetic and memory traffic that mostly hide each other."""
    return max(computing, moving) + _UNHIDDEN_SHARE * min(computing, moving)


def memory_cycles(moved: float, footprint: float) -> float:
    """Return the cycles to move bytes that belong to a working set of `footprint` bytes."""
    if footprint <= L2_BYTES:
        return moved / L2_BYTES_PER_CYCLE
    return moved / (_L3_BYTES_PER_CYCLE if footprint <= L3_BYTES else MEMORY_BYTES_PER_CYCLE)


def size_class(size: int) -> int:
    """Return the largest size that gets the same choice. The code handles any edge, so classes are wide."""
    return _SIZE_CLASSES[size - 1] if size <= 12 else 1 << (size - 1).bit_length()


def least_of_class(size: int) -> int:
    """Return a size that no member of this size's class is below."""
    return size_class(size) // 2 + 1
