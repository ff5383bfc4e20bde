"""`a @ a.T` computes one triangle under any epilogue that keeps the result symmetric, and under no other."""

import numpy as np
import pytest

import anymul
from anymul.core.problem import Feature


@anymul.epilogue
def scaled(acc, factor):
    return acc * factor + 1


def counts(*shape):
    return np.random.default_rng(0).integers(-9, 10, shape).astype(np.float64)


@pytest.mark.parametrize("k", [300, 9000], ids=["whole", "split"])
@pytest.mark.parametrize("factor", [0.5, np.array([2.0, -3.0])[:, None, None]], ids=["number", "per matrix"])
def test_a_uniform_epilogue_keeps_the_triangle(k, factor):
    x = counts(2, 131, k)
    plan = anymul.plan(x, x.mT, epilogue=scaled(factor))
    assert plan.config.triangle and bool(plan.config.split) == (k == 9000)
    out = np.full((2, 131, 131), np.nan)
    assert (anymul.matmul(x, x.mT, out, epilogue=scaled(factor)) == x @ x.mT * factor + 1).all()
    y = x[::-1].copy()  # the same signature, in other memory
    assert (anymul.matmul(x, y.mT, epilogue=scaled(factor)) == x @ y.mT * factor + 1).all()


@pytest.mark.parametrize("shape", [(131,), (131, 1), (131, 131)])
def test_an_array_that_varies_within_the_matrix_loses_it(shape):
    x, factor = counts(131, 300), counts(*shape)
    assert not anymul.plan(x, x.T, epilogue=scaled(factor)).problem.symmetric
    assert (anymul.matmul(x, x.T, epilogue=scaled(factor)) == x @ x.T * factor + 1).all()


@pytest.mark.opencl
def test_other_devices_are_not_asked_for_it():
    x = counts(40, 30).astype(np.float32)
    device = anymul.plan(x, x.T, epilogue=scaled(0.5), device="opencl").device
    assert not any(Feature.SYMMETRIC_EPILOGUE in kernel.features for kernel in device.kernels)
    assert (anymul.matmul(x, x.T, epilogue=scaled(0.5), device="opencl") == x @ x.T * 0.5 + 1).all()
