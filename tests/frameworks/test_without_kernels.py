"""Devices that anymul has no kernels for: ROCm, MPS and old NVIDIA cards. The CPU stands in for them."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import anymul
from anymul import backends

A, B = np.arange(12, dtype="f4").reshape(3, 4), np.arange(8, dtype="f4").reshape(4, 2)


@pytest.fixture(params=["torch", "jax"])
def put(request, set_environment, monkeypatch):
    library = pytest.importorskip(request.param)
    set_environment(ANYMUL_LIBRARY=1)
    monkeypatch.setattr(backends.find("cpu"), "kernels", [])
    if request.param == "jax":
        return lambda array: library.device_put(array, library.devices("cpu")[0])
    return library.tensor


def test_the_library_does_the_work(put):
    a, b = put(A), put(B)
    assert anymul.plan(a, b).kernel == "library"
    assert_array_equal(anymul.matmul(a, b), A @ B)
    assert_array_equal(anymul.matmul(a[:, :0], b[:0]), np.zeros((3, 2), "f4"), strict=True)
    assert_array_equal(anymul.matmul(a, b, axes=[(0, 1), (0, 1), (1, 0)]), (A @ B).T)
    assert_array_equal(anymul.linear(a, b.T), A @ B)
    assert_array_equal(anymul.linear(a, b.T, -50, "relu"), np.maximum(A @ B - 50, 0))


@pytest.mark.parametrize("put", ["torch"], indirect=True)
def test_fortran_order(put):
    result = anymul.matmul(put(A), put(B), order="F")
    assert result.T.is_contiguous()
    assert_array_equal(result, A @ B)


def test_what_the_library_cannot_do_is_refused(put):
    with pytest.raises(ValueError, match="no kernels for"):
        anymul.matmul(put(A.astype("i4")), put(B.astype("i4")), modulus=7)
