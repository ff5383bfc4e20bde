"""Compiles OpenCL C with the driver, through the shared cache."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from functools import lru_cache

import pyopencl as cl

from anymul.compile import cache


class BuildError(RuntimeError):
    """The driver's compiler refused a program. The message holds its log."""


def build_source(device: cl.Device, source: str, options: Sequence[str] = ()) -> cl.Program:
    """Compile a program for the device. Raises `BuildError`."""
    # Without this option, a float32 quotient or root may be three units off in the last place.
    if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
        options = [*options, "-cl-fp32-correctly-rounded-divide-sqrt"]
    return _built(cl.Program(_compiling_context(device), source), device, options)


def cached_binary(device: cl.Device, source: str) -> bytes:
    forced = os.environ.get("PYOPENCL_BUILD_OPTIONS", "")  # PyOpenCL adds these to every build
    key = ("opencl", device.platform.version, device.name, device.driver_version, forced, source)
    return cache.fetch(key, lambda: bytes(build_source(device, source, ["-w"]).binaries[0]))


@lru_cache(maxsize=256)
def load(context: cl.Context, device: cl.Device, binary: bytes) -> cl.Program:
    return _built(cl.Program(context, [device], [binary]), device, ())


@lru_cache
def _compiling_context(device: cl.Device) -> cl.Context:
    return cl.Context([device])


def _built(program: cl.Program, device: cl.Device, options: Sequence[str]) -> cl.Program:
    try:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            # False keeps PyOpenCL from storing a second copy of the binary.
            return program.build(options, [device], cache_dir=False)  # type: ignore[arg-type]
    except cl.Error as error:
        raise BuildError(f"{device.name} could not build a kernel: {error}") from error
