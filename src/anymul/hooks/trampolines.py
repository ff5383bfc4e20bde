"""The generated functions that NumPy calls in the place of its own.

Each estimates how long NumPy would take, and passes a short product straight on, since a trip through Python
would cost more than anymul could save. A longer one goes to a Python handler, which may still decline it by
returning `NotImplemented`:

    NumPy -> trampoline -> observer, if any -> estimate >= LEAST? -> handler -> NumPy's own function
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import cache, partial

import numpy as np
from llvmlite import ir as llvm

from anymul.arrays import numpy_private as abi
from anymul.arrays.numpy_keys import ArrayObject, source_digest
from anymul.backends import llvm_jit
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import either, function, leave, loop, when, while_
from anymul.backends.cpu.codegen.ir import POINTER, Value, constant, llvm_type
from anymul.backends.cpu.codegen.memory import Pointer, Variable, global_address, stack
from anymul.backends.cpu.isa import BASELINE
from anymul.backends.cpu.runtime import cpython
from anymul.backends.cpu.runtime.compiler import Code
from anymul.core.dtypes import float64, int32, int64, uint8

# Each trampoline has a record. The first four words are addresses, and the rest are floats: the least
# estimate that is worth a handler, NumPy's nanoseconds for each multiplication and for each matrix of a
# stack, and the longest side that the estimate holds for.
Word = IntEnum("Word", "ENTRY ORIGINAL OBSERVER HANDLER LEAST PER_PRODUCT PER_MATRIX LONGEST", start=0)
# The record of a `matmul` loop is at its dtype's number, and those of functions follow.
LOOP_TYPES = [np.dtype(letter) for letter in "?bBhHiIlLqQefdFD"]
Hook = IntEnum("Hook", "NO_LOOP DOT DOT_METHOD TENSORDOT EINSUM", start=1 + max(x.num for x in LOOP_TYPES))
LOOP_WORDS = 3 + 4 + 9  # a loop's handler gets bytes: three addresses, then NumPy's dimensions and steps

_EINSUM_PER_PRODUCT = 0.25  # nanoseconds, like the two below
_COPY_PER_ELEMENT = 0.5
_SUBLISTS_PER_ELEMENT = 16.0  # `einsum` with lists for subscripts, which are not read here
_DOT_START = 0.25  # of the time that it takes to start on any other matrix of a stack
_ENVIRONMENT_WORDS = 32  # more than any C library's `fenv_t`
_RECORDS, _ARRAY, _TEXT, _DECLINED = (f"anymul_hooks_{x}" for x in ("records", "array", "text", "declined"))
_PYTHON_API = (
    *("PyBytes_FromStringAndSize", "PyErr_Clear", "PyErr_Occurred", "PyGILState_Ensure", "Py_DecRef"),
    *("PyGILState_Release", "PyMethod_New", "PyObject_Vectorcall", "PyUnicode_AsUTF8"),
)


@cache
def records() -> np.ndarray:
    """Load the trampolines, and return their records, in which only `Word.ENTRY` is filled in."""
    table = cpython.immortal(np.zeros((max(Hook) + 1, len(Word)), np.int64))
    c_library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    symbols = {_RECORDS: table.ctypes.data, _ARRAY: id(np.ndarray), _TEXT: id(str)}
    symbols |= {_DECLINED: id(NotImplemented), **{name: cpython.address_of(name) for name in _PYTHON_API}}
    for name in ("fegetenv", "fesetenv"):
        symbols[name] = ctypes.cast(c_library[name], ctypes.c_void_p).value or 0
    for name, address in symbols.items():
        llvm_jit.define(name, address)
    ctypes.PYFUNCTYPE(None)(Code(BASELINE, _generate, (source_digest(__file__), abi.FIELDS)).address())()
    return table


def _generate(module: llvm.Module, name: str, digest: str, fields: abi.Fields) -> None:
    """`name()`, which writes each trampoline's address in its record."""
    for symbol in (_RECORDS, _ARRAY, _TEXT, _DECLINED):
        llvm.GlobalVariable(module, llvm_type(int64), symbol)
    loop_parameters = [Pointer] * 4
    with function(module, "any_loop", Pointer, *loop_parameters) as (record, *given):
        _loop(record, *given)
    for dtype in LOOP_TYPES:
        with function(module, f"hook{dtype.num}", *loop_parameters) as given:
            ir.call("any_loop", None, _record(dtype.num), *given)
    for hook, estimate in _ESTIMATES.items():
        with function(
            module, f"hook{hook.value}", Pointer, Pointer, Value, Pointer, returns=POINTER
        ) as given:
            _function(hook, estimate, *given)
    for defined in module.functions:
        if not defined.is_declaration:
            defined.linkage = "internal"
    with function(module, name):
        for index in (*(dtype.num for dtype in LOOP_TYPES), *map(int, _ESTIMATES)):
            _record(index)[Word.ENTRY] = global_address(f"hook{index}").address


