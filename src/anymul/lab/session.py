"""Compiles, verifies, sanitizes, tunes and times users' kernels. They run only in child processes."""

from __future__ import annotations

import contextlib
import copy
import math
import os
import random
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from anymul import backends
from anymul.backends.base import Device, Unavailable
from anymul.bench import cases
from anymul.compile import workers
from anymul.core import dtypes
from anymul.dispatch.selection import Candidate
from anymul.lab.declaration import KernelVariant
from anymul.lab.diagnosis import diagnose
from anymul.lab.kernel import MNK, CompileError, UserKernel, ladder, load
from anymul.lab.measuring import measure
from anymul.lab.report import KernelReport, Report
from anymul.lab.sanitizers import Sanitizer, sanitizers_for
from anymul.tuning.search import Trial, Tuner

Source = str | os.PathLike[str] | UserKernel

# M, N and K differ, so that no mix-up of them passes. Odd sizes test the edges, and the whole tiles
# the fast paths, which are all that a kernel that requires multiples can be tested on.
EDGE_SHAPES: Sequence[MNK] = (
    (259, 135, 67),
    (256, 512, 256),
    (9, 7, 17),
    (1, 1, 1),
    (3, 521, 301),
    (144, 80, 48),
)
# Under a sanitizer, which is slow: one element, several tiles, and a long K for a few elements.
_SMALL_SHAPES: Sequence[MNK] = ((1, 1, 1), (19, 21, 35), (2, 3, 131))
_SMALL_WHOLE_TILES: MNK = (64, 64, 64)  # for a kernel that takes none of those
_SUSPECT_THREADS = 4  # for each element of the result
_MOST_FAULTS = 3  # with so many variants wrong and none right, the rest are not tried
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
    _compile(partial(backends.find, str(processor)), entries, [*EDGE_SHAPES, *sizes])
    worker = workers.Worker({"ANYMUL_LIBRARY": "0", "OPENBLAS_NUM_THREADS": "1"})
    with Tuner(processor) as tuner, contextlib.closing(worker):
        session = _Session(tuner, worker, budget, timeout)
        for result in entries:
            progress(f"verifying {result.kernel.name}")
            _note_grid_in_threads(result)
            session.verify(result)
            progress(f"sanitizing {result.kernel.name}")
            session.sanitize(result, sizes)
        for shape in sizes:
            for result in entries:
                progress(f"timing {result.kernel.name} at {_product(shape)}")
                session.time(result, shape)
    return Report(processor, entries)


def compile_for(architecture: str, *kernels: Source) -> Report:
    """Only compile each variant of CUDA kernels, for an architecture such as "sm_90". It needs no GPU."""
    target = backends.target(architecture)
    entries = _entries(_loaded(kernels) or ladder(target.kind), target.kind, architecture)
    _compile(partial(backends.target, architecture), entries, EDGE_SHAPES[:2])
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


def _entries(kernels: Sequence[UserKernel], kind: str, where: str) -> list[KernelReport]:
    for kernel in kernels:
        if kernel.kind != kind:
            raise ValueError(f"{kernel.path.name} runs on {kernel.kind}, not on {where}")
        kernel.where = where
        if not kernel.declaration.variants():
            raise ValueError(f"{kernel.path.name}: no variant meets its requirements")
    return [KernelReport(kernel, kernel.declaration.variants()) for kernel in kernels]


def _shape(text: int | str) -> MNK:
    case = cases.from_shape(str(text))
    if case.stack or max(case.m, case.n, case.k) >= 2**31:
        raise ValueError(f"the lab takes single matrices with sizes below 2^31, not {text}")
    return case.m, case.n, case.k


def _default_shapes(device: Device) -> list[MNK]:
    """Return squares that a naive kernel, at a hundredth of the peak, multiplies within a second."""
    fast = device.peak(dtypes.float32) > 2e12
    return [(size,) * 3 for size in ((256, 512, 1024, 2048, 4096) if fast else (64, 128, 256, 512))]


def _product(shape: MNK) -> str:
    return "({0},{2}) @ ({2},{1})".format(*shape)


