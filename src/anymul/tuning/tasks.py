"""What the tuner asks of its workers. These functions run in the child processes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from anymul import backends, panels, settings, timing
from anymul.backends.base import Kernel
from anymul.problem import Problem
from anymul.tuning.workbench import Workbench


class Job(NamedTuple):
    device: str
    problem: Problem
    family: str = "normal"


# One of the device's own kernels travels by its name, and any other whole; then the config.
Entry = tuple[str | Kernel[Any], Any]


@lru_cache(maxsize=1)
def _workbench(job: Job) -> Workbench:
    return Workbench(backends.find(job.device), job.problem, job.family)


def _kernel(job: Job, kernel: str | Kernel[Any]) -> Kernel[Any]:
    return backends.find(job.device).kernel(kernel) if isinstance(kernel, str) else kernel


def _schedule(job: Job, entry: Entry) -> panels.Schedule:
    schedule = panels.schedule(job.problem, _kernel(job, entry[0]), entry[1], settings.scratch_limit())
    assert schedule, "a config is offered only if it fits"
    return schedule


def precompile(job: Job, entry: Entry) -> None:
    _kernel(job, entry[0]).precompile(job.problem, entry[1])


def prepare(job: Job) -> None:
    _workbench(job)


def try_out(job: Job, entry: Entry, seconds: float) -> tuple[float | None, float, str | None]:
    """A launch's time, score and fault. It is timed only if it is right and `seconds` is not 0."""
    workbench, schedule = _workbench(job), _schedule(job, entry)
    score, fault = workbench.check(schedule)
    if fault or not seconds:
        return None, score, fault
    return timing.race({"": workbench.stopwatch(schedule)}, seconds)[""], score, None


def race(job: Job, entries: Sequence[Entry], seconds: float) -> list[float]:
    stopwatches = [_workbench(job).stopwatch(_schedule(job, entry)) for entry in entries]
    for stopwatch in stopwatches:
        stopwatch(0, 1)  # a first launch may load code
    return list(timing.race({str(i): stopwatch for i, stopwatch in enumerate(stopwatches)}, seconds).values())
