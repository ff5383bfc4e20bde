"""Products with quantised weights meet the contract, on every back end and library."""

import numpy as np
import pytest
from conformance.targets import BACK_ENDS, CUDA, LIBRARIES, NUMPY, OPENCL, on

import anymul
from anymul import ops, records
from anymul.backends.cpu.kernels.blocked.kernel import Blocked
from anymul.dispatch import plan_cache
from anymul.dispatch.panels import Schedule
from anymul.records import journal
from anymul.tuning.harness import Harness
from quantized import weights
from quantized.weights import BF16, FORMATS, check, normal, same_bits

_TYPES = (np.float32, BF16, np.float16)


@on(*BACK_ENDS)
@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_decoded_bit_for_bit(target, format):
    """A product with the identity is exact, in the kernels for few rows and for many."""
    if target is OPENCL and format not in ("nf4", "fp8", "Q4_K", "Q6_K", "gptq", "divided"):
        pytest.skip("the other formats reach all of its code, which is slow to compile")
    dtype = _TYPES[FORMATS.index(format) % 3]
    quantized = weights.weight(format, 21, 203, dtype)
    identity = np.eye(quantized.shape[1], dtype=dtype)
    check(target, identity, quantized, exactly=True)
    check(target, identity[[0, 17, 130, 202]], quantized, exactly=True)
    check(target, normal(4, len(identity), dtype=dtype), quantized)


@on(NUMPY, CUDA)
@pytest.mark.parametrize(("format", "dtype"), [("mxfp4", BF16), ("int4", np.float16)])
def test_weights_that_are_decoded_in_16_bits(target, format, dtype):
    check(target, np.eye(256, dtype=dtype)[::19].copy(), weights.weight(format, 70, 256, dtype), exactly=True)


@on(*BACK_ENDS)
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 70, 4400), (4, 1, 1), (4, 3, 7), (100, 130, 1100), (3, 2, 40000)]
)
def test_any_size(target, m, n, k):
    check(target, normal(m, k), weights.weight("int4", n, k))


@on(NUMPY, OPENCL, CUDA)
def test_stacks_views_and_special_values(target):
    experts = anymul.quantize(normal(3, 20, 96), "int4", group=32)
    check(target, normal(3, 4, 96), experts)
    check(target, normal(4, 96), experts)
    check(target, normal(2, 2, 192)[..., ::2], anymul.quantize(normal(20, 96), "int4", group=32))
    x = normal(4, 96)
    x[1, 5], x[2, 95] = np.nan, np.inf
    check(target, x, experts)


@on(NUMPY, OPENCL, CUDA)
def test_a_16_bit_input_keeps_its_dtype_and_dtype_rounds_the_weights(target):
    quantized, x = weights.weight("Q4_0", 21, 224), normal(4, 224, dtype=np.float16)
    (there,) = target.put(x)
    assert target.get(anymul.linear(there, quantized.to(there))).dtype == np.float16
    check(target, x, quantized, dtype="float16")


@on(NUMPY, OPENCL, CUDA)
def test_panels(target, set_environment):
    set_environment(ANYMUL_SCRATCH_LIMIT="1MiB")
    check(target, normal(300, 512, dtype=np.float16), weights.weight("int4", 1100, 512, np.float16))


@anymul.epilogue
def gated(acc, gate, scale):
    return ops.relu(acc * scale) * gate


@on(*LIBRARIES)
@pytest.mark.parametrize("format", ["int4", "gptq"])
def test_epilogues_and_other_uses(target, format):
    host = weights.weight(format, 24, 200)
    values, hosts = host.dequantize().astype(float), (normal(4, 200), normal(24), normal(4, 24), normal(200))
    x, bias, gate, vector = target.put(*hosts)
    quantized, sums = host.to(x), hosts[0] @ values.T
    for result, expected in [
        (anymul.linear(x, quantized, bias, "relu"), np.maximum(sums + hosts[1], 0)),
        (anymul.matmul(x, quantized.T, epilogue=gated(gate, 2.0)), np.maximum(2 * sums, 0) * hosts[2]),
        (anymul.linear(vector, quantized), values @ hosts[3]),
        (anymul.matmul(gate, quantized), hosts[2] @ values),
        (anymul.matmul(quantized, vector), values @ hosts[3]),
        (anymul.matmul(x, quantized.T, order="F"), sums),
    ]:
        np.testing.assert_allclose(target.get(result), expected, atol=1e-3)


