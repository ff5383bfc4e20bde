"""A thread's floating-point mode: its rounding direction, and whether it flushes subnormals to zero."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterator
from contextvars import copy_context
from functools import cache

from llvmlite.ir import Module

from anymul.backends import llvm_jit
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import function
from anymul.backends.cpu.codegen.memory import Pointer
from anymul.backends.cpu.isa import BASELINE
from anymul.core.dtypes import int64

_DEFAULT = 0x1F80 if BASELINE.is_x86 else 0  # of MXCSR, or of FPCR
_Word = ctypes.POINTER(ctypes.c_int64)


def emit_save(word: Pointer) -> None:
    """Generate code that stores this thread's mode in a word."""
    if ir.target.get().is_x86:
        ir.call("llvm.x86.sse.stmxcsr", None, word)
    elif ir.target.get().is_arm:
        word[0] = ir.Value(ir.call("llvm.aarch64.get.fpcr", ir.llvm_type(int64)), int64)


def emit_load(word: Pointer) -> None:
    """Generate code that sets this thread's mode from a word."""
    if ir.target.get().is_x86:
        ir.call("llvm.x86.sse.ldmxcsr", None, word)
    elif ir.target.get().is_arm:
        ir.call("llvm.aarch64.set.fpcr", None, word[0])


@contextlib.contextmanager
def default() -> Iterator[None]:
    """Run a block in the default mode. Both Python and LLVM fold a binary's constants on this processor."""
    if _is_default():
        yield
        return
    with llvm_jit.locked():
        exchange = _exchanger()
    saved, unused = ctypes.c_int64(), ctypes.c_int64()
    exchange(saved, ctypes.c_int64(_DEFAULT))
    try:
        yield
    finally:
        exchange(unused, saved)


def _is_default() -> bool:
    least = sys.float_info.min
    return 1 + least == 1 - least and least / 2 * 2 == least


@cache
def _exchanger() -> Callable[[ctypes.c_int64, ctypes.c_int64], None]:
    """Return `exchange(old, new)`. Its code has no float in it, so it can be compiled in any mode."""
    module, name = Module(), "anymul_exchange_float_mode"

    def generate() -> None:
        ir.target.set(BASELINE)
        with function(module, name, Pointer, Pointer) as (old, new):
            emit_save(old)
            emit_load(new)

    copy_context().run(generate)
    address = llvm_jit.load(llvm_jit.object_code(module, BASELINE.target), name)
    return ctypes.PYFUNCTYPE(None, _Word, _Word)(address)
