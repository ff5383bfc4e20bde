"""Every use of CPython's C API. All of it belongs to the stable ABI, and is reached through ctypes."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# What generated code may call.
FUNCTIONS = (
    *("PyBytes_AsString", "PyFloat_AsDouble", "PyLong_AsUnsignedLongLongMask", "PyLong_FromLongLong"),
    *("PyErr_CheckSignals", "PyErr_NoMemory", "PyErr_Occurred"),
    *("PyEval_RestoreThread", "PyEval_SaveThread", "PyMem_RawFree", "PyMem_RawMalloc"),
    *("PyThread_acquire_lock", "PyThread_acquire_lock_timed", "PyThread_allocate_lock"),
    *("PyThread_free_lock", "PyThread_release_lock", "PyThread_start_new_thread"),
    "PyThread_get_thread_ident",
)
LOCK_ACQUIRED = 1  # of the enum PyLockStatus
_METH_FASTCALL = 0x80

# Prototypes of our own, since other libraries set the types of those in `ctypes.pythonapi`.
_increment = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))
_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object)(
    ("PyCFunction_New", ctypes.pythonapi)
)


def address_of(name: str) -> int:
    """Return the address of one of the `FUNCTIONS`."""
    return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0


def immortal(value: T) -> T:
    """Keep an object alive past the interpreter's end, for native code that still refers to it."""
    _increment(value)
    return value


def builtin(name: str, entry: int, owner: object = None) -> Callable[..., object]:
    """Return the native `entry(self, arguments, count)` as a Python builtin whose `self` is `owner`."""
    label = immortal(ctypes.create_string_buffer(name.encode()))
    method_def = immortal((ctypes.c_void_p * 4)(ctypes.addressof(label), entry, _METH_FASTCALL, None))
    return _new_function(ctypes.addressof(method_def), owner)
