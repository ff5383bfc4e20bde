"""Takes kernels through compiling, verifying, tuning and the race. They run only in child processes."""

from __future__ import annotations

import contextlib
import copy
import os
import random
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from anymul import backends
from anymul.backends.base import Device, Unavailable
from anymul.bench import cases
from anymul.compile import workers
from anymul.core import dtypes
from anymul.dispatch.selection import Candidate
from anymul.lab.declaration import Variant
from anymul.lab.diagnosis import diagnose
from anymul.lab.kernel import Shape, UserKernel, ladder, load
from anymul.lab.measuring import measure
from anymul.lab.report import Entry, Report
from anymul.tuning.search import Trial, Tuner

Source = str | os.PathLike[str] | UserKernel

# M, N and K differ, so that no mix-up of them passes. Odd sizes test the edges, and the whole tiles
# the fast paths, which are all that a kernel that requires multiples can be tested on.
AWKWARD: Sequence[Shape] = (
    (259, 135, 67),
    (256, 512, 256),
    (9, 7, 17),
    (1, 1, 1),
    (3, 521, 301),
    (144, 80, 48),
)
_PATIENT_FAULTS = 3  # with so many variants wrong and none right, the rest are not tried
_TRIAL_SECONDS = 0.02


def run(
    *kernels: Source,
    shapes: Iterable[int | str] = (),
    device: str | None = None,
    budget: float = 5.0,
    timeout: float = 30.0,
    progress: Callable[[str], object] = lambda step: None,
) -> Report:
    """Verify, tune and race these kernels, or with none, the built-in ladder.

    A shape is a size or "MxNxK". Tuning takes up to `budget` seconds for each kernel and shape, and a
    variant that gives no answer within `timeout` seconds counts as hung.
    """
    if not (budget >= 0 and timeout > 0):
        raise ValueError(f"budget and timeout must be positive seconds, not {budget} and {timeout}")
    sizes = list(dict.fromkeys(map(_shape, shapes)))
    loaded = _loaded(kernels)
    processor = _device(device, loaded)
    entries = _entries(loaded or ladder(processor.kind), processor.kind, str(processor))
    sizes = sizes or _default_shapes(processor)
    progress("compiling")
    _compile(partial(backends.find, str(processor)), entries, [*AWKWARD, *sizes])
    prober = workers.Worker({"ANYMUL_LIBRARY": "0", "OPENBLAS_NUM_THREADS": "1"})
    with Tuner(processor) as tuner, contextlib.closing(prober):
        session = _Session(tuner, prober, budget, timeout)
        for entry in entries:
            progress(f"verifying {entry.kernel.name}")
            session.verify(entry)
        for shape in sizes:
            for entry in entries:
                progress(f"timing {entry.kernel.name} at {_words(shape)}")
                session.time(entry, shape)
    return Report(processor, entries)


def compile_for(architecture: str, *kernels: Source) -> Report:
    """Only compile each variant of CUDA kernels, for an architecture such as "sm_90". It needs no GPU."""
    target = backends.target(architecture)
    entries = _entries(_loaded(kernels) or ladder(target.kind), target.kind, architecture)
    _compile(partial(backends.target, architecture), entries, AWKWARD[:2])
    return Report(target, entries, only_compiled=True)


def _loaded(kernels: Iterable[Source]) -> list[UserKernel]:
    return [copy.copy(kernel) if isinstance(kernel, UserKernel) else load(kernel) for kernel in kernels]


def _device(name: str | None, kernels: Sequence[UserKernel]) -> Device:
    if name or kernels:
        return backends.find(name or kernels[0].kind)
    try:
        return backends.find("cuda")
    except Unavailable:
        return backends.find("opencl")


def _entries(kernels: Sequence[UserKernel], kind: str, where: str) -> list[Entry]:
    for kernel in kernels:
        if kernel.kind != kind:
            raise ValueError(f"{kernel.path.name} runs on {kernel.kind}, not on {where}")
        kernel.where = where
        if not kernel.declaration.variants():
            raise ValueError(f"{kernel.path.name}: no variant meets its requirements")
    return [Entry(kernel, kernel.declaration.variants()) for kernel in kernels]


def _shape(text: int | str) -> Shape:
    case = cases.from_shape(str(text))
    if case.stack or max(case.m, case.n, case.k) >= 2**31:
        raise ValueError(f"the lab takes single matrices with sizes below 2^31, not {text}")
    return case.m, case.n, case.k


