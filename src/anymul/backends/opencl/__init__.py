"""The OpenCL back end: generated OpenCL C 1.2, run through PyOpenCL."""

from __future__ import annotations

import contextlib

import pyopencl as cl

from anymul.backends.base import Unavailable
from anymul.backends.opencl.device import OpenCLDevice


def devices() -> list[OpenCLDevice]:
    """The devices of every platform, with CPUs last, so that "opencl" names a GPU where there is one."""
    advice = "install your GPU vendor's, or PoCL (on Debian, pocl-opencl-icd)"
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise Unavailable(f"no OpenCL driver was found ({error}): {advice}") from error
    handles: list[cl.Device] = []
    for platform in platforms:
        with contextlib.suppress(cl.Error):  # a driver whose hardware is absent
            handles += [handle for handle in platform.get_devices() if handle.compiler_available]
    if not handles:
        names = ", ".join(platform.name for platform in platforms)
        raise Unavailable(f"no OpenCL driver ({names}) has a device that it can compile for: {advice}")
    handles.sort(key=lambda handle: bool(handle.type & cl.device_type.CPU))
    return [OpenCLDevice(index, handle) for index, handle in enumerate(handles)]
