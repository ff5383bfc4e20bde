"""What anymul assumes of the layout of NumPy's array object, since `array.ctypes.data` costs as much as a
whole small product. `tests/frameworks/test_private_apis.py` pins it.
"""

from __future__ import annotations

import ctypes

import numpy as np

ALIGNED_AND_WRITEABLE = 0x100 | 0x400  # the C API's bits in `array.flags.num`

_pointer_at = ctypes.c_size_t.from_address
_DATA_FIELD = object.__basicsize__  # NumPy's ABI puts the data pointer first after the object header


def address(array: np.ndarray) -> int:
    """Return the address of the array's first element."""
    return _pointer_at(id(array) + _DATA_FIELD).value
