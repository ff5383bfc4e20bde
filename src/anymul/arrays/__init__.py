"""One adapter for each array library, loaded when one of its arrays is first seen."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Hashable, Iterable

from anymul.arrays.base import Array, Library

# The package that defines an array type, and its adapter. In a mixed call the first one here owns the result.
_ADAPTERS = {
    "dask": "dask",
    "jax": "jax",
    "jaxlib": "jax",
    "torch": "torch",
    "cupy": "cupy",
    "pyopencl": "pyopencl",
    "numpy": "numpy",
}


def library_of(*values: object) -> Library:
    """The library that owns a call on these values. NumPy takes whatever no other claims."""
    packages = {base.__module__.partition(".")[0] for value in values for base in type(value).__mro__}
    adapter = next((adapter for package, adapter in _ADAPTERS.items() if package in packages), "numpy")
    return importlib.import_module(f"anymul.arrays.{adapter}").LIBRARY


SIGNATURES: dict[type, Callable[[Array], Hashable]] = {}


def register(values: Iterable[object]) -> None:
    """Give each value's type an entry in `SIGNATURES`."""
    for value in values:
        library = library_of(value)
        SIGNATURES[type(value)] = library.signature if library.owns(value) else type
