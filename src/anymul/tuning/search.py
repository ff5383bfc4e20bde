"""The tuner: compile in parallel, verify, time, and let the best challenge the default."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, NamedTuple

from anymul import api, backends
from anymul.backends.base import Device, Kernel
from anymul.compile.workers import CompileJob, Late, Worker
from anymul.core.problem import Problem
from anymul.dispatch import selection
from anymul.dispatch.selection import Candidate
from anymul.records import Record
from anymul.tuning import tasks
from anymul.tuning.strategy import SearchStrategy
from anymul.tuning.tasks import Workload

_MOST_WORKERS = 12
_FINALISTS = 3
_FINAL_LAUNCHES = 28  # what the two races need at the least


def least_gain(device: Device) -> float:
    """Return the least speed-up for which a candidate replaces the default.

    A smaller one does not survive a change of clock speed or, on a CPU, of the arrays' addresses.
    """
    return 1.03 if device.kind == "cuda" else 1.06


class Trial(NamedTuple):
    """The result of trying one candidate. It has `seconds` if it is right, and a `fault` if not."""

    candidate: Candidate
    seconds: float | None = None
    score: float | None = None
    fault: str | None = None


@dataclass
class Outcome:
    """The result of tuning one problem."""

    problem: Problem
    modelled: Candidate  # the cost model's choice
    default: Candidate  # the choice before tuning, which a record may have made
    winner: Candidate
    trials: list[Trial] = field(default_factory=list)
    before: float | None = None  # the default's seconds; None if it is faulty or there was no time to run it
    after: float | None = None  # the winner's
    interrupted: bool = False  # by Ctrl-C, which the caller should pass on once it has kept the result

    @property
    def gain(self) -> float | None:
        return self.before / self.after if self.before and self.after else None

    def add(self, trial: Trial) -> None:
        """Record a trial. The first correct candidate is the winner, until another beats it in a race."""
        self.trials.append(trial)
        if trial.seconds and not self.after:
            self.winner, self.after = trial.candidate, trial.seconds
            self.before = trial.seconds if trial.candidate is self.default else None

    def record(self) -> Record:
        def named(candidate: Candidate) -> Record:
            return {"kernel": candidate.kernel.name, "config": asdict(candidate.config)}

        record = named(self.winner) | {"tuned on": str(self.problem)}
        if self.gain:
            record["speed-up"] = round(self.gain, 2)
        skipped = [named(trial.candidate) | {"fault": trial.fault} for trial in self.trials if trial.fault]
        return record | {"skipped": skipped} if skipped else record


class Tuner(contextlib.AbstractContextManager["Tuner"]):
    """Tries kernels on a device, in child processes that last until the end of the `with` block.

    A kernel that is not one of the device's own must survive pickling.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        threads = api.get_num_threads()
        # The BLAS threads that check a result would still be spinning while it is timed.
        environment = {"ANYMUL_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": "1"}
        self._runner = Worker(environment)
        self._compilers = [Worker(environment) for _ in range(min(threads, _MOST_WORKERS))]

    def __exit__(self, *error: object) -> None:
        for worker in (self._runner, *self._compilers):
            worker.close()

    def tune(
        self,
        problem: Problem,
        budget: float,
        kernels: Sequence[Kernel[Any]] | None = None,
        report: Callable[[Trial], object] = lambda trial: None,
    ) -> Outcome:
        """Search these kernels' configs, by default the device's, for about `budget` seconds at most."""
        deadline, problem = time.monotonic() + budget, problem.plain()
        kernels = tuple(self.device.kernels if kernels is None else kernels)
        candidates = selection.candidates(problem, self.device, kernels)
        default, _, _ = selection.preferred(problem, selection.Request(self.device, kernels))
        candidates = [candidate for candidate in candidates if selection.fits(problem, candidate)]
        outcome = Outcome(problem, candidates[0], default, default)
        try:
            self._search(outcome, candidates, budget, deadline, report)
        except KeyboardInterrupt:
            outcome.interrupted = True
            budget = min(budget, 5)
            deadline = min(deadline, time.monotonic() + budget)
        try:
            with contextlib.suppress(ChildProcessError):
                self._decide(outcome, budget, deadline + 0.1 * budget)
        except KeyboardInterrupt:
            outcome.interrupted = True
        return outcome

    def trial(
        self,
        problem: Problem,
        candidate: Candidate,
        patience: float,
        timing: float = 0,
        family: str = "normal",
    ) -> Trial:
        """Verify a candidate, and if it is right time it for `timing` seconds.

        One that takes over `patience` seconds counts as hung.
        """
        workload = Workload(str(self.device), problem, family)
        try:
            deadline = time.monotonic() + patience
            trial = Trial(
                candidate,
                *_call(
                    self._runner, deadline, tasks.try_out, workload, self._job(workload, candidate), timing
                ),
            )
        except ChildProcessError as error:
            trial = Trial(candidate, fault=str(error))
        if trial.fault:
            self._runner.close()  # it may have written anywhere, or left the device unusable
        return trial

    def _job(self, workload: Workload, candidate: Candidate) -> CompileJob:
        own = any(candidate.kernel is kernel for kernel in self.device.kernels)
        return CompileJob(
            candidate.kernel.name if own else candidate.kernel, workload.problem, candidate.config
        )

    def _search(
        self,
        outcome: Outcome,
        candidates: list[Candidate],
        budget: float,
        deadline: float,
        report: Callable[[Trial], object],
    ) -> None:
        workload, strategy = Workload(str(self.device), outcome.problem), SearchStrategy(candidates)
        end, patience = deadline - min(budget / 4, 4), budget / 2 + 20 * outcome.default.estimate
        batch = [strategy.take(outcome.default)]
        while (batch or strategy) and time.monotonic() < end:
            batch += [strategy.take() for _ in range(min(len(strategy), len(self._compilers) - len(batch)))]
            errors = self._compile(workload, batch, end, budget / 3, deadline)
            for candidate, error in zip(batch, errors, strict=True):
                if outcome.trials and (isinstance(error, Late) or time.monotonic() >= end):
                    continue
                if isinstance(error, Late) or not self._prepare(workload, deadline):
                    return
                start = time.monotonic()
                if error:
                    trial = Trial(candidate, fault=f"it did not compile: {error}")
                else:
                    trial = self.trial(
                        workload.problem, candidate, min(patience, deadline - start), min(budget / 200, 0.03)
                    )
                if trial.fault and time.monotonic() >= deadline:
                    return  # it was cut short, which is no fault of its own
                outcome.add(trial)
                report(trial)
                if trial.seconds:
                    strategy.learn(candidate, trial.seconds)
                if trial.seconds and candidate is outcome.winner:
                    took = time.monotonic() - start
                    patience = max(min(budget / 4, 5), 5 * took)
                    end = min(end, deadline - _FINAL_LAUNCHES * trial.seconds - 2 * took)
            batch = []

    def _prepare(self, workload: Workload, deadline: float) -> bool:
        """Have the runner hold the operands, which it loses whenever it is restarted. False if time is up."""
        try:
            _call(self._runner, deadline, tasks.prepare, workload)
        except Late:
            return False
        except ChildProcessError as error:
            raise ValueError(f"cannot tune {workload.problem} on {self.device}: {error}") from None
        return True

    def _compile(
        self, workload: Workload, batch: list[Candidate], end: float, patience: float, deadline: float
    ) -> list[BaseException | None]:
        """Fill the cache, while the runner makes its operands. Nothing is timed meanwhile.

        The first config may take until `end`. The rest get `patience` seconds, or as long as it took.
        """
        start, device = time.monotonic(), partial(backends.find, workload.device)
        with ThreadPoolExecutor(len(batch)) as pool:
            calls = [
                pool.submit(_call, worker, end, self._job(workload, candidate).precompile, device)
                for worker, candidate in zip(self._compilers, batch, strict=False)
            ]
            try:
                self._prepare(workload, deadline)
                calls[0].exception()
                wait(calls, start + patience - time.monotonic())
                return [call.exception() if call.done() else Late() for call in calls]
            finally:
                for worker, call in zip(self._compilers, calls, strict=False):
                    if not call.done():
                        worker.close()

    def _decide(self, outcome: Outcome, budget: float, deadline: float) -> None:
        """Make the fastest candidate the winner if it beats the present one in two fresh races.

        Its first timing does not count, since the least of many noisy timings is biased low.
        """
        workload, incumbent, held = Workload(str(self.device), outcome.problem), outcome.winner, outcome.after
        timed = sorted((trial.seconds, i) for i, trial in enumerate(outcome.trials) if trial.seconds)
        rivals = [outcome.trials[i].candidate for seconds, i in timed[:_FINALISTS] if held and seconds < held]

        def race(*candidates: Candidate) -> list[float]:
            jobs = [self._job(workload, candidate) for candidate in candidates]
            return _call(self._runner, deadline, tasks.race, workload, jobs, min(budget / 12, 1))

        if not rivals:
            return
        held, *times = race(incumbent, *rivals)
        if held < least_gain(self.device) * min(times):
            return
        rival = rivals[times.index(min(times))]
        held, challenge, control = race(incumbent, rival, incumbent)
        noise = max(held, control) / min(held, control)
        if min(held, control) < max(least_gain(self.device), noise**2) * challenge:
            return
        # Fast recipes hand such data to other code, which the timed data never reached.
        family = "small" if outcome.problem.dtype.is_exact else "lognormal_4"
        trial = self.trial(outcome.problem, rival, deadline - time.monotonic(), family=family)
        if not trial.fault:
            outcome.winner, outcome.after = rival, challenge
            outcome.before = outcome.before and min(held, control)
        elif time.monotonic() < deadline:
            outcome.trials.append(trial)


def _call(worker: Worker, deadline: float, function: Callable[..., Any], *arguments: object) -> Any:
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        raise Late("there was no time left")
    return worker.call(partial(function, *arguments), seconds)
