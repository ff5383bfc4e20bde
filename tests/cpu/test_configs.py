"""Any config that a kernel offers may be chosen by the tuner, so each must meet the contract."""

import dataclasses
import itertools
import random

import numpy as np
import pytest

import anymul
from anymul import accuracy
from anymul.accuracy import Poisoned, Reference
from anymul.arrays.numpy import LIBRARY
from anymul.backends.base import Unsupported
from anymul.backends.cpu import CpuDevice
from anymul.core import dtypes
from anymul.core.problem import Problem, dense

from .conftest import on


def problem_of(a, b, symmetric=False):
    views = [view.with_axes(view.axes()) for view in map(LIBRARY.view, (a, b))]
    dtype = dtypes.promote(views[0].dtype, views[1].dtype)
    c = dense(dtype, (*a.shape[:-1], b.shape[-1]))
    return Problem(*views, c.with_axes(c.axes()), dtype, symmetric=symmetric)


def offers(device, problem):
    for kernel in device.kernels:
        try:
            yield from ((kernel, config) for config in kernel.legal_configs(problem))
        except Unsupported:
            continue


def covering(offered):
    """A few configs, among which each field takes each of its values."""
    offered, seen = list(offered), set()
    random.Random(0).shuffle(offered)

    def fresh(offer):
        return {(offer[0].name, *item) for item in dataclasses.asdict(offer[1]).items()} - seen

    while new := fresh(offer := max(offered, key=lambda offer: len(fresh(offer)))):
        seen |= new
        yield offer


def run(kernel, config, problem, a, b):
    out = Poisoned(problem.c)
    scratch = np.full(kernel.scratch(problem, config), 255, np.uint8)
    kernel.build(problem, config)(None, *(x.ctypes.data for x in (a, b, out.array, scratch)))
    assert out.fault() is None, config
    return out.array


def laid_out(x, letter):
    return x if letter == "n" else x.mT.copy().mT


@on(None, "avx2")
@pytest.mark.parametrize(
    ("dtype", "shape", "layout"),
    [
        (dtypes.float32, (150, 701, 603), "nn"),
        (dtypes.float64, (2, 333, 4200), "nn"),
        (dtypes.complex64, (7, 45, 9000), "nt"),
        (dtypes.int8, (37, 75, 4100), "tt"),
        (dtypes.float16, (23, 2101, 3), "nt"),
        (dtypes.bfloat16, (29, 19, 31, (13,)), "tn"),
    ],
    ids=str,
)
def test_every_value_of_every_field(device, dtype, shape, layout):
    a, b = map(laid_out, accuracy.operands("normal", dtype, *shape), layout)
    problem, reference = problem_of(a, b), Reference(a, b)
    for kernel, config in covering(offers(device, problem)):
        verdict = reference.judge(run(kernel, config, problem, a, b))
        assert verdict.passed, (config, verdict)


@pytest.mark.parametrize("dtype", [dtypes.float64, dtypes.complex64, dtypes.int16], ids=str)
@pytest.mark.parametrize("shape", [(131, 4100), (700, 40)], ids=str)
def test_a_mirrored_triangle_has_the_bits_of_the_whole(dtype, shape):
    a, _ = accuracy.operands("normal", dtype, shape[0], 1, shape[1])
    problem = problem_of(a, a.T, symmetric=True)
    kernel, config = [offer for offer in offers(CpuDevice(), problem) if offer[1].triangle][-1]
    whole = run(kernel, dataclasses.replace(config, triangle=False), problem, a, a.T)
    assert np.array_equal(whole, whole.T)
    assert np.array_equal(run(kernel, config, problem, a, a.T), whole)


@pytest.mark.parametrize(
    ("kernel", "shape", "layout"),
    [
        ("blocked", (40, 70, 5000), "t"),
        ("dot", (3, 70, 40_000), "t"),
        ("stream", (3, 70, 300), "n"),
        ("outer", (21, 70, 5), "t"),
        ("tiny", (5, 7, 3, (99,)), "t"),
        ("small", (5, 7, 3, (99,)), "t"),
    ],
)
def test_every_family_applies_an_epilogue(kernel, shape, layout):
    @anymul.epilogue
    def shifted(product, scale, bias):
        return anymul.ops.relu(product * scale + bias)

    a, b = accuracy.operands("integer_valued", dtypes.float32, *shape)
    a, b = a % 4, laid_out(b % 4 - 2, layout)
    bias = np.arange(2 * shape[0], dtype=np.float32)[::2, None]
    result = anymul.matmul(a, b, epilogue=shifted(-0.5, bias), kernel=kernel)
    assert np.array_equal(result, np.maximum(a @ b * -0.5 + bias, 0))


@on(None, "avx2")
@pytest.mark.parametrize("dtype", [dtypes.int16, dtypes.float32], ids=str)
@pytest.mark.parametrize("n", [1, 2, 3])
def test_tall_tiles_of_less_than_a_register(device, dtype, n):
    a, b = accuracy.operands("normal", dtype, 20, n, 2, (99,))
    assert Reference(a, b).judge(anymul.matmul(a, b, device=device, kernel="tiny")).passed


@pytest.mark.parametrize("name", ["avx512", "avx2", "neon"])
def test_the_general_kernel_has_a_config_for_every_size(name):
    kernel = CpuDevice(name).kernels[0]
    for dtype in (dtypes.int64, dtypes.float32, dtypes.complex128):
        for m, n, k in itertools.product((1, 3, 300, 5000), repeat=3):
            views = (dense(dtype, shape) for shape in ((m, k), (k, n), (m, n)))
            assert kernel.legal_configs(Problem(*views, dtype)), (dtype, m, n, k)


@pytest.mark.parametrize("dtype", [dtypes.int8, dtypes.int16, dtypes.bfloat16, dtypes.float32], ids=str)
def test_a_last_vector_of_one_lane_stays_inside_the_result(dtype):
    a, b = accuracy.operands("normal", dtype, 3, 17, 5, (4,))
    out = Poisoned(dense(dtype, (4, 3, 17)))
    anymul.matmul(a, b, out=out.array, kernel="tiny")
    assert out.fault() is None
    assert Reference(a, b).judge(out.array).passed


@pytest.mark.parametrize("kernel", ["blocked", "dot", "outer", "small", "tiny"])
def test_offsets_past_32_bits(kernel):
    memory = np.zeros((3, 2**31 + 5), np.int8)  # only the pages that are touched take room
    a, out = memory[:, :4], memory[:, 8:11]
    a[...] = np.arange(12).reshape(3, 4) % 5
    anymul.matmul(a, a.copy().T, out=out, kernel=kernel)
    assert np.array_equal(out, a @ a.T)


@pytest.mark.parametrize(
    ("shape", "layout", "kernel"),
    [
        ((500, 500, 500), "nn", "blocked"),
        ((1, 2000, 2000), "nt", "dot"),
        ((4, 2000, 2000), "nn", "stream"),
        ((1, 3, 100_000), "nn", "dot"),
        ((1, 9, 100_000), "nn", "stream"),
        ((1000, 1000, 2), "nn", "outer"),
        ((3, 3, 3, (999,)), "nn", "small"),
        ((3, 3, 3, (99_999,)), "nn", "tiny"),
        ((99_999, 8, 8), "nn", "tiny"),
    ],
)
def test_each_kind_of_shape_gets_its_family(shape, layout, kernel):
    a, b = map(laid_out, accuracy.operands("normal", dtypes.float32, *shape), layout)
    assert anymul.plan(a, b).kernel == kernel
