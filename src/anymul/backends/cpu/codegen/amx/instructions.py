"""AMX's instructions, which volume 2 of Intel's Software Developer's Manual specifies.

A core has eight tile registers, which are named by number. Here each is 16 rows of 16 words.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.ir import Value
from anymul.backends.cpu.codegen.matrices import Matrix
from anymul.backends.cpu.codegen.memory import Pointer, stack
from anymul.core.dtypes import DType, bfloat16, int8, uint8

SIDE, ROW_BYTES, REGISTERS = 16, 64, 8
# By the types of A's and B's elements.
MULTIPLIES = {
    (bfloat16, bfloat16): "tdpbf16ps",
    (int8, int8): "tdpbssd",
    (int8, uint8): "tdpbsud",
    (uint8, int8): "tdpbusd",
    (uint8, uint8): "tdpbuud",
}
# LDTILECFG's 64 bytes: palette 1, then 16 bits for each register's row length, then a byte for its rows.
_CONFIG = b"".join(
    part.ljust(size, b"\0")
    for part, size in ((b"\1", 16), (bytes([ROW_BYTES, 0] * REGISTERS), 32), (bytes([SIDE] * REGISTERS), 16))
)


def emit(mnemonic: str, *operands: int | Pointer | Value) -> None:
    """Emit one instruction. An int is a register's number."""
    ir.call(
        f"llvm.x86.{mnemonic}", None, *(ir.constant(x, int8) if isinstance(x, int) else x for x in operands)
    )


def configure() -> Callable[[], None]:
    """Shape this thread's registers, and return a function that emits the return to its former shapes.

    A thread that had none is left with none, so that Linux need not save its registers.
    """
    former, wanted = stack(uint8, len(_CONFIG)), stack(uint8, len(_CONFIG))
    wanted.store(ir.constant(list(_CONFIG), uint8, len(_CONFIG)))
    emit("sttilecfg", former)
    emit("ldtilecfg", wanted)
    return partial(emit, "ldtilecfg", former)


def zero(register: int) -> None:
    emit("tilezero", register)


def load(register: int, source: Matrix, streaming: bool = False) -> None:
    """Load a register. A `streaming` load is the first to be evicted from the L1 cache."""
    emit("tileloaddt164" if streaming else "tileloadd64", register, source.start, _row_bytes(source))


def store(register: int, target: Matrix) -> None:
    emit("tilestored64", register, target.start, _row_bytes(target))


def multiply_add(sums: int, a: int, b: int, types: tuple[DType, DType]) -> None:
    """Add the product of two registers to a third. A has a k-step in each word, and B one in each row."""
    emit(MULTIPLIES[types], sums, a, b)


def _row_bytes(matrix: Matrix) -> Value:
    return ir.lift(matrix.row_stride * matrix.dtype.itemsize)