@on(NUMPY, OPENCL, CUDA)
def test_kernels_decode_and_a_new_m_builds_nothing(target, monkeypatch):
    (x,) = target.put(normal(64, 200))
    quantized = weights.weight("int4", 24, 200).to(x)
    monkeypatch.setattr(anymul.Quantized, "dequantize", None)
    plan = anymul.plan(x[:50], quantized.T)
    assert "uint4" in str(plan) and plan.source()
    monkeypatch.setattr(type(target.device.kernel(plan.kernel)), "build", None)
    assert same_bits(target.get(anymul.linear(x[:51], quantized))[:50], target.get(plan(x[:50], quantized.T)))


def test_every_config_of_the_cpu_is_right():
    quantized, x = weights.weight("int4", 70, 2300, BF16), normal(9, 2300, dtype=BF16)
    for kernel in ("dot", "blocked"):
        check(NUMPY, x, quantized, kernel=kernel)


@pytest.mark.parametrize(("format", "dtype"), [("int4", BF16), ("Q6_K", np.float32), ("fp8", np.float16)])
def test_the_cpu_decodes_weights_as_either_operand(format, dtype, monkeypatch):
    quantized, defaults = weights.weight(format, 70, 2304 + 19, dtype), Blocked.defaults
    for transposed in (False, True):

        def one_way(kernel, problem, transposed=transposed):
            return [each for each in defaults(kernel, problem) if each.transposed == transposed]

        monkeypatch.setattr(Blocked, "defaults", one_way)
        plan_cache.forget()
        rows = np.eye(quantized.shape[1], dtype=dtype)[::122].copy()
        assert anymul.plan(rows, quantized.T, kernel="blocked").config.transposed == transposed
        check(NUMPY, rows, quantized, exactly=True, kernel="blocked")
    plan_cache.forget()


@pytest.mark.parametrize("format", ["int4", "int8", "nvfp4", "fp8", "Q4_K", "Q6_K"])
def test_the_cpu_decodes_to_bfloat16_bit_for_bit(format):
    quantized = weights.weight(format, 21, 1280, BF16).with_dtype("bfloat16")
    rows = np.eye(quantized.shape[1], dtype=BF16)[::27].copy()
    for kernel in ("dot", "blocked"):
        check(NUMPY, rows, quantized, exactly=True, kernel=kernel)


@pytest.mark.parametrize(("format", "kernel"), [("int4", "dot"), ("int4", "blocked"), ("fp8", "dot")])
def test_subnormal_values_are_kept_and_change_no_other_bit(format, kernel):
    """The bfloat16 instructions would flush them, so the product starts again in float32."""

    def product(x, values):
        weight = anymul.quantize(values.astype(BF16), format)
        result = anymul.linear(x, weight, kernel=kernel, dtype="float32")
        return result, x.astype(float) @ weight.dequantize().astype(float).T

    x, values = normal(4, 300, dtype=BF16), normal(140, 300)
    x[1], x[1, 7] = 0, 2.0**40
    plain, _ = product(x, values)
    tiny_x, tiny_values = x.copy(), values.copy()
    tiny_x[0], tiny_x[0, 9] = 0, 2.0**-127
    tiny_values[128:], tiny_values[128:, 7] = 0, 2.0**-125 if format == "int4" else 2.0**-130
    result, exact = product(x, tiny_values)
    assert np.array_equal(result[1], exact[1]) and result[1].any() and result[1, -1]
    assert np.array_equal(result[:, :128], plain[:, :128])
    result, exact = product(tiny_x, values)
    assert np.array_equal(result[0], exact[0].astype("f4")) and np.array_equal(result[1:], plain[1:])


