"""Chooses the tiled kernel that runs inside the residue kernel, for its int8 products or fallback."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import fields
from functools import lru_cache
from typing import Any, NamedTuple

from anymul.backends.base import Unsupported, require
from anymul.backends.cuda.common.arguments import ROW_BLOCK
from anymul.backends.cuda.common.product import Tiling
from anymul.backends.cuda.common.tiled import Prepared, Tiled
from anymul.backends.cuda.steps import Arena
from anymul.core.problem import Problem


class Nested(NamedTuple):
    """A tiled kernel's config whose tiles each lie within one row block, as a tile predicate needs."""

    seconds: float
    kernel: Tiled[Any]
    problem: Problem
    config: Tiling

    def prepare(self, arena: Arena) -> Prepared:
        return self.kernel.prepare(self.problem, self.config, arena)


def _ways(kernel: Tiled[Any], problem: Problem, defaults: bool) -> Iterable[Nested]:
    with contextlib.suppress(Unsupported):
        for config in kernel.legal_configs(problem, kernel.defaults if defaults else None):
            is_plain = config == kernel.config_type(**shared_fields(config))
            is_whole = is_plain and config.splits == 1 and not config.swap
            if is_whole and ROW_BLOCK % config.rows == ROW_BLOCK % config.columns == 0:
                yield Nested(kernel.estimate(problem, config), kernel, problem, config)


def shared_fields(config: Tiling) -> dict[str, Any]:
    """Return the fields that every tiled kernel has. A nested kernel's own stay at their defaults."""
    return {field.name: getattr(config, field.name) for field in fields(Tiling)}


@lru_cache(256)
def fastest(kernels: tuple[Tiled[Any], ...], problem: Problem, defaults: bool = True) -> Nested:
    """Return the fastest of the kernels' default configs, or of all their candidates."""
    ways = [way for kernel in kernels for way in _ways(kernel, problem, defaults)]
    require(ways, "no tiled kernel takes it")
    return min(ways, key=lambda way: way.seconds)
