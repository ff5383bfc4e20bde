"""What the tuner asks of the child process that runs its candidates."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from anymul import backends, settings, timing
from anymul.compile.workers import Job
from anymul.core.problem import Problem
from anymul.dispatch import panels
from anymul.tuning.workbench import Workbench


class Setup(NamedTuple):
    device: str
    problem: Problem
    family: str = "normal"


@lru_cache(maxsize=1)
def _workbench(setup: Setup) -> Workbench:
    return Workbench(backends.find(setup.device), setup.problem, setup.family)


def _schedule(setup: Setup, job: Job) -> panels.Schedule:
    kernel = job.kernel_on(backends.find(setup.device))
    schedule = panels.schedule(job.problem, kernel, job.config, settings.scratch_limit())
    assert schedule, "a config is offered only if it fits"
    return schedule


def prepare(setup: Setup) -> None:
    _workbench(setup)


def try_out(setup: Setup, job: Job, seconds: float) -> tuple[float | None, float, str | None]:
    """A launch's time, score and fault. It is timed only if it is right and `seconds` is not 0."""
    workbench, schedule = _workbench(setup), _schedule(setup, job)
    score, fault = workbench.check(schedule)
    if fault or not seconds:
        return None, score, fault
    return timing.race({"": workbench.stopwatch(schedule)}, seconds)[""], score, None


def race(setup: Setup, jobs: Sequence[Job], seconds: float) -> list[float]:
    stopwatches = {str(i): _workbench(setup).stopwatch(_schedule(setup, job)) for i, job in enumerate(jobs)}
    for stopwatch in stopwatches.values():
        stopwatch(0, 1)  # a first launch may load code
    return list(timing.race(stopwatches, seconds).values())
