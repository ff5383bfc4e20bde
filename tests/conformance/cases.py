"""The shapes and layouts that reach every kernel, and which of their combinations an ordinary run takes."""

import contextlib
from typing import NamedTuple

import numpy as np
import pytest

from anymul import accuracy
from anymul.backends.base import Unsupported
from anymul.core import dtypes, shapes
from anymul.core.problem import Problem, View, dense
from anymul.dispatch import selection


class Shape(NamedTuple):
    m: int
    n: int
    k: int
    batch: tuple[int, ...] = ()

    @property
    def result(self):
        return (*self.batch, self.m, self.n)


SHAPES = {
    "large": Shape(1030, 1100, 1200),  # where the fast recipes engage
    "aligned": Shape(400, 528, 272, (2,)),
    "small": Shape(67, 45, 131),
    "stack": Shape(9, 7, 17, (1001,)),
    "tiny": Shape(3, 3, 3, (4099,)),
    "narrow": Shape(20011, 8, 8),
    "skinny": Shape(3, 1000, 1040),
    "vector": Shape(301, 1, 5003),
    "deep": Shape(17, 9, 30011),
}

# One dtype for each kind of arithmetic. The others differ from these only in how they are loaded.
MAIN_DTYPES = (dtypes.int8, dtypes.int64, dtypes.bfloat16, dtypes.float32, dtypes.float64, dtypes.complex64)


def operands(family, dtype, shape, **options):
    return accuracy.operands(family, dtype, *shape, **options)


def counting(*shape, dtype=np.float32):
    """Small whole numbers, whose products are exact in any order."""
    real, imaginary = np.random.default_rng(shape).integers(-5, 6, (2, *shape), np.int8)
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def estimates(device, dtype, shape):
    """The seconds that the cost model expects of each kernel that takes this product."""
    m, n, k, batch = shape
    views = (dense(dtype, (*batch, m, k)), dense(dtype, (*batch, k, n)))
    product = dtypes.promote(dtype, dtype)
    problem, _ = shapes.fold(Problem(*views, dense(product, shape.result), product))
    seconds = {}
    for kernel in device.kernels:
        with contextlib.suppress(Unsupported):
            seconds[kernel.name] = selection.ranked(problem, kernel)[0][0]
    return seconds


def kernels(device, dtype, name, every=False):
    """The kernels to force on a shape: the default, and each other one that comes closest to it here."""
    table = {other: estimates(device, dtype, shape) for other, shape in SHAPES.items()}

    def home(kernel):
        taken = [other for other in table if kernel in table[other]]
        return min(taken, key=lambda other: table[other][kernel] / min(table[other].values()))

    default, *others = sorted(table[name], key=table[name].get)
    return [default, *(kernel for kernel in others if every or home(kernel) == name)]


def column_major(view):
    rank = len(view.shape)
    return dense(view.dtype, view.shape, (*range(rank - 2), rank - 1, rank - 2))


def shifted(view):
    """Starts one element past an aligned address, with a gap after each row."""
    return View(view.dtype, view.shape, dense(view.dtype, (*view.shape[:-1], view.columns + 3)).strides)


def stepped(view, step=2):
    room = dense(view.dtype, (*view.shape[:-2], 2 * view.rows, 2 * view.columns))
    strides = (*room.batch_strides, step * room.row_stride, step * room.column_stride)
    return View(view.dtype, view.shape, strides, aligned=True)


def backward(view):
    return stepped(view, -2)


def row_major(view):
    return view


# How a, b and the result lie.
LAYOUTS = {
    "a@b.T": (row_major, column_major, row_major),
    "a.T@b": (column_major, row_major, row_major),
    "fortran": (column_major, column_major, column_major),
    "a.T@b.T": (column_major, column_major, row_major),
    "shifted": (shifted,) * 3,
    "stepped": (stepped,) * 3,
    "backward": (backward,) * 3,
}


def laid_out(values, layout):
    """A copy amid poison, so that a kernel which reads between or past the cells gives a wrong result."""
    array = accuracy.Poisoned(layout(dense(dtypes.parse(values.dtype), values.shape))).array
    array[...] = values
    return array


def assert_same_bits(x, y):
    __tracebackhide__ = True
    assert (x.shape, x.dtype) == (y.shape, y.dtype)
    if x.tobytes() != y.tobytes():
        cells = np.argwhere(x != y)
        pytest.fail(f"the bits differ; {len(cells)} values do, the first at {cells[:1].tolist()}")
