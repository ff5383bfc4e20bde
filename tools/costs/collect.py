"""Collects timings: some processes pick and compile each sample's configs, and another times them."""

from __future__ import annotations

import contextlib
import csv
import os
import queue
import random
import sys
import time
from collections import Counter
from collections.abc import Callable, Generator
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from anymul import backends
from anymul.backends.base import Device, Kernel, Unsupported
from anymul.compile.workers import CompileJob, Worker, usable_cores
from anymul.core.problem import Problem
from anymul.dispatch import selection
from anymul.dispatch.selection import Candidate
from tools.costs import runner, timings
from tools.costs.samples import Sample, samples

_NEAR, _FAR = 1.6, 2.5  # times the best estimate: for any config, and for each kernel's best
_MOST_OF_A_CODE, _MOST_OF_A_KERNEL, _MOST_SPECIALISATIONS = 2, 7, 4
_OTHERS_SHARE = 0.25  # of the samples, which also get a config that only the tuner would try
_LONGEST_SECONDS = 3e-3  # of a sample's best estimate
_PATIENCE_SECONDS = 15


def contenders(sample: Sample, device: Device) -> list[Candidate]:
    """Return the configs that are worth timing, or none if the sample is too large."""
    problem, room = sample.problem(), runner.pool_bytes(device)
    if max(view.nbytes for view in problem.views) > room // 2:
        return []

    def ranked(kernel: Kernel[Any], source: Callable[[Problem], Any]) -> list[Candidate]:
        with contextlib.suppress(Unsupported):
            found = [
                Candidate(kernel.estimate(problem, x), kernel, x)
                for x in kernel.legal_configs(problem, source)
            ]
            return sorted(found, key=lambda candidate: candidate.estimate)
        return []

    lists = [_varied(ranked(kernel, kernel.defaults))[:_MOST_OF_A_KERNEL] for kernel in device.kernels]
    lists += [_varied(ranked(x, x.specialisations))[:_MOST_SPECIALISATIONS] for x in device.kernels]
    lists += [ranked(kernel, kernel.essentials)[:1] for kernel in device.kernels]
    best = min((found[0].estimate for found in lists if found), default=_LONGEST_SECONDS)
    if best >= _LONGEST_SECONDS:
        return []
    picked = [
        x for found in lists for i, x in enumerate(found) if x.estimate <= best * (_NEAR if i else _FAR)
    ]

    if (draw := random.Random(str(sample))).random() < _OTHERS_SHARE:
        every = selection.candidates(problem, device, device.kernels)
        others = [x for x in every if x.estimate <= best * _NEAR and x not in picked]
        picked += draw.sample(others, min(1, len(others)))
    return [x for x in dict.fromkeys(picked) if x.kernel.scratch(problem, x.config) <= 2 * room]


def _varied(candidates: list[Candidate]) -> list[Candidate]:
    """Return the candidates, less most of those that differ only in run-time fields such as split-K."""
    seen: Counter[Any] = Counter()
    kept = []
    for candidate in candidates:
        code = replace(candidate.config, **dict.fromkeys(candidate.kernel.runtime_fields))
        seen[code] += 1
        kept += [candidate] * (seen[code] <= _MOST_OF_A_CODE)
    return kept


@cache
def _yield_to_the_runner() -> None:
    os.nice(10)


def _compiled(device_name: str, sample: Sample) -> list[CompileJob]:
    """Return the sample's contenders that compile, having filled the cache with them."""
    _yield_to_the_runner()
    problem, jobs = sample.problem(), []
    for _, kernel, config in contenders(sample, backends.find(device_name)):
        try:
            kernel.precompile(problem, config)
            jobs.append(CompileJob(kernel.name, problem, config))
        except Exception as error:
            _skip(f"{config} of {sample}", error)
    return jobs


def _prepared(device: Device, seed: int, deadline: float) -> Generator[tuple[Sample, list[CompileJob]]]:
    """Yield samples with their compiled configs. Only on CUDA does compiling go on while the caller times."""
    overlaps = device.kind == "cuda"
    workers = [Worker({"OPENBLAS_NUM_THREADS": "1"}) for _ in range(max(1, usable_cores() - overlaps))]
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def prepare(sample: Sample) -> tuple[Sample, list[CompileJob]]:
        worker = idle.get()
        try:
            left = deadline - time.monotonic()
            return sample, worker.call(partial(_compiled, str(device), sample), left) if left > 0 else []
        except ChildProcessError as error:
            if time.monotonic() < deadline:
                _skip(sample, error)
            return sample, []
        finally:
            idle.put(worker)

    source, threads = samples(seed), ThreadPoolExecutor(len(workers))
    pending: set[Future[tuple[Sample, list[CompileJob]]]] = set()
    try:
        while time.monotonic() < deadline:
            pending |= {threads.submit(prepare, next(source)) for _ in range(3 * len(workers) - len(pending))}
            done, pending = wait(pending, return_when=FIRST_COMPLETED if overlaps else ALL_COMPLETED)
            yield from (future.result() for future in done)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.close()


def collect(device: Device, path: Path, seconds: float, seed: int) -> Counter[str]:
    """Append timings to the file for about this many seconds. Returns how many each kernel got."""
    deadline, counts = time.monotonic() + seconds, Counter[str]()
    with (
        path.open("a", newline="", buffering=1) as file,
        contextlib.closing(Worker({"OPENBLAS_NUM_THREADS": "1"})) as timer,
        contextlib.closing(_prepared(device, seed, deadline)) as prepared,
    ):
        writer = csv.writer(file, lineterminator="\n")
        if not file.tell():
            writer.writerow(timings.COLUMNS)
        for sample, jobs in prepared:
            if time.monotonic() > deadline:
                break
            for job in jobs:
                if measured := _measured(timer, device, job):
                    writer.writerow(timings.row(sample, str(job.kernel), job.config, measured))
                    counts[str(job.kernel)] += 1
    return counts


def _measured(timer: Worker, device: Device, job: CompileJob) -> float | None:
    """Return the job's seconds, or None if it fails. A process whose device it has spoilt is replaced."""
    try:
        return timer.call(partial(runner.measure, str(device), job), _PATIENCE_SECONDS)
    except ChildProcessError as error:
        _skip(f"{job.config} of {job.problem}", error)
    try:
        timer.call(partial(runner.probe, str(device)), _PATIENCE_SECONDS)
    except ChildProcessError:
        timer.close()
    return None


def _skip(what: object, error: Exception) -> None:
    print(f"skipped {what}: {error}", file=sys.stderr)