def _compile(device: Callable[[], Device], entries: Sequence[KernelReport], shapes: Sequence[MNK]) -> None:
    jobs = {}
    for result in entries:
        for shape in shapes:
            problem = result.kernel.problem(*shape)
            for variant in result.variants:
                if result.kernel.takes(problem, variant):
                    key = result.kernel, result.kernel.specialisation(problem, variant)
                    jobs[key] = workers.CompileJob(result.kernel, problem, variant)
    by_kernel = {id(result.kernel): result for result in entries}
    for job, error in workers.precompile(device, list(jobs.values())):
        if error:
            kind, _, cause = error.partition(": ")
            stage = "it did not compile" if kind == CompileError.__name__ else "it could not be built"
            by_kernel[id(job.kernel)].faults[job.config] = f"{stage}: {cause or error}"


def _note_grid_in_threads(result: KernelReport) -> None:
    """Add a note if the grid is so large that it seems to count threads, as OpenCL's global size does."""
    kernel, variant = result.kernel, result.variants[-1]
    problem = kernel.problem(*EDGE_SHAPES[1])
    if "block" in kernel.needs and kernel.takes(problem, variant):
        with contextlib.suppress(ValueError):  # a bad formula is reported when the variant runs
            grid, block = (
                kernel.declaration.extent(x, kernel.values(problem, variant)) for x in kernel.needs
            )
            each = math.prod(grid[:2] + block[:2]) // (problem.m * problem.n)  # z may split K
            if each >= _SUSPECT_THREADS:
                result.notes.append(
                    f"it starts {each} threads for each element of c. `grid` counts blocks (work-groups): "
                    "if yours counts threads, divide it by `block` with cdiv"
                )


def _sanitizer_shapes(kernel: UserKernel, variant: KernelVariant, timed: Sequence[MNK]) -> list[MNK]:
    """Return the shapes on which a variant runs under a sanitizer."""

    def taken(shapes: Sequence[MNK]) -> list[MNK]:
        return [shape for shape in shapes if kernel.takes(kernel.problem(*shape), variant)]

    small = taken(_SMALL_SHAPES) or taken([_SMALL_WHOLE_TILES])
    return small + (taken(EDGE_SHAPES)[:2] or sorted(taken(timed), key=math.prod)[:1])


