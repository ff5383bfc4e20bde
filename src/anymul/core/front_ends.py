"""The registry through which a call is handed up to a front end, which no lower layer may import.

A front end takes the calls that are more than one kernel on memory: those that PyTorch or JAX must see, those
on Dask arrays or pandas objects, and those whose arrays must travel to another device. The package's root
registers each.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

# Each value imports its front end, so that none is loaded before it is needed.
LOADERS: dict[str, Callable[[], ModuleType]] = {}


def load(name: str) -> ModuleType:
    return LOADERS[name]()
