"""The Hopper kernel for quantised operands: the problems that it takes, its tiles and its launches."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

from anymul.backends.base import ceil_div, require
from anymul.backends.cuda.common import packing, views
from anymul.backends.cuda.common.arguments import OperandDescriptor
from anymul.backends.cuda.common.operands import GemmOperand, is_mappable, mapped
from anymul.backends.cuda.common.product import TiledProduct
from anymul.backends.cuda.common.tiled import Tiled
from anymul.backends.cuda.kernels.hopper.arguments import HopperTiling
from anymul.backends.cuda.kernels.quantized import costs, launch
from anymul.backends.cuda.kernels.quantized.arguments import as_plain
from anymul.backends.cuda.kernels.quantized.host import OfQuantized
from anymul.backends.cuda.kernels.quantized.launch import QuantizedTiling
from anymul.backends.cuda.steps import Arena, Pointer, Step
from anymul.core import dtypes
from anymul.core.dtypes import DType
from anymul.core.encoding import UNIT, VALUE_TYPES, Encoding
from anymul.core.operands import Slot
from anymul.core.problem import Feature, Problem
from anymul.numerics import recipes

_Tiles = dict[str, tuple[QuantizedTiling, ...]]
_SPLITS = 2, 3, 4, 6, 8
_Tile = partial(QuantizedTiling, stages=0)
_ClusterTile = partial(_Tile, occupancy=2, splits=1)
# For each kind of units. `launch.fitted` gives them stages, and halves the depth for 8-bit codes.
_TILES: _Tiles = {
    "narrow": (
        _ClusterTile(64, 16, 256, warps=8, parts=2),
        _ClusterTile(64, 16, 512, warps=8, parts=2),
        _ClusterTile(64, 32, 256, warps=8, parts=2),
        _ClusterTile(64, 64, 128, warps=4),
        _ClusterTile(64, 128, 128, warps=4),
        _Tile(128, 64, 256, warps=8),
        _Tile(128, 128, 256, warps=8),
        _Tile(128, 256, 64, warps=8),
    ),
    "native": (_Tile(64, 8, 512, warps=16, parts=4, splits=1, recipe="native"),),
    "fp8": (
        _ClusterTile(64, 16, 128, warps=4),
        _ClusterTile(64, 64, 128, warps=4),
        _Tile(128, 64, 128, warps=8, swap=False),
        _Tile(128, 128, 128, warps=8, swap=False),
        _Tile(256, 128, 128, warps=8, swap=False),
    ),
}
_TUNABLE_TILES: _Tiles = {
    "narrow": (
        _ClusterTile(64, 16, 256, warps=4, occupancy=4),
        _Tile(128, 16, 256, warps=8, occupancy=2),
        _Tile(128, 128, 128, warps=8, splits=1),
    ),
}


class HopperDecoding(OfQuantized):
    """A main loop for Hopper, which decodes the weight in registers, or gives fp8 codes to the fp8 units."""

    name = "hopper_decoding"
    features = OfQuantized.features | Feature.FP8_PAIR
    runtime_fields = ()

    @cached_property
    def tiled(self) -> Tiled[Any]:  # type: ignore[override]
        return cast(Tiled[Any], self.device.kernel("hopper"))

    def recipe(self, problem: Problem, config: QuantizedTiling) -> str:  # type: ignore[override]
        if Feature.FP8_PAIR in problem.features:
            return "fp8 products, scaled into float32"
        return super().recipe(problem, config.plain)

    def defaults(self, problem: Problem) -> Iterator[QuantizedTiling]:
        return self._configs(problem, _TILES)

    def candidates(self, problem: Problem) -> Iterator[QuantizedTiling]:
        yield from self.defaults(problem)
        yield from self._configs(problem, _TUNABLE_TILES)

    def _configs(self, problem: Problem, tiles: _Tiles) -> Iterator[QuantizedTiling]:
        self._require_quantized(problem)
        require(self.card.capability == 90, "it needs sm_90")
        require(not (refusal := _refusal(problem)), str(refusal))
        for tile in tiles.get(_units(problem), ()):
            if tile.swap and tile.columns >= 2 * max(problem.m, 16):
                continue
            if config := launch.fitted(problem.b.dtype, self._x_type(problem, tile), tile, self.card):
                yield from self._splits(problem, config)

    def _x_type(self, problem: Problem, tile: QuantizedTiling) -> DType:
        """Return the widest type in which a stage may hold the activations."""
        if _units(problem) == "narrow":
            return self._product(problem, tile).recipe.primitive
        return problem.a.dtype if _units(problem) == "fp8" else problem.dtype

    def _splits(self, problem: Problem, config: QuantizedTiling) -> list[QuantizedTiling]:
        """Return the config with each count of split-K slices that is worth an estimate."""
        if (tiles := self._product(problem, config).scheduler.tiles) >= 2**28:
            return []
        room = 2 * config.occupancy * self.card.sms // tiles
        most = min(config.most_splits, ceil_div(problem.k, config.depth), room)
        return [config, *(replace(config, splits=x) for x in _SPLITS if x <= most)]

    def accepts(self, problem: Problem, config: QuantizedTiling) -> bool:
        return not _refusal(problem)

    def _product(self, problem: Problem, config: QuantizedTiling) -> TiledProduct[HopperTiling]:
        return self.tiled.product(as_plain(problem), config.plain)

    def estimate(self, problem: Problem, config: QuantizedTiling) -> float:
        return costs.hopper_seconds(problem, config, self._product(problem, config), _units(problem))

    def steps(self, problem: Problem, config: QuantizedTiling, arena: Arena) -> list[Step]:
        product = self._product(problem := problem.batched(), config)
        x, steps = (None, []) if Feature.FP8_PAIR in problem.features else _x(product.b, config, arena)
        return [*steps, launch.main_loop(problem, config, product, product.schedule(arena), x)]


def _units(problem: Problem) -> str:
    """Return which units multiply: "fp8", the "narrow" tensor cores of 16 bits, or "native" float32."""
    if Feature.FP8_PAIR in problem.features:
        return "fp8"
    return "narrow" if recipes.narrow_floats(as_plain(problem), False) else "native"


def _refusal(problem: Problem) -> str | None:
    """Return why no config takes the problem, whose sizes may be symbolic."""
    if views.needs_wide_indices(problem):
        return "a size is 2**29 or more"
    if not all(is_mappable(x) for x in (problem.a, problem.b.T) if isinstance(x.dtype, Encoding)):
        return "the weight's rows are not whole vectors"
    if Feature.FP8_PAIR in problem.features:
        return None
    values = problem.b.dtype.decoded
    if values is not dtypes.float32 and not problem.dtype.holds(values):
        return "the weights would be rounded twice"
    return f"K must be a multiple of {UNIT}" if problem.k % UNIT else None


def _is_read_in_place(x: GemmOperand) -> bool:
    """Whether TMA can read it, in a dtype that the main loop takes. The CUDA cores widen any of three."""
    widens = x.plane_type is dtypes.float32 and x.view.dtype in VALUE_TYPES
    return (widens or x.is_own_plane) and is_mappable(x.view)


def _x(x: GemmOperand, config: QuantizedTiling, arena: Arena) -> tuple[OperandDescriptor, list[Step]]:
    """Describe the activations by a tensor map, and return the launch that packs them if they need it."""
    if _is_read_in_place(x):
        box = config.columns, launch.BOX_BYTES // x.view.dtype.itemsize
        return mapped(x.view, Pointer(Slot.A, x.view.dtype), box), []
    job, box = packing.reserve(x, arena, False), (config.columns, launch.BOX_BYTES // x.plane_type.itemsize)
    return x.packed(job, box, x.plane_type), [packing.pack_step((job,), None)]
