"""The blocked GEMM's cost model, in cycles of one core. Its constants were fitted to timings on Zen 5."""

from __future__ import annotations

import math

from anymul.backends.base import ceil_div, round_up
from anymul.backends.cpu.codegen.layouts import StaticView, is_short, prefers_columns, writing_cycles
from anymul.backends.cpu.codegen.memory import CACHE_LINE
from anymul.backends.cpu.codegen.quantized.matrix import decoding_cycles
from anymul.backends.cpu.kernels.base import TASK_CYCLES
from anymul.backends.cpu.kernels.blocked.blocking import Blocking, is_small, matrix_bytes
from anymul.backends.cpu.kernels.blocked.loops import edge_rows
from anymul.backends.cpu.machine import L1_BYTES, L2_BYTES, L3_BYTES, memory_cycles, overlapped
from anymul.core.problem import Feature, View

# A k-step of the microkernel.
_FMA_LATENCY = 4
_L1_LOAD, _L2_LOAD, _L3_LOAD = 0.5, 1.45, 2.0  # for a vector of B, by where its block lies
_IN_PLACE_LOAD, _CONVERTED_LOAD = 0.8, 0.19  # as a share of that
_TLB_MISS, _LONG_ROW_BYTES, _TLB_ROWS = 1.6, 1024, 96  # for a load from so many long rows of B
_PACKED_FRICTION, _IN_PLACE_FRICTION = 0.03, 0.06  # for a load that does not bound the step
_STREAMED_ROW = 0.75  # on Zen 3, for each row of A that a narrow tile reads in place
_SCATTERED_STEP, SCATTERED_BYTES = 6, 512  # where A's columns are further apart than that
# A tile.
_CHAIN, _CHAIN_VECTOR = 30, 0.4  # to promote the accumulators
_STORED_ROW, _STORED_VECTOR = 5, 1.5  # in the loop that stores an edge or applies an epilogue
_STORED_COLUMN, _STORED_ELEMENT = 3, 0.7  # likewise, if C is column-major
# Packing.
_TABLES = 600  # for a task that gathers
_PACKED_VECTOR, _TRANSPOSED_VECTOR, _PACKED_RUN = 2.4, 1.6, 2.6
_SPACED_FACTOR, _GATHERED_ELEMENT = 4.9, 1.5
# Memory.
_SUMS_LINE = 4  # for a cache line of sums that has left the L2 cache
_SCATTERED_PASSES, _SCATTERED_RUN = 1.5, 25  # short runs of A are prefetched badly
_SLOWNESS_PER_ROW, _MOST_SLOWNESS = 0.0051, 2.2  # each row of B is a stream of its own
_HIDDEN_BY_PREFETCH, _IN_PLACE_WAIT = 0.5, 0.6  # shares of B's time
_ROWS_PER_PASS = 1024  # of C, for each pass over B
_NEXT_BLOCK_ROWS = 512  # up to this M, B's next block soon lies in the cache beside this one


