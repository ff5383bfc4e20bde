"""The general kernel: its configs, and the job of each attempt."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from anymul.backends.base import ceil_div, round_up
from anymul.backends.cpu.codegen.amx.primitives import AmxPrimitive, amx_order
from anymul.backends.cpu.codegen.ir import parts_of
from anymul.backends.cpu.codegen.memory import PAGE
from anymul.backends.cpu.codegen.primitives import Primitive, fallback_order, unguarded
from anymul.backends.cpu.codegen.tasks import Signature
from anymul.backends.cpu.isa import InstructionSet
from anymul.backends.cpu.kernels.base import CpuKernel, grid, less, rough_cycles, splits_near
from anymul.backends.cpu.kernels.blocked import groups, lookahead, loops, nests
from anymul.backends.cpu.kernels.blocked.amx import configs as amx
from anymul.backends.cpu.kernels.blocked.amx.costs import AmxCosts
from anymul.backends.cpu.kernels.blocked.blocking import BlockedConfig, Blocking, matrix_bytes
from anymul.backends.cpu.kernels.blocked.costs import SCATTERED_BYTES, Costs
from anymul.backends.cpu.machine import CORES, L2_BYTES, least_of_class
from anymul.backends.cpu.runtime.compiler import Code
from anymul.backends.cpu.runtime.jobs import Job, useful_threads
from anymul.backends.decomposition import oriented
from anymul.core.problem import Feature, Problem, TensorView

# Rows by vectors, for each number of registers. The first is the default, but for the narrowest products.
_TILES = {
    32: ((6, 4), (8, 3), (8, 2), (8, 1), (4, 4), (5, 5), (3, 7), (2, 4), (1, 4)),
    16: ((6, 2), (4, 3), (8, 1), (4, 2), (2, 4), (1, 4)),
}
_NARROW_TILE = (8, 1)
_WAYS = 8  # of a cache, in which rows that are whole pages apart share a few sets
_SKINNY = 64  # up to this many rows or columns, the other operand may be used too little to repay packing
_THIN = 16  # up to this many rows or columns, integers are also offered unguarded
_FEW_ROWS = 256  # beside so few, transposing B takes a twentieth of the time or more
_THIN_BLOCK_KIB = 256
_STREAMED_BLOCK_KIB = 512  # a larger one is slower even in a cache of 2 MiB, which A's rows share
_DEEP_L2_BYTES = 1 << 20
_SHALLOW_FEATURES = Feature.GATHER | Feature.QUANTIZED | Feature.SEMIRING | Feature.BATCH_INVARIANCE
_HALF_L2_KIB = min(L2_BYTES, loops.B_BLOCK_BYTES) // 2048
# A guarded integer product: the share of data that fits the first primitive, and the cost of the rest.
_FITTING_SHARE, _FALLBACK_SHARE, _ABANDONED_CYCLES = 0.7, 0.35, 3000


class Blocked(CpuKernel[BlockedConfig]):
    name = "blocked"
    features = CpuKernel.features | Feature.GATHER | Feature.QUANTIZED | Feature.SEMIRING
    features |= Feature.BATCH_INVARIANCE | Feature.GROUPS
    runtime_fields = ("split", "rows", "vectors", "depth", "chain", "block_kib", "pack_left", "pack_right")
    samples = (
        *((m, n, 512) for n, m in itertools.product((512, 32, 4, 2, 1), repeat=2)),
        (64, 64, 8192),
    )

    def defaults(self, problem: Problem) -> Iterator[BlockedConfig]:
        """Yield one tile and block size for each way to turn, pack and split the product."""
        if problem.ragged:
            configs = self._defaults_for(groups.typical(problem), False)
            yield from dict.fromkeys(groups.unsplit(problem, config) for config in configs)
            return
        for transposed in _orientations(self.isa, problem):
            turned = oriented(problem, transposed)
            # Turned the other way, a skinny product's long operand must not need transposing.
            is_slow = turned.n >= turned.m and not turned.b.row_major
            if transposed != _is_natural(problem) and is_slow:
                continue
            yield from self._defaults_for(turned, transposed)

    def _defaults_for(self, problem: Problem, transposed: bool) -> Iterator[BlockedConfig]:
        yield from self._on_amx(problem, transposed, amx.default_blocks)
        if amx.is_required(self.isa, problem):
            return
        primitives = [fallback_order(self.isa, problem)[0]]
        # Narrow integers must be checked and packed, which a thin product does not repay.
        if problem.dtype.is_exact and problem.dtype.itemsize >= 4 and min(problem.m, problem.n) <= _THIN:
            primitives.append(unguarded(self.isa, problem))
        for primitive in dict.fromkeys(primitives):
            yield from self._vector_defaults(problem, primitive, transposed)

    def _on_amx(self, problem: Problem, transposed: bool, blocks: amx.Blocks) -> Iterator[BlockedConfig]:
        for primitive in amx_order(self.isa, problem)[:1]:
            for (depth, block_kib), triangle, split in itertools.product(
                blocks(problem, primitive), _triangles(problem), amx.splits(problem)
            ):
                fields = (primitive.name, *amx.TILE, depth, amx.CHAIN, block_kib, True, True)
                yield BlockedConfig(*fields, transposed=transposed, split=split, triangle=triangle)

    def _vector_defaults(
        self, problem: Problem, primitive: Primitive, transposed: bool
    ) -> Iterator[BlockedConfig]:
        a, b, *_ = problem.views
        is_gathered = Feature.GATHER in problem.features
        # A gate's few rows fill the narrow tile, and leave the wide one no whole row of tiles.
        is_gate = is_gathered and problem.m * parts_of(problem.dtype) == _NARROW_TILE[0]
        is_narrow = is_gate or problem.n <= primitive.lanes(self.isa)
        rows, vectors = _NARROW_TILE if is_narrow else default_tile(self.isa, primitive)
        tile = primitive.name, rows // parts_of(problem.dtype), vectors
        # A shorter chain is as accurate, so the one for the class's least member serves them all.
        least_m = 1 if problem.batch_invariant else least_of_class(problem.m)
        chain = _chain(least_m, least_of_class(problem.n), problem.k)
        a_is_plain, b_is_plain = (primitive.reads_in_place and primitive.packed is x.dtype for x in (a, b))
        is_scattered = abs(a.column_stride) * a.dtype.itemsize > SCATTERED_BYTES
        pack_left = not a_is_plain or is_scattered or (a.conjugate and not a.row_major)
        pack_left |= isinstance(a, TensorView)
        # Without the dot kernel, a GEMV's weights come this way. Memory gives them faster one row at a time.
        pack_left |= problem.batch_invariant and transposed and is_narrow and a.nbytes > L2_BYTES
        depths, row_bytes = _depths(problem, primitive, chain), problem.n * primitive.packed.itemsize
        # Where all of B's columns fit one block, deeper blocks read longer runs of A's rows.
        fitting = [x for x in depths if a.row_major and x * row_bytes <= _HALF_L2_KIB << 10]
        # They also halve the passes over a large C, if B's block stays a few tiles wide.
        is_large = matrix_bytes(problem.c) > 2 * L2_BYTES and L2_BYTES >= _DEEP_L2_BYTES
        if is_large and a.row_major and not problem.features & _SHALLOW_FEATURES:
            fitting += depths[:2]
        depth = max(fitting, default=depths[0])
        block_kib = _HALF_L2_KIB
        if len(_blocks(problem, primitive)) > 1:  # each block of columns packs A again
            block_kib = _HALF_L2_KIB * 3 // 2 if pack_left else min(_HALF_L2_KIB, _STREAMED_BLOCK_KIB)
        if is_gathered and problem.m <= _SKINNY:  # the next block is prefetched beside this one
            block_kib = min(block_kib, _THIN_BLOCK_KIB)
        blocks = [(depth, chain, block_kib, pack_left, True)]
        if b_is_plain and not b.conjugate and _may_read_b_in_place(problem, primitive):
            blocks.append((depths[0], chain, _HALF_L2_KIB, pack_left, False))
        for block, triangle, split in itertools.product(blocks, _triangles(problem), _splits(problem, chain)):
            fields = tile + block
            yield BlockedConfig(*fields, transposed=transposed, split=split, triangle=triangle)

    def tunable(self, problem: Problem) -> Iterator[BlockedConfig]:
        for transposed in () if problem.ragged else _orientations(self.isa, problem):
            turned = oriented(problem, transposed)
            yield from self._on_amx(turned, transposed, amx.tunable_blocks)
            if amx.is_required(self.isa, problem):
                continue
            for primitive in dict.fromkeys(
                (fallback_order(self.isa, turned)[0], unguarded(self.isa, problem))
            ):
                yield from self._tunable_with(turned, primitive, transposed)

    def _tunable_with(
        self, problem: Problem, primitive: Primitive, transposed: bool
    ) -> Iterator[BlockedConfig]:
        chain = _chain(1 if problem.batch_invariant else problem.m, problem.n, problem.k)
        depths = _depths(problem, primitive, chain)
        blocks = list(itertools.product(depths, _blocks(problem, primitive), [True]))
        if _may_read_b_in_place(problem, primitive):
            blocks.append((depths[0], _HALF_L2_KIB, False))
        for (rows, vectors), (depth, block_kib, pack_right), pack_left, triangle, split in itertools.product(
            self._tiles(problem, primitive),
            blocks,
            (False, True) if primitive.reads_in_place and primitive.packed is problem.a.dtype else (True,),
            _triangles(problem),
            _splits(problem, chain),
        ):
            fields = (primitive.name, rows, vectors, depth, chain, block_kib, pack_left, pack_right)
            yield BlockedConfig(*fields, transposed=transposed, split=split, triangle=triangle)

    def _tiles(self, problem: Problem, primitive: Primitive) -> list[tuple[int, int]]:
        parts, needed = parts_of(problem.dtype), ceil_div(problem.n, primitive.lanes(self.isa))
        if problem.operations <= 2**13:  # any tile is quick
            return [(4 // parts, 1)]

        def suits(rows: int, vectors: int) -> bool:
            fits = _registers(primitive, rows, vectors) <= self.isa.registers
            # Low, narrow and wide tiles load more for each product, so they serve only to avoid an overhang.
            too_low = rows < parts or problem.m * parts > rows <= 2
            too_narrow = vectors == 1 and needed > 8
            too_wide = vectors > needed or (vectors > 4 and (needed > 16 or needed % vectors != 0))
            return fits and not (too_low or too_narrow or too_wide)

        return [
            (rows // parts, vectors) for rows, vectors in _TILES[self.isa.registers] if suits(rows, vectors)
        ]

    def recipe(self, problem: Problem, config: BlockedConfig) -> str:
        *guarded, last = self._primitives(oriented(problem, config.transposed), config)
        if problem.semiring:
            return f"{problem.semiring} in {last.name} arithmetic"
        attempts = [f"{each.name} where the values allow it, else " for each in guarded]
        return f"{''.join(attempts)}{last.name} products summed in {problem.dtype.accumulator}"

    def cost(self, problem: Problem, config: BlockedConfig) -> tuple[float, int]:
        problem = groups.typical(problem) if problem.ragged else problem
        first, *rest = self._primitives(problem, config)
        costs = self._costs(problem, config, first)
        blocking, cycles = costs.blocking, costs.cycles()
        if rest and problem.dtype.is_exact:
            fallback = self._costs(problem, config, rest[-1]).cycles()
            cycles = _ABANDONED_CYCLES + _FITTING_SHARE * cycles + _FALLBACK_SHARE * fallback
        cycles += costs.sharing_cycles(useful_threads(cycles, CORES))
        return cycles, problem.count * blocking.slices * blocking.tiles

    def _costs(self, problem: Problem, config: BlockedConfig, primitive: Primitive) -> Costs:
        blocking = Blocking(self.isa, problem, amx.for_primitive(config, primitive), primitive)
        return AmxCosts(blocking) if isinstance(primitive, AmxPrimitive) else Costs(blocking)

    def attempts(self, problem: Problem, config: BlockedConfig) -> Sequence[Job]:
        return [self._job(problem, config, primitive) for primitive in self._primitives(problem, config)]

    def _primitives(self, problem: Problem, config: BlockedConfig) -> list[Primitive]:
        """Return the config's primitive, and those that it falls back to."""
        order = (amx_order if config.on_amx else fallback_order)(self.isa, problem)
        rest = itertools.dropwhile(lambda x: x.name != config.primitive, order)
        return list(rest) or [unguarded(self.isa, problem)]

    def _job(self, problem: Problem, config: BlockedConfig, primitive: Primitive) -> Job:
        signature = Signature.of(problem).with_patterns(problem, primitive.lanes(self.isa))
        b = signature.views[1]
        # A class of shapes knows neither of these, and no bit depends on packing.
        is_slow_in_place = (b.is_gathered and not b.pattern) | _rows_collide(problem, config)
        config = amx.for_primitive(config, primitive)
        config = replace(config, pack_right=config.pack_right | is_slow_in_place)
        typical = groups.typical(problem) if problem.ragged else problem
        blocking = Blocking(self.isa, typical if problem.ragged == "m" else problem, config, primitive)
        steps = ceil_div(typical.k, primitive.group)
        cycles = rough_cycles(typical, primitive, typical.m * ceil_div(typical.n, blocking.lanes) * steps)
        constants: tuple[int, ...] = blocking.constants()
        if problem.ragged:
            code = Code(self.isa, groups.generate, (signature, blocking.variant(), problem.ragged))
            axes = groups.axes(problem, blocking, cycles)
        else:
            code = Code(self.isa, nests.generate, (signature, blocking.variant()))
            axes = grid(problem, config, *(size := blocking.task_size(cycles)))
            if b.is_gathered or signature.views[0].is_gathered:
                constants = lookahead.constants(blocking, *size, cycles)
        return Job(code, problem.views, axes, cycles, problem.epilogue, constants)


