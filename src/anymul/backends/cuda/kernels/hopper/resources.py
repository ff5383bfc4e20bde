"""What a config takes of an SM, in registers and shared memory, and which products it can serve."""

from __future__ import annotations

from anymul.backends.cuda.common import invariance, stores
from anymul.backends.cuda.common.arguments import WARPGROUP_ROWS
from anymul.backends.cuda.common.costs import is_ragged
from anymul.backends.cuda.common.operands import LEAST_WINDOWED_BYTES, GemmOperand
from anymul.backends.cuda.common.product import TiledProduct
from anymul.backends.cuda.kernels.hopper import epilogue
from anymul.backends.cuda.kernels.hopper.arguments import HopperTiling, Role, StoreSizes
from anymul.core import dtypes
from anymul.core.problem import Problem, TensorView
from anymul.numerics.recipes import InlineBf16x6, InlineFp16x3, Recipe

_STRANDED = 12  # SMs that clusters of four may leave out, since a cluster cannot span their groups
_BARRIER_BYTES = 2048  # with the alignment of what follows them
_OTHER_REGISTERS = 32  # what a multiplying thread needs beside its sums


def is_plain(recipe: Recipe) -> bool:
    """Whether it is one product by wgmma."""
    return recipe.products == 1 and recipe.primitive is not dtypes.float64


def narrowest(b: GemmOperand) -> int:
    return 8 if (is_plain(b.recipe) or isinstance(b.recipe, InlineFp16x3)) and not b.maps_transposed else 16


def holds(rows: int, columns: int, a: GemmOperand, b: GemmOperand, pack: bool) -> bool:
    """Whether a tile is wide enough for these operands' loads, and its accumulators fit the registers."""
    recipe = a.recipe
    if isinstance(recipe, InlineFp16x3):
        return columns <= (128 if rows == 128 else 64) and not (rows > 128 and columns > 32)
    if columns == 256 and recipe.primitive in dtypes.FP8:  # its halves share the accumulator that is promoted
        return not invariance.is_asked(a.problem)
    per_element = recipe.accumulator.itemsize // 4 + (recipe.interval > 0) + (recipe.terms > 1)
    per_element += 2 * isinstance(recipe, InlineBf16x6)
    registers, _ = _registers(rows // WARPGROUP_ROWS, can_gather(a) and not pack)
    return columns >= narrowest(b) and per_element * columns // 2 + _OTHER_REGISTERS <= registers


def reads_runs(a: GemmOperand, b: GemmOperand) -> bool:
    """Whether K is whole, or else both operands can be `_windowed`."""
    return a.problem.ragged != "k" or all(
        x.is_own_plane and x.maps_transposed and x.depth > 1 and x.nbytes >= LEAST_WINDOWED_BYTES
        for x in (a, b)
    )


def is_in_place(product: TiledProduct[HopperTiling]) -> bool:
    return product.a.is_mappable and product.b.is_mappable


def copied_rows(product: TiledProduct[HopperTiling]) -> int:
    """Return how many of a warpgroup's rows of A are loaded.

    TMA is slow at filling in zeros, and rows past A's end reach only elements past C's.
    """
    a, whole = product.a, product.config.warpgroup_rows
    if a.is_split_inline or a.maps_transposed or can_gather(a):
        return whole
    return next((rows for rows in (16, 32) if a.rows <= rows), whole)


def may_shift(problem: Problem, recipe: Recipe) -> bool:
    """Whether the tiles at C's edges may overlap their neighbours.

    Other recipes decide something for each tile, or are too slow to wait for TMA. An epilogue that reads a
    whole matrix would read the overlap twice.
    """
    reads_a_matrix = any(all(view.strides[-2:]) for view in problem.extras)
    return is_plain(recipe) and not (problem.ragged or problem.pooling > 1 or reads_a_matrix)


def can_gather(operand: GemmOperand) -> bool:
    """Whether the producer can load an A that TMA cannot address by `cp.async`.

    It takes indexed rows in whole vectors, and single elements of four bytes or more.
    """
    if operand.is_indexed:
        in_vectors = operand.view.row_major and operand.vector > 1
        return (
            in_vectors and operand.side == 0 and operand.is_own_plane and operand.plane_type in dtypes.HALVES
        )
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
    # So it is in inline FP16x3, with 160 and its terms of A.
    is_full = config.turns or (groups == 2 and config.recipe == "inline_pairs")
    consumer, producer = (240, 24) if is_full else _registers(groups, gathers)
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
    if product.problem.ragged or product.scheduler.split_tiles or product.k > product.recipe.span > 0:
        # it needs items that are all alike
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
