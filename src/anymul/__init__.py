"""One fast, accurate matmul for any array, dtype and shape."""

import importlib
from types import ModuleType

from anymul import ops
from anymul.affine import gemm, linear
from anymul.api import devices, get_num_threads, matmul, plan, set_num_threads
from anymul.backends.base import Device
from anymul.epilogues.tracing import epilogue
from anymul.plans import Plan
from anymul.tuning import tune

__version__ = "0.2.0"
__all__ = [
    "Device",
    "Plan",
    "devices",
    "epilogue",
    "gemm",
    "get_num_threads",
    "linear",
    "matmul",
    "ops",
    "plan",
    "set_num_threads",
    "tune",
]


def __getattr__(name: str) -> ModuleType:
    """`anymul.torch` and `anymul.lab` are heavy, so they load on first use."""
    if name in ("lab", "torch"):
        return importlib.import_module(f"anymul.{name}")
    raise AttributeError(f"module 'anymul' has no attribute {name!r}")
