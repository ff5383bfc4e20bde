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
MEMORY_BYTES_PER_CYCLE = 11.0  # for one core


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
    return max(computing, moving) + 0.2 * min(computing, moving)


def memory_cycles(moved: float, footprint: float) -> float:
    """Return the cycles to move bytes that belong to a working set of `footprint` bytes."""
    return moved / (48 if footprint <= L2_BYTES else 20 if footprint <= L3_BYTES else MEMORY_BYTES_PER_CYCLE)
