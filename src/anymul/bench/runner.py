"""Takes cases from compilation through the check to the race."""

from __future__ import annotations

import contextlib
import importlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import anymul
from anymul import backends
from anymul.accuracy import Reference
from anymul.backends.base import Device, needing_extra, require
from anymul.bench import work
from anymul.bench.cases import Case
from anymul.bench.rigs.base import Operands, Rig
from anymul.compile import workers
from anymul.core import shapes
from anymul.dispatch import selection
from anymul.timing import Call, Stopwatch, race

RIGS = {"cpu": ("host", "HostRig"), "cuda": ("cuda", "CudaRig"), "opencl": ("opencl", "OpenCLRig")}
SAMPLED_ROWS = 3  # and as many columns, beside the first, middle and last


@dataclass(frozen=True)
class Settings:
    """How cases are timed."""

    budget: float | None = None  # seconds of timing for a case; None takes the device's default
    peers: tuple[str, ...] = ()  # in place of each case's own; "all" is every one installed
    control: bool = False  # race a peer against itself in every case
    seed: int = 0


@dataclass
class Result:
    """What became of a case. Times are seconds a call."""

    case: Case
    kernel: str = ""
    config: str = ""
    recipe: str = ""
    score: float | None = None
    error: str | None = None
    seconds: float | None = None
    peers: dict[str, float] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)  # why a peer did not run
    control: float | None = None  # a peer's ratio to itself: the noise in the other ratios
    roofline: float = 0  # the floor that the device's peak rate and copy bandwidth set, over the time taken
    bandwidth: float = 0  # the share of copy bandwidth

    @property
    def ratios(self) -> dict[str, float]:
        """How many times faster than each peer anymul is."""
        return {name: seconds / self.seconds for name, seconds in self.peers.items()} if self.seconds else {}

    @property
    def worst(self) -> float:
        """The ratio to the best peer: 0 for a failure, and infinite where no peer ran."""
        return min(self.ratios.values(), default=math.inf) if self.seconds else 0


def prepare(device: Device, cases: Sequence[Case]) -> Rig:
    """Return the device's rig, with the kernels for `cases` compiled while it starts."""
    jobs = []
    for case in cases:
        with contextlib.suppress(Exception):  # it is reported when its turn comes
            problem, _ = shapes.fold(case.problem)
            kernel, config, _ = selection.choose(problem, device, case.kernel)
            jobs += [workers.CompileJob(kernel.name, problem, config)] if kernel else []
    with ThreadPoolExecutor(1) as background:
        if len(jobs) > 1:
            background.submit(list, workers.precompile(partial(backends.find, str(device)), jobs))
        return rig_for(device)


@cache
def rig_for(device: Device) -> Rig:
    module, name = RIGS[device.kind]
    with needing_extra("torch", "timing on CUDA") if device.kind == "cuda" else contextlib.nullcontext():
        return getattr(importlib.import_module(f"anymul.bench.rigs.{module}"), name)(device)


def run(rig: Rig, cases: Sequence[Case], settings: Settings) -> Iterator[Result]:
    """Yield each case's result. If a kernel's fault ruins this process's context, a child does the rest."""
    remaining = iter(cases)
    for case in remaining:
        yield (result := measure(rig, case, settings))
        if result.error and rig.lost():
            break
    with contextlib.closing(workers.Worker()) as worker:
        for case in remaining:
            try:
                result, lost = worker.call(partial(_measure_in_child, str(rig.device), case, settings))
            except ChildProcessError as error:
                result, lost = Result(case, error=str(error)), True
            if lost:
                worker.close()
            yield result


def _measure_in_child(device: str, case: Case, settings: Settings) -> tuple[Result, bool]:
    rig = rig_for(backends.find(device))
    return measure(rig, case, settings), rig.lost()


def measure(rig: Rig, case: Case, settings: Settings) -> Result:
    result = Result(case)
    try:
        _measure(rig, case, settings, result)
    except Exception as error:
        result.error = _describe(error)
    return result


