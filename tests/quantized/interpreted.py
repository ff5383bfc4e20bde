"""CUDA's decoding, in Triton's interpreter. test_cuda.py runs this file."""

from dataclasses import replace

import numpy as np
import pytest
import triton.language as tl
from cuda_backend.interpreter import InterpretedDevice

import anymul
from anymul.accuracy import Poisoned, Reference
from anymul.backends.cuda.common.device.ptx import halves
from anymul.core import dtypes
from anymul.core.problem import Problem, View, dense
from quantized import weights
from quantized.weights import BF16, FORMATS, normal

DEVICE = InterpretedDevice()


def _nibbles(words, dtype):
    codes = [(words >> shift & 15).to(tl.float32) for shift in (0, 8, 16, 24, 4, 12, 20, 28)]
    return [(x + halves.integer_base(dtype)).to(dtype).to(tl.int16, bitcast=True) for x in codes]


def _scaled_difference(x, y, scales):
    return ((x.to(tl.float32) - y.to(tl.float32)) * scales.to(tl.float32)).to(x.dtype)


def _scaled_e2m1(codes, scales):
    bits = codes.to(tl.uint16, bitcast=True)
    small = (bits << 6 & 0x01C0 | bits << 12 & 0x8000).to(tl.bfloat16, bitcast=True)
    return (small.to(tl.float32) * 2.0**126 * scales.to(tl.float32)).to(tl.bfloat16)


# The interpreter cannot run their PTX.
halves.nibbles, halves.scaled_difference, halves.scaled_e2m1 = _nibbles, _scaled_difference, _scaled_e2m1


def check(name, x, quantized, exactly=False, **changes):
    quantized.order = None
    values = quantized.dequantize().mT
    reference, own = Reference(x, values, lines=None), dtypes.parse(x.dtype)
    *batch, k, n = values.shape
    strides = (*quantized.data.strides[:-2], 1, quantized.data.strides[-2])
    b = View(quantized.header.encoding, (*batch, k, n), strides, aligned=True)
    out = Poisoned(dense(reference.dtype, (*x.shape[:-1], n)))
    problem = Problem(dense(own, x.shape), b, dense(reference.dtype, out.array.shape), reference.dtype)
    kernel = DEVICE.kernel(name)
    config = replace(kernel.legal_configs(problem, kernel.defaults)[0], **changes)
    scratch = DEVICE.allocate(kernel.scratch(problem, config))
    addresses = (array.ctypes.data for array in (x, quantized.data, out.array))
    kernel.build(problem, config)(None, *addresses, scratch.address)
    verdict = reference.judge(out.array, exactly=exactly)
    assert not out.fault() and verdict.passed, verdict


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("kernel", "k"), [("decoding", 203), ("unpacking", 256)])
def test_each_format_bit_for_bit(format, kernel, k):
    dtype = (np.float32, BF16, np.float16)[FORMATS.index(format) % 3]
    quantized = weights.weight(format, 21, k, dtype)
    check(kernel, np.eye(quantized.shape[1], dtype=dtype)[::5].copy(), quantized, exactly=True)


@pytest.mark.parametrize("format", ["int4", "nf4", "mxfp4", "nvfp4", "int8"])
@pytest.mark.parametrize("dtype", [BF16, np.float16])
def test_16_bit_weights(format, dtype):
    check(
        "decoding", np.eye(256, dtype=dtype)[::9].copy(), weights.weight(format, 21, 256, dtype), exactly=True
    )


@pytest.mark.parametrize("kernel", ["decoding", "unpacking"])
def test_stacks_and_split_k(kernel):
    check(
        kernel,
        normal(2, 20, 700, dtype=BF16),
        anymul.quantize(normal(2, 70, 700, dtype=BF16), "int4"),
        splits=3,
    )