class Costs:
    def __init__(self, blocking: Blocking) -> None:
        self.blocking, self.problem, self.config = blocking, blocking.problem, blocking.config
        self.span = min(self.problem.k, blocking.kc * blocking.primitive.group)
        a = self.problem.a
        self.a_is_scattered = abs(a.column_stride) * a.dtype.itemsize > SCATTERED_BYTES
        self.a_packing = self._a_packing() if self.config.pack_left else 0
        self.b_packing = self._b_packing() if self.config.pack_right else 0

    def cycles(self) -> float:
        """Return the time that one core would take."""
        problem, config, blocking, footprint = self.problem, self.config, self.blocking, self.problem.nbytes
        a_passes, b_passes = ceil_div(problem.n, blocking.nc), ceil_div(problem.m, _ROWS_PER_PASS)
        a = a_passes * memory_cycles(problem.a.nbytes, footprint)
        b = b_passes * memory_cycles(problem.b.nbytes, footprint)
        computing = self._tiles() + a_passes * self.a_packing
        computing += (a_passes - 1) * matrix_bytes(problem.a) / CACHE_LINE  # a row's first tile waits
        if matrix_bytes(problem.c) > 4 * L2_BYTES:
            revisits = ceil_div(blocking.steps, blocking.kc) - 1
            computing += revisits * _SUMS_LINE * matrix_bytes(problem.c) / CACHE_LINE
        if config.triangle:
            computing *= min(1, 0.5 + (blocking.nr + blocking.mr) / (2 * problem.n))
        task = TASK_CYCLES + _TABLES * (Feature.GATHER in problem.features)
        computing = problem.count * (computing + task * blocking.slices)

        moving, packing = a + memory_cycles(problem.c.nbytes, footprint), 0.0
        if self.a_is_scattered and not is_small(problem.a):
            moving += (_SCATTERED_PASSES + _SCATTERED_RUN / blocking.mc) * a
        in_order = is_small(problem.b) or (problem.n <= blocking.nr and not config.pack_right)
        slowness = 1 if in_order else min(_MOST_SLOWNESS, 1 + _SLOWNESS_PER_ROW * problem.k)
        if config.pack_right:
            hidden = _HIDDEN_BY_PREFETCH * slowness * b * (blocking.fetches_b and blocking.nc > blocking.nr)
            packing = problem.count * b_passes * self.b_packing + slowness * b - hidden
            moving += hidden
        else:
            waits = footprint > L3_BYTES // 2 or (problem.n > blocking.nr and problem.m <= 2)
            moving += (slowness**2 + _IN_PLACE_WAIT * waits) * b
        return packing + overlapped(computing, moving)

    def sharing_cycles(self, team: int) -> float:
        """Return the extra work of cores that share a matrix of C, and so read and pack the same operands."""
        problem, blocking = self.problem, self.blocking
        pieces, fewest = ceil_div(team, problem.count * blocking.slices), ceil_div(problem.n, blocking.nc)
        if pieces == 1:
            return 0
        a = problem.count * self.a_packing + memory_cycles(problem.a.nbytes, problem.nbytes)
        b = problem.count * self.b_packing + memory_cycles(problem.b.nbytes, problem.nbytes)
        across = max(math.sqrt(pieces * b / a), pieces * blocking.mr / problem.m, fewest)
        across = min(across, pieces, ceil_div(problem.n, blocking.nr))
        return max(0, across - fewest) * a + (pieces / across - 1) * b

    def _tiles(self) -> float:
        """Return the cycles of all the tiles of one matrix."""
        problem, blocking, mr, vectors = self.problem, self.blocking, self.blocking.mr, self.config.vectors
        (down, last_rows), (across, last_columns) = divmod(problem.m, mr), divmod(problem.n, blocking.nr)
        load = self._load_cycles()
        step = across * down * self._step(mr, vectors, load)
        if last_rows:
            rows = min(x for x in (*edge_rows(blocking.primitive, mr, vectors), mr) if x >= last_rows)
            step += across * self._step(rows, vectors, load)
        if last_columns:
            step += ceil_div(problem.m, mr) * self._step(mr, ceil_div(last_columns, blocking.lanes), load)

        chain = _CHAIN + _CHAIN_VECTOR * mr * vectors * (2 if blocking.steps > blocking.kc else 1)
        storing = mr * (
            _STORED_ROW + vectors * (_STORED_VECTOR + writing_cycles(blocking.isa, problem.c, blocking.lanes))
        )
        if problem.c.row_major:
            storing *= 1 if problem.epilogue else 1 - down / ceil_div(problem.m, mr)
        elif mr >= 4 and prefers_columns(StaticView.of(problem.c)):
            storing = min(blocking.nr, problem.n) * (_STORED_COLUMN + _STORED_ELEMENT * mr)
        chains = ceil_div(blocking.steps, blocking.chain)
        return blocking.steps * step + blocking.tiles * (chains * chain + blocking.slices * storing)

    def _load_cycles(self) -> float:
        blocking, b = self.blocking, self.problem.b
        held = (
            blocking.nc
            * blocking.kc_bytes
            * (1 + (blocking.fetches_b and self.problem.m <= _NEXT_BLOCK_ROWS))
        )
        load = _L1_LOAD if held <= L1_BYTES else _L2_LOAD if held <= L2_BYTES // 2 else _L3_LOAD
        if self.config.pack_right:
            return load
        load *= _IN_PLACE_LOAD + _CONVERTED_LOAD * (b.dtype is not blocking.primitive.packed)
        misses_tlb = abs(b.row_stride) * b.dtype.itemsize > _LONG_ROW_BYTES and self.span > _TLB_ROWS
        return load + _TLB_MISS * misses_tlb

    def _step(self, rows: int, vectors: int, load: float) -> float:
        primitive, config = self.blocking.primitive, self.config
        rows *= primitive.parts
        bound = max(
            rows * vectors * primitive.cycles, _L1_LOAD * (rows + vectors), load * vectors, _FMA_LATENCY
        )
        if vectors == 1 and self.blocking.isa.registers == 16 and not config.pack_left:
            bound = max(bound, _STREAMED_ROW * rows)
        friction = (_PACKED_FRICTION if config.pack_right else _IN_PLACE_FRICTION) * (
            rows + 2 * load * vectors
        )
        return bound + friction + _SCATTERED_STEP * (self.a_is_scattered and not config.pack_left)

    def _a_packing(self) -> float:
        a, run = self.problem.a, self.blocking.mr if self.blocking.a_is_by_columns else self.span
        return a.rows * a.columns * (self._element_packing(a, run, transposes=False) + self._decoding(0))

    def _b_packing(self) -> float:
        b, blocking = self.problem.b, self.blocking
        width = round_up(b.columns, blocking.nr)
        if b.row_major or not prefers_columns(StaticView.of(b)):
            return b.rows * width * self._element_packing(b, blocking.nr, transposes=False)
        depth = round_up(b.rows, blocking.lanes * blocking.primitive.group)  # whole squares are transposed
        packing = self._element_packing(b, min(depth, blocking.kc), transposes=True)
        return depth * width * (packing + self._decoding(1))

    def _decoding(self, side: int) -> float:
        primitive = self.blocking.primitive
        return decoding_cycles(self.problem, primitive.element, side) / (
            self.blocking.lanes * primitive.group
        )

    def _element_packing(self, view: View, run: int, transposes: bool) -> float:
        """Return the cycles to pack one element, where `run` of them are read in a row."""
        is_contiguous, primitive = view.row_major or view.column_major, self.blocking.primitive
        if not (is_contiguous or is_short(view.row_stride) or is_short(view.column_stride)):
            return _GATHERED_ELEMENT
        vector = _PACKED_VECTOR * (1 if is_contiguous else _SPACED_FACTOR) + _TRANSPOSED_VECTOR * transposes
        density = max(view.dtype.itemsize / primitive.packed.itemsize, 1 / primitive.group)
        return vector * density / self.blocking.lanes + _PACKED_RUN / run