@dataclass
class _Session:
    tuner: Tuner
    worker: workers.Worker
    budget: float
    timeout: float

    def verify(self, result: KernelReport) -> None:
        """Check each variant's values on the edge shapes."""
        wrong = 0
        for variant in result.variants:
            if variant in result.faults:
                continue
            if wrong >= _MOST_FAULTS and not result.verified:
                return
            shapes = [
                shape for shape in EDGE_SHAPES if result.kernel.takes(result.kernel.problem(*shape), variant)
            ]
            if all(not self._trial(result, variant, shape, 0).fault for shape in shapes):
                result.verified[variant] = len(shapes)
            else:
                wrong += _MOST_FAULTS if "it hung" in result.faults[variant] else 1  # each costs a timeout

    def sanitize(self, result: KernelReport, timed: Sequence[MNK]) -> None:
        """Reject the verified variants in which a sanitizer finds a fault, and say what was not checked."""
        kernel = result.kernel
        shapes = {variant: _sanitizer_shapes(kernel, variant, timed) for variant in result.variants}
        # A sanitizer may also know why a variant gave wrong values. One is enough to ask about.
        wrong = [v for v, fault in result.faults.items() if fault.startswith("at ") and "hung" not in fault][
            :1
        ]
        for sanitizer in sanitizers_for(kernel):
            if refusal := sanitizer.refusal(kernel):
                result.unchecked += [f"for {sanitizer.subject}: {refusal}"] * bool(result.verified)
                continue
            if wrong and (cause := sanitizer.run(kernel, {v: shapes[v] for v in wrong}, self.timeout).fault):
                result.faults[wrong.pop()] += f"\n{cause}"
            gaps = self._bisect(result, sanitizer, {v: shapes[v] for v in result.verified if shapes[v]})
            for why, variants in cases.by_group((why, v) for v, why in gaps.items()).items():
                some = f" in {len(variants)} of the variants" * (len(variants) < len(result.verified))
                result.unchecked.append(f"for {sanitizer.subject}{some}: {why}")
            if not gaps and any(map(shapes.get, result.verified)):
                result.sanitized.append(sanitizer.subject)
        if kernel.kind == "cuda" and result.sanitized:
            result.unchecked.append("for races in global memory, which compute-sanitizer does not look for")

    def _bisect(
        self, result: KernelReport, sanitizer: Sanitizer, shapes: dict[KernelVariant, list[MNK]]
    ) -> dict[KernelVariant, str]:
        """Reject each faulty variant, and return why any were not checked.

        A sanitizer is slow to start and its log names no variant, so all run together until one is faulty.
        """
        gaps: dict[KernelVariant, str] = {}
        tally = Counter[str]()

        def has_fault(group: list[KernelVariant]) -> bool:
            if tally["wrong"] >= _MOST_FAULTS and not tally["right"]:
                for variant in group:
                    del result.verified[variant]
                return True
            fault, unchecked = sanitizer.run(result.kernel, {v: shapes[v] for v in group}, self.timeout)
            if not fault:
                gaps.update(unchecked)
                tally["right"] += len(group)
                return False
            half = len(group) // 2
            # A fault that neither half shows again is held against all of them.
            if not (half and has_fault(group[:half]) | has_fault(group[half:])):
                tally["wrong"] += len(group)
                for variant in group:
                    result.reject(variant, fault)
            return True

        if shapes:
            has_fault(list(shapes))
        return gaps

    def time(self, result: KernelReport, shape: MNK) -> None:
        """Tune on one shape, and race the winner. A variant that goes wrong loses its earlier figures."""
        kernel, deadline = result.kernel, time.monotonic() + self.budget
        variants = [v for v in result.verified if kernel.takes(kernel.problem(*shape), v)]
        if result.verified and not variants:
            result.notes.append(f"{_product(shape)} does not meet its requirements")
        # A budget may not cover them all. The last winner goes first, and the rest in no order.
        random.Random(0).shuffle(variants)
        variants.sort(key=lambda v: all(v != last.variant for last in result.measurements[-1:]))
        timed: list[Trial] = []
        for tried, variant in enumerate(variants):
            if timed and time.monotonic() > deadline:
                result.notes.append(
                    f"at {_product(shape)} the budget covered {tried} of {len(variants)} variants"
                )
                break
            if (trial := self._trial(result, variant, shape, _TRIAL_SECONDS)).seconds:
                timed.append(trial)
        if timed:
            best = min(timed, key=lambda trial: trial.seconds or 0)
            try:
                result.measurements.append(
                    self.worker.call(
                        partial(measure, kernel, shape, best.candidate.config, best.score or 0),
                        10 * self.timeout,  # the peers load and compile too
                    )
                )
            except ChildProcessError as error:
                self.worker.close()
                result.reject(best.candidate.config, f"in the race at {_product(shape)}: {error}")

    def _trial(self, result: KernelReport, variant: KernelVariant, shape: MNK, seconds: float) -> Trial:
        kernel, problem = result.kernel, result.kernel.problem(*shape)
        trial = self.tuner.trial(problem, Candidate(0, kernel, variant), self.timeout, seconds)
        if fault := trial.fault:
            is_wrong = fault.startswith("score")
            if (is_wrong or "never written" in fault) and (where := self._diagnosis(kernel, shape, variant)):
                fault = f"{where} ({fault})" if is_wrong else where
            result.reject(variant, f"at {_product(shape)}: {fault}")
        return trial

    def _diagnosis(self, kernel: UserKernel, shape: MNK, variant: KernelVariant) -> str | None:
        try:
            return self.worker.call(partial(diagnose, kernel, shape, variant), self.timeout)
        except ChildProcessError as error:
            return str(error)
        finally:
            self.worker.close()  # the kernel may have written anywhere
