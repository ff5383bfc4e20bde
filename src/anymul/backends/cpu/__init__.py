"""The CPU back end: kernels generated through llvmlite, and run on native threads."""

from anymul.backends.cpu.device import CpuDevice

__all__ = ["CpuDevice", "devices"]


def devices() -> list[CpuDevice]:
    return [CpuDevice()]
