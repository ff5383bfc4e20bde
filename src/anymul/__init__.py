"""One fast, accurate matmul for any array, dtype and shape."""

import importlib
from functools import partial
from types import ModuleType

from anymul import ops
from anymul.api import (
    cdist,
    devices,
    einsum,
    gemm,
    get_num_threads,
    grouped_matmul,
    linear,
    load_quantized,
    matmul,
    nearest,
    plan,
    quantize,
    set_num_threads,
    tensordot,
    transpose,
)
from anymul.api.acceleration import accelerate
from anymul.arrays.quantized import Quantized
from anymul.backends.base import Device
from anymul.core import front_ends
from anymul.core.epilogue.tracing import epilogue
from anymul.dispatch.plan import Plan
from anymul.tuning import tune

__version__ = "0.3.0"
__all__ = [
    "Device",
    "Plan",
    "Quantized",
    "accelerate",
    "cdist",
    "devices",
    "einsum",
    "epilogue",
    "gemm",
    "get_num_threads",
    "grouped_matmul",
    "linear",
    "load_quantized",
    "matmul",
    "nearest",
    "ops",
    "plan",
    "quantize",
    "set_num_threads",
    "tensordot",
    "transpose",
    "tune",
]


def _compiling() -> ModuleType:
    """Import the front end for `torch.compile`, which can trace an import statement but not `importlib`."""
    from anymul.torch import compiling

    return compiling


front_ends.LOADERS.update(
    {
        "cupy.accelerate": partial(importlib.import_module, "anymul.hooks.cupy"),
        "dask": partial(importlib.import_module, "anymul.large.dask"),
        "dask.grouped": partial(importlib.import_module, "anymul.large.dask_grouped"),
        "dask.nearest": partial(importlib.import_module, "anymul.large.dask_neighbours"),
        "jax": partial(importlib.import_module, "anymul.jax.front_end"),
        "jax.grouped": partial(importlib.import_module, "anymul.jax.grouped"),
        "jax.quantized": partial(importlib.import_module, "anymul.jax.quantized"),
        "jax.nearest": partial(importlib.import_module, "anymul.jax.semirings"),
        "numpy.accelerate": partial(importlib.import_module, "anymul.hooks.numpy"),
        "offload": partial(importlib.import_module, "anymul.large.offload"),
        "offload.nearest": partial(importlib.import_module, "anymul.large.offload.neighbours"),
        "pandas": partial(importlib.import_module, "anymul.pandas.front_end"),
        "torch": partial(importlib.import_module, "anymul.torch.front_end"),
        "torch.accelerate": partial(importlib.import_module, "anymul.torch.acceleration"),
        "torch.compile": _compiling,
        "torch.grouped": partial(importlib.import_module, "anymul.torch.grouped"),
        "torch.nearest": partial(importlib.import_module, "anymul.torch.semirings"),
        "torch.contractions": partial(importlib.import_module, "anymul.torch.contractions"),
        "torch.quantized": partial(importlib.import_module, "anymul.torch.quantized"),
    }
)


def __getattr__(name: str) -> ModuleType:
    """Load `anymul.torch` and `anymul.lab` on first use, since they are heavy."""
    if name in ("lab", "torch"):
        return importlib.import_module(f"anymul.{name}")
    raise AttributeError(f"module 'anymul' has no attribute {name!r}")
