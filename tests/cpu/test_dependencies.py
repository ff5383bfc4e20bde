"""What the back end assumes of llvmlite beyond its documented API, and of CPython's C API."""

import ctypes
import re
import weakref
from pathlib import Path

import numpy as np
from llvmlite import ir as llvm

from anymul.backends import cpu, llvm_jit
from anymul.backends.cpu.codegen import llvmlite_private
from anymul.backends.cpu.isa import BASELINE
from anymul.backends.cpu.runtime import cpython

WORD = llvm.IntType(64)


def test_intrinsics_spell_types_as_llvm_does():
    kinds = (llvm.FloatType(), llvm.DoubleType(), llvm.IntType(8))
    assert list(map(llvmlite_private.intrinsic_name, kinds)) == ["f32", "f64", "i8"]


def test_a_stack_slot_takes_any_type_and_an_address_can_be_called():
    module = llvm.Module()
    function = llvm.Function(module, llvm.FunctionType(llvm.VoidType(), [WORD]), "anymul_test_private")
    emit = llvm.IRBuilder(function.append_basic_block())
    slot = llvmlite_private.opaque_alloca(emit, WORD)
    emit.store(llvm.DoubleType()(1.0), slot)
    llvmlite_private.call_address(emit, function.args[0], [emit.load(slot, typ=WORD)])
    emit.ret_void()
    address, seen = llvm_jit.load(llvm_jit.object_code(module, BASELINE.target), function.name), []
    callback = ctypes.CFUNCTYPE(None, ctypes.c_int64)(seen.append)
    ctypes.CFUNCTYPE(None, type(callback))(address)(callback)
    assert seen == [np.float64(1).view(np.int64)]


def test_the_c_api_is_all_there():
    assert all(map(cpython.address_of, cpython.FUNCTIONS))


def test_a_timed_wait_says_when_it_got_the_lock():
    def api(name, *kinds):
        return ctypes.CFUNCTYPE(*kinds)(cpython.address_of(name))

    lock = api("PyThread_allocate_lock", ctypes.c_void_p)()
    wait = api("PyThread_acquire_lock_timed", ctypes.c_int, ctypes.c_void_p, ctypes.c_longlong, ctypes.c_int)
    assert [wait(lock, 1000, 1) == cpython.LOCK_ACQUIRED for _ in range(2)] == [True, False]


def test_a_builtin_gets_none_and_an_array_of_arguments():
    kind = ctypes.PYFUNCTYPE(*[ctypes.py_object] * 2, ctypes.POINTER(ctypes.py_object), ctypes.c_ssize_t)
    entry = kind(lambda self, arguments, count: (self, arguments[:count]))
    echo = cpython.builtin("echo", ctypes.cast(entry, ctypes.c_void_p).value)
    assert echo(1, "two") == (None, [1, "two"])


def test_an_immortal_object_outlives_its_references():
    assert weakref.ref(cpython.immortal(np.zeros(1)))() is not None


def test_each_dependency_is_reached_in_one_module():
    def users(pattern):
        return [
            path.name
            for path in Path(cpu.__file__).parents[1].rglob("*.py")
            if re.search(pattern, path.read_text())
        ]

    assert users("pythonapi") == ["cpython.py"]
    assert users(r"llvmlite(\.| import )binding") == ["llvm_jit.py"]
