"""The kernel `hopper_decoding`, on an H100."""

import numpy as np
import pytest
from conformance.targets import CUDA, on

import anymul
from anymul import Quantized, settings
from anymul.bench.cases import Case
from anymul.cli.targets.quantized import problem_of
from anymul.core import dtypes
from anymul.dispatch import panels
from anymul.tuning.harness import Harness
from quantized import weights
from quantized.weights import BF16, E4M3, FORMATS, check, normal

KERNEL = "hopper_decoding"
pytestmark = on(CUDA)


@pytest.fixture(autouse=True)
def _needs_hopper(target):
    if target.device.architecture != "sm_90":
        pytest.skip("needs sm_90")


@pytest.mark.parametrize("dtype", [BF16, np.float32], ids=["tensor_cores", "cuda_cores"])
@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_decoded_bit_for_bit(target, format, dtype):
    """K ends within a stage, and the slices of split-K start within a window of scales."""
    dtype = np.float16 if format == "gptq" and dtype == BF16 else dtype
    quantized = weights.weight(format, 70, 1232, dtype)
    x = np.eye(quantized.shape[1], dtype=dtype)
    check(target, x[::83].copy(), quantized, exactly=True, kernel=KERNEL, dtype=np.dtype(dtype).name)


@pytest.mark.parametrize(
    ("format", "dtype", "m"),
    [("int4", "bfloat16", 300), ("nvfp4", "float16", 130), ("int4", "float32", 3), ("w8a8", "bfloat16", 130)],
)
def test_each_default_config(target, format, dtype, m):
    problem = problem_of(Case(m, 328, 2368, dtype=dtypes.named(dtype)), format)
    kernel, harness = target.device.kernel(KERNEL), Harness(target.device, problem)
    for config in kernel.legal_configs(problem, kernel.defaults):
        fault = harness.check(panels.schedule(problem, kernel, config, settings.scratch_limit()))[1]
        assert not fault, config


def test_persistent_blocks_take_many_tiles(target):
    x, quantized = normal(1100, 1152, dtype=BF16), weights.weight("int4", 8200, 1152, BF16)
    (there,) = target.put(x)
    assert not anymul.plan(there, quantized.to(there).T, kernel=KERNEL).config.splits
    result = target.get(anymul.linear(there, quantized.to(there), kernel=KERNEL)).astype(np.float32)
    expected = x.astype(np.float32) @ quantized.dequantize("float32").T
    np.testing.assert_allclose(result, expected, rtol=2**-8, atol=1e-2)


def test_stacks_views_and_special_values(target):
    experts = anymul.quantize(normal(3, 20, 1024, dtype=BF16), "int4")
    x = normal(3, 5, 2048, dtype=BF16)
    x[1, 1, 6], x[2, 4, 1022] = np.nan, np.inf
    for view in (x[..., :1024], x[..., ::2], x[0, :, :1024]):
        check(target, view, experts, kernel=KERNEL)


def test_rows_of_16_bits_meet_float32_weights(target):
    x, quantized = normal(3, 1024, dtype=BF16), weights.weight("Q4_K", 70, 1024)
    check(target, x, quantized, kernel=KERNEL, dtype="float32")


@pytest.mark.parametrize("m", [1, 600])
def test_epilogues(target, m):
    hosts = normal(m, 512, dtype=BF16), normal(9000, dtype=BF16)
    quantized, (x, bias) = weights.weight("int4", 9000, 512, BF16), target.put(*hosts)
    result = target.get(anymul.linear(x, quantized.to(x), bias, "relu", kernel=KERNEL)).astype(np.float32)
    expected = hosts[0].astype(np.float32) @ quantized.dequantize("float32").T + hosts[1].astype(np.float32)
    np.testing.assert_allclose(result, np.maximum(expected, 0), rtol=2**-8, atol=1e-2)


@pytest.mark.parametrize(("m", "n", "height"), [(5, 200, 128), (2100, 2200, 128), (2100, 2200, 1)])
def test_two_fp8_operands(target, m, n, height):
    """Small integers times powers of two, whose sums the fp8 units keep exactly."""
    random, k = np.random.default_rng(0), 400

    def operand(rows, height):
        scales = np.float32(2) ** random.integers(-2, 3, (-(-rows // height), 4)).astype(np.float32)
        return Quantized.from_fp8(random.integers(-3, 4, (rows, k)).astype(E4M3), scales, block=(height, 128))

    x, weight, (there,) = operand(m, 1), operand(n, height), target.put(normal(1))
    assert anymul.plan(x.to(there), weight.to(there).T).kernel == KERNEL
    result = target.get(anymul.linear(x.to(there), weight.to(there)))
    np.testing.assert_array_equal(result, x.dequantize() @ weight.dequantize().T)