def _record(index: ir.Index) -> Pointer:
    return global_address(_RECORDS) + index * len(Word)


def _figure(record: Pointer, word: Word) -> Value:
    return record.view(float64)[word]


def _call_original(record: Pointer, returns: llvm.Type, *arguments: Pointer | Value) -> object:
    emit, refs = ir.builder.get(), [argument.ref for argument in arguments]
    signature = llvm.FunctionType(returns, [ref.type for ref in refs])
    return emit.call(emit.inttoptr(record[Word.ORIGINAL].ref, llvm.PointerType(signature)), refs)


def _each_taker(record: Pointer, estimate: Callable[[], Value]) -> Iterator[Value]:
    """Yield the observer and then the handler, each within a branch that runs if it is to see the call."""
    with when((observer := record[Word.OBSERVER]).differs(0)):
        yield observer
    with when(estimate() >= _figure(record, Word.LEAST)):
        yield record[Word.HANDLER]


def _api(name: str, *arguments: object) -> Value:
    """Call a function of Python's that returns a pointer."""
    return Value(ir.call(name, llvm_type(int64), *arguments), int64)


def _release(python_object: Value) -> None:
    ir.call("Py_DecRef", None, python_object)  # which passes over NULL


def _loop(record: Pointer, addresses: Pointer, dimensions: Pointer, steps: Pointer, data: Pointer) -> None:
    """Generate an inner loop of `matmul`, which NumPy may call without the GIL and once for each stack.

    An exception stays set when the loop returns. NumPy raises it after the last stack.
    """

    def estimate() -> Value:
        count, m, k, n = (dimensions[i].cast(float64) for i in range(4))
        start = _figure(record, Word.PER_MATRIX) * ir.select(m * n > 1, constant(1, float64), _DOT_START)
        each = m * k * n * _figure(record, Word.PER_PRODUCT) + start
        return ir.select(ir.maximum(m, ir.maximum(k, n)) <= _figure(record, Word.LONGEST), count * each, 0)

    for taker in _each_taker(record, estimate):
        words, argument, is_done = stack(int64, LOOP_WORDS), stack(int64), Variable(1)
        for index, word in enumerate([*_words(addresses, 3), *_words(dimensions, 4), *_words(steps, 9)]):
            words[index] = word
        with _in_python(), when(_api("PyErr_Occurred").equals(0)):
            argument[0] = _api("PyBytes_FromStringAndSize", words, constant(8 * LOOP_WORDS))
            with when(argument[0].differs(0)):
                answer = _vectorcall(taker, argument, constant(1), constant(0))
                is_done.value = answer.differs(global_address(_DECLINED).address).cast(int64)
                _release(answer)
                _release(argument[0])
        with when(is_done.value.differs(0)):
            leave()
    _call_original(record, llvm.VoidType(), addresses, dimensions, steps, data)


def _words(pointer: Pointer, count: int) -> list[Value]:
    return [pointer[index] for index in range(count)]


@contextmanager
def _in_python() -> Iterator[None]:
    """Hold the GIL, and keep the floating-point flags from which NumPy will make its warnings."""
    environment = stack(int64, _ENVIRONMENT_WORDS)
    ir.call("fegetenv", llvm_type(int32), environment)
    state = ir.call("PyGILState_Ensure", llvm_type(int32))
    yield
    ir.call("PyGILState_Release", None, state)
    ir.call("fesetenv", llvm_type(int32), environment)


def _vectorcall(callee: Value, arguments: Pointer, count: Value, names: Value) -> Value:
    return _api("PyObject_Vectorcall", callee, arguments, count, names)


Estimate = Callable[[Pointer, Pointer, Value, Variable], None]


def _function(
    hook: Hook, fill: Estimate, owner: Pointer, arguments: Pointer, flagged: Value, names: Pointer
) -> None:
    """Generate a vectorcall function. A METH_FASTCALL method is the same, with `self` for its `owner`."""
    record, count = _record(hook), flagged & (2**63 - 1)  # the top bit is PY_VECTORCALL_ARGUMENTS_OFFSET

    def estimate() -> Value:
        nanoseconds = Variable(constant(0, float64))
        fill(owner, arguments, count, nanoseconds)
        return nanoseconds.value

    for taker in _each_taker(record, estimate):
        if hook is Hook.DOT_METHOD:
            taker = _api("PyMethod_New", taker, owner)
            with when(taker.equals(0)):
                leave(POINTER(None))
        answer = _vectorcall(taker, arguments, count, names.address)
        if hook is Hook.DOT_METHOD:
            _release(taker)
        with when(answer.differs(global_address(_DECLINED).address)):
            leave(Pointer.at(answer, int64).ref)
        _release(answer)
    leave(_call_original(record, POINTER, owner, arguments, flagged, names))


