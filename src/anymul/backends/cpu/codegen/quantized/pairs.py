"""Decodes a quantised operand to bfloat16, for the instructions that multiply pairs of those.

With AVX-512, a unit of 4-bit codes becomes 32 weights in two instructions:

    unit, in each quarter of a register ---> shift by 0, 4, 8 and 12 ---> vpermw on the group's table

That gives them in `UNIT_ORDER`. Any other order takes a shuffle of the unit's bytes first.
"""

from __future__ import annotations

from dataclasses import dataclass

from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.ir import Index, Value, constant
from anymul.backends.cpu.codegen.primitives import Witnessed
from anymul.backends.cpu.codegen.quantized.matrix import QuantizedMatrix, is_looked_up
from anymul.core.dtypes import bfloat16, float8_e4m3fn, float32, uint8, uint16
from anymul.core.encoding import UNIT, Encoding

UNIT_ORDER = tuple(2 * (lane % 8) + lane // 16 + lane // 8 % 2 * UNIT for lane in range(2 * UNIT))
_LEAST_E4M3 = 2.0**-9


def quickest_order(encoding: Encoding) -> tuple[int, ...]:
    return UNIT_ORDER if is_looked_up(encoding) else PairMatrix.order


@dataclass(frozen=True, kw_only=True)
class PairMatrix(QuantizedMatrix):
    """A quantised operand whose `read` gives bfloat16 weights."""

    is_guarded: bool  # the witnesses of what is read will be checked, so a subnormal weight may be flushed
    order: tuple[int, ...] = tuple(range(2 * UNIT))  # the weight in each lane of a unit

    def read(self, lanes: int, count: Index | None = None) -> Value:
        if (
            self.shared is None
            or count is not None
            or lanes != 2 * UNIT
            or not ir.target.get().has("avx512bw")
        ):
            weights = super().read(lanes, count)
            return Witnessed.of(self._upper_halves(weights), weights)
        if is_looked_up(self.encoding):
            return self._looked_up()
        halves = self, self.at(0, UNIT)
        if self.encoding.levels.stored:
            both = self._levels(lanes)
            levels = [both.shuffle(range(first, first + UNIT)) for first in (0, UNIT)]
        else:
            levels = [half._levels(UNIT) for half in halves]
        weights = ir.concatenate([half._unrounded(x) for half, x in zip(halves, levels, strict=True)])
        if self.encoding.scheme.minimums:
            return Witnessed.of(self._narrowed(weights), weights)
        return Witnessed.of(self._narrowed(weights), *(half._least_weight() for half in halves))

    def _looked_up(self) -> Value:
        def table() -> tuple[Value, Value]:
            """Return the group's 16 weights, and their bfloat16 bits twice: vpermw reads five bits."""
            entries = self._unrounded(constant(self._entries, float32, 16))
            return entries, self._narrowed(entries, 2).view(uint16)

        entries, words = self._once(("words", *self._places), table)
        codes = (self.row + (self.k >> 1) + self.offset // 2).view(uint16).load(8).shuffle([*range(8)] * 4)
        if self.order == UNIT_ORDER:
            codes >>= constant([lane // 8 * 4 for lane in range(32)], uint16, 32)
        else:
            places = (
                lane // 8 * UNIT + code % UNIT for lane, code in enumerate(self.order) for _ in range(2)
            )
            codes = codes.view(uint8).shuffle(places).view(uint16)
            codes >>= constant([code // UNIT * 4 for code in self.order], uint16, 32)
        weights = words.like(ir.call("llvm.x86.avx512.permvar.hi.512", words.ref.type, words, codes))
        return Witnessed.of(weights.view(bfloat16), entries)

    def _least_weight(self) -> Value:
        """Return a value that no weight of this group is nearer to zero than, unless it is zero."""
        levels = self.encoding.levels
        least = (
            _LEAST_E4M3 if levels.stored is float8_e4m3fn else min(abs(x) for x in levels.table or [1] if x)
        )
        level = constant(least, float32, UNIT)

        def field(name: str) -> Value:
            return level.match(0) if name == "zeros" else self._field(name, UNIT)

        return self._once(("least", *self._places), lambda: self.encoding.decode(level, field))

    def _narrowed(self, weights: Value, copies: int = 1) -> Value:
        """Round weights to bfloat16, and repeat them so as to fill a vector."""
        if self.encoding.decoded.itemsize == 2 and self.encoding.decoded is not bfloat16:
            weights = self._rounded(weights, self.encoding.decoded)
        if not (self.is_guarded and ir.target.get().has("avx512bf16")):
            halves = self._rounded(weights, bfloat16).view(uint16)
            return halves.shuffle([*range(1, halves.lanes, 2)] * copies).view(bfloat16)
        return _convert_flushing(ir.concatenate([weights] * copies))

    def _upper_halves(self, weights: Value) -> Value:
        order = self.order if weights.lanes == len(self.order) else range(weights.lanes)
        return weights.view(uint16).shuffle(2 * lane + 1 for lane in order).view(bfloat16)


def _convert_flushing(floats: Value) -> Value:
    """Round 32 floats to bfloat16 in one instruction, which makes subnormals zero."""
    low, high = (floats.shuffle(range(first, first + 16)) for first in (0, 16))
    name, kind = "llvm.x86.avx512bf16.cvtne2ps2bf16.512", ir.llvm_type(uint16, 32)
    return Value(ir.call(name, kind, high, low), bfloat16, 32)
