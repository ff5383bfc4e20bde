"""Grouped products on OpenCL, of its own arrays and of the host's."""

import numpy as np
import pytest

import anymul
from anymul import backends
from anymul.dispatch import selection

from .kernels import SIZES, SPARE, Grouped, assert_is_grouped_product, drawn, shifted

pytestmark = pytest.mark.opencl
OFFSETS = np.cumsum(SIZES)


@pytest.mark.parametrize(
    ("ragged", "dtype", "layout", "bias"),
    [("m", "bfloat16", "nt", True), ("m", "complex64", "nn", False), ("k", "int8", "tn", False)],
)
def test_groups(ragged, dtype, layout, bias):
    Grouped(ragged, dtype, 45, 70, layout, bias=bias, index=np.int64).check(backends.find("opencl"))


def test_one_long_run_of_positive_values():
    case = Grouped("k", "float32", 4, 8, "tn", (0, 3, 300_000))
    np.abs(case.a, out=case.a), np.abs(case.b, out=case.b)
    case.check(backends.find("opencl"))


def test_bad_offsets_stay_within_the_arrays():
    """`run` fails if an element is missed or a neighbour is written."""
    device, case = backends.find("opencl"), Grouped("m", "complex64", 45, 70, index=np.int64)
    result = case.run(device, *selection.choose(case.problem, device)[:2], [-5, 90, 40, 200, 2**40, 7, -9, 9])
    assert len(result) == sum(SIZES) + SPARE


@pytest.mark.parametrize("memory", ["", "64MB"])
def test_host_arrays(memory, set_environment):
    """With a limit on its memory, the device is sent copies."""
    set_environment(ANYMUL_DEVICE_MEMORY=memory)
    a, b = drawn("float32", OFFSETS[-1] + SPARE, 45), drawn("float32", len(SIZES), 45, 70)
    assert anymul.plan(a, b, offsets=OFFSETS, device="opencl").device.kind == "opencl"
    assert_is_grouped_product("m", anymul.grouped_matmul(a, b, OFFSETS, device="opencl"), a, b, OFFSETS)
    with pytest.raises(ValueError, match="must rise"):
        anymul.grouped_matmul(a, b, OFFSETS[::-1], device="opencl")


def test_pyopencl_arrays():
    import pyopencl as cl
    import pyopencl.array

    queue = cl.CommandQueue(cl.Context([backends.find("opencl").handle]))
    given = drawn("int32", OFFSETS[-1] + SPARE, 9), drawn("int32", len(SIZES), 9, 20), OFFSETS
    bias = drawn("int32", len(SIZES), 1, 20)
    *sent, sent_bias = (cl.array.to_device(queue, x) for x in (*given, bias))
    found = anymul.grouped_matmul(*sent, epilogue=shifted(sent_bias)).get()
    np.testing.assert_array_equal(found, anymul.grouped_matmul(*given, epilogue=shifted(bias)))
