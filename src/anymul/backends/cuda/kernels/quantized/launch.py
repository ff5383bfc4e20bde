"""The launch of the Hopper kernel for quantised operands: its config, shared memory and tensor maps."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, cast

from anymul.backends.base import ceil_div, round_up
from anymul.backends.cuda.common import stores, views
from anymul.backends.cuda.common.arguments import WARPGROUP_ROWS, OperandDescriptor, Result, Schedule
from anymul.backends.cuda.common.operands import mapped
from anymul.backends.cuda.common.product import TiledProduct
from anymul.backends.cuda.kernels.hopper import epilogue
from anymul.backends.cuda.kernels.hopper.arguments import HopperTiling, StoreSizes
from anymul.backends.cuda.kernels.quantized.arguments import decodes_in_halves
from anymul.backends.cuda.runtime.cards import Card
from anymul.backends.cuda.steps import Number, Pointer, Step, TensorMap
from anymul.core import dtypes
from anymul.core.dtypes import DType
from anymul.core.encoding import UNIT, Encoding
from anymul.core.operands import Operand, Slot
from anymul.core.problem import Problem
from anymul.core.symbolic import maximum, minimum
from anymul.numerics.recipes import Recipe

CHUNK = 64  # of K, that is decoded at a time
BOX_BYTES = 128  # of the widest swizzled row
_SWIZZLE_BYTES = 1024  # to which a swizzled buffer is aligned
_RESERVED_BYTES = 1024  # of shared memory, that the driver takes for each block
_TRITON_BYTES = 1024
_STAGING_BYTES = 4096  # for each warp's pieces of C
_PRODUCER_REGISTERS = 24
_MOST_STAGES, _LONGEST_WINDOW = 8, 1024
_WINDOW_ROW_BYTES = 64
_MOST_SUM_BYTES = 26 << 10  # of an SM, beside the stages. More sums wait, and take the stages' place


@dataclass(frozen=True)
class QuantizedTiling:
    """A config. With `swap`, which decoding needs, a tile's rows are the weight's and its columns x's."""

    rows: int
    columns: int
    depth: int
    stages: int
    warps: int  # that multiply
    occupancy: int = 1  # blocks that an SM has room for
    window: int = 1  # stages whose scales are loaded together
    splits: int = 0  # split-K over a cluster, which computes one tile. With 0 the blocks are persistent
    band: int = 8  # rows of tiles in a raster group (GROUP_M)
    swap: bool = True
    parts: int = 1  # of each stage's K, for different warpgroups
    recipe: str = "narrow"  # or "native": float32 on the CUDA cores

    @property
    def plain(self) -> HopperTiling:
        """The tiling of the plain product with the same tiles."""
        tile = self.rows, self.columns, self.depth, self.stages, self.warps
        return HopperTiling(self.recipe, *tile, swap=self.swap, band=self.band)

    @property
    def most_splits(self) -> int:
        return 1 if not self.splits else 8 if self.columns <= 64 else 4


@dataclass(frozen=True)
class Window:
    """A field's place among the columns of 16 bytes that hold its entries for a few stages."""

    name: str
    dtype: DType
    itemsize: int
    span: int
    depth: int  # of a stage, whose entries one thread loads
    shared: int  # weights of those that always have the same entry
    vector: int  # entries in one load
    rows: int
    columns: int
    offset: int  # in shared memory


@dataclass(frozen=True)
class StageShare:
    """One operand's share of a stage, and of a window."""

    rows: int
    boxes: int
    box_bytes: int
    width: int  # of a box, in its tensor map's elements
    offset: int
    fields: tuple[Window, ...]


@dataclass(frozen=True)
class Decoder:
    """How to decode: the encoding, and the index of each field that it has among the windows."""

    encoding: Encoding
    rounded: DType  # the type that a weight is rounded to
    in_halves: bool
    scales: int
    zeros: int = 0
    minimums: int = 0
    block_scales: int = 0
    block_minimums: int = 0
    high_bits: int = 0

    @property
    def converts_integers(self) -> bool:
        """Whether the codes are integers that fit in a bfloat16's digits."""
        return self.encoding.levels.bits < 8 and not self.encoding.levels.table


@dataclass(frozen=True)
class RingLayout:
    """The layout of shared memory, in bytes: | stages | windows | sums | full, empty and sums' barriers |."""

    sides: tuple[StageShare, StageShare]
    stage_bytes: int
    windows: int
    window_bytes: int
    sums: int  # where split-K's partial sums arrive: at 0 in the stages' place, or after the windows
    sum_pitch: int
    full: int
    empty: int
    room: int


@dataclass(frozen=True)
class QuantizedSizes(RingLayout):
    """The program's compile-time sizes."""

    weights: Decoder | None  # None on the fp8 units
    recipe: Recipe
    x: DType
    copied: int  # rows of x, where the CUDA cores multiply them; else 0
    depth: int
    grain: int  # of which K is a multiple
    parts: int
    part_depth: int
    stages: int
    window_depth: int
    groups: int  # of four warps, that multiply
    blocks: int  # of 64 rows, for each of those
    swap: bool
    reduces: bool  # a block computes one slice of one tile, and is not persistent
    registers: tuple[int, ...]  # of each warpgroup's threads, the producer's last
    store: StoreSizes | None


