"""Random subscripts and strides, against NumPy."""

import numpy as np
import pytest
from conformance.targets import AVX2, CUDA, CUPY, NUMPY, OPENCL, TORCH, on

import anymul
from anymul.accuracy import Poisoned
from anymul.core import dtypes
from anymul.core.problem import View

from . import drawn


def cases(request, target, here, elsewhere):
    count = request.config.getoption("--cases") or (here if target.kind == "cpu" else elsewhere)
    return map(np.random.default_rng, range(count))


def check(target, rng, subscripts, shapes, dtype):
    operands = [drawn.strided(rng, shape, dtype, target.negative_strides) for shape in shapes]
    expected = np.asarray(np.einsum(subscripts, *operands))
    call = f"{subscripts} of {[(x.shape, x.strides) for x in operands]}"
    if rng.random() < 0.5 or not expected.size:
        order = str(rng.choice(["K", "K", "C", "F"]))
        result = target.get(anymul.einsum(subscripts, *target.put(*operands), order=order))
        np.testing.assert_array_equal(result, expected, call, strict=True)
        assert order == "K" or len(shapes) == 1 or result.flags[f"{order}_CONTIGUOUS"], call
        return
    like = drawn.strided(rng, expected.shape, dtype, target.negative_strides)
    poisoned = Poisoned(
        View(dtypes.parse(dtype), like.shape, tuple(x // like.itemsize for x in like.strides))
    )
    memory = target.upload(poisoned.memory)
    out = target.overlay(memory, poisoned.offset, poisoned.array)
    assert anymul.einsum(subscripts, *target.put(*operands), out=out) is out
    poisoned.memory[:] = target.get(memory)
    assert not poisoned.fault(), call
    np.testing.assert_array_equal(poisoned.array, expected, f"{call} into {like.strides}")


@on(NUMPY, TORCH, OPENCL, CUDA, CUPY)
def test_any_subscripts(request, target):
    for rng in cases(request, target, 100, 4):
        check(target, rng, *drawn.any_subscripts(rng), "float64")


@on(NUMPY, AVX2, OPENCL, CUDA)
@pytest.mark.parametrize("dtype", ["float32", "complex128", "int8"])
def test_sides_of_several_axes(request, target, dtype):
    for rng in cases(request, target, 10, 2):
        check(target, rng, *drawn.pair(rng), dtype)
