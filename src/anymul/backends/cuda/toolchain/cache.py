"""Cubins for steps, from the cache where possible. A hit does not import Triton."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from anymul.backends.cuda.steps import Step
from anymul.backends.cuda.toolchain import installation
from anymul.backends.cuda.toolchain.binary import Binary
from anymul.compile import cache as disk

_BACK_END = Path(__file__).parents[1]


_binaries: dict[str, Binary] = {}


def binaries(steps: Sequence[Step], capability: int) -> list[Binary]:
    """Return the steps' binaries, compiling those that are in no cache.

    Triton's front end takes one step at a time, and its passes over the others run meanwhile.
    """
    compiler = installation.identity()
    keys = [repr((compiler, capability, step.specialisation())) for step in steps]
    if missing := {key: step for key, step in zip(keys, steps, strict=True) if key not in _binaries}:
        fetches = {}
        with _collector_paused(), ThreadPoolExecutor() as pool:
            for key, step in reversed(missing.items()):  # the last steps' passes take the longest
                parsed = threading.Event()
                fetches[key] = pool.submit(_fetch, key, step, capability, parsed)
                parsed.wait()
        _binaries.update({key: fetch.result() for key, fetch in fetches.items()})
    return [_binaries[key] for key in keys]


class _Unstorable(Exception):
    """Carries a binary past the disk cache, because its key does not describe the compiler that made it."""


def _fetch(key: str, step: Step, capability: int, parsed: threading.Event) -> Binary:
    def compile_step() -> bytes:
        from anymul.backends.cuda.toolchain import compiler

        encoded = compiler.compile_step(step, capability, parsed.set).encoded()
        if not installation.is_unchanged():
            raise _Unstorable(encoded)
        return encoded

    try:
        return Binary.decoded(disk.fetch((disk.fingerprint(_BACK_END), key), compile_step))
    except _Unstorable as unstorable:
        return Binary.decoded(*unstorable.args)
    finally:
        parsed.set()


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause garbage collection, which would take a sixth of the time of Triton's front end."""
    with contextlib.ExitStack() as restore:
        if gc.isenabled():
            gc.disable()
            restore.callback(gc.enable)
        yield
