"""Builds binaries in the background, once a product has had to compile.

They are its dtype's default set, or what the caller expects to need next.
Each worker is a child process at the lowest priority. All walk the same list, most used first, and skip what
is cached or locked. The program never waits for them, except for a kernel that one of them has in hand.
"""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from anymul import backends, settings
from anymul.backends.base import Device
from anymul.compile import cache, locks
from anymul.core.dtypes import DType
from anymul.core.problem import Problem

if TYPE_CHECKING:
    import subprocess

    from anymul.compile.workers import CompileJob

Jobs = tuple["CompileJob", ...]

_children: list[subprocess.Popen[bytes]] = []
_started: set[tuple[Any, ...]] = set()


@contextlib.contextmanager
def after_a_miss(device: Device, problem: Problem, expected: Callable[[], Jobs]) -> Iterator[None]:
    """Start the workers if the block compiles anything. `expected` serves a problem with no default set."""

    def listener() -> None:
        if problem.a.dtype is problem.b.dtype is problem.dtype and not (problem.modulus or problem.semiring):
            start(device, problem.dtype)
        elif jobs := expected():
            start(device, jobs)

    cache.miss_listeners.append(listener)
    try:
        yield
    finally:
        cache.miss_listeners.remove(listener)


def start(device: Device, work: DType | Jobs) -> None:
    """Start the workers, unless this process or another that shares the cache already has."""
    # An architecture stands for the device where it can, so that no worker takes memory on a GPU.
    target = str(device) if device.kind == "opencl" else device.architecture
    has_interpreter = sys.executable and not getattr(sys, "frozen", False)
    if (key := (cache.folder(), target, work)) in _started or not has_interpreter:
        return
    _started.add(key)
    import pickle
    import subprocess  # only now, to keep `import anymul` quick

    from anymul.compile import workers

    count = settings.compile_workers(workers.usable_cores())
    with contextlib.suppress(OSError):  # no cache to fill, or no process to be had
        cache.check_writable()
        if isinstance(work, tuple):
            count = min(count, len(work))
        elif not (count and locks.acquire(cache.folder(), f"set {target} {work}")):
            return
        for slot in range(count):
            command = f"from {__name__} import _work; _work({target!r}, {pickle.dumps(work)!r}, {slot})"
            child = subprocess.Popen(
                workers.python_command(command),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=workers.child_environment({"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}),
                process_group=0,  # out of reach of the program's Ctrl-C, and together with its assemblers
            )
            _children.append(child)
            os.setpriority(os.PRIO_PROCESS, child.pid, 19)


def wait() -> None:
    """Return once the workers have finished."""
    for child in _children:
        child.wait()


@atexit.register
def _stop() -> None:
    while _children:
        with (child := _children.pop()), contextlib.suppress(OSError):
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)


def _disown() -> None:
    """In a forked child, close the pipes whose end tells the workers that the program is gone."""
    while _children:
        child = _children.pop()
        child.returncode = 0
        assert child.stdin
        child.stdin.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)


def _work(target: str, pickled: bytes, slot: int) -> None:
    import pickle

    from anymul.compile import workers

    def end_with_the_program() -> None:
        os.read(0, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_the_program, daemon=True).start()
    locks.acquire(cache.folder(), f"worker {slot}", math.inf)  # so many workers in all, for every program
    cache.skips_locked = True
    device = backends.find(target) if target.startswith("opencl") else backends.target(target)
    work = pickle.loads(pickled)
    for job in work if isinstance(work, tuple) else workers.default_set(device, work):
        with contextlib.suppress(Exception):  # the product that needs it will report the error
            job.precompile(lambda: device)
