"""Tensors whose memory does not hold their values."""

import pytest
from numpy.testing import assert_array_equal

import anymul
from anymul.core import dtypes

from . import cases
from .cases import SHAPES
from .targets import CUDA, TORCH, on

pytestmark = on(TORCH, CUDA)


@pytest.mark.parametrize("shape", ["large", "small", "stack", "skinny"])
def test_lazy_conjugates(target, shape):
    hosts = cases.operands("integer_valued", dtypes.complex64, SHAPES[shape])
    a, b = target.put(*hosts)
    assert_array_equal(target.get(anymul.matmul(a.conj(), b)), hosts[0].conj() @ hosts[1])


def test_a_matrix_times_its_own_adjoint(target):
    host, _ = cases.operands("integer_valued", dtypes.complex64, SHAPES["small"])
    (a,) = target.put(host)
    assert_array_equal(target.get(anymul.matmul(a, a.mH)), host @ host.conj().T)


def test_a_lazily_conjugated_out(target):
    hosts = cases.operands("integer_valued", dtypes.complex64, SHAPES["small"])
    a, b = target.put(*hosts)
    out = a.new_empty(SHAPES["small"].result).conj()
    assert_array_equal(target.get(anymul.matmul(a, b, out=out)), hosts[0] @ hosts[1])


def test_negative_bits(target):
    hosts = cases.operands("integer_valued", dtypes.complex64, SHAPES["small"])
    a, b = target.put(hosts[0], hosts[1].real.copy())
    assert a.conj().imag.is_neg()
    assert_array_equal(target.get(anymul.matmul(a.conj().imag, b)), -hosts[0].imag @ hosts[1].real)


def test_promotion_is_pytorchs(target):
    a, _ = cases.operands("small", dtypes.int32, SHAPES["small"])
    _, b = cases.operands("normal", dtypes.float32, SHAPES["small"])
    assert target.matmul(a, b).dtype == b.dtype
