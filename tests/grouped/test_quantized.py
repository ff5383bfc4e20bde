"""Grouped and batch-invariant products with quantised weights."""

import numpy as np
import pytest

import anymul
from anymul.backends.base import Unsupported

from .kernels import SIZES, SPARE, assert_is_grouped_product, bits, drawn

OFFSETS = np.cumsum(SIZES)


@pytest.mark.parametrize(("form", "dtype"), [("int4", "float32"), ("mxfp4", "bfloat16")])
def test_experts(form, dtype):
    x = drawn(dtype, OFFSETS[-1] + SPARE, 256)
    weights = anymul.quantize(drawn(dtype, len(SIZES), 70, 256), form)
    result = anymul.grouped_matmul(x, weights.T, OFFSETS)
    assert result.dtype == x.dtype
    assert_is_grouped_product("m", result, x, weights.dequantize().astype(x.dtype).mT, OFFSETS)
    assert anymul.plan(x, weights.T, offsets=OFFSETS).kernel == "blocked"
    with pytest.raises(Unsupported, match=r"as weight\.T"):
        anymul.grouped_matmul(x[:, :70], weights, OFFSETS)


def test_a_row_has_the_same_bits_alone():
    x, weight = drawn("float32", 50, 2304), anymul.quantize(drawn("float32", 70, 2304), "int4")
    whole, alone = (anymul.linear(rows, weight, batch_invariant=True) for rows in (x, x[7]))
    np.testing.assert_array_equal(bits(alone), bits(whole[7]))
