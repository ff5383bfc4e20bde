"""What the lab measures beyond the tuner's trials. These functions run in a child process."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

import anymul
from anymul import accuracy, choice, panels, settings, shapes, timing
from anymul.accuracy import Poisoned
from anymul.backends.base import Device
from anymul.bench import runner
from anymul.bench.cases import Case
from anymul.lab.declaration import Variant
from anymul.lab.kernel import Resources, UserKernel
from anymul.problem import Problem
from anymul.timing import Stopwatch
from anymul.tuning.workbench import Workbench

Shape = tuple[int, int, int]
CPU_THREAD, ANYMUL = "one CPU thread", "anymul"
VENDORS = {"cuda": ("cuBLAS", "torch"), "opencl": ("CLBlast", "clblast")}  # the library, and the bench's peer
_RACE_SECONDS = 0.2
_CPU_ROWS = 1024  # of a taller product, only these are timed


@dataclass(frozen=True)
class Measurement:
    """A variant on one shape. Times are seconds."""

    case: Case
    variant: Variant
    score: float
    upload: float
    seconds: float
    download: float
    resources: Resources
    rivals: dict[str, float]
    absent: dict[str, str]  # why a rival did not run


def measure(kernel: UserKernel, shape: Shape, variant: Variant, score: float) -> Measurement:
    device, case, problem = kernel.device, kernel.case(*shape), kernel.problem(*shape)
    launch = kernel.build(problem, variant)
    rivals, absent = _rivals(device, case)
    own = Workbench(device, problem).stopwatch(panels.Schedule(launch, 0))
    own(0, 1)  # a first launch may load code
    times = timing.race({"": own, **rivals}, _RACE_SECONDS)
    trip = _RoundTrip(device, problem)
    # The quickest of three, since the first touch of a buffer also maps it.
    upload, download = (min(_clock(step) for _ in range(3)) for step in (trip.upload, trip.download))
    resources, seconds = kernel.resources(problem, variant), times.pop("")
    times = {CPU_THREAD: _on_one_thread(case), **times}
    return Measurement(case, variant, score, upload, seconds, download, resources, times, absent)


def _clock(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


@lru_cache(maxsize=1)
def _rivals(device: Device, case: Case) -> tuple[dict[str, Stopwatch], dict[str, str]]:
    rivals, absent = {}, {}
    for name, prepare in ((VENDORS[device.kind][0], _vendor), (ANYMUL, _anymul)):
        try:
            stopwatch = prepare(device, case)
            stopwatch(0, 1)
            rivals[name] = stopwatch
        except Exception as error:
            absent[name] = str(error)
    return rivals, absent


def _vendor(device: Device, case: Case) -> Stopwatch:
    rig, peer = runner.rig_for(device), VENDORS[device.kind][1]
    calls = [rig.peers[peer].prepare(case, *pair) for pair in rig.rotation(case, *rig.operands(case, 0))]
    calls[0]()
    stopwatch = rig.stopwatch(case, peer, calls)
    return lambda untimed, timed: stopwatch(untimed // len(calls), max(timed // len(calls), 1)) / len(calls)


def _anymul(device: Device, case: Case) -> Stopwatch:
    problem, _ = shapes.fold(case.problem)
    kernel, config, _ = choice.choose(problem, device)
    schedule = kernel and panels.schedule(problem, kernel, config, settings.scratch_limit())
    assert schedule, "without a library to defer to, a kernel that fits is chosen"
    return Workbench(device, problem).stopwatch(schedule)


@lru_cache
def _on_one_thread(case: Case) -> float:
    rows = min(case.m, _CPU_ROWS)
    a, b = accuracy.operands("normal", case.dtype, rows, case.n, case.k)
    anymul.set_num_threads(1)
    product = partial(anymul.matmul, a, b, dtype=case.problem.dtype.name)
    product()
    return timing.race({"": timing.wall_clock(product)}, _RACE_SECONDS / 10)[""] * case.m / rows


class _RoundTrip:
    """A problem's arrays, and their way to the device and back."""

    def __init__(self, device: Device, problem: Problem) -> None:
        self.device, self.arrays = device, [Poisoned(view) for view in problem.views]
        self._buffers = [device.allocate(array.memory.nbytes) for array in self.arrays]
        self.addresses = [
            b.address + array.offset for b, array in zip(self._buffers, self.arrays, strict=True)
        ]

    def upload(self, count: int = 2) -> None:
        for buffer, array in zip(self._buffers[:count], self.arrays, strict=False):
            self.device.upload(buffer.address, array.memory)

    def download(self) -> None:
        self.device.download(self.arrays[2].memory, self._buffers[2].address)


def diagnose(kernel: UserKernel, shape: Shape, variant: Variant) -> str | None:
    """Where a variant goes wrong, on operands of 1 and -1. None if this shows no more than its trial did."""
    problem, random = kernel.problem(*shape), np.random.default_rng(0)
    trip = _RoundTrip(kernel.device, problem)
    a, b, c = (array.array for array in trip.arrays)
    a[...], b[...] = (random.choice([-1, 1], x.shape) for x in (a, b))
    # Poison that is read passes into the sums, where it looks like a cell that was never written.
    c[...] = before = 0.5 if c.dtype.kind not in "biu" else 1
    trip.upload(3)
    kernel.build(problem, variant)(kernel.device.stream, *trip.addresses, None)
    trip.download()

    a, b, result = (x.real.astype(np.float64) for x in (a, b, c))
    expected = (a @ b).astype(np.int64).astype(c.dtype).real.astype(np.float64)
    wrong = result != expected
    if (result[wrong] == before).all():
        return None
    rows, columns = (_ranges(np.flatnonzero(wrong.any(axis))) for axis in (1, 0))
    cells = f"rows {rows} of columns {columns} are wrong"
    if np.isnan(result[wrong]).all():
        return f"{cells}, and NaN: it reads outside a or b"
    if np.array_equal(result, expected + before):
        return "it adds to what c held; declare `zeroed = True` if it must"
    return _miscounted(a, b, result) or cells


def _miscounted(a: np.ndarray, b: np.ndarray, result: np.ndarray) -> str | None:
    """Solve for how often each k was summed, in case that alone explains the result."""
    if result.size < 4 * len(b) or not np.isfinite(result).all():
        return None
    normal_equations = (a.T @ a) * (b @ b.T), ((a.T @ result) * b).sum(axis=1)
    counts = np.rint(np.linalg.lstsq(*normal_equations)[0])
    if not np.array_equal((a * counts) @ b, result):
        return None
    findings = {"left out of the sums": counts == 0, "summed more than once": counts > 1}
    return "; ".join(f"k = {_ranges(np.flatnonzero(k))} {what}" for what, k in findings.items() if k.any())


def _ranges(indices: np.ndarray, most: int = 4) -> str:
    """As in "0-3, 8, 12-15, ..."."""
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    words = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs]
    return ", ".join(words[:most] + ["..."] * (len(words) > most))
