"""Dask arrays. They are lazy, so every call goes to `anymul.large.dask`, and no kernel is given one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

from anymul.arrays.base import Array, Library
from anymul.backends.base import Unsupported
from anymul.core import front_ends


def _has_no_memory(*arguments: Any) -> NoReturn:
    raise Unsupported("a Dask array has no memory of its own; pass one of its blocks")


class Dask(Library):
    name = "Dask"
    is_lazy = True
    address = device = view = allocator = cast = adopt = staticmethod(_has_no_memory)  # type: ignore[assignment]

    @staticmethod
    def signature(array: Array) -> Hashable:
        return array.__class__

    def owns(self, array: object) -> bool:
        return hasattr(array, "__dask_graph__")

    def front_end(self, arrays: Sequence[Array]) -> Callable[..., Array]:
        return front_ends.load("dask").matmul


LIBRARY = Dask()