class Addressing(NamedTuple):
    """What the program needs to know of the operands, beside their tensor maps."""

    left_starts: tuple[Number, ...]  # of the fields in a row
    right_starts: tuple[Number, ...]
    left_places: tuple[Number, ...]  # batch strides, counted in matrices
    right_places: tuple[Number, ...]
    box_bytes: tuple[Number, Number]  # that TMA delivers of each side for a stage, without a window's
    splits: Number
    inverse: Number  # 2**16 / splits, rounded up
    stages: Number  # of a slice of K
    longer: Number  # the first slices, which have one stage more


def _windows(dtype: DType, rows: int, offset: int, config: QuantizedTiling) -> tuple[tuple[Window, ...], int]:
    """Lay an operand's fields out from `offset` on, and return them and their end."""
    if not isinstance(dtype, Encoding):
        return (), offset
    sections = [(name, each, each.itemsize, span) for name, each, span in dtype.fields.values()]
    if "high_bits" in dtype.planes:
        sections.insert(0, ("high_bits", dtypes.uint8, UNIT, CHUNK))
    fields, alignment = [], UNIT  # of a section's start
    for name, each, itemsize, span in sections:
        depth = (
            config.depth // config.parts // (4 if dtype.scheme.block_scales and name != "high_bits" else 1)
        )
        shared = math.gcd(span, depth)
        vector = math.gcd(alignment // itemsize, depth // span if span == shared else 1)
        # A persistent block's windows start at multiples of their depth, and a split-K slice at any stage.
        reach, step = (
            config.window * config.depth,
            config.depth if config.splits else config.window * config.depth,
        )
        entries = (span - math.gcd(span, step) + reach - 1) // span + 1 if span else 1
        grain = math.gcd(alignment, itemsize * (step // span if span and step % span == 0 else 1))
        columns = ceil_div(entries * itemsize + UNIT - grain, UNIT)
        fields.append(Window(name, each, itemsize, span, depth, shared, vector, rows, columns, offset))
        offset += columns * UNIT * rows
        alignment = math.gcd(alignment, itemsize * (CHUNK // span if span and CHUNK % span == 0 else 1))
    return tuple(fields), offset


def _row_bytes(dtype: DType, depth: int) -> int:
    return depth * dtype.planes["codes"] // 8 if isinstance(dtype, Encoding) else depth * dtype.itemsize


@cache
def memory(left: DType, right: DType, config: QuantizedTiling) -> RingLayout:
    """Return the layout for operands of these types."""
    right_bytes = config.columns * _row_bytes(right, config.depth)
    stage_bytes = right_bytes + config.rows * _row_bytes(left, config.depth)
    end = first = config.stages * stage_bytes
    sides = []
    for dtype, rows, offset in ((left, config.rows, right_bytes), (right, config.columns, 0)):
        nbytes = min(_row_bytes(dtype, config.depth // config.parts), BOX_BYTES)
        boxes = _row_bytes(dtype, config.depth) // nbytes
        fields, end = _windows(dtype, rows, end, config)
        sides.append(StageShare(rows, boxes, nbytes * rows, nbytes // dtype.itemsize, offset, fields))
    windows = 1 + ceil_div(config.stages - 1, config.window)
    loop_bytes = first + windows * (end - first)
    pitch = 4 * config.rows + 16  # which spreads a warp's stores over the banks
    sum_bytes = (config.columns + config.most_splits - 1) * config.parts * pitch if config.splits else 0
    sums = loop_bytes if sum_bytes * config.occupancy <= _MOST_SUM_BYTES else 0
    full = max(loop_bytes, sums + sum_bytes)
    empty = full + 8 * config.stages
    room = round_up(empty + 8 * (config.stages + 1), 128) + _SWIZZLE_BYTES
    return RingLayout((sides[0], sides[1]), stage_bytes, windows, end - first, sums, pitch, full, empty, room)


@cache
def fitted(weights: DType, x: DType, tile: QuantizedTiling, card: Card) -> QuantizedTiling | None:
    """Return the tile with the longest window and the most stages that fit, or None if two stages do not."""
    tile = replace(tile, depth=min(tile.depth, tile.parts * BOX_BYTES * CHUNK // _row_bytes(weights, CHUNK)))
    operands = (weights, x) if tile.swap else (x, weights)
    windows = [replace(tile, stages=2, window=2**i) for i in range(5) if tile.depth << i <= _LONGEST_WINDOW]
    short = [
        each for each in windows if memory(*operands, each).window_bytes <= _WINDOW_ROW_BYTES * tile.rows
    ]
    room = _room(tile, card) - (0 if tile.splits else tile.warps * _STAGING_BYTES)
    configs = (replace((short or windows[:1])[-1], stages=count) for count in range(_MOST_STAGES, 1, -1))
    return next((config for config in configs if memory(*operands, config).room <= room), None)


def _room(config: QuantizedTiling, card: Card) -> int:
    """Return the bytes of shared memory that a block has for itself, and not for the driver or Triton."""
    return (card.shared + _RESERVED_BYTES) // config.occupancy - _RESERVED_BYTES - _TRITON_BYTES


def _described(operand: Operand, side: StageShare) -> tuple[OperandDescriptor, TensorMap, tuple[Number, ...]]:
    """Return the tensor maps of a quantised operand's codes and fields, and where in a row those start."""
    encoding, k = cast(Encoding, operand.view.dtype), operand.view.columns
    starts = [encoding.offsets(k)[field.name] for field in side.fields]
    rows, pointer = replace(operand.view, dtype=dtypes.uint8), Pointer(operand.slot, dtypes.uint8)
    codes = mapped(rows.resized(-1, starts[0]), pointer, (side.rows, side.width))
    fields = mapped(rows.resized(-1, encoding.row_bytes(k)), pointer, (side.rows, UNIT))
    return codes, cast(TensorMap, fields.source), tuple(map(Number, starts))


def _registers(config: QuantizedTiling) -> tuple[int, tuple[int, ...]]:
    """Return the registers of a thread at launch, and then of each warpgroup's."""
    groups = config.warps // 4
    at_most = 512 // config.occupancy // (groups + 1) // 8 * 8  # an SM has 512 for each thread of a group
    consumer = min(240, (at_most * (groups + 1) - _PRODUCER_REGISTERS) // groups // 8 * 8)
    needed = round_up(ceil_div(groups * consumer + _PRODUCER_REGISTERS, groups + 1), 8)
    return needed, (*[consumer] * (1 if config.splits else groups), _PRODUCER_REGISTERS)


def main_loop(
    problem: Problem,
    config: QuantizedTiling,
    product: TiledProduct[HopperTiling],
    schedule: Schedule,
    x: OperandDescriptor | None,
) -> Step:
    """Return the launch. `product` is the plain one with the same tiles. `x` describes a 16-bit A."""
    operands = [Operand(problem.a, Slot.A), Operand(problem.b.T, Slot.B)]
    left, right = operands[::-1] if config.swap else operands
    x_type = cast(TensorMap, x.source).pointer.dtype if x else right.view.dtype
    layout = memory(left.view.dtype, x_type, config)
    left_codes, left_fields, left_starts = _described(left, layout.sides[0])
    right_codes, right_fields, right_starts = (x, None, ()) if x else _described(right, layout.sides[1])
    right_map = cast(TensorMap, right_codes.source)
    # TMA is slow at filling in zeros, and rows past the end reach only elements past C's.
    copied = next((n for n in (1, 2, 4, 8) if right.view.rows <= n), config.columns)
    right_bytes = layout.sides[0].offset
    splits, stages = maximum(config.splits, 1), ceil_div(problem.k, config.depth)
    source = Addressing(
        left_starts,
        right_starts,
        left_codes.places,
        right_codes.places,
        (Number(layout.stage_bytes - right_bytes), Number(right_bytes // config.columns * copied)),
        Number(config.splits),
        Number(ceil_div(2**16, splits)),
        Number(stages // splits),
        Number(stages % splits),
    )
    groups, store, c_descriptor = config.warps // 4, None, None
    result: Result | None
    if config.splits:
        result, blocks = views.result(product.problem.transposed()), product.scheduler.tiles * config.splits
    else:
        store = epilogue.store_sizes(product, (_room(config, product.card) - layout.room) // groups)
        store = StoreSizes(store.piece) if store.span else store
        result, c_descriptor = stores.result(product, False), epilogue.tensor_map(product, store)
        blocks = minimum(product.scheduler.items, product.card.sms * config.occupancy)
    encoding, (at_launch, registers) = cast(Encoding, problem.b.dtype), _registers(config)
    is_narrow = config.recipe == "narrow"
    rounded = product.recipe.primitive if is_narrow else encoding.decoded
    indices = {field.name: i for i, field in enumerate(layout.sides[0].fields)}
    sizes = QuantizedSizes(
        **vars(layout),
        weights=Decoder(encoding, rounded, decodes_in_halves(encoding), **indices) if x else None,
        x=x_type,
        copied=copied * (not is_narrow),
        recipe=product.recipe,
        depth=config.depth,
        grain=next(x for x in (config.depth, 128, CHUNK, UNIT) if x <= config.depth and problem.k % x == 0),
        parts=config.parts,
        part_depth=config.depth // config.parts,
        stages=config.stages,
        window_depth=config.window * config.depth,
        groups=groups,
        blocks=config.rows * config.parts // groups // WARPGROUP_ROWS,
        swap=config.swap,
        reduces=config.splits > 0,
        registers=registers,
        store=store,
    )
    maps = left_codes.source, replace(right_map, rows=copied), left_fields, right_fields
    return Step(
        "kernels.quantized.device.main_loop.multiply",
        (*maps, source, schedule, result, c_descriptor, sizes),
        blocks,
        warps=config.warps if config.splits else 4,
        registers=at_launch,
        room=layout.room,
        cluster=config.splits or 1,
    )
