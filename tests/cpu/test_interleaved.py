"""Stacks whose batch is contiguous, so that each lane of a vector holds another matrix."""

import numpy as np
import pytest

import anymul
from anymul import accuracy
from anymul.accuracy import Reference
from anymul.core import dtypes


def interleaved(stack):
    """Return a copy whose last batch axis is the contiguous one."""
    return np.moveaxis(np.moveaxis(stack, -3, -1).copy(), -1, -3)


def product(a, b, **options):
    """Multiply into the middle of a wider array, and check that its edges stay as they were."""
    *outer, count, m, _ = a.shape
    memory = np.ones((*outer, m, b.shape[-1], count + 2), a.dtype)
    out = np.moveaxis(memory[..., 1:-1], -1, -3)
    anymul.matmul(interleaved(a), interleaved(b), out=out, kernel="interleaved", **options)
    assert (memory[..., [0, -1]] == 1).all()
    return out


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (dtypes.float32, (1, 1, 2500, (77,))),
        (dtypes.float64, (5, 7, 70, (3, 41))),
        (dtypes.complex64, (3, 1, 600, (2, 3, 19))),
        (dtypes.float16, (2, 4, 9, (4200,))),
        (dtypes.int8, (4, 3, 1, (131,))),
        (dtypes.bool_, (1, 2, 9, (150,))),
    ],
    ids=str,
)
def test_it_meets_the_contract(dtype, shape):
    a, b = accuracy.operands("normal" if dtype.is_exact else "positive", dtype, *shape)
    assert Reference(a, b).judge(product(a, b)).passed


@pytest.mark.parametrize("k", [5, 700])
def test_it_applies_an_epilogue(k):
    @anymul.epilogue
    def shifted(product, bias):
        return anymul.ops.relu(product + bias)

    a, b = (x % 4 - 2 for x in accuracy.operands("integer_valued", dtypes.float32, 2, 1, k, (3, 29)))
    bias = np.arange(3 * 29 * 2, dtype=np.float32).reshape(3, 29, 2, 1)
    assert np.array_equal(product(a, b, epilogue=shifted(bias)), np.maximum(a @ b + bias, 0))


def test_panels_have_the_bits_of_the_whole(set_environment):
    a, b = accuracy.operands("normal", dtypes.float32, 1, 1, 2500, (301,))
    whole = product(a, b)
    set_environment(ANYMUL_SCRATCH_LIMIT="2KiB")
    assert np.array_equal(product(a, b), whole)


def test_it_is_chosen_only_where_the_batch_is_contiguous():
    wide, gapped = (np.ones((500, 500 * step), np.float32)[:, ::step].T for step in (1, 2))
    assert anymul.plan(wide[:, None], wide[..., None]).kernel == "interleaved"
    assert anymul.plan(gapped[:, None], gapped[..., None]).kernel != "interleaved"
