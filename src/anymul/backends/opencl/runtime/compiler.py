"""Compiles OpenCL C with the driver, through the shared cache."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Sequence
from functools import lru_cache

import pyopencl as cl

from anymul.backends.opencl.runtime.pyopencl_internals import build_uncached
from anymul.compile import cache

# The prefixes of the variables that change what a compiler makes: PyOpenCL's, PoCL's, and those of AMD,
# Intel, Mesa, clvk and Oclgrind. The exceptions only say where files go, what is printed or how threads run.
_COMPILER_VARIABLES = (
    *("PYOPENCL_BUILD_OPTIONS", "POCL_", "AMD_OCL_", "AMD_COMGR_", "IGC_", "CL_CONFIG_"),
    *("RUSTICL_", "CLOVER_", "CLVK_", "OCLGRIND_BUILD_OPTIONS"),
)
_HARMLESS_VARIABLES = ("POCL_CACHE_DIR", "POCL_DEBUG", "POCL_AFFINITY", "POCL_MAX_PTHREAD_COUNT")

_building = threading.Lock()  # two threads in `catch_warnings` would leave the filters changed


class BuildError(RuntimeError):
    """The driver's compiler refused a program. The message holds its log."""


def _compiler_variables() -> list[tuple[str, str]]:
    names = (x for x in os.environ if x.startswith(_COMPILER_VARIABLES) and x not in _HARMLESS_VARIABLES)
    return sorted((name, os.environ.get(name, "")) for name in names)


_VARIABLES_AT_START = _compiler_variables()  # a driver may read them only once, as it loads


def build_source(device: cl.Device, source: str, options: Sequence[str] = ()) -> cl.Program:
    """Compile a program for the device. Raises `BuildError`."""
    return _built(
        cl.Program(_compiling_context(device), source), device, [*options, *_exact_division(device)]
    )


def cached_binary(device: cl.Device, source: str) -> bytes:
    """Return the device's binary for a program, from the cache if it is there."""
    options, platform = ["-w"], device.platform
    key = (
        *("opencl", cl.VERSION_TEXT, platform.name, platform.version, device.driver_version),
        *(device.vendor, device.name, device.version, device.extensions, device.native_vector_width_float),
        *(_VARIABLES_AT_START, _compiler_variables(), *options, *_exact_division(device), source),
    )
    return cache.fetch(key, lambda: bytes(build_source(device, source, options).binaries[0]))


@lru_cache(maxsize=256)
def load(context: cl.Context, device: cl.Device, binary: bytes) -> cl.Program:
    return _built(cl.Program(context, [device], [binary]), device, ())


def _exact_division(device: cl.Device) -> list[str]:
    """Return the option without which a float32 quotient or root may be three units off in the last place."""
    is_offered = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    return ["-cl-fp32-correctly-rounded-divide-sqrt"] if is_offered else []


@lru_cache
def _compiling_context(device: cl.Device) -> cl.Context:
    return cl.Context([device])


def _built(program: cl.Program, device: cl.Device, options: Sequence[str]) -> cl.Program:
    try:
        with _building, warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            return build_uncached(program, device, options)
    except cl.Error as error:
        raise BuildError(f"{device.name} could not build a kernel: {error}") from error
