"""A generated function that packs what a plan needs to know of a call on NumPy arrays into one `bytes`.

Making their signatures in Python, and hashing and comparing them, takes as long as NumPy's whole product.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from llvmlite.ir import Module

from anymul.arrays import numpy_private as abi
from anymul.backends import llvm_jit
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import either, function, leave, loop, when
from anymul.backends.cpu.codegen.ir import POINTER, Value, constant, llvm_type
from anymul.backends.cpu.codegen.memory import Pointer, Variable, stack
from anymul.backends.cpu.isa import BASELINE
from anymul.backends.cpu.runtime import cpython
from anymul.backends.cpu.runtime.compiler import Code
from anymul.core.dtypes import int32, int64, uint8
from anymul.core.options import Options

_WORDS = 128  # of the longest key
_PYTHON_API = ("PyBytes_FromStringAndSize", "PyTuple_GetItem", "Py_IncRef")


class ArrayObject:
    """A Python object in generated code. All but `has_type` need it to be an `ndarray`."""

    def __init__(self, address: Value) -> None:
        self._bytes = Pointer.at(address, uint8)

    def words(self, field: int) -> Pointer:
        """Return the memory to which one of `abi.FIELDS` points."""
        return Pointer.at((self._bytes + field).view(int64).load(), int64)

    def integer(self, field: int) -> Value:
        return (self._bytes + field).view(int32).load().cast(int64)

    def has_type(self, kind: Value) -> Value:
        return self.words(abi.FIELDS.type).address.equals(kind)

    @property
    def rank(self) -> Value:
        return self.integer(abi.FIELDS.rank)


def source_digest(*paths: str) -> str:
    """Return a digest of this module and these others, which the back end's fingerprint does not cover."""
    sources = map(__spec__.loader.get_data, (__file__, *paths))  # type: ignore[union-attr]
    return hashlib.sha256(b"".join(sources)).hexdigest()


@cache
def packer() -> Callable[..., Any]:
    """Load `pack(options, *arrays)`, whose keys are equal only if the arrays' signatures are.

    It returns None unless every option is at its default, and every array is a plain `ndarray` or None.
    """
    for name in _PYTHON_API:
        llvm_jit.define(name, cpython.address_of(name))
    code = Code(BASELINE, _generate, (source_digest(), abi.FIELDS, len(Options._fields)))
    return cpython.builtin("pack", code.address(), (*Options(), np.ndarray, None))


def _generate(module: Module, name: str, digest: str, fields: abi.Fields, option_count: int) -> None:
    """Generate a METH_FASTCALL function, bound to a tuple of the default options, `ndarray` and None."""

    def item(items: Value, index: int) -> Value:
        return Value(ir.call("PyTuple_GetItem", llvm_type(int64), items, constant(index)), int64)

    with function(module, name, Value, Pointer, Value, returns=POINTER) as (known, arguments, count):
        plain, none = item(known, option_count), item(known, option_count + 1)

        def decline_if(condition: Value) -> None:
            with when(condition):
                ir.call("Py_IncRef", None, none)
                leave(Pointer.at(none, int64).ref)

        for index in range(option_count):
            decline_if(item(arguments[0], index).differs(item(known, index)))
        key, length = stack(int64, _WORDS), Variable(0)
        with loop(count, start=1) as place:
            array, words = ArrayObject(arguments[place]), key + length.value
            with either(arguments[place].equals(none) & (length.value < _WORDS)) as (absent, present):
                with absent:
                    words[0] = 0
                    length.value += 1
                with present:
                    decline_if(~array.has_type(plain))
                    length.value += 2 + 2 * (rank := array.rank)
                    decline_if(length.value > _WORDS)
                    # One word holds a dtype's kind, byte order and number.
                    words[0] = (array.words(fields.dtype).view(uint8) + fields.kind).view(int64).load()
                    words[1] = rank << 32 | array.integer(fields.flags) & abi.ALIGNED_AND_WRITEABLE
                    with loop(rank) as axis:
                        words[2 + 2 * axis] = array.words(fields.shape)[axis]
                        words[3 + 2 * axis] = array.words(fields.strides)[axis]
        leave(ir.call("PyBytes_FromStringAndSize", POINTER, key, length.value * int64.itemsize))