class _Object(ArrayObject):
    """An object with what the estimates need of it."""

    def is_a(self, kind: str) -> Value:
        return self.has_type(global_address(kind).address)

    @property
    def loop(self) -> Pointer:
        """The record of its dtype's loop, which is empty if it has none."""
        number = (self.words(abi.FIELDS.dtype).view(uint8) + abi.FIELDS.number).view(int32).load()
        is_known = (number >= 0) & (number < Hook.NO_LOOP)
        return _record(ir.select(is_known, number.cast(int64), Hook.NO_LOOP))

    def length(self, axis: Value) -> Value:
        return self.words(abi.FIELDS.shape)[axis].cast(float64)

    def size(self, start: ir.Index = 0, stop: Value | None = None) -> Value:
        """Return the product of the axes' lengths, as a float, which cannot overflow."""
        product = Variable(constant(1, float64))
        with loop(self.rank if stop is None else stop, start=start) as axis:
            product.value *= self.length(axis)
        return product.value


def _estimate_dot(first: int, owner: Pointer, arguments: Pointer, count: Value, estimate: Variable) -> None:
    """`first` is the position of B among the arguments. Two matrices of the BLAS's types stay with it."""
    with when(count > first):
        a, b = _Object(arguments[0] if first else owner.address), _Object(arguments[first])
        with when(a.is_a(_ARRAY) & b.is_a(_ARRAY)), when(a.rank > 0):
            rate, longest = (
                ir.minimum(_figure(a.loop, word), _figure(b.loop, word))
                for word in (Word.PER_PRODUCT, Word.LONGEST)
            )
            with when((a.rank > 2) | (b.rank > 2) | longest.equals(float("inf"))):
                estimate.value = a.size(stop=a.rank - 1) * b.size() * rate


def _estimate_elements(
    rate: float, owner: Pointer, arguments: Pointer, count: Value, estimate: Variable
) -> None:
    with loop(count) as index, when((array := _Object(arguments[index])).is_a(_ARRAY)):
        estimate.value += array.size() * rate


def _estimate_einsum(owner: Pointer, arguments: Pointer, count: Value, estimate: Variable) -> None:
    """Count the multiplications of the plain loop nest. Bad subscripts give any number, and no fault."""
    with when(count > 2), either(_Object(arguments[0]).is_a(_TEXT)) as (with_text, with_sublists):
        with with_text:
            text = _api("PyUnicode_AsUTF8", arguments[0])
            with either(text.equals(0)) as (unreadable, readable):
                with unreadable:
                    ir.call("PyErr_Clear", None)
                with readable:
                    estimate.value = _loop_nest(Variable(text), arguments, count) * _EINSUM_PER_PRODUCT
        with with_sublists:
            _estimate_elements(_SUBLISTS_PER_ELEMENT, owner, arguments, count, estimate)


def _loop_nest(place: Variable, arguments: Pointer, count: Value) -> Value:
    """Return the product of each letter's length and the ellipsis's size. `place` walks along the text."""
    seen, product, ellipsis = Variable(0), Variable(constant(1, float64)), Variable(constant(1, float64))

    def each_character(at: Variable) -> Iterator[Value]:
        def character() -> Value:
            return Pointer.at(at.value, uint8).load().cast(int64)

        with while_(
            lambda: character().differs(0) & character().differs(ord(",")) & character().differs(ord("-"))
        ):
            yield character()
            at.value += 1

    with loop(count, start=1) as index:
        array, letters, axis = _Object(arguments[index]), Variable(0), Variable(0)
        with either(array.is_a(_ARRAY)) as (plain, other):
            with other:
                product.value = constant(0, float64)
            with plain:
                for character in each_character(Variable(place.value)):
                    letters.value += (character >= ord("A")).cast(int64)
                unnamed = Variable(array.rank - letters.value)
                for character in each_character(place):
                    with when(character.equals(ord(".")) & (unnamed.value > 0)):
                        size = array.size(axis.value, axis.value + unnamed.value)
                        ellipsis.value = ir.maximum(ellipsis.value, size)
                        axis.value, unnamed.value = axis.value + unnamed.value, constant(0)
                    with when((character >= ord("A")) & (axis.value < array.rank)):
                        bit, length = constant(1) << (character & 63), array.length(axis.value)
                        with when((seen.value & bit).equals(0) & length.differs(1)):
                            seen.value, product.value = seen.value | bit, product.value * length
                        axis.value += 1
                place.value += Pointer.at(place.value, uint8).load().equals(ord(",")).cast(int64)
    return product.value * ellipsis.value


_ESTIMATES: dict[Hook, Estimate] = {
    Hook.DOT: partial(_estimate_dot, 1),
    Hook.DOT_METHOD: partial(_estimate_dot, 0),
    Hook.TENSORDOT: partial(_estimate_elements, _COPY_PER_ELEMENT),
    Hook.EINSUM: _estimate_einsum,
}
