"""The Hopper kernel's configs: its tiles, the default ones among them, and each tile's variants."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from anymul.backends.base import ceil_div
from anymul.backends.cuda.common import invariance, stores
from anymul.backends.cuda.common.arguments import WARPGROUP_ROWS
from anymul.backends.cuda.common.defaults import Shortlist, Tile, Tiles, Use, may_win, shortlist
from anymul.backends.cuda.common.operands import GemmOperand
from anymul.backends.cuda.common.product import TiledProduct
from anymul.backends.cuda.common.split_k import split_counts
from anymul.backends.cuda.kernels.hopper import epilogue, resources
from anymul.backends.cuda.kernels.hopper.arguments import HopperTiling
from anymul.backends.cuda.runtime.cards import Card
from anymul.numerics.recipes import Fp16x3

_COLUMNS = {  # by height
    192: (192, 160, 128, 96, 64),
    128: (256, 192, 160, 128, 96, 64, 32),
    64: (128, 96, 64, 32, 16, 8),
}
_PING_PONG_COLUMNS = (192, 128)  # of tiles of 128 rows
_SWIZZLE_BYTES = 128  # the widest swizzle
_STAGES = range(3, 17)

_WHOLE, _SPLIT, _SWAPPED = Use.WHOLE, Use.WHOLE | Use.SPLIT_K, Use.WHOLE | Use.SWAPPED
_MULTICAST = Use.MULTICAST_A | Use.MULTICAST_B
DEFAULT_TILES: Tiles = {
    "narrow": (
        Tile(128, 256, _WHOLE | Use.LAST_WAVE | Use.OVERLAP | Use.MULTICAST_B, essential=_WHOLE),
        Tile(128, 128, _SPLIT | _MULTICAST, essential=_WHOLE),
        Tile(64, 64, essential=_WHOLE),
        Tile(64, 32, _SPLIT),
        Tile(64, 8),
        Tile(64, 128, _SPLIT),
        Tile(128, 64),
        Tile(128, 96, _WHOLE | _MULTICAST),
        Tile(128, 96, _SWAPPED),
        Tile(128, 160, _WHOLE | Use.MULTICAST_B),
        Tile(192, 128, _WHOLE | Use.MULTICAST_A),
        Tile(192, 192, _WHOLE | Use.MULTICAST_B),
        Tile(128, 192, _WHOLE | Use.PING_PONG),
    ),
    "pairs": (Tile(128, 128, _SPLIT, essential=_SPLIT), Tile(128, 64), Tile(64, 64, _SPLIT)),
    "tf32": (
        Tile(128, 256, _WHOLE | Use.MULTICAST_B),
        Tile(192, 128, essential=_WHOLE),
        Tile(128, 64),
        Tile(64, 64, _SPLIT, _WHOLE),
    ),
    "digits": (
        Tile(128, 256, _WHOLE | Use.MULTICAST_B),
        Tile(128, 128, _SPLIT | _MULTICAST, essential=_WHOLE),
        Tile(64, 64, _SPLIT, essential=_SPLIT),
        Tile(192, 128, _WHOLE | Use.MULTICAST_A),
        Tile(128, 64),
        Tile(64, 32),
    ),
    "native": (
        Tile(128, 128, _SPLIT | Use.LAST_WAVE, essential=_WHOLE),
        Tile(128, 64, _SPLIT | Use.LAST_WAVE),
        Tile(64, 64, _SPLIT, essential=_SPLIT),
        Tile(64, 32, _SPLIT),
        Tile(64, 16),
        Tile(64, 64, _SWAPPED | Use.SPLIT_K),
        Tile(128, 64, _SWAPPED | Use.SPLIT_K),
        Tile(128, 128, _SWAPPED),
    ),
}
_NARROW_SWAPPED = tuple(Tile(64, columns, _SWAPPED) for columns in (8, 16, 32))
# More tiles for batch-invariant and grouped products, which have recipes of their own.
ROW_BY_ROW_TILES = shortlist(
    {
        "narrow": _NARROW_SWAPPED,
        "promoted": (Tile(128, 128, _SPLIT), Tile(64, 64, _SPLIT), Tile(64, 32)),
        "inline": (Tile(128, 64, _SPLIT), Tile(64, 64, _SPLIT), Tile(64, 32), *_NARROW_SWAPPED),
        "inline_pairs": (Tile(128, 128, _SWAPPED), Tile(128, 64, _SWAPPED), *_NARROW_SWAPPED),
    },
    False,
)


def of(
    base: HopperTiling, a: GemmOperand, b: GemmOperand, wanted: Shortlist | None, card: Card
) -> Iterator[HopperTiling]:
    recipe, is_plain = a.recipe, resources.is_plain(a.recipe)
    for rows, columns, turns in _tiles(a, b, card):
        if wanted is not None and not (
            (base.recipe, rows, columns, base.swap, turns) in wanted and may_win(a, b, rows, columns, card)
        ):
            continue
        if not (
            resources.holds(rows, columns, a, b, base.pack)
            and columns < 2 * max(b.rows, resources.narrowest(b))
        ):
            continue
        depth = _SWIZZLE_BYTES // recipe.primitive.itemsize
        # A stage has a fixed cost, which small tiles and slow products spread over twice the depth.
        is_light = recipe.products == 1 and (rows + columns <= 192 or not is_plain)
        # Each way to load a short K or M would be one more binary.
        is_short = (is_light and a.depth <= depth and rows != columns) or (a.rows <= 32 and columns > 64)
        if wanted is not None and is_plain and is_short:
            continue
        depth *= 2 if is_light and a.depth > depth and recipe.interval % (2 * depth) == 0 else 1
        band = (1024 if a.nbytes + b.nbytes < card.l2 // 2 else 2048) // rows
        config = replace(
            base, rows=rows, columns=columns, depth=depth, warps=rows // 16, band=band, turns=turns
        )
        staged = list(_staged(product := TiledProduct(a, b, config, card)))
        wants_two_blocks = columns <= 16 or (a.problem.ragged == "m" and a.depth <= depth)
        yield from (
            staged if wanted is None or not is_plain else staged[-1:] if wants_two_blocks else staged[:1]
        )
        is_wanted = wanted is None or Use.OVERLAP in wanted[base.recipe, rows, columns, base.swap, turns]
        if is_plain and is_wanted and not (a.problem.symmetric or turns or invariance.is_asked(a.problem)):
            for overlap in stores.overlaps(product):
                yield from _staged(TiledProduct(a, b, replace(config, overlap=overlap), card))


def _staged(product: TiledProduct[HopperTiling]) -> Iterator[HopperTiling]:
    """Yield the config with as many stages as fit.

    A lone warpgroup may also leave half of the shared memory to a second block, or to the next launch.
    """
    fixed = (
        resources.taken_bytes(product) + product.config.warps // 4 * epilogue.store_sizes(product).group_bytes
    )
    for share in (1, 2) if product.config.warps == 4 else (1,):
        room = product.card.shared // share - fixed
        if (
            stages := min(_STAGES[-1], room // resources.stage_bytes(product.config, product.recipe))
        ) in _STAGES:
            yield replace(product.config, stages=stages)


def _tiles(a: GemmOperand, b: GemmOperand, card: Card) -> Iterator[tuple[int, int, bool]]:
    """Yield each tile's rows and columns, and whether it runs in ping-pong."""
    has_one_accumulator = resources.is_plain(a.recipe) and a.recipe.interval == 0
    waves = a.problem.count * ceil_div(a.rows, 128) * ceil_div(b.rows, 128) / card.sms
    for rows, widths in _COLUMNS.items():
        if rows < 2 * max(a.rows, WARPGROUP_ROWS) and (rows < 192 or resources.is_plain(a.recipe)):
            yield from (
                (rows, n, False)
                for n in widths
                if n.bit_count() == 1 or (has_one_accumulator and waves > 0.25)
            )
    if has_one_accumulator and waves > 2 and a.rows > WARPGROUP_ROWS and not a.problem.symmetric:
        yield from ((128, columns, True) for columns in _PING_PONG_COLUMNS)


