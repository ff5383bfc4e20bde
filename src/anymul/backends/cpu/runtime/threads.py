"""How many threads a product may use, and the memory of the pool that they form."""

from __future__ import annotations

import contextlib
import ctypes
import math
import operator
import os
import threading
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

from anymul.backends.cpu.runtime import cpython
from anymul.backends.cpu.runtime.scheduler import MAX_THREADS, RECORD_WORDS, THREAD_BYTES, Pool, Thread

_HUGE_PAGE = 2 << 20
_FIRST_PROCESS = os.getpid()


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
_pool[Pool.MAIN_THREAD] = threading.main_thread().ident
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
                thread[Thread.WORKSPACE] = _immortal(THREAD_BYTES, _HUGE_PAGE).ctypes.data
        _pool[Pool.LIMIT] = _limit = operator.index(n)


def get_num_threads() -> int:
    """Return the most threads that a CPU product uses."""
    if not _limit:
        default = default_threads()
        with _lock:
            set_num_threads(_limit or default)  # another thread may have set a number meanwhile
    return _limit


def most_threads() -> int:
    """Return the most threads that a launch is likely to find, even after a later `set_num_threads`."""
    default = default_threads()
    return _limit if _limit > default else default


def share_openmp(library: str) -> None:
    """Let launches run on the OpenMP team of a library that is loaded, if it has one. The first one counts.

    Its threads spin between its own operations, on the cores that the pool's workers would need.
    """
    with contextlib.suppress(OSError, AttributeError), _lock:
        if not _pool[Pool.OPENMP_RANK] and os.getpid() == _FIRST_PROCESS:
            runtime = ctypes.CDLL(library)  # whose search takes in what it links to
            functions = runtime.omp_get_thread_num, runtime.GOMP_parallel
            addresses = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
            _pool[[Pool.OPENMP_RANK, Pool.OPENMP_PARALLEL]] = addresses


def pool_address() -> int:
    get_num_threads()
    return _POOL_ADDRESS


def _forget_workers() -> None:
    """Empty the pool in a forked child, which has none of its parent's threads. New ones start on demand."""
    global _lock
    _lock = threading.RLock()
    # GNU's OpenMP would wait for the parent's team.
    _pool[[Pool.BUSY, Pool.WORKERS, Pool.OPENMP_PARALLEL]] = 0
    _pool[Pool.MAIN_THREAD] = threading.get_ident()
    _threads[:, [Thread.OFFERED, Thread.FINISHED]] = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
