"""The generated functions that stand before `accelerate()`'s Python kernels, and keep small products out.

    dispatcher -> gate -> small, and within its storage? -> PyTorch's kernel
                                               otherwise -> the Python kernel

A gate only reads its arguments, and ends in a tail call. So it owns nothing, and is no longer on the stack
when an exception passes.
"""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Sequence
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir as llvm

from anymul.arrays.torch import native
from anymul.backends import llvm_jit
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import function, leave, loop, when
from anymul.backends.cpu.codegen.ir import Value, constant, llvm_type
from anymul.backends.cpu.codegen.memory import Pointer, Variable, global_address, stack
from anymul.backends.cpu.isa import BASELINE
from anymul.backends.cpu.runtime import cpython
from anymul.backends.cpu.runtime.compiler import Code
from anymul.core.dtypes import DType, float64, int32, int64
from anymul.torch import dispatcher, routing, small_products
from anymul.torch.routing import KEYS, OPERATORS, Operator
from anymul.torch.small_products import Limits

# Each gate has a record of addresses. A kernel takes two words: its functor and its function.
Word = IntEnum("Word", {"ENTRY": 0, "LIMITS": 1, "PYTORCH": 2, "PYTHON": 4, "END": 6})
_GATES = [(operator, key) for operator in OPERATORS for key in KEYS]
_DTYPE_CODES = 256  # a ScalarType is one byte
_RECORDS, _OPEN = "anymul_gates_records", "anymul_gates_open"
_SHIM = (
    *("get_dim", "get_dtype", "get_numel", "get_sizes", "get_strides"),
    *("get_storage_offset", "get_storage_size", "dtype_element_size"),
)

_kernels: dict[tuple[Operator, str], tuple[object, object]] = cpython.immortal(
    {}
)  # what the records point into


def entry(operator: Operator, key: str, pytorch: object, python: object) -> int:
    """Return the address of a gate, after aiming it at two kernels that `torch.library.get_kernel` gave."""
    record = _records()[_GATES.index((operator, key))]
    record[Word.PYTORCH :] = *dispatcher.boxed(pytorch), *dispatcher.boxed(python)
    _kernels[operator, key] = pytorch, python
    return int(record[Word.ENTRY])


@cache
def _records() -> np.ndarray:
    """Load the gates, and return their records, in which the kernels are not filled in."""
    records = cpython.immortal(np.zeros((len(_GATES), Word.END), np.uint64))
    limits = {key: _limits_by_code(key).ctypes.data for key in KEYS}
    records[:, Word.LIMITS] = [limits[key] for _, key in _GATES]
    llvm_jit.define(_RECORDS, records.ctypes.data)
    llvm_jit.define(_OPEN, ctypes.addressof(cpython.immortal(small_products.gates_are_open)))
    for name in _SHIM:
        llvm_jit.define(f"aoti_torch_{name}", dispatcher.address_of(f"aoti_torch_{name}"))
    # The back end's fingerprint does not cover this package.
    modules: list[Any] = [__spec__, dispatcher.__spec__, small_products.__spec__]
    digest = hashlib.sha256(b"".join(x.loader.get_data(x.origin) for x in modules)).hexdigest()
    operators = tuple(operator for operator, _ in _GATES)
    ctypes.PYFUNCTYPE(None)(Code(BASELINE, _generate, (digest, operators)).address())()
    return records


def _limits_by_code(key: str) -> np.ndarray:
    limits = cpython.immortal(np.tile(np.array(small_products.NEVER, np.float64), (_DTYPE_CODES, 1)))
    for dtype in routing.TYPES.values():
        limits[dispatcher.dtype_code(dtype.name)] = small_products.limits(key, native(dtype))
    return limits


