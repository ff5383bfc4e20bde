"""The CUDA back end: Triton and Gluon programs, compiled to cubins and launched through the driver."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import cache

from cuda.bindings import driver as cu

from anymul.backends.base import Unavailable
from anymul.backends.cuda.device import CudaDevice
from anymul.backends.cuda.runtime import cards
from anymul.backends.cuda.runtime.driver import attribute, check


def devices() -> list[CudaDevice]:
    try:
        check(cu.cuInit(0))
    except RuntimeError as error:
        raise Unavailable(f"no NVIDIA driver or GPU was found ({str(error).splitlines()[0]})") from error
    return [_device(index) for index in range(check(cu.cuDeviceGetCount()))]


@cache
def target(architecture: str) -> CudaDevice:
    """A typical card of an architecture such as "sm_90", for which kernels can be planned and compiled."""
    match = re.fullmatch(r"sm_(\d+)a?", architecture)
    if not match or int(match[1]) < cards.OLDEST:
        raise ValueError(f"a CUDA target is sm_{cards.OLDEST} or newer, not {architecture!r}")
    return CudaDevice(cards.representative(int(match[1])), architecture, 0, None)


def _device(index: int) -> CudaDevice:
    handle = check(cu.cuDeviceGet(index))
    capability = 10 * attribute(handle, "COMPUTE_CAPABILITY_MAJOR") + attribute(
        handle, "COMPUTE_CAPABILITY_MINOR"
    )
    card = cards.representative(capability)
    # The clock is in kilohertz and the bus in bits, and data moves on both edges.
    bandwidth = 250.0 * attribute(handle, "MEMORY_CLOCK_RATE") * attribute(handle, "GLOBAL_MEMORY_BUS_WIDTH")
    card = replace(
        card,
        processors=attribute(handle, "MULTIPROCESSOR_COUNT"),
        shared=attribute(handle, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        l2=attribute(handle, "L2_CACHE_SIZE"),
        bandwidth=bandwidth or card.bandwidth,
    )
    name = check(cu.cuDeviceGetName(128, handle)).partition(b"\0")[0].decode()
    return CudaDevice(card, name, check(cu.cuDeviceTotalMem(handle)), index)
