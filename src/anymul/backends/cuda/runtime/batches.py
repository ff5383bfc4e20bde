"""Makes a batch of driver calls from one foreign call. Through ctypes each would cost a microsecond or two.

A batch is data for one small generated function, which does this:

    frame = a copy of the template, on the stack
    for each (target, source) among the additions:
        frame[target] += the frame's own address if source is BASE, else inputs[source]
    for each call: frame[call](frame[call + 1], ..., frame[call + 12]), until one fails

It writes only to its stack, so threads share a batch without a lock.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from functools import cache, partial
from typing import Any, NamedTuple

from anymul.backends.base import round_up
from anymul.backends.cuda.runtime import driver

WRONG_CONTEXT = -1  # a batch's status where the thread has no context on its device. It has called nothing
WORD = 8
ALIGNMENT = 128  # of the frame, in bytes
_BASE = -1
# `cuTensorMapEncodeTiled` has the most. In C a function that takes fewer ignores the rest.
_ARGUMENTS = 12
Header = IntEnum("Header", "GET_DEVICE DEVICE WORDS ADDITIONS CALLS END", start=0)


class Address(NamedTuple):
    """The address of one of the frame's words."""

    word: int


class Argument(NamedTuple):
    """One of the launch's arguments, plus an offset that may be symbolic."""

    place: int
    offset: Any = 0


class Batch:
    """Collects driver calls. A value is an integer, which may be symbolic, an `Address` or an `Argument`.

    The inputs of a run are the values of `symbols`, and then the arguments.
    """

    def __init__(self) -> None:
        self.symbols: list[Any] = []
        self._template: list[int] = []
        self._places: dict[int, int] = {}  # in `symbols`, by identity: hashing one would guard on its value
        self._additions: list[tuple[int, int]] = []
        self._from_arguments: list[tuple[int, int]] = []
        self._calls: list[int] = []

    def store(self, values: Sequence[Any]) -> Address:
        """Put the values in consecutive words of the frame, and return the address of the first."""
        start = len(self._template)
        for word, value in enumerate(values, start):
            if type(value) is Argument:
                self._from_arguments.append((word, value.place))
                value = value.offset
            if type(value) is Address:
                self._additions.append((word, _BASE))
                value = value.word * WORD
            elif type(value) is not int:
                if (place := self._places.setdefault(id(value), len(self.symbols))) == len(self.symbols):
                    self.symbols.append(value)
                self._additions.append((word, place))
                value = 0
            self._template.append(value)
        return Address(start)

    def reserve(self, nbytes: int) -> Address:
        """Return the address of this many bytes, which is a multiple of `ALIGNMENT`."""
        self.store([0] * (-len(self._template) % (ALIGNMENT // WORD)))
        return self.store([0] * (nbytes // WORD))

    def call(self, name: str, *arguments: Any) -> None:
        """Add a call of one of the driver's functions."""
        unused = [0] * (_ARGUMENTS - len(arguments))
        self._calls.append(self.store([driver.address_of(name), *arguments, *unused]).word)

    def runner(self, device: int) -> Callable[[bytes], int]:
        """Return the function that takes the inputs as 64-bit words, makes the calls, and gives a status."""
        additions = [*self._additions, *((word, len(self.symbols) + i) for word, i in self._from_arguments)]
        counts = len(self._template), len(additions), len(self._calls)
        table = [driver.address_of("cuCtxGetDevice"), device, *counts, *self._template, *self._calls]
        table += [index for pair in additions for index in pair]
        return partial(_interpreter(), struct.pack(f"{len(table)}q", *table))


def words_of(data: bytes) -> list[int]:
    """Return the bytes as words, the last one padded with zeros."""
    return memoryview(data.ljust(round_up(len(data), WORD), b"\0")).cast("q").tolist()


@cache
def _interpreter() -> Callable[[bytes, bytes], int]:
    """Load the generated function. It runs without the GIL, since a launch waits while the queue is full."""
    from anymul.backends import llvm_jit

    name = "anymul_driver_batch"
    with llvm_jit.locked():
        binary = llvm_jit.object_code(_generate(name), llvm_jit.Target(llvm_jit.host().triple))
        return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_char_p)(llvm_jit.load(binary, name))


def _generate(name: str) -> Any:
    """Return the module of `name(table, inputs)`. The table is a `Header`, template, calls and additions."""
    from llvmlite import ir

    word, status = ir.IntType(64), ir.IntType(32)
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(status, [word.as_pointer()] * 2), name)
    emit, (table, inputs) = ir.IRBuilder(function.append_basic_block()), function.args

    def at(array: Any, index: Any) -> Any:
        return emit.gep(array, [word(int(index)) if isinstance(index, int) else index])

    def read(array: Any, index: Any) -> Any:
        return emit.load(at(array, index))

    def call(address: Any, arguments: list[Any]) -> Any:
        kind = ir.FunctionType(status, [argument.type for argument in arguments])
        return emit.call(emit.inttoptr(address, kind.as_pointer()), arguments)

    def leave_if(condition: Any, result: Any) -> None:
        with emit.if_then(condition):
            emit.ret(result)

    get_device, own, words, additions, calls = (read(table, field) for field in range(Header.END))
    found = emit.alloca(status)
    leave_if(emit.icmp_signed("!=", call(get_device, [found]), status(0)), status(WRONG_CONTEXT))
    leave_if(emit.icmp_signed("!=", emit.sext(emit.load(found), word), own), status(WRONG_CONTEXT))

    frame, template = emit.alloca(word, words), at(table, Header.END)
    frame.align = ALIGNMENT
    starts = at(template, words)
    with _loop(emit, words) as i:
        emit.store(read(template, i), at(frame, i))
    with _loop(emit, additions) as i:
        pair = at(at(starts, calls), emit.add(i, i))
        target, source = at(frame, read(pair, 0)), read(pair, 1)
        is_base = emit.icmp_signed("==", source, word(_BASE))
        given = read(inputs, emit.select(is_base, word(0), source))
        emit.store(
            emit.add(emit.load(target), emit.select(is_base, emit.ptrtoint(frame, word), given)), target
        )
    with _loop(emit, calls) as i:
        record = at(frame, read(starts, i))
        result = call(read(record, 0), [read(record, 1 + place) for place in range(_ARGUMENTS)])
        leave_if(emit.icmp_signed("!=", result, status(0)), result)
    emit.ret(status(0))
    return module


@contextmanager
def _loop(emit: Any, count: Any) -> Iterator[Any]:
    """Generate `for index in range(count)` around the block."""
    before, (test, body, end) = emit.block, (emit.append_basic_block() for _ in range(3))
    emit.branch(test)
    emit.position_at_end(test)
    index = emit.phi(count.type)
    index.add_incoming(count.type(0), before)
    emit.cbranch(emit.icmp_signed("<", index, count), body, end)
    emit.position_at_end(body)
    yield index
    index.add_incoming(emit.add(index, count.type(1)), emit.block)
    emit.branch(test)
    emit.position_at_end(end)