def _generate(module: llvm.Module, name: str, digest: str, operators: Sequence[Operator]) -> None:
    """`name()`, which writes each gate's address in its record."""
    for symbol in (_RECORDS, _OPEN):
        llvm.GlobalVariable(module, llvm_type(int64), symbol)
    word = llvm_type(int64)
    with function(module, "is_within_its_storage", Pointer, returns=word) as (tensor,):
        _is_within_its_storage(tensor)
    for operator in dict.fromkeys(operators):
        with function(module, operator.name, Pointer, Pointer, returns=word) as (record, values):
            _is_small(operator, record, values)
    for index, operator in enumerate(operators):
        with function(module, f"gate{index}", Value, Pointer, Value, Pointer) as (_, *given):
            record = global_address(_RECORDS) + index * Word.END
            is_small = Value(ir.call(operator.name, word, record, given[-1]), int64).differs(0)
            _jump(record + ir.select(is_small, Word.PYTORCH, Word.PYTHON), given)
    for defined in module.functions:
        if not defined.is_declaration:
            defined.linkage = "internal"
    with function(module, name):
        for index in range(len(operators)):
            global_address(_RECORDS)[index * Word.END + Word.ENTRY] = global_address(f"gate{index}").address


def _jump(kernel: Pointer, arguments: Sequence[Pointer | Value]) -> None:
    """Replace this function's frame by that of a kernel, which may throw."""
    emit = ir.builder.get()
    emit.function.attributes.discard("nounwind")
    callee = emit.inttoptr(kernel[1].ref, llvm.PointerType(emit.function.ftype))
    emit.call(callee, [x.ref for x in (kernel[0], *arguments)], tail="musttail")


def _require(condition: Value) -> None:
    """Return 0 from the generated function unless the condition holds."""
    with when(~condition):
        leave(constant(0).ref)


def _get(what: str, tensor: Pointer, dtype: DType = int64) -> Value:
    """Ask the shim about a tensor. It reports a failure, and never throws."""
    answer = stack(dtype)
    _require(Value(ir.call(f"aoti_torch_get_{what}", llvm_type(int32), tensor, answer), int32).equals(0))
    return answer.load()


def _is_within_its_storage(tensor: Pointer) -> None:
    """Generate the check for which the Python kernel has the error, and PyTorch's would crash."""
    with when(_get("numel", tensor) > 0):
        sizes, strides = (Pointer.at(_get(what, tensor), int64) for what in ("sizes", "strides"))
        last = Variable(_get("storage_offset", tensor))
        with loop(_get("dim", tensor)) as axis:
            last.value += (sizes[axis] - 1) * strides[axis]
        itemsize = ir.call("aoti_torch_dtype_element_size", llvm_type(int64), _get("dtype", tensor, int32))
        _require((last.value + 1) * Value(itemsize, int64) <= _get("storage_size", tensor))
    leave(constant(1).ref)


def _is_small(operator: Operator, record: Pointer, values: Pointer) -> None:
    """Generate `small_products.is_small` for the arguments on the dispatcher's stack."""
    _require(global_address(_OPEN).load().differs(0))
    end, count = Pointer.at(values[dispatcher.STACK_END], int64), len(operator.arguments)
    arguments = {
        name: end + (place - count) * dispatcher.IVALUE_WORDS for place, name in enumerate(operator.arguments)
    }
    shapes = []
    for tensor, rank in zip((arguments["a"], arguments["b"]), operator.ranks, strict=True):
        _require(_get("dim", tensor).equals(rank))
        sizes = Pointer.at(_get("sizes", tensor), int64)
        shapes.append([sizes[axis].cast(float64) for axis in range(rank)])  # whose products cannot wrap
    code, width = _get("dtype", arguments["a"], int32).cast(int64) & (_DTYPE_CODES - 1), len(Limits._fields)
    row = Pointer.at(record[Word.LIMITS], float64) + code * width
    _require(Limits._make(row[place] for place in range(width)).admit(*shapes))
    for name, tensor in arguments.items():
        if name not in ("beta", "alpha"):
            _require(Value(ir.call("is_within_its_storage", None, tensor), int64).differs(0))
    leave(constant(1).ref)
