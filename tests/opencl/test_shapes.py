"""Changing shapes: few traced paths, a fixed set of programs, and right results throughout a class."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from pyopencl.array import to_device

import anymul
from anymul.backends.opencl.codegen.arithmetic import arithmetic_of
from anymul.backends.opencl.device import OpenCLDevice
from anymul.backends.opencl.kernels import packed
from anymul.backends.opencl.runtime import compiler
from anymul.bench.cases import LAYOUTS, Case
from anymul.compile import workers
from anymul.core import dtypes, shapes, symbolic
from anymul.core.problem import Problem, dense
from anymul.dispatch import plan_cache, selection

from .test_kernels import STYLES

pytestmark = pytest.mark.opencl


def drawn(count, dtype=dtypes.float32):
    draw = random.Random(0)
    for _ in range(count):
        m, n, k = (round(top ** draw.random()) for top in (3000, 3000, 50000))
        case = Case(m, n, k, draw.choice((1, 1, 7)), dtype, draw.choice(LAYOUTS))
        yield shapes.fold(case.problem)[0]


def listed(device):
    jobs = workers.default_set(device, dtypes.float32)
    return {job.kernel_on(device).source(job.problem, job.config) for job in jobs}


@pytest.mark.parametrize("style", ["avx2", "avx512"])
def test_default_choices_use_only_the_listed_programs(device, style):
    device = OpenCLDevice(0, device.handle, STYLES[style])
    programs = listed(device)
    assert len(programs) < 110
    for problem in drawn(200):
        kernel, config, _ = selection.choose(problem, device)
        assert kernel.name == "tiny" or kernel.source(problem, config) in programs, (problem, config)


def test_a_layer_with_a_bias_is_listed(device, queue, monkeypatch):
    if not device.hardware.is_cpu:
        pytest.skip("a GPU's list takes seconds to make")
    sources, binary = [], compiler.cached_binary
    monkeypatch.setattr(compiler, "cached_binary", lambda *x: sources.append(x[1]) or binary(*x))
    plan_cache.forget()
    x, weight, bias = (to_device(queue, np.ones(shape, np.float32)) for shape in ((70, 90), (80, 90), 80))
    assert (anymul.linear(x, weight, bias).get() == 91).all()
    assert sources
    assert set(sources) <= listed(device)


@pytest.mark.parametrize("style", STYLES)
def test_every_dtype_and_shape_has_a_default(device, style):
    direct, large, dots, _ = OpenCLDevice(0, device.handle, STYLES[style]).kernels
    for dtype in (dtypes.float16, dtypes.complex64, dtypes.int64):
        for problem in drawn(100, dtype):
            kernels = [direct, large] + [dots] * (min(problem.m, problem.n) <= 32)
            accepted = [kernel.accepts(problem, x) for kernel in kernels for x in kernel.defaults(problem)]
            assert set(accepted) == {True}, problem


@pytest.mark.parametrize("style", ["avx2", "avx512"])
def test_a_block_made_for_the_shape_fits_local_memory(device, style):
    hardware = STYLES[style]
    kernel = packed.Packed(device.handle, hardware)
    for dtype, modulus in ((dtypes.float32, None), (dtypes.complex128, None), (dtypes.int64, 2**61 - 1)):
        for problem in drawn(200, dtype):
            problem = replace(problem, modulus=modulus)
            for config in kernel.defaults(problem):
                seen = problem.transposed() if config.transposed else problem
                sizes = kernel.spec(seen, config).sizes
                rows, columns = sizes["block_rows"], sizes["block_columns"]
                assert rows % config.rows == columns % (config.vectors * config.width) == 0
                assert packed._footprint(rows, columns, config, arithmetic_of(problem)) < hardware.local_bytes


def test_hundreds_of_shapes_take_few_paths(queue, monkeypatch):
    traces, trace = [], symbolic._trace
    monkeypatch.setattr(symbolic, "_trace", lambda *arguments: traces.append(1) or trace(*arguments))
    plan_cache.forget()
    draw = np.random.default_rng(0)
    for m, n, k in draw.integers(33, 200, (200, 3)):
        a, b = (draw.integers(-4, 5, shape).astype(np.float32) for shape in ((m, k), (k, n)))
        assert np.array_equal(anymul.matmul(to_device(queue, a), to_device(queue, b)).get(), a @ b)
    assert 0 < len(traces) < 40


def test_only_a_large_stack_gets_a_program_for_its_shape(device):
    def chosen(count):
        return selection.choose(Case(3, 3, 3, count, dtypes.float32).problem, device).kernel.name

    assert chosen(1000) != "tiny"
    assert chosen(1_000_000) == "tiny"


@pytest.mark.parametrize("style", ["gpu", "avx512"])
def test_a_replayed_path_gives_the_launch_that_plain_sizes_give(device, style, monkeypatch):
    device, draw = OpenCLDevice(0, device.handle, STYLES[style]), random.Random(0)
    monkeypatch.setattr(compiler, "cached_binary", lambda handle, source: source)

    def launch(numbers, symmetric):
        count, m, n, k = numbers
        a, b, c = (dense(dtypes.float32, (count, *shape)) for shape in ((m, k), (k, n), (m, n)))
        problem = Problem(a, a.T if symmetric else b, c, dtypes.float32, symmetric=symmetric)
        kernel, config, _ = selection.choose(problem, device)
        return kernel.scratch(problem, config), kernel.build(problem, config)

    def spelled(x):
        return (spelled(x.func), *map(spelled, x.args)) if isinstance(x, partial) else x

    for symmetric in (False, True):
        traced = symbolic.Traced(partial(launch, symmetric=symmetric))
        for _ in range(60):
            count, side = draw.choice(((2, 3000), (2, 100), (50000, 64), (50000, 8)))
            m, n, k = (1 + round(side ** draw.random()) for _ in range(3))
            numbers = count, m, m if symmetric else n, k * draw.choice((1, 1, 500) if count == 2 else (1,))
            assert [*map(spelled, traced.run(numbers))] == [*map(spelled, launch(numbers, symmetric))]
