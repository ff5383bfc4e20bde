"""Races a verified kernel against its peers. It runs in a child process."""

from __future__ import annotations

import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

import anymul
from anymul import accuracy, settings, timing
from anymul.backends.base import Address, Device
from anymul.bench import runner
from anymul.bench.cases import Case
from anymul.core import shapes
from anymul.dispatch import panels, selection
from anymul.lab.declaration import KernelVariant
from anymul.lab.kernel import MNK, Resources, UserKernel
from anymul.timing import Stopwatch
from anymul.tuning.harness import Harness

CPU_THREAD, ANYMUL = "one CPU thread", "anymul"
VENDORS = {"cuda": ("cuBLAS", "torch"), "opencl": ("CLBlast", "clblast")}  # the library, and the bench's peer
_RACE_SECONDS = 0.2
_CPU_ROWS = 1024  # of a taller product, only these are timed


@dataclass(frozen=True)
class Measurement:
    """A variant on one shape. Times are seconds."""

    case: Case
    variant: KernelVariant
    score: float
    upload: float
    seconds: float
    download: float
    resources: Resources
    peers: dict[str, float]
    absent: dict[str, str]  # why a peer did not run


def measure(kernel: UserKernel, shape: MNK, variant: KernelVariant, score: float) -> Measurement:
    device, case, problem = kernel.device, kernel.case(*shape), kernel.problem(*shape)
    launch = kernel.build(problem, variant)
    peers, absent = _peers(device, case)
    own = Harness(device, problem).stopwatch(panels.Schedule(launch, 0))
    own(0, 1)  # a first launch may load code
    times = timing.race({"": own, **peers}, _RACE_SECONDS)
    upload = _copy_seconds(device, problem.a.nbytes + problem.b.nbytes, device.upload)
    download = _copy_seconds(device, problem.c.nbytes, lambda at, host: device.download(host, at))
    resources, seconds = kernel.resources(problem, variant), times.pop("")
    times = {CPU_THREAD: _on_one_thread(case), **times}
    return Measurement(case, variant, score, upload, seconds, download, resources, times, absent)


def _copy_seconds(device: Device, nbytes: int, copy: Callable[[Address, np.ndarray], None]) -> float:
    """Time a copy. It takes the quickest of three, since the first touch of a buffer also maps it."""
    buffer, host = device.allocate(nbytes), np.ones(nbytes, np.uint8)
    return min(timeit.repeat(partial(copy, buffer.address, host), number=1, repeat=3))


@lru_cache(maxsize=1)
def _peers(device: Device, case: Case) -> tuple[dict[str, Stopwatch], dict[str, str]]:
    peers, absent = {}, {}
    for name, prepare in ((VENDORS[device.kind][0], _vendor), (ANYMUL, _anymul)):
        try:
            stopwatch = prepare(device, case)
            stopwatch(0, 1)
            peers[name] = stopwatch
        except Exception as error:
            absent[name] = str(error)
    return peers, absent


def _vendor(device: Device, case: Case) -> Stopwatch:
    rig, peer = runner.rig_for(device), VENDORS[device.kind][1]
    calls = [rig.peers[peer].prepare(case, *pair) for pair in rig.rotation(case, *rig.operands(case, 0))]
    calls[0]()
    stopwatch = rig.stopwatch(case, peer, calls)
    return lambda untimed, timed: stopwatch(untimed // len(calls), max(timed // len(calls), 1)) / len(calls)


def _anymul(device: Device, case: Case) -> Stopwatch:
    problem, _ = shapes.fold(case.problem)
    kernel, config, _ = selection.choose(problem, device)
    schedule = kernel and panels.schedule(problem, kernel, config, settings.scratch_limit())
    assert schedule, "without a library to defer to, a kernel that fits is chosen"
    return Harness(device, problem).stopwatch(schedule)


@lru_cache
def _on_one_thread(case: Case) -> float:
    rows = min(case.m, _CPU_ROWS)
    a, b = accuracy.operands("normal", case.dtype, rows, case.n, case.k)
    anymul.set_num_threads(1)
    product = partial(anymul.matmul, a, b, dtype=case.problem.dtype.name)
    product()
    return timing.race({"": timing.wall_clock(product)}, _RACE_SECONDS / 10)[""] * case.m / rows
