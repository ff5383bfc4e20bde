"""Builds and times one program, in a process of its own. The runner calls `load`, and later `measure`."""

from __future__ import annotations

import contextlib
import gc
import importlib
import importlib.util
import math
import pkgutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import anymul
from anymul.backends.base import Unavailable
from anymul.bench.programs.catalogue import PROGRAMS, Setup, Step
from anymul.compile import cache
from anymul.timing import contention, wait_for_idle_threads

PLAIN, ACCELERATED = "torch", "anymul"
BLOCK = 2  # steps that one contender takes before the next has its turn

_steps: dict[str, Step] = {}  # each contender has its own copy of the program


@dataclass
class Pass:
    """One process's measurements, by contender."""

    seconds: dict[str, list[float]] = field(default_factory=dict)  # of each step
    differences: dict[str, float] = field(default_factory=dict)  # from plain PyTorch, at the worst step
    compiled: int = 0  # binaries that were added to the cache
    waiting: float = 0  # the share of the time that was lost to other processes


def load(name: str, setup: Setup, alone: bool) -> dict[str, str]:
    """Build the program for each contender, or for anymul `alone`, and return why any could not be built.

    Each copy takes one untimed step without anymul, so that no contender pays for PyTorch's own start.
    """
    import torch

    importlib.import_module("anymul.torch")
    if setup.device != "cpu":
        if not torch.cuda.is_available():
            return {ACCELERATED: "it needs a build of PyTorch with CUDA"}
        torch.cuda.set_device(setup.device)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it compiles for each new shape
    program, absent = PROGRAMS[name], {}
    builders = {ACCELERATED: program.build} | ({} if alone else {PLAIN: program.build, **dict(program.peers)})
    for contender, builder in builders.items():
        try:
            if contender not in (PLAIN, ACCELERATED) and not importlib.util.find_spec(contender):
                raise Unavailable("it is not installed")
            build = pkgutil.resolve_name(f"{__package__}.{builder}")
            torch.manual_seed(setup.seed)
            with torch.device(setup.device):
                step = build(setup)
            step()
            _steps[contender] = step
        except Unavailable as reason:
            absent[contender] = str(reason)
    if setup.device != "cpu":  # many processes may be waiting for their turn on this GPU
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    gc.collect()
    gc.freeze()  # or one contender's step would pay for a search through all that was imported
    return absent


def measure(setup: Setup, block: int) -> Pass:
    """Time every step of each contender. They take turns at the same steps, in the order A B B A."""
    import torch

    if setup.device != "cpu":  # refill the allocator's pool, so that no contender pays for its growth
        spare = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
        torch.empty(min(spare, torch.cuda.mem_get_info()[0] // 2), dtype=torch.uint8, device=setup.device)
    binaries, order, waiting = len(cache.entries()), list(_steps), contention()
    measured = Pass({contender: [] for contender in order})
    results: dict[str, list[Any]] = {contender: [] for contender in order}
    for first in range(0, setup.steps, block):
        for contender in order:
            if setup.device == "cpu":
                wait_for_idle_threads()
            with anymul.torch.accelerate() if contender == ACCELERATED else contextlib.nullcontext():
                for index in range(first, min(first + block, setup.steps)):
                    torch.manual_seed(setup.seed + 1 + index)
                    start = time.perf_counter()
                    result = _steps[contender]()
                    if setup.device != "cpu":
                        torch.cuda.synchronize()
                    measured.seconds[contender].append(time.perf_counter() - start)
                    results[contender].append(result.detach().cpu())
        order.reverse()
    measured.compiled, measured.waiting = len(cache.entries()) - binaries, waiting()
    if expected := results.pop(PLAIN, None):
        measured.differences = {name: difference(found, expected) for name, found in results.items()}
    return measured


def difference(found: Sequence[Any], expected: Sequence[Any]) -> float:
    """Return the largest relative distance between two programs' results, which is infinite for a NaN."""
    pairs = ((x.double(), y.double()) for x, y in zip(found, expected, strict=True))
    distances = (float((x - y).norm() / y.norm()) for x, y in pairs)
    return max(math.inf if math.isnan(distance) else distance for distance in distances)
