"""Compiles many kernels at once, in child processes that fill the cache.

The children are plain interpreters. Those of `multiprocessing` would inherit a CUDA context by forking,
or else run the user's script again.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from typing import Any, NamedTuple

from anymul.backends.base import Device, Kernel
from anymul.core.dtypes import DType
from anymul.core.problem import Problem


class CompileJob(NamedTuple):
    """A config to compile for a problem."""

    kernel: str | Kernel[Any]  # one of the device's own travels by its name
    problem: Problem
    config: Any

    def kernel_on(self, device: Device) -> Kernel[Any]:
        return device.kernel(self.kernel) if isinstance(self.kernel, str) else self.kernel

    def precompile(self, device: Callable[[], Device]) -> None:
        self.kernel_on(device()).precompile(self.problem, self.config)


def default_set(device: Device, dtype: DType) -> Iterator[CompileJob]:
    """Yield the jobs that build every binary of the dtype's default set, with the kernels taking turns."""
    lists = (zip(itertools.repeat(kernel.name), kernel.default_builds(dtype)) for kernel in device.kernels)
    for builds in itertools.zip_longest(*lists):
        yield from (CompileJob(name, *build) for name, build in filter(None, builds))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def python_command(source: str) -> list[str]:
    return [sys.executable, "-P", "-c", source]


def child_environment(changes: Mapping[str, str]) -> dict[str, str]:
    """Return the environment in which a child imports this very anymul, and by default starts no workers."""
    path = os.pathsep.join(entry for entry in sys.path if isinstance(entry, str))  # imports skip the others
    return {**os.environ, "ANYMUL_COMPILE_WORKERS": "0", **changes, "PYTHONPATH": path}


class Late(ChildProcessError):
    """A call took too long, and its process was ended."""


class Worker:
    """A child process that runs picklable functions. One that crashes or hangs is replaced."""

    def __init__(self, environment: Mapping[str, str] = {}, is_quiet: bool = False) -> None:
        self._environment, self._is_quiet = child_environment(environment), is_quiet
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[[], Any], timeout: float | None = None) -> Any:
        """Return the function's value. Raises `ChildProcessError` if it raises, crashes or takes too long."""
        request = pickle.dumps(function)
        process = self._process = self._process or subprocess.Popen(
            python_command(f"from {__name__} import _serve; _serve()"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL if self._is_quiet else None,
            env=self._environment,
        )
        assert process.stdin and process.stdout
        late = threading.Event()

        def give_up() -> None:
            late.set()
            process.kill()

        watchdog = threading.Timer(min(timeout or math.inf, threading.TIMEOUT_MAX), give_up)
        watchdog.start()
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            error, value = pickle.load(process.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            status = process.wait()
            self.close()
            if late.is_set():
                raise Late(f"it hung: no answer in {timeout:.3g} s") from None
            raise ChildProcessError(f"it crashed: the process died with status {status}") from None
        except BaseException:  # Ctrl-C, or whatever another signal's handler raises
            self.close()  # or the next call would get this one's answer
            raise
        finally:
            watchdog.cancel()
        if error:
            raise ChildProcessError(error)
        return value

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(OSError), process:
                process.kill()


def precompile(
    device: Callable[[], Device], jobs: Sequence[CompileJob], timeout: float = 120
) -> Iterator[tuple[CompileJob, str | None]]:
    """Yield each job as it ends, with the reason if it failed. Closing the iterator drops the rest.

    `device` is picklable, and gives the device in a child: `partial(backends.find, "cuda:0")`.
    """
    # Many problems share a binary. One of each kind goes first, so that the others find it in the cache.
    kinds = {_kind(job): job for job in jobs}
    # A compiler may print what its error says too.
    workers = [Worker(is_quiet=True) for _ in range(min(usable_cores(), len(kinds)))]
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run(job: CompileJob) -> tuple[CompileJob, str | None]:
        worker = idle.get()
        try:
            return job, worker.call(partial(job.precompile, device), timeout)
        except ChildProcessError as error:
            return job, str(error)
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(len(workers) or 1)
    try:
        for future in as_completed(
            [threads.submit(run, job) for job in dict.fromkeys([*kinds.values(), *jobs])]
        ):
            yield future.result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.close()


def _kind(job: CompileJob) -> tuple[Any, ...]:
    layouts = [(view.dtype, view.row_major) for view in job.problem.views]
    return job.kernel, job.config, job.problem.dtype, job.problem.epilogue, *layouts


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C ends
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a compiler prints must stay out of the answers
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        with contextlib.suppress(EOFError), os.fdopen(0, "rb") as pipe:
            while True:
                requests.put(pickle.load(pipe))
        os._exit(0)  # the parent is gone, and a kernel that hangs must not outlive it

    threading.Thread(target=listen, daemon=True).start()
    while True:
        try:
            answer: tuple[str | None, Any] = None, pickle.loads(requests.get())()
        except Exception as error:
            answer = f"{type(error).__name__}: {error}", None
        pickle.dump(answer, answers)
        answers.flush()