def variants(product: TiledProduct[HopperTiling], uses: Use | None) -> Iterator[HopperTiling]:
    """Yield the tile's split-K, cluster and SYRK variants: those in `uses`, or with None all."""
    problem, config = product.problem, product.config
    if config.turns and not resources.suits_ping_pong(product):
        return
    if product.scheduler.across < min(product.scheduler.down, 13):
        config = replace(config, band=1)  # neighbours then read the larger operand's tile together
    if problem.ragged == "k":
        yield from _splits(config, product, Use.SPLIT_K if uses is None else uses & Use.SPLIT_K)
        return
    if invariance.is_asked(problem):
        yield from TiledProduct(product.a, product.b, config, product.card).invariant_configs()
        return
    # Below this size three more launches cost every product more than they save the rare one.
    if isinstance(product.recipe, Fp16x3) and problem.operations >= 2**33 and config.columns == 128:
        config = replace(config, triples=True)
    for split in (config,) if config.turns or config.overlap else _splits(config, product, uses):
        yield split
        yield from _clusters(split, product, uses)
    if problem.symmetric and config.rows == config.columns and not config.n_remainder:
        config = replace(config, triangle=True)
        yield from _splits(config, TiledProduct(product.a, product.b, config, product.card), uses)


def _splits(
    config: HopperTiling, product: TiledProduct[HopperTiling], uses: Use | None
) -> Iterator[HopperTiling]:
    sms, tiles, longest = product.card.sms, product.scheduler.tiles, product.k // (4 * config.depth)
    yield config
    if uses is None or Use.SPLIT_K in uses:
        for splits in split_counts(tiles, longest, sms * resources.occupancy(product)):
            yield replace(config, splits=splits)
    last_wave = tiles % sms if tiles > sms and (uses is None or Use.LAST_WAVE in uses) else 0
    if last_wave and resources.is_in_place(product) and config.warps > 4 and not config.n_remainder:
        splits = min(sms // last_wave, longest, 8)
        if splits > 1:
            yield replace(config, splits=splits, tail=True)


def _is_all_by_tma(product: TiledProduct[HopperTiling]) -> bool:
    return resources.is_in_place(product) and stores.is_mappable_result(product.problem)


def _clusters(
    config: HopperTiling, product: TiledProduct[HopperTiling], uses: Use | None
) -> Iterator[HopperTiling]:
    """Yield the config in clusters that multicast an operand whose rows straddle cache lines.

    L2 takes twice as long over such a row. Sharing other operands gains nothing.
    """
    if uses and not (uses & _MULTICAST and (config.splits == 1 or config.tail) and _is_all_by_tma(product)):
        return
    if (
        not resources.is_plain(product.recipe)
        or config.warps == 4
        or config.swap
        or product.k < 4 * config.depth
    ):
        return
    a, b = (x.is_mappable and x.straddling > 0 for x in (product.a, product.b))
    shapes = (2, 1, b, Use.MULTICAST_B), (1, 2, a, Use.MULTICAST_A), (2, 2, a or b, _MULTICAST)
    for rows, columns, gains, use in shapes:
        is_wanted = gains and (uses is None or uses & _MULTICAST == use)
        if is_wanted and rows <= product.scheduler.down and columns <= product.scheduler.across:
            clustered = replace(config, cluster_rows=rows, cluster_columns=columns)
            if resources.fits(TiledProduct(product.a, product.b, clustered, product.card)):
                yield clustered