def _measure(rig: Rig, case: Case, settings: Settings, result: Result) -> None:
    operands = rig.operands(case, settings.seed)
    rotation, options = rig.rotation(case, *operands), rig.options(case)
    placed = [[rig.place(case, array) for array in copy] for copy in rotation]
    a, b, *addend = placed[0]
    plan = anymul.plan(a, b, epilogue=case.epilogue(*addend) if addend else None, **options)
    result.kernel, result.config, result.recipe = plan.kernel, str(plan.config), plan.recipe
    ours = [work.in_anymul(case, options, *copy) for copy in placed]

    setting = anymul.torch.accelerate if case.call == "accelerate" else contextlib.nullcontext
    with setting():
        product = ours[0]()
    result.score, fault = _check(rig, case, operands, product)
    if fault:
        result.error = f"wrong: {fault}"
        return
    del product

    budget = settings.budget or (rig.careful_budget if case.careful else rig.budget)
    with setting():
        stopwatches: dict[str, Stopwatch] = {
            "anymul": partial(_within, setting, rig.stopwatch(case, "anymul", ours))
        }
    for name in _peer_names(rig, case, settings):
        try:
            require(rig.peers[name].fuses or not case.fuses, f"it has no {case.call}")
            calls: list[Call] = [rig.peers[name].prepare(case, *copy) for copy in rotation]
            start = time.perf_counter()
            calls[0]()
            result.peers[name] = time.perf_counter() - start
            # One run is enough of a peer that is so far behind.
            if rig.peers[name].compiles or result.peers[name] < max(budget, 1):
                stopwatches[name] = rig.stopwatch(case, name, calls)
        except Exception as error:
            result.peers.pop(name, None)
            result.absent[name] = _describe(error)

    rivals = [name for name in stopwatches if name != "anymul"]
    rival = min(rivals, key=result.peers.__getitem__, default=None)
    if rival and (case.careful or settings.control):
        stopwatches["control"] = stopwatches[rival]
    times = {name: seconds / len(rotation) for name, seconds in race(stopwatches, budget, rig.pause).items()}
    if rival and "control" in times:
        result.control = times[rival] / times.pop("control")
    result.seconds = times.pop("anymul")
    result.peers |= times
    result.bandwidth = case.nbytes / result.seconds / rig.copy_bandwidth
    result.roofline = max(
        result.bandwidth, case.problem.operations / result.seconds / rig.device.peak(case.dtype)
    )


def _within(setting: Callable[[], Any], stopwatch: Stopwatch, untimed: int, timed: int) -> float:
    with setting():
        return stopwatch(untimed, timed)


def _check(rig: Rig, case: Case, operands: Operands, product: Any) -> tuple[float | None, str | None]:
    """Return the score of a few elements, and what is wrong with them if anything is."""
    elements, a, b, *addend = map(rig.readable, (product, *operands))
    if addend:
        return None, work.fused_fault(case, elements, a, b, *addend)
    native = rig.native(case, *operands)
    for rows in (SAMPLED_ROWS, 64):  # a small sample underrates the native library's worst error
        reference = Reference(a, b, case.into, modulus=case.modulus, lines=rows)
        verdict = reference.judge(elements, native and (lambda: rig.readable(native())))
        if verdict.passed:
            return verdict.score, None
    return verdict.score, str(verdict)


def _peer_names(rig: Rig, case: Case, settings: Settings) -> Sequence[str]:
    if "all" in settings.peers:
        return list(rig.peers)
    own = [name for name in rig.peers if name == case.arrays]
    return settings.peers or case.peers or own or [name for name, peer in rig.peers.items() if peer.usual]


def _describe(error: Exception) -> str:
    """Return the error as one line, cut in the middle: a compiler's log ends with its cause."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text if len(text) < 400 else f'{text[:200]} ... {text[-200:]}'}"
