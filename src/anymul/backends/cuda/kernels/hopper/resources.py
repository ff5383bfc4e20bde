"""What a config takes of an SM, in registers and shared memory, and which products it can serve."""

from __future__ import annotations

from anymul.backends.cuda.common import stores
from anymul.backends.cuda.common.arguments import WARPGROUP_ROWS
from anymul.backends.cuda.common.costs import is_ragged
from anymul.backends.cuda.common.operands import GemmOperand
from anymul.backends.cuda.common.product import TiledProduct
from anymul.backends.cuda.kernels.hopper import epilogue
from anymul.backends.cuda.kernels.hopper.arguments import HopperTiling, Role, StoreSizes
from anymul.core import dtypes
from anymul.core.problem import TensorView
from anymul.numerics.recipes import InlineBf16x6, Recipe

_STRANDED = 12  # SMs that clusters of four may leave out, since a cluster cannot span their groups
_BARRIER_BYTES = 2048  # with the alignment of what follows them
_LEAST_WINDOWED_BYTES = 128 << 10  # drivers mistake the extent of a smaller array whose map overlaps itself
_OTHER_REGISTERS = 32  # what a multiplying thread needs beside its sums


def is_plain(recipe: Recipe) -> bool:
    """Whether it is one product by wgmma."""
    return recipe.products == 1 and recipe.primitive is not dtypes.float64


def narrowest(b: GemmOperand) -> int:
    return 8 if is_plain(b.recipe) and not b.maps_transposed else 16


def holds(rows: int, columns: int, a: GemmOperand, b: GemmOperand, pack: bool) -> bool:
    """Whether a tile is wide enough for these operands' loads, and its accumulators fit the registers."""
    recipe = a.recipe
    per_element = recipe.accumulator.itemsize // 4 + (recipe.interval > 0) + (recipe.terms > 1)
    per_element += 2 * isinstance(recipe, InlineBf16x6)
    registers, _ = _registers(rows // WARPGROUP_ROWS, can_gather(a) and not pack)
    return columns >= narrowest(b) and per_element * columns // 2 + _OTHER_REGISTERS <= registers


def reads_runs(a: GemmOperand, b: GemmOperand) -> bool:
    """Whether K is whole, or else both operands can be `_windowed`."""
    return a.problem.ragged != "k" or all(
        x.is_own_plane and x.maps_transposed and x.depth > 1 and x.nbytes >= _LEAST_WINDOWED_BYTES
        for x in (a, b)
    )


def is_in_place(product: TiledProduct[HopperTiling]) -> bool:
    return product.a.is_mappable and product.b.is_mappable


def copied_rows(product: TiledProduct[HopperTiling]) -> int:
    """Return how many of a warpgroup's rows of A are loaded.

    TMA is slow at filling in zeros, and rows past A's end reach only elements past C's.
    """
    a, whole = product.a, product.config.warpgroup_rows
    if isinstance(a.recipe, InlineBf16x6) or a.maps_transposed or can_gather(a):
        return whole
    return next((rows for rows in (16, 32) if a.rows <= rows), whole)


def can_gather(operand: GemmOperand) -> bool:
    """Whether the producer can load an A that TMA cannot address by `cp.async`.

    That moves four bytes or more, and wgmma would not see them without a fence, so A must go through
    registers.
    """
    is_loaded = isinstance(operand.recipe, InlineBf16x6) or operand.recipe.primitive is dtypes.float64
    is_alone = operand.side == 0 and not operand.problem.symmetric
    is_matrix = not isinstance(operand.view, TensorView)
    return is_loaded and is_alone and is_matrix and operand.is_own_plane and not operand.is_mappable


def _registers(groups: int, gathers: bool) -> tuple[int, int]:
    """Return the registers of a consumer thread and of a producer thread."""
    # An SM has 512 for each thread of a group, and a lone warpgroup's block takes half.
    producer = 88 if gathers else 32 if groups == 3 else 40
    return ((256 if groups == 1 else 512) - producer) // groups // 8 * 8, producer


def roles(config: HopperTiling, gathers: bool) -> tuple[Role, ...]:
    groups = config.warps // 4
    # In ping-pong a thread holds up to 192 sums, and is given all that the fetching warps can spare.
    consumer, producer = (240, 24) if config.turns else _registers(groups, gathers)
    # Every warp must reach the cluster's barrier, even the three that only fill a warpgroup up.
    fetching = (4,) if gathers else (1, 1, 2) if config.cluster > 1 else (1,)
    return (Role(4, consumer),) * groups + tuple(Role(warps, producer) for warps in fetching)


def stage_bytes(config: HopperTiling, recipe: Recipe) -> int:
    itemsize = 4 if isinstance(recipe, InlineBf16x6) else recipe.terms * recipe.primitive.itemsize
    return (config.rows + config.columns) * config.depth * itemsize


def taken_bytes(product: TiledProduct[HopperTiling]) -> int:
    """Return the shared memory of everything but the epilogue store."""
    config, recipe = product.config, product.recipe
    planes = recipe.terms * config.columns * config.depth * 2 if isinstance(recipe, InlineBf16x6) else 0
    return _BARRIER_BYTES + config.warps // 4 * planes + config.stages * stage_bytes(config, recipe)


def suits_ping_pong(product: TiledProduct[HopperTiling]) -> bool:
    """Whether TMA can store C in whole sectors, without which a lone warpgroup stores too slowly."""
    if product.problem.ragged or product.scheduler.split_tiles:  # it needs items that are all alike
        return False
    return stores.path(product) == "vectors" and not is_ragged(product.problem.c)


def fits(product: TiledProduct[HopperTiling]) -> bool:
    """Whether the tiles, with those that only fill a cluster up, keep to the waves planned for them."""
    if product.config.cluster > 2:
        return product.scheduler.items <= product.card.sms - _STRANDED
    return (
        not product.config.tail
        or 0 < product.scheduler.split_tiles * product.scheduler.splits <= product.card.sms
    )


def occupancy(product: TiledProduct[HopperTiling]) -> int:
    """Return how many blocks an SM holds."""
    if product.config.warps > 4:
        return 1
    taken = taken_bytes(product) + epilogue.store_sizes(product).group_bytes
    return 2 if 2 * taken <= product.card.shared else 1


def store_sizes(product: TiledProduct[HopperTiling]) -> StoreSizes:
    return epilogue.store_sizes(
        product, (product.card.shared - taken_bytes(product)) // (product.config.warps // 4)
    )
