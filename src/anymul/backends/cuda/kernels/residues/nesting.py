"""Chooses the tiled kernel that runs inside the residue kernel, for its int8 products or fallback."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import fields, replace
from functools import lru_cache
from typing import Any, NamedTuple

from anymul.backends.base import Unsupported, require, round_bits
from anymul.backends.cuda.common.arguments import ROW_BLOCK
from anymul.backends.cuda.common.product import Tiling
from anymul.backends.cuda.common.tiled import Prepared, Tiled
from anymul.backends.cuda.kernels.residues.schemes import inner_problem
from anymul.backends.cuda.steps import Arena
from anymul.core.problem import Problem
from anymul.core.symbolic import concrete, deferred, item, pin

_SIZE_BITS = 3  # the planes make many waves, so that the exact sizes hardly matter
# A kernel and its config, and apart from them the raster group, which changes no code.
_Choice = tuple[tuple[Tiled[Any], Tiling], int]


class Nested(NamedTuple):
    """A tiled kernel's config whose tiles each lie within one row block, as a tile predicate needs."""

    kernel: Tiled[Any]
    problem: Problem
    config: Tiling

    def seconds(self) -> float:
        return deferred(self.kernel.estimate)(self.problem, self.config)

    def prepare(self, arena: Arena) -> Prepared:
        return self.kernel.prepare(self.problem, self.config, arena)


def _ways(kernel: Tiled[Any], problem: Problem, defaults: bool) -> Iterable[Nested]:
    with contextlib.suppress(Unsupported):
        for config in kernel.legal_configs(problem, kernel.defaults if defaults else None):
            is_plain = config == kernel.config_type(**shared_fields(config))
            is_whole = is_plain and config.splits == 1 and not config.swap
            if is_whole and ROW_BLOCK % config.rows == ROW_BLOCK % config.columns == 0:
                yield Nested(kernel, problem, config)


def shared_fields(config: Tiling) -> dict[str, Any]:
    """Return the fields that every tiled kernel has. A nested kernel's own stay at their defaults."""
    return {field.name: getattr(config, field.name) for field in fields(Tiling)}


@lru_cache(256)
def fastest(kernels: tuple[Tiled[Any], ...], problem: Problem, defaults: bool = True) -> Nested:
    """Return the fastest of the kernels' default configs, or of all their candidates."""
    ways = [way for kernel in kernels for way in _ways(kernel, problem, defaults)]
    require(ways, "no tiled kernel takes it")
    return min(ways, key=Nested.seconds)


def fastest_inner(kernels: tuple[Tiled[Any], ...], problem: Problem) -> Nested:
    """Return the same for the int8 products, whose sizes may be symbolic. It is chosen for rounded sizes."""
    choice = _choice(kernels, problem.count, problem.m, problem.n, problem.k)
    kernel, config = pin(item(choice, 0))
    config = replace(config, band=item(choice, 1))
    if kernel.accepts(problem, config):
        return Nested(kernel, problem, config)
    return fastest(kernels, concrete(problem))


@deferred
def _choice(kernels: tuple[Tiled[Any], ...], *sizes: int) -> _Choice:
    return _choice_for_class(kernels, *(round_bits(size, _SIZE_BITS) for size in sizes))


@lru_cache(1024)
def _choice_for_class(kernels: tuple[Tiled[Any], ...], *sizes: int) -> _Choice:
    kernel, _, config = fastest(kernels, inner_problem(*sizes))  # type: ignore[arg-type]
    return (kernel, replace(config, band=1)), config.band
