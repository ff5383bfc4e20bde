"""The back ends, each loaded on first use. Each has a function `devices()` that may raise `Unavailable`."""

from __future__ import annotations

import importlib
import re
from collections.abc import Sequence
from functools import cache
from types import ModuleType

from anymul.backends.base import Device, Unavailable, needing_extra
from anymul.core import forking

KINDS = ("cpu", "cuda", "opencl")


_devices: dict[str, Sequence[Device]] = {}


def devices_of(kind: str) -> Sequence[Device]:
    """Return a back end's devices. Threads that come at once all get the same objects."""
    if kind not in _devices:
        with forking.postponed():
            _devices.setdefault(kind, tuple(_back_end(kind).devices()))
    return _devices[kind]


def _back_end(kind: str) -> ModuleType:
    with needing_extra(kind, f"the {kind} back end"):
        return importlib.import_module(f"anymul.backends.{kind}")


def survey() -> tuple[list[Device], dict[str, str]]:
    """Every device found, and the reason why each other back end has none."""
    found: list[Device] = []
    reasons = {}
    for kind in KINDS:
        try:
            found += devices_of(kind)
        except Unavailable as error:
            reasons[kind] = str(error)
    return found, reasons


def find(device: str | Device) -> Device:
    """The device that "cpu", "cuda[:i]" or "opencl[:i]" names."""
    if isinstance(device, Device):
        return device
    match = re.fullmatch(rf"({'|'.join(KINDS)})(?::(\d+))?", str(device))
    if not match:
        raise ValueError(f'device must be "cpu", "cuda[:i]" or "opencl[:i]", not {device!r}')
    present, index = devices_of(match[1]), int(match[2] or 0)
    if index >= len(present):
        raise ValueError(f"there is no device {device}; there is {', '.join(map(str, present))}")
    return present[index]


@cache
def target(architecture: str) -> Device:
    """A device to compile for, which need not be here: "sm_90", or an instruction set such as "avx2"."""
    if architecture.startswith("sm_"):
        return _back_end("cuda").target(architecture)
    return _back_end("cpu").CpuDevice(architecture)
