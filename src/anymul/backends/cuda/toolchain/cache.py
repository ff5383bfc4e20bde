"""Cubins for steps, from the cache where possible. A hit does not import Triton."""

from __future__ import annotations

import contextlib
import gc
import importlib.util
import json
import re
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from anymul.backends.base import needing_extra
from anymul.backends.cuda.steps import Step
from anymul.compile import cache as disk

_PROGRAMS = Path(__file__).parents[1]


class Binary(NamedTuple):
    name: str
    threads: int
    shared: int  # bytes of shared memory
    maps: list[dict[str, Any]]  # for each tensor map, the "block_size" and "swizzle" that the code expects
    ptx: str
    cubin: bytes

    def encoded(self) -> bytes:
        return json.dumps(self[:-1]).encode() + b"\n" + self.cubin

    @classmethod
    def decoded(cls, stored: bytes) -> Binary:
        header, _, cubin = stored.partition(b"\n")
        return cls._make([*json.loads(header), cubin])


_binaries: dict[str, Binary] = {}


def binaries(steps: Sequence[Step], capability: int) -> list[Binary]:
    """Triton's front end takes one step at a time, and its passes over the others run meanwhile."""
    keys = [repr((capability, step.specialisation())) for step in steps]
    missing = {key: step for key, step in zip(keys, steps, strict=True) if key not in _binaries}
    fetches = {}
    with _collector_paused(), ThreadPoolExecutor() as pool:
        for key, step in reversed(missing.items()):  # the last steps' passes take the longest
            turn_over = threading.Event()
            fetches[key] = pool.submit(_fetch, key, step, capability, turn_over)
            turn_over.wait()
    _binaries.update({key: fetch.result() for key, fetch in fetches.items()})
    return [_binaries[key] for key in keys]


def _fetch(key: str, step: Step, capability: int, turn_over: threading.Event) -> Binary:
    def compile_step() -> bytes:
        from anymul.backends.cuda.toolchain import compiler

        return compiler.compile_step(step, capability, turn_over.set).encoded()

    try:
        return Binary.decoded(disk.fetch((triton_version(), disk.fingerprint(_PROGRAMS), key), compile_step))
    finally:
        turn_over.set()


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Triton's front end makes so many objects that scanning them would take a sixth of its time."""
    with contextlib.ExitStack() as restore:
        if gc.isenabled():
            gc.disable()
            restore.callback(gc.enable)
        yield


@cache
def triton_version() -> str:
    """Read from its source, which is quicker than importing it, and its distribution has several names."""
    spec = importlib.util.find_spec("triton")
    if not (spec and spec.origin):
        with needing_extra("cuda", "the cuda back end"):
            raise ModuleNotFoundError(name="triton")
    return re.findall(r"__version__ = .(\S+).", Path(spec.origin).read_text(encoding="utf-8"))[0]
