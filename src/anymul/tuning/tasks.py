"""What the tuner asks of the child process that runs its candidates."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from anymul import backends, settings, timing
from anymul.compile.workers import CompileJob
from anymul.core.problem import Problem
from anymul.dispatch import panels
from anymul.tuning.harness import Harness


class Workload(NamedTuple):
    """The problem that candidates are tried on, with its device and its family of data."""

    device: str
    problem: Problem
    family: str = "normal"


@lru_cache(maxsize=1)
def _harness(workload: Workload) -> Harness:
    return Harness(backends.find(workload.device), workload.problem, workload.family)


def _schedule(workload: Workload, job: CompileJob) -> panels.Schedule:
    kernel = job.kernel_on(backends.find(workload.device))
    schedule = panels.schedule(job.problem, kernel, job.config, settings.scratch_limit())
    assert schedule, "a config is a candidate only if it fits"
    return schedule


def prepare(workload: Workload) -> None:
    _harness(workload)


def try_out(workload: Workload, job: CompileJob, seconds: float) -> tuple[float | None, float, str | None]:
    """Return a launch's time, score and fault. It is timed only if it is right and `seconds` is not 0."""
    harness, schedule = _harness(workload), _schedule(workload, job)
    score, fault = harness.check(schedule)
    if fault or not seconds:
        return None, score, fault
    return timing.race({"": harness.stopwatch(schedule)}, seconds)[""], score, None


def race(workload: Workload, jobs: Sequence[CompileJob], seconds: float) -> list[float]:
    stopwatches = {
        str(i): _harness(workload).stopwatch(_schedule(workload, job)) for i, job in enumerate(jobs)
    }
    for stopwatch in stopwatches.values():
        stopwatch(0, 1)  # a first launch may load code
    return list(timing.race(stopwatches, seconds).values())
