"""The Hopper kernel's configs and launch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from anymul.backends.base import ceil_div, require
from anymul.backends.cuda.common import invariance, stores, views
from anymul.backends.cuda.common.arguments import WARPGROUP_ROWS, OperandDescriptor
from anymul.backends.cuda.common.costs import Usage, is_ragged
from anymul.backends.cuda.common.defaults import Shortlist, Tile, Tiles, Use, may_win, shortlist
from anymul.backends.cuda.common.operands import GemmOperand
from anymul.backends.cuda.common.product import LoopInputs, TiledProduct, Tiling, operands_of
from anymul.backends.cuda.common.split_k import split_counts
from anymul.backends.cuda.common.tiled import Tiled
from anymul.backends.cuda.kernels.hopper import costs, epilogue
from anymul.backends.cuda.kernels.hopper.arguments import HopperSizes, HopperTiling, Role, StoreSizes
from anymul.backends.cuda.kernels.portable.host import loop_step
from anymul.backends.cuda.steps import Step, TensorMap
from anymul.core import dtypes
from anymul.core.problem import Feature, Problem, TensorView
from anymul.core.symbolic import minimum
from anymul.numerics.recipes import Fp16x3, InlineBf16x6, Recipe

_COLUMNS = {192: (192, 128, 64), 128: (256, 160, 128, 96, 64, 32), 64: (128, 64, 32, 16, 8)}  # by height
_PING_PONG_COLUMNS = (192, 128)  # of tiles of 128 rows
_STRANDED = 12  # SMs that clusters of four may leave out, since a cluster cannot span their groups
_SWIZZLE_BYTES = 128  # the widest swizzle
_STAGES = range(3, 17)
_BARRIER_BYTES = 2048  # with the alignment of what follows them
_LEAST_WINDOWED_BYTES = 128 << 10  # drivers mistake the extent of a smaller array whose map overlaps itself
_OTHER_REGISTERS = 32  # what a multiplying thread needs beside its sums

_WHOLE, _SPLIT, _SWAPPED = Use.WHOLE, Use.WHOLE | Use.SPLIT_K, Use.WHOLE | Use.SWAPPED
DEFAULT_TILES: Tiles = {
    "narrow": (
        Tile(128, 256, _WHOLE | Use.LAST_WAVE | Use.OVERLAP, essential=_WHOLE),
        Tile(128, 128, _SPLIT, essential=_WHOLE),
        Tile(64, 64, essential=_WHOLE),
        Tile(64, 32, _SPLIT),
        Tile(64, 8),
        Tile(64, 128),
        Tile(128, 64),
        Tile(128, 160),
        Tile(192, 128),
        Tile(192, 192),
        Tile(128, 192, _WHOLE | Use.PING_PONG),
    ),
    "pairs": (Tile(128, 128, _SPLIT, essential=_SPLIT), Tile(128, 64), Tile(64, 64)),
    "tf32": (Tile(128, 256), Tile(192, 128, essential=_WHOLE), Tile(128, 64), Tile(64, 64, _SPLIT, _WHOLE)),
    "digits": (
        Tile(128, 256),
        Tile(128, 128, _SPLIT, essential=_WHOLE),
        Tile(64, 64, _SPLIT, essential=_SPLIT),
        Tile(192, 128),
        Tile(128, 64),
        Tile(64, 32),
    ),
    "native": (
        Tile(128, 128, _SPLIT | Use.LAST_WAVE, essential=_WHOLE),
        Tile(128, 64, _SPLIT),
        Tile(64, 64, _SPLIT, essential=_SPLIT),
        Tile(64, 32, _SPLIT),
        Tile(64, 16),
        Tile(64, 64, _SWAPPED | Use.SPLIT_K),
        Tile(128, 64, _SWAPPED | Use.SPLIT_K),
    ),
}
# Batch-invariant and grouped float32 cannot use FP16x3, whose guard decides for many rows at once.
_INLINE_TILES = shortlist(
    {"inline": (Tile(128, 64), Tile(64, 64), Tile(64, 32), *(Tile(64, n, _SWAPPED) for n in (16, 32)))}, False
)


class Hopper(Tiled[HopperTiling]):
    name = "hopper"
    features = Tiled.features | Feature.BATCH_INVARIANCE | Feature.GROUPS
    multiplies_fp8 = True
    has_maps = True
    config_type = HopperTiling
    default_tiles = DEFAULT_TILES

    def packs(self, operand: GemmOperand, config: HopperTiling) -> bool:
        return not operand.is_mappable and (config.pack or not _can_gather(operand))

    def block(self, side: int, config: HopperTiling) -> tuple[int, int]:
        return (config.columns - config.n_remainder if side else config.warpgroup_rows), config.depth

    def configs(self, problem: Problem, wanted: Shortlist | None) -> Iterator[HopperTiling]:
        require(self.card.capability == 90, "it needs a Hopper GPU")
        require(not views.needs_wide_indices(problem), "a size is past TMA's reach")
        skipped = ("widened",) if problem.dtype.real is dtypes.float64 else ("native", "widened")
        usable = {key: recipe for key, recipe in self.recipes(problem).items() if key not in skipped}
        require(usable, f"tensor cores cannot multiply {problem.dtype} at precision {problem.precision!r}")
        if invariance.is_asked(problem):
            fixed, is_hoppers = invariance.fixed_recipe(self.recipes(problem), problem, self.card)
            require(is_hoppers, "the portable kernel sums these dtypes")
            usable, wanted = {fixed: usable[fixed]}, wanted and {**wanted, **_INLINE_TILES}
        for key, recipe in usable.items():
            # Tiles are not square, so the transpose may fit them better; but it must not slow the stores.
            # Of complex128 operands only B is read in place in every layout.
            is_as_fast = not (recipe.is_split or problem.dtype.is_complex) and stores.is_mappable_result(
                problem
            )
            may_swap = problem.m < problem.n or is_as_fast or problem.dtype is dtypes.complex128
            if problem.ragged:  # a short group's weights are then split in registers, not in shared memory
                may_swap = key == "inline" and problem.ragged == "m" and problem.m <= 32 * problem.count
            may_swap &= not (invariance.is_asked(problem) and problem.dtype.is_complex)
            for swap in (False, True) if may_swap and not problem.symmetric else (False,):
                if wanted is not None and not any(tile[0] == key and tile[3] == swap for tile in wanted):
                    continue
                a, b = operands_of(problem, recipe, swap)
                require(_reads_runs(a, b), "TMA cannot read these operands' runs of K")
                for pack in (False, True) if _can_gather(a) else (False,):
                    base = HopperTiling(key, 0, 0, 0, 0, 0, swap=swap, pack=pack)
                    for config in self._tilings(base, a, b, wanted):
                        uses = wanted and wanted[key, config.rows, config.columns, swap, config.turns]
                        yield from self._variants(problem, config, uses or None)

    def essentials(self, problem: Problem) -> Iterator[HopperTiling]:
        """Give each FP16x3 config the BF16x6 level, so that a program's products share their binaries."""
        return (replace(x, triples=x.recipe == "pairs") for x in super().essentials(problem))

    def accepts(self, problem: Problem, config: HopperTiling) -> bool:
        product = self.product(problem.batched(), config)
        if not _holds(config.rows, config.columns, product.a, product.b, config.pack):
            return False
        if invariance.is_asked(problem) and (
            views.needs_wide_indices(problem) or not _reads_runs(product.a, product.b)
        ):
            return False
        if config.turns and not _suits_ping_pong(product):
            return False
        if config.overlap and config.overlap not in stores.overlaps(product):
            return False
        if config.tail and not (_is_in_place(product) and product.scheduler.tiles > self.card.sms):
            return False
        return self._fits(product) and (config.cluster == 1 or product.k >= 4 * config.depth)

    def _tilings(
        self, base: HopperTiling, a: GemmOperand, b: GemmOperand, wanted: Shortlist | None
    ) -> Iterator[HopperTiling]:
        recipe, is_plain = a.recipe, _is_plain(a.recipe)
        for rows, columns, turns in self._tiles(a, b):
            if wanted is not None and not (
                (base.recipe, rows, columns, base.swap, turns) in wanted
                and may_win(a, b, rows, columns, self.card)
            ):
                continue
            if not (_holds(rows, columns, a, b, base.pack) and columns < 2 * max(b.rows, _narrowest(b))):
                continue
            depth = _SWIZZLE_BYTES // recipe.primitive.itemsize
            # A stage has a fixed cost, which small tiles and slow products spread over twice the depth.
            is_light = recipe.products == 1 and (rows + columns <= 192 or not is_plain)
            # Each way to load a short K or M would be one more binary.
            is_short = (is_light and a.depth <= depth and rows != columns) or (a.rows <= 32 and columns > 64)
            if wanted is not None and is_plain and is_short:
                continue
            depth *= 2 if is_light and a.depth > depth and recipe.interval % (2 * depth) == 0 else 1
            band = (1024 if a.nbytes + b.nbytes < self.card.l2 // 2 else 2048) // rows
            config = replace(
                base, rows=rows, columns=columns, depth=depth, warps=rows // 16, band=band, turns=turns
            )
            staged = list(self._staged(product := TiledProduct(a, b, config, self.card)))
            yield from (
                staged if wanted is None or not is_plain else staged[-1:] if columns <= 16 else staged[:1]
            )
            is_wanted = wanted is None or Use.OVERLAP in wanted[base.recipe, rows, columns, base.swap, turns]
            if (
                is_plain
                and is_wanted
                and not (a.problem.symmetric or turns or invariance.is_asked(a.problem))
            ):
                for overlap in stores.overlaps(product):
                    yield from self._staged(TiledProduct(a, b, replace(config, overlap=overlap), self.card))

    def _staged(self, product: TiledProduct[HopperTiling]) -> Iterator[HopperTiling]:
        """Yield the config with as many stages as fit.

        A lone warpgroup may also leave half of the shared memory to a second block, or to the next launch.
        """
        fixed = _taken_bytes(product) + product.config.warps // 4 * epilogue.store_sizes(product).group_bytes
        for share in (1, 2) if product.config.warps == 4 else (1,):
            room = self.card.shared // share - fixed
            if (stages := min(_STAGES[-1], room // _stage_bytes(product.config, product.recipe))) in _STAGES:
                yield replace(product.config, stages=stages)

    def _tiles(self, a: GemmOperand, b: GemmOperand) -> Iterator[tuple[int, int, bool]]:
        """Yield each tile's rows and columns, and whether it runs in ping-pong."""
        has_one_accumulator = _is_plain(a.recipe) and a.recipe.interval == 0
        waves = a.problem.count * ceil_div(a.rows, 128) * ceil_div(b.rows, 128) / self.card.sms
        for rows, widths in _COLUMNS.items():
            if rows < 2 * max(a.rows, WARPGROUP_ROWS) and (rows < 192 or _is_plain(a.recipe)):
                yield from (
                    (rows, n, False)
                    for n in widths
                    if n.bit_count() == 1 or (has_one_accumulator and waves > 0.25)
                )
        if has_one_accumulator and waves > 2 and a.rows > WARPGROUP_ROWS and not a.problem.symmetric:
            yield from ((128, columns, True) for columns in _PING_PONG_COLUMNS)

    def _variants(self, problem: Problem, config: HopperTiling, uses: Use | None) -> Iterator[HopperTiling]:
        """Yield the tile's split-K, cluster and SYRK variants: those in `uses`, or with None all."""
        product = self.product(problem, config)
        if config.turns and not _suits_ping_pong(product):
            return
        if product.scheduler.across < min(product.scheduler.down, 13):
            config = replace(config, band=1)  # neighbours then read the larger operand's tile together
        if invariance.is_asked(problem):
            yield config
            return
        # Below this size three more launches cost every product more than they save the rare one.
        if isinstance(product.recipe, Fp16x3) and problem.operations >= 2**33 and config.columns == 128:
            config = replace(config, triples=True)
        for split in (config,) if config.turns or config.overlap else self._splits(config, product, uses):
            yield split
            yield from () if uses else self._clusters(split, product)
        if problem.symmetric and config.rows == config.columns and not config.n_remainder:
            config = replace(config, triangle=True)
            yield from self._splits(config, self.product(problem, config), uses)

    def _splits(
        self, config: HopperTiling, product: TiledProduct[HopperTiling], uses: Use | None
    ) -> Iterator[HopperTiling]:
        sms, tiles, longest = self.card.sms, product.scheduler.tiles, product.k // (4 * config.depth)
        yield config
        if uses is None or Use.SPLIT_K in uses:
            for splits in split_counts(tiles, longest, sms * self._occupancy(product)):
                yield replace(config, splits=splits)
        last_wave = tiles % sms if tiles > sms and (uses is None or Use.LAST_WAVE in uses) else 0
        if last_wave and _is_in_place(product) and config.warps > 4 and not config.n_remainder:
            splits = min(sms // last_wave, longest, 8)
            if splits > 1:
                yield replace(config, splits=splits, tail=True)

    def _clusters(self, config: HopperTiling, product: TiledProduct[HopperTiling]) -> Iterator[HopperTiling]:
        """Yield the config in clusters that multicast an operand whose rows straddle cache lines.

        L2 takes twice as long over such a row. Sharing other operands gains nothing.
        """
        if not _is_plain(product.recipe) or config.warps == 4 or config.swap or product.k < 4 * config.depth:
            return
        a, b = (x.is_mappable and x.straddling > 0 for x in (product.a, product.b))
        for rows, columns, gains in ((2, 1, b), (1, 2, a), (2, 2, a or b)):
            if gains and rows <= product.scheduler.down and columns <= product.scheduler.across:
                clustered = replace(config, cluster_rows=rows, cluster_columns=columns)
                if self._fits(TiledProduct(product.a, product.b, clustered, self.card)):
                    yield clustered

    def _fits(self, product: TiledProduct[HopperTiling]) -> bool:
        """Whether the tiles, with those that only fill a cluster up, keep to the waves planned for them."""
        if product.config.cluster > 2:
            return product.scheduler.items <= self.card.sms - _STRANDED
        return (
            not product.config.tail
            or 0 < product.scheduler.split_tiles * product.scheduler.splits <= self.card.sms
        )

    def _occupancy(self, product: TiledProduct[HopperTiling]) -> int:
        """Return how many blocks an SM holds."""
        if product.config.warps > 4:
            return 1
        taken = _taken_bytes(product) + epilogue.store_sizes(product).group_bytes
        return 2 if 2 * taken <= self.card.shared else 1

    def _store_sizes(self, product: TiledProduct[HopperTiling]) -> StoreSizes:
        return epilogue.store_sizes(
            product, (self.card.shared - _taken_bytes(product)) // (product.config.warps // 4)
        )

    def bf16x6_tiling(self, config: HopperTiling) -> HopperTiling:
        return replace(config, depth=config.depth // 2, stages=config.stages * 4 // 3)

    def native_loop(self, product: TiledProduct[Tiling], config: Tiling, inputs: LoopInputs) -> Step:
        return loop_step(product, config, inputs)

    def main_loop(self, product: TiledProduct[HopperTiling], inputs: LoopInputs) -> Step:
        config, store_sizes = product.config, self._store_sizes(product)
        gathers, n_remainder, rows = (
            _can_gather(product.a) and not config.pack,
            config.n_remainder,
            config.warpgroup_rows,
        )
        recipe, a, b, schedule, predicate = inputs
        copied = _copied_rows(product)
        if product.problem.ragged == "k":
            a, b = _windowed(a), _windowed(b)
        if isinstance(recipe, InlineBf16x6) and recipe.by_element:
            recipe = replace(recipe, swapped=config.swap)
        if gathers:
            a = product.a.gathered()
        elif copied < rows and isinstance(a.source, TensorMap):
            a = a._replace(source=replace(a.source, rows=copied))
        if n_remainder and isinstance(b.source, TensorMap):
            block = (config.depth, n_remainder) if b.transposed else (n_remainder, config.depth)
            b = b._replace(n_remainder=replace(b.source, block=block))
        sizes = HopperSizes(
            roles=_roles(config, gathers),
            groups=config.rows // rows,
            tiles_in_flight=1 + config.turns,
            cluster=config.cluster,
            rows=rows,
            columns=config.columns - n_remainder,
            n_remainder=n_remainder,
            depth=config.depth,
            stages=config.stages,
            gathers=gathers,
            copied_rows=copied,
            store=store_sizes,
            room=store_sizes.room(config.warps // 4),
        )
        result, c_descriptor = (
            stores.result(product, store_sizes.span > 0),
            epilogue.tensor_map(product, store_sizes),
        )
        blocks = minimum(product.scheduler.items, self.card.sms * self._occupancy(product))
        return Step(
            "kernels.hopper.device.main_loop.multiply",
            (a, b, schedule, result, c_descriptor, predicate, product.with_promotion(recipe), sizes),
            blocks - blocks % config.cluster if config.cluster > 1 else blocks,
            registers=128 if config.warps == 4 else None,
            cluster=config.cluster,
            room=sizes.room,
        )

    def estimate(self, problem: Problem, config: HopperTiling) -> float:
        product = self.product(problem, config)
        usage = Usage(
            packed=[operand for operand in (product.a, product.b) if self.packs(operand, config)],
            occupancy=self._occupancy(product),
            copied_rows=config.rows // config.warpgroup_rows * _copied_rows(product),
            stores=epilogue.store_path(product),
            ping_pong=config.turns,
            has_n_remainder=config.n_remainder > 0,
        )
        return costs.seconds(product, usage)


def _is_plain(recipe: Recipe) -> bool:
    """Whether it is one product by wgmma."""
    return recipe.products == 1 and recipe.primitive is not dtypes.float64


def _narrowest(b: GemmOperand) -> int:
    return 8 if _is_plain(b.recipe) and not b.maps_transposed else 16


def _holds(rows: int, columns: int, a: GemmOperand, b: GemmOperand, pack: bool) -> bool:
    """Whether a tile is wide enough for these operands' loads, and its accumulators fit the registers."""
    recipe = a.recipe
    per_element = recipe.accumulator.itemsize // 4 + (recipe.interval > 0) + (recipe.terms > 1)
    per_element += 2 * isinstance(recipe, InlineBf16x6)
    registers, _ = _registers(rows // WARPGROUP_ROWS, _can_gather(a) and not pack)
    return columns >= _narrowest(b) and per_element * columns // 2 + _OTHER_REGISTERS <= registers


def _reads_runs(a: GemmOperand, b: GemmOperand) -> bool:
    """Whether K is whole, or else both operands can be `_windowed`."""
    return a.problem.ragged != "k" or all(
        x.is_own_plane and x.maps_transposed and x.depth > 1 and x.nbytes >= _LEAST_WINDOWED_BYTES
        for x in (a, b)
    )


def _windowed(descriptor: OperandDescriptor) -> OperandDescriptor:
    """Map an MN-major operand as a stack of windows, one stage deep, that start at each value of K.

    A box that starts above its window has zeros there, which lets a run of K have any length.
    """
    source = descriptor.source
    assert isinstance(source, TensorMap)
    (_, k, columns), stride = source.shape, source.strides[1]
    windows = replace(source, shape=(k, source.block[0], columns), strides=(stride, stride))
    return descriptor._replace(source=windows)


def _is_in_place(product: TiledProduct[HopperTiling]) -> bool:
    return product.a.is_mappable and product.b.is_mappable


def _copied_rows(product: TiledProduct[HopperTiling]) -> int:
    """Return how many of a warpgroup's rows of A are loaded.

    TMA is slow at filling in zeros, and rows past A's end reach only elements past C's.
    """
    a, whole = product.a, product.config.warpgroup_rows
    if isinstance(a.recipe, InlineBf16x6) or a.maps_transposed or _can_gather(a):
        return whole
    return next((rows for rows in (16, 32) if a.rows <= rows), whole)


def _can_gather(operand: GemmOperand) -> bool:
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


def _roles(config: HopperTiling, gathers: bool) -> tuple[Role, ...]:
    groups = config.warps // 4
    # In ping-pong a thread holds up to 192 sums, and is given all that the fetching warps can spare.
    consumer, producer = (240, 24) if config.turns else _registers(groups, gathers)
    # Every warp must reach the cluster's barrier, even the three that only fill a warpgroup up.
    fetching = (4,) if gathers else (1, 1, 2) if config.cluster > 1 else (1,)
    return (Role(4, consumer),) * groups + tuple(Role(warps, producer) for warps in fetching)


def _stage_bytes(config: HopperTiling, recipe: Recipe) -> int:
    itemsize = 4 if isinstance(recipe, InlineBf16x6) else recipe.terms * recipe.primitive.itemsize
    return (config.rows + config.columns) * config.depth * itemsize


def _taken_bytes(product: TiledProduct[HopperTiling]) -> int:
    """Return the shared memory of everything but the epilogue store."""
    config, recipe = product.config, product.recipe
    planes = recipe.terms * config.columns * config.depth * 2 if isinstance(recipe, InlineBf16x6) else 0
    return _BARRIER_BYTES + config.warps // 4 * planes + config.stages * _stage_bytes(config, recipe)


def _suits_ping_pong(product: TiledProduct[HopperTiling]) -> bool:
    """Whether TMA can store C in whole sectors, without which a lone warpgroup stores too slowly."""
    if product.problem.ragged or product.scheduler.split_tiles:  # it needs items that are all alike
        return False
    return stores.path(product) == "vectors" and not is_ragged(product.problem.c)