def _registers(primitive: Primitive, rows: int, vectors: int) -> int:
    return (rows + 1) * vectors + 1 + primitive.needs_spare + primitive.constants


def default_tile(isa: InstructionSet, primitive: Primitive) -> tuple[int, int]:
    """Return the rows and vectors of the usual tile, less a row if the primitive needs its registers."""
    rows, vectors = _TILES[isa.registers][0]
    return rows - (_registers(primitive, rows, vectors) > isa.registers), vectors


def _rows_collide(problem: Problem, config: BlockedConfig) -> bool:
    """Return, with no guard, whether B is read again after its rows have evicted each other from a cache."""
    stride = abs(problem.b.row_stride) * problem.b.dtype.itemsize
    return less(0, stride) & less(stride % PAGE, 1) & less(_WAYS, problem.k) & less(config.rows, problem.m)


def _is_natural(problem: Problem) -> bool:
    """Return the value of `transposed` with which C runs along its rows."""
    has_own_order = problem.features & (Feature.GATHER | Feature.QUANTIZED)
    return not problem.c.row_major and problem.c.column_major and not has_own_order


def _orientations(isa: InstructionSet, problem: Problem) -> tuple[bool, ...]:
    if Feature.GATHER in problem.features:  # a contraction's planner has chosen, knowing all the axes
        return (False,)
    natural, is_quantized = _is_natural(problem), Feature.QUANTIZED in problem.features
    # A layer's weights need no transposing on the left. Wider tiles would lose that gain at their edge.
    is_layer = isa.registers == 16 and problem.b.column_major and problem.m <= min(_FEW_ROWS, problem.n // 2)
    is_layer &= problem.a.nbytes <= L2_BYTES
    if is_quantized:
        is_skinny = problem.m <= min(_FEW_ROWS, problem.n)
    else:
        is_skinny = is_layer or min(problem.m, problem.n) <= _SKINNY
    return (natural, not natural) if is_skinny and problem.operations > 2**16 * problem.count else (natural,)


def _triangles(problem: Problem) -> tuple[bool, ...]:
    return (False, True) if problem.symmetric and problem.m > 16 else (False,)


def _b_bytes(problem: Problem, primitive: Primitive) -> int:
    return ceil_div(problem.k, primitive.group) * problem.n * primitive.packed.itemsize


def _depths(problem: Problem, primitive: Primitive, chain: int) -> list[int]:
    steps, least = ceil_div(problem.k, primitive.group), max(chain, 256)
    depths = [least, 2 * least] if steps > least else [least]
    return [*depths, round_up(2048, chain)] if steps > 1024 and problem.n <= _SKINNY else depths


def _blocks(problem: Problem, primitive: Primitive) -> tuple[int, ...]:
    """Return the values of `block_kib`."""
    if _b_bytes(problem, primitive) > L2_BYTES and problem.m > _SKINNY:
        return _HALF_L2_KIB, _HALF_L2_KIB // 2, _HALF_L2_KIB * 3 // 2
    return (_HALF_L2_KIB,)


def _may_read_b_in_place(problem: Problem, primitive: Primitive) -> bool:
    is_small = _b_bytes(problem, primitive) <= L2_BYTES or min(problem.n, problem.k) <= _SKINNY
    is_gathered = isinstance(problem.b, TensorView)
    has_vectors = max(problem.m, problem.k) <= _SKINNY // 2 if is_gathered else problem.b.row_major
    is_plain = primitive.reads_in_place and Feature.QUANTIZED not in problem.features
    return is_small and has_vectors and is_plain


def _chain(m: int, n: int, k: int) -> int:
    """Return how many products to sum in registers, so as to be as accurate as a BLAS.

    A BLAS sums about 300 at a time in a large result, and far fewer in a small or thin one. The fewer the
    elements, the more its worst error varies by luck, and the wider a margin is needed.
    """
    if m * n <= 2**12 or min(m, n) == 1:
        return 64
    return 128 if m * n <= 2**16 else 256 if k <= 8192 else 384


def _splits(problem: Problem, chain: int) -> list[int]:
    """Return the values of `split`. Short chains need slices, since adding many in a row loses accuracy."""
    if chain < 256 and not problem.dtype.is_exact:
        return splits_near(problem, [32 * chain], shortest=128)
    few_elements = problem.count * problem.m * problem.n <= 2**20
    return splits_near(problem, [problem.k, 2048, 16384] if few_elements else [problem.k], shortest=256)
