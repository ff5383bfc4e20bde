"""The CUDA back end: Triton and Gluon programs, compiled to cubins and launched through the driver."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import cache

from cuda import bindings
from cuda.bindings import driver as cu

from anymul.backends.base import Unavailable
from anymul.backends.cuda.device import CudaDevice
from anymul.backends.cuda.runtime import cards
from anymul.backends.cuda.runtime.driver import attribute, check

_FIRST_DRIVERS = {12: 525, 13: 580}  # the first release of the driver for each series of CUDA


def devices() -> list[CudaDevice]:
    try:
        check(cu.cuInit(0))
        version = check(cu.cuDriverGetVersion())
    except RuntimeError as error:
        raise Unavailable(f"no NVIDIA driver or GPU was found ({str(error).splitlines()[0]})") from error
    _require_driver(version, bindings.__version__)
    return [_device(index) for index in range(check(cu.cuDeviceGetCount()))]


@cache
def target(architecture: str) -> CudaDevice:
    """A typical card of an architecture such as "sm_90", for which kernels can be planned and compiled."""
    match = re.fullmatch(r"sm_(\d+)a?", architecture)
    if not match or int(match[1]) < cards.OLDEST:
        raise ValueError(f"a CUDA target is sm_{cards.OLDEST} or newer, not {architecture!r}")
    return CudaDevice(cards.representative(int(match[1])), architecture, 0, None)


def _require_driver(version: int, packages: str) -> None:
    """Refuse a driver whose CUDA `version`, such as 12080, is of an older series than cuda-bindings'."""
    offered, needed = version // 1000, int(packages.partition(".")[0])
    if offered >= needed:
        return
    release = f" to release {_FIRST_DRIVERS[needed]} or newer" if needed in _FIRST_DRIVERS else ""
    cure = f"update the NVIDIA driver{release}"
    if offered in _FIRST_DRIVERS:
        cure += f', or run pip install "cuda-bindings=={offered}.*" nvidia-cuda-nvrtc-cu{offered}'
    has = f"{offered}.{version % 1000 // 10}"
    raise Unavailable(f"cuda-bindings {packages} needs CUDA {needed}, and the driver has {has}: {cure}")


def _device(index: int) -> CudaDevice:
    handle = check(cu.cuDeviceGet(index))
    capability = 10 * attribute(handle, "COMPUTE_CAPABILITY_MAJOR") + attribute(
        handle, "COMPUTE_CAPABILITY_MINOR"
    )
    ratio = attribute(handle, "SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO")
    card = cards.representative(capability).with_double_ratio(ratio)
    # The clock is in kilohertz and the bus in bits, and data moves on both edges.
    bandwidth = 250.0 * attribute(handle, "MEMORY_CLOCK_RATE") * attribute(handle, "GLOBAL_MEMORY_BUS_WIDTH")
    card = replace(
        card,
        sms=attribute(handle, "MULTIPROCESSOR_COUNT"),
        shared=attribute(handle, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        l2=attribute(handle, "L2_CACHE_SIZE"),
        bandwidth=bandwidth or card.bandwidth,
    )
    name = check(cu.cuDeviceGetName(128, handle)).partition(b"\0")[0].decode()
    return CudaDevice(card, name, check(cu.cuDeviceTotalMem(handle)), index)
