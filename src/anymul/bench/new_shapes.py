"""Times the host's work for a shape that the process has not met, beside a repeated one and a peer's."""

from __future__ import annotations

import contextlib
import gc
import importlib
import importlib.util
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

import anymul
from anymul import backends
from anymul.accuracy import Reference
from anymul.backends.base import Device
from anymul.bench.processes import EMPTY, FULL, fresh_process
from anymul.bench.report import duration
from anymul.compile.cache import entries
from anymul.timing import Call, contention

HEADINGS = ("call", "new", "contender", "new, mean", "median", "repeated, mean", "median", "compiled")
WIDTHS = (10, 3, 9, 9, 8, 14, 8, 0)
STACKS = 100
MOST_SIZES = 250
# The two sizes that stay, and the range of the third. On the CPU the product is part of the host's time.
_SIZES = {"cuda": (768, range(128, 4096)), "cpu": (64, range(16, 16 + 2 * MOST_SIZES))}


class Sweep(NamedTuple):
    """One contender's calls while one of M, N and K changes."""

    call: str
    axis: str
    contender: str
    new: list[float]  # the seconds of each shape's first call
    repeated: list[float]  # and of its third
    compiled: int  # binaries that were added to the cache
    waiting: float  # the share of the time that was lost to other processes

    def row(self) -> list[str]:
        averages = (statistics.mean, statistics.median)
        times = [duration(average(seconds)) for seconds in (self.new, self.repeated) for average in averages]
        return [self.call, self.axis, self.contender, *times, str(self.compiled or "")]


class Stacks(NamedTuple):
    """The total for `STACKS` stacks of small matrices, each of a random shape."""

    cache: str
    seconds: float
    compiled: int

    def __str__(self) -> str:
        total = f"{duration(self.seconds)}, {self.compiled} compiled"
        return f"{STACKS} random small stacks, {self.cache} cache: {total}"


class _Arrays(NamedTuple):
    place: Callable[[np.ndarray], Any]
    fetch: Callable[[Any], np.ndarray]
    wait: Call = lambda: None
    peer: Any = None  # the library, if it has a `matmul`


def run(device: Device, states: Sequence[str], count: int, seed: int, timeout: float) -> Iterator[Any]:
    """Yield each `Stacks` and `Sweep` as it ends. Each call's sweeps run in a fresh process."""
    calls = ["matmul"] + ["accelerate"] * (
        device.kind != "opencl" and bool(importlib.util.find_spec("torch"))
    )
    name = str(device)
    with ThreadPoolExecutor() as threads, contextlib.ExitStack() as stack, contextlib.ExitStack() as filling:
        first = filling.enter_context(fresh_process(EMPTY)) if EMPTY in states else None
        workers = {call: stack.enter_context(fresh_process(FULL)) for call in calls if FULL in states}
        starts = [(worker, call) for call, worker in workers.items()] + ([(first, "matmul")] if first else [])
        list(threads.map(lambda pair: pair[0].call(partial(_start, name, pair[1]), timeout), starts))
        if first:
            yield first.call(partial(_stacks, name, EMPTY, seed), timeout)
            for call in workers:
                first.call(partial(_sweeps, name, call, count, seed), timeout)
            filling.close()
        for call, worker in workers.items():
            yield from worker.call(partial(_sweeps, name, call, count, seed), timeout)
        if workers:
            yield workers["matmul"].call(partial(_stacks, name, FULL, seed), timeout)


def _start(device: str, call: str) -> None:
    arrays = _arrays(device, call)
    arrays.fetch(arrays.place(np.ones(1, np.float32)))
    gc.collect()
    gc.freeze()  # or one call would pay for a search through all that was imported


@cache
def _arrays(name: str, call: str) -> _Arrays:
    device = backends.find(name)
    if device.kind == "opencl":
        import pyopencl.array

        return _Arrays(
            partial(pyopencl.array.to_device, device.stream), lambda x: x.get(), device.stream.finish
        )
    if device.kind == "cpu" and call == "matmul":
        return _Arrays(np.asarray, np.asarray, peer=np)
    import torch

    if device.kind == "cpu":
        return _Arrays(torch.from_numpy, torch.Tensor.numpy, peer=torch)
    torch.cuda.set_device(device.index)
    return _Arrays(
        lambda x: torch.from_numpy(x).cuda(), lambda x: x.cpu().numpy(), torch.cuda.synchronize, torch
    )


def _sweeps(device: str, call: str, count: int, seed: int) -> list[Sweep]:
    """Each contender has sizes of its own, since what anymul hands to the peer would not be new to it."""
    arrays = _arrays(device, call)
    fixed, choices = _SIZES.get(backends.find(device).kind, _SIZES["cpu"])
    rng = np.random.default_rng(seed)
    left, right = (arrays.place(rng.standard_normal(fixed * choices.stop, np.float32)) for _ in "ab")

    def operands(m: int = fixed, n: int = fixed, k: int = fixed) -> tuple[Any, Any]:
        return left[: m * k].reshape(m, k), right[: k * n].reshape(k, n)

    contenders = {"anymul": anymul.matmul if call == "matmul" else arrays.peer.matmul}
    contenders |= {arrays.peer.__name__: arrays.peer.matmul} if arrays.peer else {}
    sweeps, order = [], random.Random(seed)
    for axis in "mnk":
        sizes = order.sample([size for size in choices if size != fixed] + [choices.start - 1], 2 * count)
        for i, (name, multiply) in enumerate(contenders.items()):
            pairs = [operands(**{axis: size}) for size in sizes[i::2]]
            accelerated = call == "accelerate" and name == "anymul"
            with anymul.torch.accelerate() if accelerated else contextlib.nullcontext():
                multiply(*operands(**{axis: choices.stop}))  # the library's start is no shape's cost
                binaries, waiting = len(entries()), contention()
                times = [[_host_seconds(multiply, *pair, arrays.wait) for _ in range(3)] for pair in pairs]
            new, _, repeated = map(list, zip(*times, strict=True))
            sweeps.append(
                Sweep(call, axis.upper(), name, new, repeated, len(entries()) - binaries, waiting())
            )
    return sweeps


def _host_seconds(multiply: Callable[[Any, Any], Any], a: Any, b: Any, wait: Call) -> float:
    wait()
    start = time.perf_counter()
    multiply(a, b)
    return time.perf_counter() - start


def _stacks(device: str, state: str, seed: int) -> Stacks:
    arrays, rng, pairs = _arrays(device, "matmul"), np.random.default_rng(seed), []
    for _ in range(STACKS):
        batch, (m, n, k) = math.floor(10 ** rng.uniform(0.5, 3)), rng.integers(2, 17, 3)
        pairs.append([rng.standard_normal((batch, *shape), np.float32) for shape in ((m, k), (k, n))])
    placed, binaries = [list(map(arrays.place, pair)) for pair in pairs], len(entries())
    start = time.perf_counter()
    products = [anymul.matmul(a, b) for a, b in placed]
    arrays.wait()
    total = Stacks(state, time.perf_counter() - start, len(entries()) - binaries)
    for (a, b), product in zip(pairs, products, strict=True):
        if not (verdict := Reference(a, b, lines=3).judge(arrays.fetch(product))).passed:
            raise ArithmeticError(f"{a.shape} @ {b.shape} is wrong: {verdict}")
    return total
