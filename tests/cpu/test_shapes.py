"""Changing shapes: a few binaries and a few traced paths serve them all, with the right values."""

import itertools
import math
import random
from dataclasses import replace

import numpy as np
import pytest

import anymul
from anymul import accuracy, backends
from anymul.backends.cpu.codegen.layouts import SPECIALISED_ELEMENTS
from anymul.backends.cpu.kernels.base import CpuKernel, elements
from anymul.backends.cpu.kernels.blocked import blocking
from anymul.backends.cpu.machine import least_of_class, size_class
from anymul.bench.cases import LAYOUTS, Case
from anymul.core import dtypes, shapes, symbolic
from anymul.dispatch import plan_cache, selection

from .conftest import assert_exact


def codes(kernel, problem, config):
    return {job.code for job in kernel.jobs(kernel.decompose(problem, config), config)}


@pytest.mark.parametrize("name", ["avx2", "avx512_bf16", "neon_dot"])
@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.bfloat16, dtypes.complex128, dtypes.int32], ids=str)
def test_default_choices_stay_inside_a_small_set_of_binaries(name, dtype):
    device, draw = backends.target(name), random.Random(0)
    kernels = [kernel for kernel in device.kernels if isinstance(kernel, CpuKernel)]
    listed = set().union(
        *(codes(kernel, *build) for kernel in kernels for build in kernel.default_builds(dtype))
    )
    assert len(listed) < 350
    for _ in range(200):
        m, n, k = (math.ceil(draw.choice((16, 5000)) ** draw.random()) for _ in range(3))
        problem, _ = shapes.fold(Case(m, n, k, draw.choice((1, 1, 40)), dtype, draw.choice(LAYOUTS)).problem)
        kernel, config, reason = selection.choose(problem, device)
        is_specialised = elements(problem) >= SPECIALISED_ELEMENTS and (
            min(m, n, k) <= 16 or kernel.name == "tiny"
        )
        assert codes(kernel, problem, config) <= listed or is_specialised or "record" in reason, (
            str(problem),
            config,
        )


def test_hundreds_of_shapes_take_a_few_paths(monkeypatch):
    traces, trace, memory = [], symbolic._trace, np.ones(2**16, np.float32)
    monkeypatch.setattr(symbolic, "_trace", lambda *given: traces.append(1) or trace(*given))
    plan_cache.forget()
    for size in range(17, 400, 2):
        for m, n, k in ((size, 48, 40), (48, size, 40), (48, 40, size)):
            assert (anymul.matmul(memory[: m * k].reshape(m, k), memory[: k * n].reshape(k, n)) == k).all()
    assert 0 < len(traces) <= 6


def test_a_class_lies_between_its_bounds():
    assert all(least_of_class(x) <= x <= size_class(x) == size_class(size_class(x)) for x in range(1, 5000))
    assert all(least_of_class(x) == least_of_class(size_class(x)) for x in range(1, 5000))


@pytest.mark.parametrize(
    ("device", "dtype", "layout"),
    [(None, "float32", "nn"), (None, "float16", "tt"), (None, "complex64", "nt"), ("baseline", "int8", "tn")],
    indirect=["device"],
)
def test_small_stacks_of_every_width(device, dtype, layout):
    for m, n in itertools.product((4, 300), range(1, 33)):
        assert_exact(
            device, "small", dtypes.named(dtype), (m, n, 1 + 7 * n % 64, 70 if m == 4 else 2), layout
        )


@pytest.mark.parametrize(("dtype", "layout"), [("float32", "nn"), ("float64", "tt"), ("int16", "tn")])
@pytest.mark.parametrize("k", [9, 300])
def test_every_edge_of_the_blocked_tile(dtype, layout, k):
    for m, n in itertools.product(range(66, 72), range(128, 193, 3)):
        assert_exact(None, "blocked", dtypes.named(dtype), (m, n, k), layout)


def test_small_and_tiny_give_the_same_bits():
    a, b = accuracy.operands("normal", dtypes.float32, 5, 11, 9, (50,))
    assert np.array_equal(anymul.matmul(a, b, kernel="small"), anymul.matmul(a, b, kernel="tiny"))


def test_small_reads_broadcast_and_reversed_stacks():
    a, b = (
        x.astype(np.float16) % 3
        for x in accuracy.operands("integer_valued", dtypes.float32, 6, 10, 12, (3, 99))
    )
    for left, right in ((a[:, ::-1, ::-1], b[:, :1]), (a[..., ::2], b[:, :, ::2, ::-3]), (a[:, :1], b)):
        assert np.array_equal(anymul.matmul(left, right, kernel="small"), left @ right)


@pytest.mark.parametrize("team", [1, 2, 3, 7, 16, 64])
def test_tasks_fit_the_workspace_and_keep_a_team_busy(monkeypatch, team):
    monkeypatch.setattr(blocking, "useful_threads", lambda cycles: team)
    kernel, draw = backends.target("avx512").kernel("blocked"), random.Random(team)
    for _ in range(50):
        problem = Case(draw.randint(600, 9000), draw.randint(600, 9000), 2000).problem
        config = replace(next(iter(kernel.defaults(problem))), split=0)
        rows, columns, *_ = kernel.attempts(problem, config)[0].axes
        assert rows.step * columns.step * 4 <= blocking.loops.C_BLOCK_BYTES
        tasks = rows.steps * columns.steps
        assert tasks / (team * math.ceil(tasks / team)) > 0.75
