"""The Hopper kernel: which tiles it offers, and how each is laid out. The program is `programs.hopper`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from anymul.backends.base import ceil_div, require
from anymul.backends.cuda.common import costs, stores, views
from anymul.backends.cuda.common.arguments import GROUP_ROWS, Feed, Gate, Schedule
from anymul.backends.cuda.common.operands import Operand
from anymul.backends.cuda.common.tiled import Layout, Tiled, Tiling, operands_of, split_counts
from anymul.backends.cuda.steps import Step, TensorMap
from anymul.core import dtypes
from anymul.core.problem import Problem
from anymul.numerics.recipes import Recipe

_COLUMNS = {192: (192, 128, 64), 128: (256, 160, 128, 96, 64, 32), 64: (128, 64, 32, 16, 8)}  # by height
_COLUMNS_IN_TURNS = (192, 128)  # of tiles of 128 rows
_STRANDED = 12  # processors that clusters of four may leave out, since a cluster cannot span their groups
_LINE_BYTES = 128  # the widest swizzle
_STAGES = range(3, 17)
_BARRIER_BYTES = 2048  # with the alignment of what follows them
_OTHER_REGISTERS = 32  # what a multiplying thread needs beside its sums


@dataclass(frozen=True)
class Role:
    warps: int
    registers: int  # of each thread


@dataclass(frozen=True)
class Shape:
    """The program's compile-time sizes."""

    roles: tuple[Role, ...]
    groups: int  # of four warps, that multiply a tile together
    teams: int  # of those groups, which take turns
    cluster: int
    rows: int  # of each warpgroup's part of the tile
    columns: int  # a power of two
    rim: int  # the tile's other columns
    depth: int
    stages: int
    gathers: bool  # A is a `Matrix`, and not a tensor map
    copied_rows: int  # of each warpgroup's part of A
    finishing: stores.Finishing
    room: int  # bytes of shared memory for it, past the compiler's