@pytest.mark.parametrize("dtype", [np.float64, np.complex64, np.int8])
def test_other_dtypes_are_promoted(dtype):
    quantized, x = weights.weight("nf4", 5, 64), (normal(3, 64) * 9).astype(dtype)
    result, expected = anymul.linear(x, quantized), x @ quantized.dequantize().T
    assert result.dtype == expected.dtype
    np.testing.assert_allclose(result, expected, atol=1e-4)


@pytest.mark.opencl
def test_host_arrays_on_another_device():
    check(NUMPY, normal(3, 64), weights.weight("nf4", 5, 64), device="opencl")


def test_bad_calls():
    quantized = weights.weight("int4", 5, 64)
    for weight in (quantized, weights.weight("gptq", 8, 96)):
        with pytest.raises(ValueError, match="mismatch"):
            anymul.linear(normal(3, 100), weight)
    with pytest.raises(TypeError, match="modulus"):
        anymul.matmul(weights.octets(3, 64), quantized.T, modulus=7)
    with pytest.raises(TypeError, match="dequantize"):
        anymul.einsum("ik,jk", normal(3, 64), quantized)
    anymul.linear(normal(3, 64), quantized)
    quantized.data = quantized.data[:, :-4]
    with pytest.raises(ValueError, match="rows of"):
        anymul.linear(normal(3, 64), quantized)
    assert anymul.linear(normal(0, 64), weights.weight("int4", 5, 64)).shape == (0, 5)


def test_jax_and_dask():
    jax, dask = pytest.importorskip("jax"), pytest.importorskip("dask.array")
    host, x = weights.weight("gptq", 24, 200), normal(4, 200)
    values, there = host.dequantize().astype(np.float32), jax.device_put(x, jax.devices("cpu")[0])
    quantized = host.to(there)
    assert same_bits(np.asarray(quantized.dequantize()), host.dequantize())
    for result in (
        anymul.linear(there, quantized),
        anymul.linear(there, host),
        jax.jit(anymul.linear)(there, quantized),
        jax.jit(lambda x: anymul.linear(x, quantized))(there),
        anymul.linear(dask.from_array(x, (2, 100)), host).compute(),
    ):
        np.testing.assert_allclose(result, x @ values.T, atol=1e-3)
    layer = jax.jit(lambda x, weight: anymul.linear(x, weight, x[0, :24], "relu"))
    assert "24x200xf" not in layer.lower(there, quantized).as_text(), "the weight is dequantised"
    expected = np.maximum(x @ values.T + x[0, :24], 0)
    np.testing.assert_allclose(layer(there, quantized), expected, atol=1e-3)
    mapped = jax.vmap(anymul.linear, (1, None))(there.T, quantized)
    np.testing.assert_allclose(mapped, x @ values.T, atol=1e-3)
    stack = jax.tree.map(lambda leaf: jax.numpy.stack([leaf] * 4), quantized)
    np.testing.assert_allclose(jax.vmap(anymul.linear)(there, stack), x @ values.T, atol=1e-3)
    gradient = jax.grad(lambda x: anymul.linear(x, quantized).sum())(there)
    np.testing.assert_allclose(gradient, np.ones((4, 24)) @ values, atol=1e-3)


def test_the_tuners_harness_records_and_the_journal(tmp_path, set_environment):
    set_environment(ANYMUL_JOURNAL=tmp_path / "journal")
    quantized, x = weights.weight("divided", 24, 256), normal(4, 256)
    plan = anymul.plan(x, quantized.T, kernel="dot")
    assert journal.read(tmp_path / "journal")[0][1] == plan.problem
    assert Harness(plan.device, plan.problem).check(Schedule(plan.launch, plan.scratch))[1] is None
    set_environment(ANYMUL_CACHE_DIR=tmp_path)
    records.store(plan.device, plan.problem, {"kernel": "dot", "config": {"rows": 1}})
    assert anymul.plan(x, quantized.T).config.rows == 1
    check(NUMPY, x, quantized)


@on(NUMPY, CUDA)
def test_every_fp8_code(target):
    codes = np.arange(256, dtype=np.uint8)[:, None].repeat(16, 1)
    check(
        target,
        np.eye(4, 16, dtype=np.float32),
        anymul.Quantized.from_fp8(codes, np.float32([3])),
        exactly=True,
    )