def _default_shapes(device: Device) -> list[Shape]:
    """Up to what a naive kernel, at a hundredth of the peak, does in a fraction of a second."""
    fast = device.peak(dtypes.float32) > 2e12
    return [(size,) * 3 for size in ((256, 512, 1024, 2048, 4096) if fast else (64, 128, 256, 512))]


def _words(shape: Shape) -> str:
    return "({0},{2}) @ ({2},{1})".format(*shape)


def _compile(device: Callable[[], Device], entries: Sequence[Entry], shapes: Sequence[Shape]) -> None:
    jobs = {}
    for entry in entries:
        for shape in shapes:
            problem = entry.kernel.problem(*shape)
            for variant in entry.variants:
                if entry.kernel.takes(problem, variant):
                    key = entry.kernel, entry.kernel.specialisation(problem, variant)
                    jobs[key] = workers.Job(entry.kernel, problem, variant)
    by_kernel = {id(entry.kernel): entry for entry in entries}
    for job, error in workers.precompile(device, list(jobs.values())):
        if error:
            by_kernel[id(job.kernel)].faults[job.config] = f"it did not compile: {error}"


@dataclass
class _Session:
    tuner: Tuner
    prober: workers.Worker
    budget: float
    timeout: float

    def verify(self, entry: Entry) -> None:
        wrong = 0
        for variant in entry.variants:
            if variant in entry.faults:
                continue
            if wrong >= _PATIENT_FAULTS and not entry.verified:
                return
            shapes = [shape for shape in AWKWARD if entry.kernel.takes(entry.kernel.problem(*shape), variant)]
            if all(not self._trial(entry, variant, shape, 0).fault for shape in shapes):
                entry.verified[variant] = len(shapes)
            else:
                wrong += _PATIENT_FAULTS if "it hung" in entry.faults[variant] else 1  # each costs a timeout

    def time(self, entry: Entry, shape: Shape) -> None:
        """A variant that goes wrong here is out for good, with the figures that it has won before."""
        kernel, deadline = entry.kernel, time.monotonic() + self.budget
        variants = [v for v in entry.verified if kernel.takes(kernel.problem(*shape), v)]
        if entry.verified and not variants:
            entry.notes.append(f"{_words(shape)} does not meet its requirements")
        # A budget may not cover them all. The last winner goes first, and the rest in no order.
        random.Random(0).shuffle(variants)
        variants.sort(key=lambda v: all(v != last.variant for last in entry.measurements[-1:]))
        timed: list[Trial] = []
        for tried, variant in enumerate(variants):
            if timed and time.monotonic() > deadline:
                entry.notes.append(
                    f"at {_words(shape)} the budget covered {tried} of {len(variants)} variants"
                )
                break
            if (trial := self._trial(entry, variant, shape, _TRIAL_SECONDS)).seconds:
                timed.append(trial)
        if timed:
            best = min(timed, key=lambda trial: trial.seconds or 0)
            try:
                entry.measurements.append(
                    self.prober.call(
                        partial(measure, kernel, shape, best.candidate.config, best.score or 0),
                        10 * self.timeout,  # the rivals load and compile too
                    )
                )
            except ChildProcessError as error:
                self.prober.close()
                entry.reject(best.candidate.config, f"in the race at {_words(shape)}: {error}")

    def _trial(self, entry: Entry, variant: Variant, shape: Shape, seconds: float) -> Trial:
        kernel, problem = entry.kernel, entry.kernel.problem(*shape)
        trial = self.tuner.trial(problem, Candidate(0, kernel, variant), self.timeout, seconds)
        if fault := trial.fault:
            is_wrong = fault.startswith("score")
            if (is_wrong or "never written" in fault) and (where := self._diagnosis(kernel, shape, variant)):
                fault = f"{where} ({fault})" if is_wrong else where
            entry.reject(variant, f"at {_words(shape)}: {fault}")
        return trial

    def _diagnosis(self, kernel: UserKernel, shape: Shape, variant: Variant) -> str | None:
        try:
            return self.prober.call(partial(diagnose, kernel, shape, variant), self.timeout)
        except ChildProcessError as error:
            return str(error)
        finally:
            self.prober.close()  # the kernel may have written anywhere