class Hopper(Tiled):
    name = "hopper"
    multiplies_fp8 = True

    def packs(self, operand: Operand, config: Tiling) -> bool:
        return not operand.is_mappable and (config.pack or not _can_gather(operand))

    def block(self, side: int, config: Tiling) -> tuple[int, int]:
        return (config.columns - config.rim if side else config.group_rows), config.depth

    def candidates(self, problem: Problem) -> Iterator[Tiling]:
        require(self.card.capability == 90, "it needs a Hopper GPU")
        require(problem.modulus is None, "it does not reduce by a modulus")
        require(not views.needs_wide_indices(problem), "a size is past the copy engine's reach")
        skipped = ("widened",) if problem.dtype.real is dtypes.float64 else ("native", "widened")
        usable = {key: recipe for key, recipe in self.recipes(problem).items() if key not in skipped}
        require(usable, f"tensor cores cannot multiply {problem.dtype} at precision {problem.precision!r}")
        for key, recipe in usable.items():
            # Tiles are not square, so the transpose may fit them better; but it must not slow the stores.
            # Of complex128 operands only B is read in place in every layout.
            is_as_fast = not recipe.is_split and stores.is_mappable_result(problem.c)
            may_swap = problem.m < problem.n or is_as_fast or problem.dtype is dtypes.complex128
            for swap in (False, True) if may_swap and not problem.symmetric else (False,):
                a, b = operands_of(problem, recipe, swap)
                for pack in (False, True) if _can_gather(a) else (False,):
                    for config in self._tilings(Tiling(key, 0, 0, 0, 0, 0, swap=swap, pack=pack), a, b):
                        yield from self._variants(problem, config)

    def _tilings(self, base: Tiling, a: Operand, b: Operand) -> Iterator[Tiling]:
        recipe, gathers = a.recipe, _can_gather(a) and not base.pack
        per_cell = recipe.sums.itemsize // 4 + (recipe.chunk > 0) + (recipe.planes > 1) + 2 * recipe.inline
        is_plain = _is_plain(recipe)
        narrowest = 8 if is_plain and not b.maps_transposed else 16
        for rows, columns, turns in self._tiles(a, b):
            groups = rows // GROUP_ROWS
            fits = per_cell * columns // 2 + _OTHER_REGISTERS <= _registers(groups, gathers)[0]
            if not (fits and narrowest <= columns < 2 * max(b.lines, narrowest)):
                continue
            depth = _LINE_BYTES // recipe.primitive.itemsize
            # A stage has a fixed cost, which small tiles and slow products spread over twice the depth.
            is_light = recipe.products == 1 and (rows + columns <= 192 or not is_plain)
            depth *= 2 if is_light and a.depth > depth and recipe.chunk % (2 * depth) == 0 else 1
            band = (1024 if a.nbytes + b.nbytes < self.card.l2 // 2 else 2048) // rows
            config = replace(
                base, rows=rows, columns=columns, depth=depth, warps=4 * groups, band=band, turns=turns
            )
            yield from self._staged(layout := Layout(a, b, config, self.card))
            if is_plain and not a.problem.symmetric:
                for overlapping in stores.overlapping(layout):
                    yield from self._staged(Layout(a, b, overlapping, self.card))

    def _staged(self, layout: Layout) -> Iterator[Tiling]:
        """A lone warpgroup may leave half of the memory to a second block, or to the next launch."""
        fixed = _taken_bytes(layout) + layout.config.warps // 4 * stores.finishing(layout).group_bytes
        for share in (1, 2) if layout.config.warps == 4 else (1,):
            room = self.card.shared // share - fixed
            if (stages := min(_STAGES[-1], room // _stage_bytes(layout.config, layout.recipe))) in _STAGES:
                yield replace(layout.config, stages=stages)

    def _tiles(self, a: Operand, b: Operand) -> Iterator[tuple[int, int, bool]]:
        """Their rows and columns, and whether warpgroups take turns."""
        has_one_sum = _is_plain(a.recipe) and a.recipe.chunk == 0
        waves = a.problem.count * ceil_div(a.lines, 128) * ceil_div(b.lines, 128) / self.card.processors
        for rows, widths in _COLUMNS.items():
            if rows < 2 * max(a.lines, GROUP_ROWS) and (rows < 192 or _is_plain(a.recipe)):
                yield from (
                    (rows, n, False) for n in widths if n.bit_count() == 1 or (has_one_sum and waves > 0.25)
                )
        if has_one_sum and waves > 2 and a.lines > GROUP_ROWS and not a.problem.symmetric:
            yield from ((128, columns, True) for columns in _COLUMNS_IN_TURNS)

    def _variants(self, problem: Problem, config: Tiling) -> Iterator[Tiling]:
        layout = self.layout(problem, config)
        if config.turns and not _suits_turns(layout):
            return
        if layout.across < min(layout.down, 13):
            config = replace(config, band=1)  # neighbours then read the larger operand's tile together
        # Below this size three more launches cost every product more than they save the rare one.
        if layout.recipe.scaled and problem.operations >= 2**33 and config.columns == 128:
            config = replace(config, triples=True)
        for split in (config,) if config.turns or config.overlap else self._splits(config, layout):
            yield split
            yield from self._clusters(split, layout)
        if problem.symmetric and config.rows == config.columns and not config.rim:
            config = replace(config, triangle=True)
            yield from self._splits(config, self.layout(problem, config))

    def _splits(self, config: Tiling, layout: Layout) -> Iterator[Tiling]:
        processors, longest = self.card.processors, layout.k // (4 * config.depth)
        yield config
        for splits in split_counts(layout.tiles, longest, processors * self._residents(layout)):
            yield replace(config, splits=splits)
        last_wave = layout.tiles % processors if layout.tiles > processors else 0
        is_in_place = layout.a.is_mappable and layout.b.is_mappable
        if last_wave and is_in_place and config.warps > 4 and not config.rim:
            splits = min(processors // last_wave, longest, 8)
            if splits > 1:
                yield replace(config, splits=splits, tail=True)

    def _clusters(self, config: Tiling, layout: Layout) -> Iterator[Tiling]:
        """L2 takes twice as long over a run that straddles two of its lines. Sharing others gains nothing."""
        if not _is_plain(layout.recipe) or config.warps == 4 or config.swap or layout.k < 4 * config.depth:
            return
        a, b = (x.is_mappable and x.straddling > 0 for x in (layout.a, layout.b))
        for rows, columns, gains in ((2, 1, b), (1, 2, a), (2, 2, a or b)):
            if gains and rows <= layout.down and columns <= layout.across:
                clustered = replace(config, cluster_rows=rows, cluster_columns=columns)
                if self._fits(Layout(layout.a, layout.b, clustered, self.card)):
                    yield clustered

    def _fits(self, layout: Layout) -> bool:
        """Whether the tiles, with those that only fill a cluster up, keep to the waves planned for them."""
        if layout.config.cluster > 2:
            return layout.items <= self.card.processors - _STRANDED
        return not layout.config.tail or 0 < layout.cut * layout.splits <= self.card.processors

    def _residents(self, layout: Layout) -> int:
        """Blocks to a processor."""
        if layout.config.warps > 4:
            return 1
        taken = _taken_bytes(layout) + stores.finishing(layout).group_bytes
        return 2 if 2 * taken <= self.card.shared else 1

    def _finishing(self, layout: Layout) -> stores.Finishing:
        return stores.finishing(
            layout, (self.card.shared - _taken_bytes(layout)) // (layout.config.warps // 4)
        )

    def triples_tiling(self, config: Tiling) -> Tiling:
        return replace(config, depth=config.depth // 2, stages=config.stages * 4 // 3)

    def main_loop(
        self, layout: Layout, recipe: Recipe, feeds: list[Feed], schedule: Schedule, gate: Gate | None
    ) -> Step:
        config, finishing = layout.config, self._finishing(layout)
        gathers, rim, rows = _can_gather(layout.a) and not config.pack, config.rim, config.group_rows
        a, b = feeds
        copied = _copied_rows(layout)
        if gathers:
            a = layout.a.gathered()
        elif copied < rows and isinstance(a.source, TensorMap):
            a = a._replace(source=replace(a.source, rows=copied))
        if rim and isinstance(b.source, TensorMap):
            block = (config.depth, rim) if b.transposed else (rim, config.depth)
            b = b._replace(rim=replace(b.source, block=block))
        shape = Shape(
            roles=_roles(config, gathers),
            groups=config.rows // rows,
            teams=1 + config.turns,
            cluster=config.cluster,
            rows=rows,
            columns=config.columns - rim,
            rim=rim,
            depth=config.depth,
            stages=config.stages,
            gathers=gathers,
            copied_rows=copied,
            finishing=finishing,
            room=finishing.room(config.warps // 4),
        )
        result, outlet = stores.result(layout, finishing.span > 0), stores.tensor_map(layout, finishing)
        blocks = min(layout.items, self.card.processors * self._residents(layout))
        return Step(
            "kernels.hopper.device.main_loop.multiply",
            (a, b, schedule, result, outlet, gate, layout.with_short_sums(recipe), shape),
            blocks - blocks % config.cluster,
            registers=128 if config.warps == 4 else None,
            cluster=config.cluster,
            room=shape.room,
        )

    def estimate(self, problem: Problem, config: Tiling) -> float:
        layout = self.layout(problem, config)
        packed = [operand for operand in (layout.a, layout.b) if self.packs(operand, config)]
        kind = {"pairs": " pairs", "inline": " inline", "native": " float64"}.get(config.recipe, "")
        rows = config.rows // config.group_rows * _copied_rows(layout)
        usage = costs.Usage(packed, self._residents(layout), rows, stores.stores(layout))
        return costs.estimate(layout, costs.LOOPS[f"hopper{kind}"], usage)


def _is_plain(recipe: Recipe) -> bool:
    """Whether it is one product by wgmma."""
    return recipe.products == 1 and recipe.primitive is not dtypes.float64


def _copied_rows(layout: Layout) -> int:
    """The copy engine is slow at filling in zeros, and rows of A past its end reach only cells past C's."""
    a, whole = layout.a, layout.config.group_rows
    if a.recipe.inline or a.maps_transposed or _can_gather(a):
        return whole
    return next((rows for rows in (16, 32) if a.lines <= rows), whole)


def _can_gather(operand: Operand) -> bool:
    """Asynchronous copies move four bytes or more, and wgmma would not see them without a fence."""
    is_loaded = operand.recipe.inline or operand.recipe.primitive is dtypes.float64
    is_alone = operand.side == 0 and not operand.problem.symmetric
    return is_loaded and is_alone and operand.is_own_plane and not operand.is_mappable


def _registers(groups: int, gathers: bool) -> tuple[int, int]:
    """For a thread that multiplies, and for one that fetches."""
    # A processor has 512 for each thread of a group, and a lone warpgroup's block takes half.
    producer = 88 if gathers else 32 if groups == 3 else 40
    return ((256 if groups == 1 else 512) - producer) // groups // 8 * 8, producer


def _roles(config: Tiling, gathers: bool) -> tuple[Role, ...]:
    groups = config.warps // 4
    # In turns a thread holds up to 192 sums, and is given all that the fetching warps can spare.
    consumer, producer = (240, 24) if config.turns else _registers(groups, gathers)
    # Every warp must reach the cluster's barrier, even the three that only fill a warpgroup up.
    fetching = (4,) if gathers else (1, 1, 2) if config.cluster > 1 else (1,)
    return (Role(4, consumer),) * groups + tuple(Role(warps, producer) for warps in fetching)


def _stage_bytes(config: Tiling, recipe: Recipe) -> int:
    itemsize = 4 if recipe.inline else recipe.planes * recipe.primitive.itemsize
    return (config.rows + config.columns) * config.depth * itemsize


def _taken_bytes(layout: Layout) -> int:
    """All the shared memory but that for finishing."""
    config, recipe = layout.config, layout.recipe
    planes = recipe.planes * config.columns * config.depth * 2 if recipe.inline else 0
    return _BARRIER_BYTES + config.warps // 4 * planes + config.stages * _stage_bytes(config, recipe)


def _suits_turns(layout: Layout) -> bool:
    """A lone warpgroup stores too slowly, unless the copy engine takes whole sectors from it."""
    return stores.stores(layout) == "vectors" and not costs.is_ragged(layout.problem.c)
