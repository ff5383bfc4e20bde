"""What anymul assumes of NumPy's C API and of the layout of its objects.

`tests/frameworks/test_private_apis.py` pins it.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from anymul.backends.base import Unavailable

ALIGNED_AND_WRITEABLE = 0x100 | 0x400  # the C API's bits in `array.flags.num`

_pointer_at = ctypes.c_size_t.from_address
_DATA_FIELD = object.__basicsize__  # NumPy's ABI puts the data pointer first after the object header


class _MemberDef(ctypes.Structure):
    """CPython's `PyMemberDef`, from the stable ABI."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("type", ctypes.c_int),
        ("offset", ctypes.c_ssize_t),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_T_PYSSIZET, _READONLY = 19, 1
_DATA = _MemberDef(b"address", _T_PYSSIZET, _DATA_FIELD, _READONLY)
_new_member = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.POINTER(_MemberDef))(
    ("PyDescr_NewMember", ctypes.pythonapi)
)
# Its descriptor points into it, and may be used until the interpreter's very end.
ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))(_DATA)
# The address of an array's first element. `array.ctypes.data` costs as much as a small product.
address: Callable[..., int] = _new_member(np.ndarray, _DATA).__get__


class Fields(NamedTuple):
    """Offsets in bytes: in any object, in an array, and for `kind` and `number` in a dtype."""

    type: int
    rank: int
    shape: int
    strides: int
    dtype: int
    flags: int
    kind: int
    number: int


_WORD = ctypes.sizeof(ctypes.c_size_t)
FIELDS = Fields._make([*(_DATA_FIELD + _WORD * x for x in (-1, 1, 2, 3, 5, 6, 1)), _DATA_FIELD + _WORD + 4])

_REPLACE_LOOP = 30  # the place of the public `PyUFunc_ReplaceLoopBySignature` in NumPy's table
_FASTCALL_WITH_KEYWORDS = 0x80 | 0x02


def _python_function(name: str, *parameters: Any) -> Callable[..., int]:
    return ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, *parameters)((name, ctypes.pythonapi))


def replace_matmul_loop(matmul: np.ufunc, dtype: np.dtype[Any], loop: int, old: int) -> None:
    """Make `loop` the inner loop for this dtype, after storing the one before at the address `old`."""
    table = _python_function("PyCapsule_GetPointer", ctypes.c_char_p)(np._core.umath._UFUNC_API, None)  # type: ignore[attr-defined]
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, *[ctypes.c_void_p] * 3)
    replace = prototype(_pointer_at(table + _REPLACE_LOOP * _WORD).value)
    if replace(matmul, loop, (ctypes.c_int * 3)(*[dtype.num] * 3), old):
        raise Unavailable(f"the matmul of NumPy {np.__version__} has no loop for {dtype}")


def original(name: str) -> Callable[..., Any]:
    """Return one of NumPy's functions, even if the program has given its public name to another."""
    return getattr(np._core, name)  # type: ignore[attr-defined]


def vectorcall_slot(function: object) -> ctypes.c_size_t | None:
    """Return the word through which Python calls a NumPy function (PEP 590), if it has one of its own.

    Changing it keeps the function's identity, on which imported names and `__array_function__` depend.
    """
    entry = _python_function("PyVectorcall_Function")(function)
    words = [_pointer_at(id(function) + x) for x in range(_DATA_FIELD, type(function).__basicsize__, _WORD)]
    slots = [word for word in words if word.value == entry]
    return slots[0] if entry and len(slots) == 1 else None


def method_slot(name: str) -> ctypes.c_size_t | None:
    """Return the word that holds the C function of an `ndarray` method, if it takes a vectorcall's arguments.

    It lies in the method's `PyMethodDef`, which is writable: NumPy itself adds the docstring to it.
    """
    method = getattr(np.empty(0), name)
    if _python_function("PyCFunction_GetFlags")(method) & 0xFFFF != _FASTCALL_WITH_KEYWORDS:
        return None
    slot = _pointer_at(_pointer_at(id(method) + _DATA_FIELD).value + _WORD)
    return slot if slot.value == _python_function("PyCFunction_GetFunction")(method) else None
