"""A fair race between several ways of doing the same work."""

from __future__ import annotations

import contextlib
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

Call = Callable[[], object]
# stopwatch(untimed, timed) does the work that many times over, and gives the seconds of one timed pass.
Stopwatch = Callable[[int, int], float]

SETTLED_SECONDS = 0.02  # work this long outlasts whatever state its neighbour left the device in
MOST_ROUNDS = 8
TOO_BUSY = 0.1  # a share of the time lost to other processes, beyond which ratios are mostly noise


def wall_clock(call: Call, wait: Call = lambda: None) -> Stopwatch:
    """Return a stopwatch on the host's clock. `wait` returns once the device has done its work."""

    def stopwatch(untimed: int, timed: int) -> float:
        for _ in range(untimed):
            call()
        wait()
        start = time.perf_counter()
        for _ in range(timed):
            call()
        wait()
        return (time.perf_counter() - start) / timed

    return stopwatch


def wait_for_idle_threads(patience: float = 0.5) -> None:
    """Sleep until this process's other threads are idle, or for `patience` seconds.

    BLAS and OpenMP threads spin for a while after a product, on the cores that the next one needs.
    """
    nap, deadline = 0.005, time.perf_counter() + patience
    while time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < nap / 5:
            return


def contention() -> Callable[[], float]:
    """Return a function that gives the share of the time from now that this thread loses to other processes.

    That is its wait for a core, up to the CPU time that they used: a wait for this process's own threads
    is a contender's cost. Only Linux counts these times, so elsewhere the share is 0.
    """
    start, before = time.perf_counter(), _waited_and_used()

    def share() -> float:
        lost = min(now - then for now, then in zip(_waited_and_used(), before, strict=True))
        return max(lost, 0) / (time.perf_counter() - start)

    return share


def _waited_and_used() -> tuple[float, float]:
    """Return the seconds that this thread has waited for a core, and the CPU seconds of other processes."""
    with contextlib.suppress(OSError):
        waited = int(Path("/proc/thread-self/schedstat").read_bytes().split()[1]) / 1e9
        ticks = sum(map(int, Path("/proc/stat").read_bytes().split()[1:4]))  # user, nice and system
        return waited, ticks / os.sysconf("SC_CLK_TCK") - time.process_time()
    return 0, 0


def race(stopwatches: Mapping[str, Stopwatch], budget: float, pause: Call = lambda: None) -> dict[str, float]:
    """Return each contender's median seconds, found in about `budget` seconds or else in a single round.

    A power-limited device runs slower after a hot neighbour. So each contender gets blocks of its own,
    settles at the start of each, and a round runs them in the order A B B A.
    """
    first = {}
    for name, stopwatch in stopwatches.items():
        pause()
        first[name] = stopwatch(0, 1)
    untimed = {name: int(seconds < SETTLED_SECONDS) for name, seconds in first.items()}
    settled_round = 2 * sum(max(seconds, SETTLED_SECONDS) for seconds in first.values())
    rounds = max(1, min(MOST_ROUNDS, int(budget / settled_round)))
    block = budget / (2 * rounds * len(first))

    samples: dict[str, list[float]] = {name: [] for name in first}
    order: Sequence[str] = [*first, *reversed(first)] * rounds
    for previous, name in zip([order[len(first)], *order], order, strict=False):
        if name != previous:
            pause()
        passes = max(1, int(block / min([first[name], *samples[name]])))
        settling = max(untimed[name], passes // 3)
        samples[name].append(stopwatches[name](settling, max(1, passes - settling)))
    return {name: statistics.median(seconds) for name, seconds in samples.items()}
