"""Every kernel, forced by name, on every data family and in every layout.

Compiling is what costs, so an ordinary run takes a covering sample; `--thorough` takes every combination.
"""

import contextlib
import itertools

import numpy as np
import pytest

import anymul
from anymul import accuracy
from anymul.backends.base import Unsupported
from anymul.compile import cache
from anymul.core import dtypes
from anymul.core.problem import dense

from . import cases
from .cases import LAYOUTS, MAIN_DTYPES, SHAPES, Shape
from .targets import BACK_ENDS, CUDA, CUPY, NUMPY, OPENCL, on

# Processors run their recipes at any size, and would spend minutes on drawing the data for the large shape.
MEDIUM = Shape(206, 220, 600)


def pytest_generate_tests(metafunc):
    thorough = metafunc.config.getoption("thorough")
    if metafunc.function is test_every_data_family:
        rows = [
            (target, dtype, shape)
            for target, dtype, shape in itertools.product(BACK_ENDS, dtypes.ALL, SHAPES)
            if thorough or target is NUMPY or dtype in MAIN_DTYPES or shape == "large"
        ]
        parametrize(metafunc, "target,dtype,shape", rows)
    if metafunc.function is test_every_layout:
        rows = [
            (CUPY if target is CUDA and layout == "backward" else target, dtype, shape, layout)
            for target in BACK_ENDS
            for (i, shape), (j, layout) in itertools.product(enumerate(SHAPES), enumerate(LAYOUTS))
            for dtype in (dtypes.ALL if thorough else sampled_dtypes(shape, i, j))
        ]
        parametrize(metafunc, "target,dtype,shape,layout", [row for row in rows if row[1] in row[0].dtypes])


def sampled_dtypes(shape, i, j):
    if shape in ("large", "aligned"):
        return (dtypes.bfloat16 if shape == "aligned" else dtypes.float32,)
    return (MAIN_DTYPES[(i + j) // 2 % len(MAIN_DTYPES)],) if (i + j) % 2 else ()


def parametrize(metafunc, names, rows):
    params = [pytest.param(*row, marks=row[0].marks, id="-".join(map(str, row))) for row in rows]
    metafunc.parametrize(names, params, indirect=["target"])


def test_every_data_family(target, dtype, shape, pytestconfig):
    thorough = pytestconfig.getoption("thorough")
    kernels = cases.kernels(target.device, dtype, shape, every=thorough)
    faults = {}
    for i, family in enumerate(accuracy.families(dtype)):
        full_size = thorough or shape != "large" or target is CUDA or family == "normal"
        for mirrored in (False, True) if thorough else ((i + list(SHAPES).index(shape)) % 2 == 1,):
            a, b = cases.operands(family, dtype, SHAPES[shape] if full_size else MEDIUM, mirrored=mirrored)
            for kernel in kernels:
                fault = target.fault(a, b, exactly=accuracy.is_exact(family, dtype), kernel=kernel)
                faults[f"{kernel}, {family}{', mirrored' * mirrored}"] = fault
    assert_none(faults)


def test_every_layout(target, dtype, shape, layout, pytestconfig):
    left, right, result = LAYOUTS[layout]
    a, b = cases.operands("normal", dtype, SHAPES[shape])
    a, b = cases.laid_out(a, left), cases.laid_out(b, right)
    view = result(dense(dtypes.promote(dtype, dtype), SHAPES[shape].result))
    faults = {"default": target.fault(a, b, view)}
    for kernel in cases.kernels(target.device, dtype, shape, every=pytestconfig.getoption("thorough")):
        with contextlib.suppress(Unsupported):  # a fast kernel may decline a layout
            faults[kernel] = target.fault(a, b, view, kernel=kernel)
    assert_none(faults)


@on(*BACK_ENDS)
def test_the_shapes_reach_every_kernel(target, pytestconfig):
    reached = {
        kernel
        for dtype, shape in itertools.product(MAIN_DTYPES, SHAPES.values())
        for kernel in cases.estimates(target.device, dtype, shape)
    }
    others = (
        "modular",
        "decoding",
        "unpacking",
        "interleaved",
        "gate",
        "ordered",
    )  # for other operands than these
    if pytestconfig.getoption("as_card"):
        others += ("hopper", "unaligned")  # these need sm_90
    assert reached == {
        kernel.name for kernel in target.device.kernels if not any(x in kernel.name for x in others)
    }


@on(*BACK_ENDS)
def test_a_new_m_seldom_compiles(target, monkeypatch):
    keys, fetch = set(), cache.fetch
    monkeypatch.setattr(cache, "fetch", lambda key, *rest: keys.add(repr(key)) or fetch(key, *rest))
    a, b = target.put(np.zeros((16_384, 512), np.float16), np.zeros((512, 768), np.float16))
    sizes = np.unique(np.geomspace(1, 16_384, 120).astype(int)).tolist()
    for m in sizes:
        anymul.plan(a[:m], b)
    assert len(keys) <= len(sizes) // 5


def assert_none(faults):
    if found := [f"{case}: {fault}" for case, fault in faults.items() if fault]:
        pytest.fail("\n".join(found), pytrace=False)


@on(OPENCL)
def test_offsets_past_32_bits_on_opencl(target):
    """If offsets wrapped around, the first and last rows would be one. Untouched pages take no room."""
    if target.device.hardware.allocation_limit <= 2**32 + 64:
        pytest.skip("needs a buffer of over 4 GiB")
    memory = target.arrays.empty(target.device.stream, 2**32 + 64, np.uint8)
    rows = np.lib.stride_tricks.as_strided(np.empty(1, np.int8), (3, 4), (2**31, 1))
    wide = target.overlay(memory, 0, rows)
    for shift, kernel in enumerate(cases.estimates(target.device, dtypes.int8, Shape(3, 4, 4))):
        values = cases.counting(3, 4, dtype=np.int8) + shift
        packed, identity = target.put(values, np.eye(4, dtype=np.int8))
        anymul.matmul(packed, identity, out=wide, kernel=kernel)
        assert (target.get(anymul.matmul(wide, identity, kernel=kernel)) == values).all(), kernel
