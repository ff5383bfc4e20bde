"""What must come out bit for bit the same: a product's two triangles, its runs, and its panels."""

import contextlib

import numpy as np
import pytest

import anymul
from anymul.accuracy import Reference
from anymul.backends.base import Unsupported
from anymul.core import dtypes
from anymul.core.problem import dense

from . import cases
from .cases import SHAPES, assert_same_bits
from .targets import AVX2, BACK_ENDS, NUMPY, on


@on(*BACK_ENDS)
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        *((dtype, "large") for dtype in (dtypes.bfloat16, dtypes.float32, dtypes.float64, dtypes.complex64)),
        *((dtypes.float32, shape) for shape in ("small", "stack", "skinny", "deep")),
        (dtypes.complex128, "small"),
    ],
    ids=str,
)
def test_a_matrix_times_its_transpose_is_symmetric(target, dtype, shape):
    for family in ("normal", "lognormal_4"):
        a, _ = cases.operands(family, dtype, SHAPES[shape])
        for left in (a, a.mT.copy().mT) if dtype is dtypes.float32 else (a,):
            result = target.matmul(left, left.mT)
            assert_same_bits(result, result.mT)
            verdict = Reference(left, left.mT).judge(result, target.native(left, left.mT))
            assert verdict.passed, verdict


@on(*BACK_ENDS)
def test_two_matrices_are_not_taken_for_one(target):
    a, b = cases.operands("normal", dtypes.float32, SHAPES["small"]._replace(n=SHAPES["small"].m))
    for right in (a.T, b.T.copy().T, a.T):
        target.check(a, right)


@on(*BACK_ENDS)
@pytest.mark.parametrize("shape", SHAPES)
def test_runs_agree_and_leave_their_operands_alone(target, shape):
    hosts = cases.operands("normal", dtypes.float32, SHAPES[shape])
    a, b = target.put(*hosts)
    for kernel in cases.kernels(target.device, dtypes.float32, shape):
        first, *others = (target.get(anymul.matmul(a, b, kernel=kernel)) for _ in range(3))
        for other in others:
            assert_same_bits(first, other)
    for operand, host in zip((a, b), hosts, strict=True):
        assert_same_bits(target.get(operand), host)


@on(NUMPY, AVX2)
@pytest.mark.parametrize("shape", SHAPES)
def test_the_thread_count_changes_no_bits(target, shape, set_environment):
    a, b = cases.operands("normal", dtypes.float32, SHAPES[shape])
    expected, threads = target.matmul(a, b), anymul.get_num_threads()
    try:
        for count in (1, 3, 7):
            anymul.set_num_threads(count)
            set_environment()
            assert_same_bits(target.matmul(a, b), expected)
    finally:
        anymul.set_num_threads(threads)


def needing_scratch(target, dtype, symmetric):
    """Operands, and the plan of the kernel that takes the most scratch for them.

    CUDA takes scratch for packed operands, and the other back ends only for splits of K.
    """
    name, batch = ("large", ()) if target.kind == "cuda" else ("deep", (5,))
    a, b = cases.operands("normal", dtype, SHAPES[name]._replace(batch=batch))
    hosts = (a, a.mT) if symmetric else (a, b)
    a, b = target.put(*hosts)
    plans = []
    for kernel in cases.kernels(target.device, dtype, name, every=bool(batch)):
        with contextlib.suppress(Unsupported):
            plans.append(anymul.plan(a, b, kernel=kernel))
    plan = max(plans, key=lambda plan: plan.scratch)
    if not plan.scratch:
        pytest.skip("no kernel takes scratch for this product")
    return hosts, plan


PANELS = pytest.mark.parametrize(
    ("dtype", "symmetric"), [(dtypes.float32, False), (dtypes.float32, True), (dtypes.int64, False)], ids=str
)


@on(*BACK_ENDS)
@PANELS
def test_scratch_stays_under_its_limit(target, dtype, symmetric, set_environment):
    (a, b), whole = needing_scratch(target, dtype, symmetric)
    set_environment(ANYMUL_SCRATCH_LIMIT=whole.scratch // 2)
    assert anymul.plan(*target.put(a, b), kernel=whole.kernel).scratch <= whole.scratch // 2
    target.check(a, b, kernel=whole.kernel)
    if symmetric:
        result = target.matmul(a, b, kernel=whole.kernel)
        assert_same_bits(result, result.mT)


@on(*BACK_ENDS)
@PANELS
def test_refused_scratch_changes_no_bits(target, dtype, symmetric, set_environment, monkeypatch):
    (a, b), whole = needing_scratch(target, dtype, symmetric)
    expected = target.matmul(a, b, kernel=whole.kernel)
    library = anymul.arrays.library_of(*target.put(np.zeros(1)))
    allocator, refusals = library.allocator, []

    def refuse(like):
        refusals.append(like)
        return allocator(dense(dtypes.uint8, (2**50,)), target.device)(like)

    def stingy(view, device):
        return (
            refuse if view.dtype is dtypes.uint8 and view.nbytes >= whole.scratch else allocator(view, device)
        )

    monkeypatch.setattr(library, "allocator", stingy)
    set_environment()
    assert_same_bits(target.matmul(a, b, kernel=whole.kernel), expected)
    assert refusals
