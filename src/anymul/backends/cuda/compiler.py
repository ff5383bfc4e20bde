"""Cubins for steps, from the cache where possible. A hit does not import Triton."""

from __future__ import annotations

import contextlib
import gc
import importlib.util
import json
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from anymul import cache as disk
from anymul.backends.base import needing_extra
from anymul.backends.cuda.steps import Step

_PROGRAMS = Path(__file__).parent / "programs"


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
    """Triton's passes release the GIL, so the steps compile side by side."""
    keys = [repr((capability, step.specialisation())) for step in steps]
    missing = {key: step for key, step in zip(keys, steps, strict=True) if key not in _binaries}

    def fetch(key: str) -> Binary:
        def compile_step() -> bytes:
            from anymul.backends.cuda.programs import toolchain

            return toolchain.compile_step(missing[key], capability).encoded()

        return Binary.decoded(disk.fetch((triton_version(), disk.fingerprint(_PROGRAMS), key), compile_step))

    # Its front end takes one at a time. The last steps are the slowest to compile, so they start first.
    order = list(reversed(missing))
    with _collector_paused(), ThreadPoolExecutor() as pool:
        _binaries.update(zip(order, pool.map(fetch, order), strict=True))
    return [_binaries[key] for key in keys]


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
