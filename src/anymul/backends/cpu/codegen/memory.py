"""Pointers and variables in generated code."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.ir import POINTER, Index, Value, builder, constant, llvm_type
from anymul.backends.cpu.codegen.llvmlite_private import opaque_alloca
from anymul.core.dtypes import DType, int32, int64, uint8

CACHE_LINE, PAGE = 64, 4096
STREAMED_BYTES = 16  # in a non-temporal store, which must be aligned. NumPy aligns its arrays no further


@dataclass(frozen=True, eq=False)
class Pointer:
    """The address of an element, aligned to no more than its type."""

    ref: Any
    dtype: DType

    @staticmethod
    def at(address: Value, dtype: DType) -> Pointer:
        return Pointer(builder.get().inttoptr(address.ref, POINTER), dtype)

    @property
    def address(self) -> Value:
        return Value(builder.get().ptrtoint(self.ref, llvm_type(int64)), int64)

    def __add__(self, elements: Index) -> Pointer:
        if isinstance(elements, int) and elements == 0:
            return self
        moved = builder.get().gep(self.ref, [ir.lift(elements).ref], source_etype=llvm_type(self.dtype))
        return Pointer(moved, self.dtype)

    def __getitem__(self, index: Index) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Index, value: Index) -> None:
        (self + index).store(ir.lift(value))

    def view(self, dtype: DType) -> Pointer:
        return Pointer(self.ref, dtype)

    def load(self, lanes: int = 1) -> Value:
        loaded = builder.get().load(
            self.ref, align=self.dtype.real.itemsize, typ=llvm_type(self.dtype, lanes)
        )
        return Value(loaded, self.dtype, lanes)

    def store(self, value: Value) -> None:
        builder.get().store(value.ref, self.ref, align=self.dtype.real.itemsize)

    def store_streaming(self, value: Value) -> None:
        """Store whole vectors past the caches, at a multiple of `STREAMED_BYTES`. Then `fence_streams`.

        An ordinary store first reads its cache line from memory, which is a third of a copy's traffic.
        """
        emit, words, step = builder.get(), value.view(int64), STREAMED_BYTES // int64.itemsize
        hint = emit.module.add_metadata([constant(1, int32).ref])
        for first in range(0, words.lanes, step):
            piece, place = words.shuffle(range(first, first + step)), self.view(int64) + first
            emit.store(piece.ref, place.ref, align=STREAMED_BYTES).set_metadata("nontemporal", hint)

    def load_masked(self, mask: Value) -> Value:
        """Load the lanes that the mask names. The others are zero, and are not read."""
        lanes = mask.lanes // ir.parts_of(self.dtype)
        zero = constant(0, self.dtype, lanes)
        name = f"llvm.masked.load.{ir.suffix(self.dtype, lanes)}.p0"
        return zero.like(ir.call(name, zero.ref.type, self, constant(1, int32), mask, zero))

    def store_masked(self, mask: Value, value: Value) -> None:
        name = f"llvm.masked.store.{ir.suffix(self.dtype, value.lanes)}.p0"
        ir.call(name, None, value, self, constant(1, int32), mask)

    def mask(self, count: Index, lanes: int) -> Value:
        """Return the mask of the first `count` of `lanes` elements."""
        positions = [lane for lane in range(lanes) for _ in range(ir.parts_of(self.dtype))]
        if isinstance(count, int):
            return constant([position < count for position in positions], ir.MASK, len(positions))
        if ir.target.get().has("avx512f"):  # LLVM would move a comparison into the loop that uses it
            kept = ir.minimum(ir.maximum(count, 0), lanes) * ir.parts_of(self.dtype)
            bits = ir.call("llvm.x86.bmi.bzhi.64", kept.ref.type, constant(-1), kept)
            bits = builder.get().trunc(bits, ir.llvm.IntType(len(positions)))
            return Value(
                builder.get().bitcast(bits, llvm_type(ir.MASK, len(positions))), ir.MASK, len(positions)
            )
        limit = ir.minimum(count, lanes).cast(int32).broadcast(len(positions))
        return constant(positions, int32, len(positions)) < limit

    def prefetch(self, level: int = 1) -> None:
        """Start to fetch the line into the cache of that level. Any address will do."""
        ir.call("llvm.prefetch.p0", None, self, *(constant(flag, int32) for flag in (0, 4 - level, 1)))

    def load_shared(self) -> Value:
        """Load, with acquire order, a word that other threads write."""
        word = builder.get().load_atomic(self.ref, "acquire", 8, typ=llvm_type(int64))
        return Value(word, int64)

    def update_shared(self, operation: str, operand: Index) -> Value:
        """Apply "add" or "xchg" atomically, and return what was there."""
        return Value(builder.get().atomic_rmw(operation, self.ref, ir.lift(operand).ref, "seq_cst"), int64)

    def replace_shared(self, expected: Index, new: Index) -> Value:
        """Compare and swap: store `new` if the word is `expected`, and return whether it was."""
        outcome = builder.get().cmpxchg(self.ref, ir.lift(expected).ref, ir.lift(new).ref, "seq_cst")
        return Value(builder.get().extract_value(outcome, 1), ir.MASK)


def stack(dtype: DType, count: Index = 1) -> Pointer:
    """Allocate uninitialised memory that lasts until the function returns."""
    emit = builder.get()
    if isinstance(count, Value):
        return Pointer(opaque_alloca(emit, llvm_type(dtype), count.ref), dtype)
    with emit.goto_entry_block():
        return Pointer(opaque_alloca(emit, llvm_type(dtype, count)), dtype)


def aligned_stack(dtype: DType, count: int) -> Pointer:
    """Allocate as `stack` does, from the start of a cache line."""
    memory = stack(uint8, count * dtype.itemsize + CACHE_LINE)
    return Pointer.at((memory.address + (CACHE_LINE - 1)) & -CACHE_LINE, dtype)


def prefetch_span(start: Pointer, elements: int, level: int = 1) -> None:
    for offset in range(0, elements * start.dtype.itemsize, CACHE_LINE):
        (start.view(uint8) + offset).prefetch(level)


def fence_streams() -> None:
    """Make x86's non-temporal stores visible to other threads before any later store."""
    ir.call("llvm.x86.sse.sfence", None)


class Variable:
    """A value that loops and branches may change. LLVM keeps it in a register."""

    def __init__(self, initial: Index) -> None:
        initial = ir.lift(initial)
        self._slot, self._lanes = stack(initial.dtype, initial.lanes), initial.lanes
        self.value = initial

    @property
    def value(self) -> Value:
        return self._slot.load(self._lanes)

    @value.setter
    def value(self, value: Value) -> None:
        self._slot.store(value)


def global_address(name: str) -> Pointer:
    """Return a pointer to the words of one of the module's globals."""
    emit = builder.get()
    return Pointer.at(Value(emit.ptrtoint(emit.module.globals[name], llvm_type(int64)), int64), int64)
