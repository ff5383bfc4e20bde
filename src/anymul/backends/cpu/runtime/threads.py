"""How many threads a product may use, and the memory of the pool that they form."""

from __future__ import annotations

import contextlib
import math
import operator
import os
import threading
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

from anymul.backends.cpu.runtime import cpython
from anymul.backends.cpu.runtime.scheduler import RECORD_WORDS, WORKSPACE_BYTES, Pool, Thread

MAX_THREADS = 512
_HUGE_PAGE = 2 << 20


def _cpu_quotas(root: Path, membership: Path) -> Iterator[float]:
    """Yield the cores that each control group around this process allows it, in cgroups v1 or v2."""
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                with contextlib.suppress(OSError, ValueError):  # no such group, or "max"
                    text = " ".join((root / controllers / folder / name).read_text() for name in names)
                    quota, period = map(int, text.split())
                    if quota > 0:
                        yield quota / period


def usable_cores(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, MAX_THREADS, *map(math.ceil, _cpu_quotas(root, membership))])


@cache
def default_threads() -> int:
    if text := os.environ.get("ANYMUL_NUM_THREADS"):
        if not text.strip().isdecimal() or int(text) < 1:
            raise ValueError(f"ANYMUL_NUM_THREADS must be a positive integer, not {text!r}")
        return min(int(text), usable_cores())
    # This one belongs to other libraries too, so a value that means nothing here is no error.
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(int(outermost) if outermost.isdecimal() and int(outermost) else MAX_THREADS, usable_cores())


def _immortal(nbytes: int, alignment: int) -> np.ndarray:
    """Return zeroed words that outlive the interpreter, as the workers do. NumPy asks for huge pages."""
    memory = cpython.immortal(np.zeros(nbytes + alignment, np.uint8))
    return memory[-memory.ctypes.data % alignment :][:nbytes].view(np.int64)


_records = _immortal(8 * RECORD_WORDS * (1 + MAX_THREADS), 8 * RECORD_WORDS).reshape(-1, RECORD_WORDS)
_pool, _threads = _records[0], _records[1:]
_POOL_ADDRESS = _pool.ctypes.data
_limit = 0  # a copy of the pool's, which is quicker to read; 0 until it is first needed
_lock = threading.RLock()


def set_num_threads(n: int) -> None:
    """Let CPU products use up to `n` threads. No result depends on the number."""
    global _limit
    if not 1 <= operator.index(n) <= MAX_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {MAX_THREADS}, not {n}")
    with _lock:
        for thread in _threads[:n]:
            if not thread[Thread.WORKSPACE]:
                thread[Thread.WORKSPACE] = _immortal(WORKSPACE_BYTES, _HUGE_PAGE).ctypes.data
        _pool[Pool.LIMIT] = _limit = operator.index(n)


def get_num_threads() -> int:
    """Return the most threads that a CPU product uses."""
    if not _limit:
        default = default_threads()
        with _lock:
            set_num_threads(_limit or default)  # another thread may have set a number meanwhile
    return _limit


def pool_address() -> int:
    get_num_threads()
    return _POOL_ADDRESS


def _forget_workers() -> None:
    """Empty the pool in a forked child, which has none of its parent's threads. New ones start on demand."""
    global _lock
    _lock = threading.RLock()
    _pool[[Pool.BUSY, Pool.WORKERS]] = 0
    _threads[:, [Thread.OFFERED, Thread.FINISHED]] = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
