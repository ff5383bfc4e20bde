"""A quantised operand in generated code: a `Matrix` whose `read` decodes."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeVar, cast

from anymul.backends.base import round_up
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import choose, loop
from anymul.backends.cpu.codegen.conversions import convert
from anymul.backends.cpu.codegen.ir import Index, Value, constant
from anymul.backends.cpu.codegen.matrices import Matrix
from anymul.backends.cpu.codegen.memory import CACHE_LINE, Pointer, aligned_stack, prefetch_span, stack
from anymul.backends.cpu.codegen.quantized import byte_tables
from anymul.core.dtypes import (
    DType,
    bfloat16,
    float8_e4m3fn,
    float16,
    float32,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint32,
    uint64,
)
from anymul.core.encoding import UNIT, Encoding
from anymul.core.problem import Problem

T = TypeVar("T")
LONGEST_RUN = 128  # blocks and split-K slices of a quantised product start on multiples of this
SHORTEST_RUN = 64  # a unit of the high bits of 6-bit codes
_DECODING, _ROUNDING, _PAIR_LOOKUP = 2.0, 2.0, 1.0  # cycles for a vector


def is_looked_up(encoding: Encoding) -> bool:
    """Return whether all the codes of a unit index one table."""
    return encoding.levels.bits == 4 and all(x.span % (2 * UNIT) == 0 for x in encoding.fields.values())


def decoding_cycles(problem: Problem, element: DType = float32, side: int = 1) -> float:
    """Return the cycles to decode a vector of one operand to such elements: none if it is not quantised."""
    if not isinstance(encoding := problem.views[side].dtype, Encoding):
        return 0
    if element is bfloat16:
        return _PAIR_LOOKUP if is_looked_up(encoding) else _DECODING
    is_rounded = not problem.dtype is encoding.decoded is float32
    return _DECODING + _ROUNDING * (is_rounded and encoding.levels.bits > 4)


@dataclass(frozen=True, kw_only=True)
class QuantizedMatrix(Matrix):
    """B or B.T. It is read along K, from multiples of the vector's length. `start` is only to prefetch."""

    row: Pointer  # the first byte of the row
    k: Value
    offset: int = 0  # is added to `k`
    offsets: Mapping[str, Index]  # of the row's sections
    product: DType  # weights are rounded to this after their own dtype
    widened: Mapping[str, Pointer] | None = None  # float32 copies of some of each field, by the same index
    shared: dict[Hashable, Any] | None = None  # within a run, what its vectors have loaded already

    @staticmethod
    def of(start: Pointer, pitch: Value, first: Value, k: Value, product: DType) -> QuantizedMatrix:
        """Return B, given the address that a plain matrix would have at `first` along K, and all of K."""
        offsets = cast(Encoding, start.dtype).offsets(k)
        return QuantizedMatrix(
            start, 1, pitch, row=start + -first, k=first, offsets=offsets, product=product
        ).at()

    @property
    def encoding(self) -> Encoding:
        return cast(Encoding, self.start.dtype)

    def at(self, row: Index = 0, column: Index = 0, batch: Index = 0) -> Self:
        along, across = (column, row) if self.row_major else (row, column)
        pitch = self.row_stride if self.row_major else self.column_stride
        moved = self.row + across * pitch + batch * self.batch_stride
        k, offset = (self.k, self.offset + along) if isinstance(along, int) else (self.k + along, self.offset)
        is_same_run = all(isinstance(x, int) for x in (along, across, batch)) and across == batch == 0
        start = moved + ((k + offset) * self.encoding.planes["codes"] >> 3)
        return replace(
            self, start=start, row=moved, k=k, offset=offset, shared=self.shared if is_same_run else None
        )

    def run_length(self, lanes: int) -> int:
        return max(lanes, SHORTEST_RUN, math.gcd(self.encoding.scheme.group or 1, LONGEST_RUN))

    def burst_length(self, lanes: int) -> int:
        """Return how many weights are decoded at once. They are best multiplied before the next row's."""
        return 2 * UNIT if self._looks_up_bytes(lanes) else lanes

    def run(self) -> Self:
        return replace(self, k=self.k + self.offset, offset=0, shared={})

    def with_fields_widened(self, begin: Value, end: Value, longest: int) -> Self:
        """Return the row for reads of whole runs in that range, whose scales are now widened all at once."""
        lanes, widened = ir.target.get().vector_bytes // 4, {}
        for name, dtype, span in self.encoding.fields.values():
            if dtype is float32:
                continue
            first, last = (_index(self.k + self.offset + k, span) for k in (begin, end - 1))
            room = round_up(longest // (span or longest) + 2, lanes)
            widened[name] = aligned_stack(float32, room) + (room - 1 - last)
            # The vectors end at the last field. What lies before the first is at least a run's codes.
            with loop(last + 1 - first, lanes) as done:
                index = last + (1 - lanes) - done
                (widened[name] + index).store(_widened((self._section(name) + index).load(lanes)))
        return replace(self, widened=widened)

    def prefetch(self, elements: int, level: int = 1) -> None:
        for name, bits in self.encoding.planes.items():
            codes = self.row + self.offsets[name] + ((self.k + self.offset) * bits >> 3)
            prefetch_span(codes, -(-elements * bits // 8), level)

    def prefetch_scales(self) -> None:
        """Start to fetch all that the row has beside its codes."""
        first = self.offsets[next(iter(self.encoding.fields))]
        with loop(self.offsets["end"] + CACHE_LINE, CACHE_LINE, start=first) as offset:
            (self.row + offset).prefetch(level=2)

    def read(self, lanes: int, count: Index | None = None) -> Value:
        assert self.row_major, "a quantised operand is read along K"
        width = min(lanes, UNIT, ir.target.get().vector_bytes // 4)
        pieces = [self.at(0, start)._piece(width, count, start) for start in range(0, lanes, width)]
        return ir.concatenate(pieces)

    def _piece(self, lanes: int, count: Index | None, start: int) -> Value:
        if count is None:
            return self._decoded(lanes)
        rest, zeros, alone = ir.lift(count) - start, constant(0, float32, lanes), replace(self, shared=None)
        # Padding lets the last vector of a row be decoded whole.
        return choose(
            rest > 0,
            lambda: ir.select(self.row.mask(rest, lanes), alone._decoded(lanes), zeros),
            lambda: zeros,
        )

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        if self.shared is None:
            return make()
        if key not in self.shared:
            self.shared[key] = make()
        return self.shared[key]

    @property
    def _entries(self) -> list[float]:
        """The level of each 4-bit code."""
        return [x - self.encoding.levels.bias for x in self.encoding.levels.table or range(16)]

    @property
    def _places(self) -> list[int]:
        return [self._place(field.span) for field in self.encoding.fields.values()]

    def _decoded(self, lanes: int) -> Value:
        levels, entries = self.encoding.levels, self._entries
        # Where it pays, a group's 16 values are worked out once, and each weight is looked up.
        if self.shared is not None and self._looks_up_bytes(lanes):
            table = constant([entries[code] for code in byte_tables.ORDER], float32, 16)
            planes = self._once(
                ("planes", *self._places), lambda: byte_tables.planes(self._scaled(table), self._is_bfloat16)
            )
            unit = (self.row + (self.k >> 1) + self.offset // 32 * UNIT).view(uint8)
            vectors = self._once(("unit", self.offset // 32), partial(byte_tables.look_up, planes, unit))
            return vectors[self.offset // 8 % 4]
        if levels.table or (levels.bits == 4 and ir.target.get().has("avx512f")):
            table = self._once(("table", *self._places), lambda: self._scaled(constant(entries, float32, 16)))
            return _look_up(table, self._plane("codes", lanes))
        return self._scaled(self._levels(lanes))

    def _levels(self, lanes: int) -> Value:
        """Return what the codes stand for before they are scaled."""
        levels = self.encoding.levels
        if levels.stored:
            return _widened((self.row + self.k + self.offset).view(levels.stored).load(lanes))
        codes = self._plane("codes", lanes)
        if levels.table:
            return _look_up(constant(self._entries, float32, 16), codes)
        codes &= 15
        if levels.bits == 6:
            codes |= (self._plane("high_bits", lanes) & 3) << 4
        return (codes - levels.bias).cast(float32)

    @property
    def _is_bfloat16(self) -> bool:
        return bfloat16 in (self.product, self.encoding.decoded) and self.product is not float16

    def _looks_up_bytes(self, lanes: int) -> bool:
        """Return whether to use AVX2's byte shuffles. Its permutation of floats takes only 8, and is slow."""
        encoding, isa = self.encoding, ir.target.get()
        shared = math.gcd(self.run_length(1), *(field.span for field in encoding.fields.values()))
        is_rounded = float32 is not encoding.decoded or float32 is not self.product
        pays = shared >= 32 and bool(encoding.levels.table or is_rounded)
        is_avx2 = isa.has("avx2") and not isa.has("avx512f") and lanes == 8
        return is_avx2 and encoding.levels.bits == 4 and pays

    def _plane(self, name: str, lanes: int) -> Value:
        """Return a section's codes in the lowest bits of int32 lanes. Later codes lie above them."""
        bits = self.encoding.planes[name]
        per_byte = 8 // bits
        base, within = (0, self.k + self.offset) if self.shared is None else (self.k * bits >> 3, self.offset)
        place = (within >> (UNIT * per_byte).bit_length() - 1) * UNIT + (within & UNIT - 1)
        octets = self._once(
            (name, place),
            lambda: (self.row + self.offsets[name] + base + place).view(uint8).load(lanes).cast(int32),
        )
        return octets >> ir.lift((within >> 4 & per_byte - 1) * bits).cast(int32).broadcast(lanes)

    def _place(self, span: int) -> int:
        """Return a number that the vectors of a run have in common if they share a field of this span."""
        return self.offset // math.gcd(span, self.run_length(1))

    def _section(self, name: str) -> Pointer:
        return (self.row + self.offsets[name]).view(self.encoding.fields[name].dtype)

    def _field(self, name: str, lanes: int) -> Value:
        span = self.encoding.fields[name].span

        def load() -> Value:
            section = (self.widened or {}).get(name) or self._section(name)
            if span and self.shared is not None and self.run_length(1) % span == 0:
                return _widened(section[_index(self.k, span) + self.offset // span].broadcast(lanes))
            return _widened(section[_index(self.k + self.offset, span)].broadcast(lanes))

        return self._once((name, self._place(span)), load)

    def _unrounded(self, level: Value) -> Value:
        return self.encoding.decode(level, lambda name: self._field(name, level.lanes))

    def _scaled(self, level: Value) -> Value:
        weights, own = self._unrounded(level), self.encoding.decoded
        for dtype in (own,) if self.product.holds(own) else (own, self.product):
            weights = self._rounded(weights, dtype)
        return weights

    def _rounded(self, weights: Value, dtype: DType) -> Value:
        types = {self.encoding.decoded, *(field.dtype for field in self.encoding.fields.values())}
        if dtype is not bfloat16 or types & {float16, float32}:
            return convert(convert(weights, dtype), float32)
        bits = weights.view(uint32)  # a NaN that comes of such short fields has no low bits that could carry
        return ((bits + (bits >> 16 & 1) + 0x7FFF) & 0xFFFF0000).view(float32)


def _index(k: Value, span: int) -> Value:
    """Return which of a field's numbers belongs to that weight."""
    return (k.view(uint64) // span).view(int64) if span else constant(0)


def _widened(stored: Value) -> Value:
    """Return codes or scales as float32. e4m3 is float16 with one bit less of exponent, which is quicker."""
    if stored.dtype is not float8_e4m3fn:
        return convert(stored, float32)
    bits = stored.view(int8).cast(int16) << 7
    halves = bits ^ (bits + 0x80 & 0x4000)  # that bit is a copy of the sign, and only a NaN carries into it
    return convert(halves.view(float16), float32) * 256.0


def _look_up(table: Value, codes: Value) -> Value:
    """Return the entries of a table of 16 floats that the lowest four bits of each code name."""
    isa, lanes = ir.target.get(), codes.lanes
    if isa.has("avx512f"):
        entries = ir.call("llvm.x86.avx512.permvar.sf.512", table.ref.type, table, codes.resized(16))
        return table.like(entries).resized(lanes)
    if isa.has("avx2"):
        halves, places = [table.shuffle(range(first, first + 8)) for first in (0, 8)], codes.resized(8)
        low, high = (x.like(ir.call("llvm.x86.avx2.permps", x.ref.type, x, places)) for x in halves)
        return ir.select(places << 28 < 0, high, low).resized(lanes)
    spilled = stack(float32, 16)
    spilled.store(table)
    return ir.concatenate([spilled[(codes & 15).shuffle([lane])] for lane in range(lanes)])
