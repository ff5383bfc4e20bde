"""Rounding, the importers against each format's own decoder, and the stored format."""

import importlib.util
import json
import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
from conformance.targets import LIBRARIES, TORCH, on

import anymul
from anymul import Quantized
from anymul.core.encoding import LEVELS
from quantized import weights
from quantized.weights import BF16, E4M3, FORMATS, GGUF, ROUNDED, normal, octets, same_bits, words

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


@pytest.mark.parametrize(
    ("format", "bits", "error"),
    [
        ("int8", 8, 0.01),
        ("int4", 4.16, 0.11),
        ("nf4", 4.5, 0.1),
        ("mxfp4", 4.25, 0.12),
        ("nvfp4", 4.5, 0.1),
        ("fp8", 8, 0.03),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
def test_rounding_is_small_and_close(format, bits, error, dtype):
    weight = normal(2, 130, 768, dtype=dtype)
    quantized = anymul.quantize(weight, format)
    values = quantized.dequantize()
    assert (quantized.shape, quantized.T.shape, quantized.format) == (weight.shape, (2, 768, 130), format)
    assert values.dtype == quantized.dtype == dtype and quantized.nbytes <= 1.15 * weight.size * bits / 8
    assert np.sqrt(np.mean((values.astype(float) - weight.astype(float)) ** 2)) < error
    assert same_bits(values[1], anymul.quantize(weight[1], format).dequantize())


@pytest.mark.parametrize("format", ["int4", "nf4", "mxfp4", "nvfp4"])
def test_no_other_code_is_nearer(format):
    weight = normal(5, 256)
    quantized = anymul.quantize(weight, format)
    error = np.abs(quantized.dequantize() - weight)
    for code in range(16):
        quantized.data[:, :128] = code * 17
        assert np.all(error <= np.abs(quantized.dequantize() - weight) + 1e-6)


@pytest.mark.parametrize("format", ROUNDED)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_extreme_weights_stay_finite(format, dtype):
    weight, limits = np.zeros((4, 70), dtype), np.finfo(dtype)
    weight[1], weight[2], weight[3] = (
        limits.smallest_subnormal,
        limits.max,
        np.linspace(-1, 0.9, 70) * limits.max,
    )
    values = anymul.quantize(weight, format).dequantize()
    assert np.isfinite(values).all() and not values[0].any()
    assert np.allclose(values[2:] / limits.max, weight[2:] / limits.max, atol=0.26)


@pytest.mark.parametrize(
    ("weight", "format", "group", "error", "words"),
    [
        (normal(4, 32), "int3", None, ValueError, "no format 'int3'"),
        (normal(4, 32), "int4", 24, ValueError, "multiple of 16"),
        (normal(4, 32), "int4", 0, ValueError, "multiple of 16"),
        (normal(4, 32), "mxfp4", 16, ValueError, "groups of 32"),
        (normal(32), "int4", None, ValueError, "must be a matrix"),
        (normal(0, 32), "int4", None, ValueError, "is empty"),
        (octets(4, 32), "int4", None, TypeError, "not uint8"),
        (np.full((4, 32), np.nan), "nf4", None, ValueError, "NaN"),
    ],
)
def test_quantize_refuses(weight, format, group, error, words):
    with pytest.raises(error, match=words):
        anymul.quantize(weight, format, group=group)


@pytest.mark.parametrize("kind", [*GGUF, "MXFP4"])
def test_gguf(kind):
    gguf = pytest.importorskip("gguf")
    blocks = weights.gguf_blocks(kind, 6, 512) if kind in GGUF else np.minimum(octets(6, 17 * 16), 250)
    blocks, kind = blocks.reshape(2, 3, -1), gguf.GGMLQuantizationType[kind]
    quantized = Quantized.from_gguf(blocks, kind)
    assert same_bits(quantized.dequantize(), gguf.dequantize(blocks, kind))
    assert quantized.nbytes <= 1.15 * blocks.nbytes


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("k", "version", "shuffled"), [(256, 1, False), (256, 2, True), (200, 1, True)])
def test_gptq(bits, k, version, shuffled):
    parts, expected = weights.gptq(24, k, 64, bits, version, shuffled)
    assert same_bits(Quantized.from_gptq(*parts, version=version).dequantize(), expected)
    if not shuffled:
        assert same_bits(Quantized.from_gptq(*parts[:3]).dequantize(), expected)


def _module_alone(package, path):
    """Runs one file of a package that no longer imports as a whole. Install it with `--no-deps`."""
    spec = importlib.util.find_spec(package) or pytest.skip(f"{package} is not installed")
    return runpy.run_path(str(Path(spec.origin).parent / path))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("shuffled", [False, True])
def test_gptq_as_autogptq_decodes_it(bits, shuffled):
    """Only its layer without `g_idx` takes a stored zero of all ones back to the 0 that was packed."""
    path = f"nn_modules/qlinear/qlinear_cuda{'' if shuffled else '_old'}.py"
    layer, torch = _module_alone("auto_gptq", path)["QuantLinear"](bits, 64, 256, 32, False), TORCH.torch
    qweight, scales, qzeros, g_idx = weights.gptq(32, 256, 64, bits, shuffled=shuffled)[0]
    parts = [*map(torch.tensor, (qweight, scales, qzeros & ~0x11111111 if shuffled else qzeros, g_idx))]
    layer.qweight, layer.scales, layer.qzeros, layer.g_idx = parts
    assert torch.equal(Quantized.from_gptq(*parts).T.dequantize(), layer(torch.eye(256).half()))


def test_awq_as_autoawq_decodes_it():
    decode, torch = _module_alone("awq", "utils/packing_utils.py")["dequantize_gemm"], TORCH.torch
    qweight, qzeros = (torch.tensor(octets(n, 12).view(np.int32)) for n in (256, 2))
    scales = torch.tensor(normal(2, 24, dtype=np.float16))
    values = Quantized.from_awq(qweight, scales, qzeros).T.dequantize()
    assert same_bits(values.numpy(), decode(qweight, qzeros, scales, 4, 128).numpy())


def test_awq():
    codes, zeros, scales = octets(128, 16) & 15, octets(2, 16) & 15, normal(2, 16, dtype=np.float16)
    qweight, qzeros = (
        words(x.reshape(-1, 2, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]])[..., 0] for x in (codes, zeros)
    )
    expected = (codes.astype(np.float16) - zeros.repeat(64, 0)) * scales.repeat(64, 0)
    assert same_bits(Quantized.from_awq(qweight, scales, qzeros).dequantize(), expected.T)


@pytest.mark.parametrize(("bits", "symmetric"), [(4, True), (4, False), (8, False)])
def test_compressed_tensors(bits, symmetric):
    library, torch = pytest.importorskip("compressed_tensors.quantization"), TORCH.torch
    compressors = pytest.importorskip("compressed_tensors.compressors")
    arguments = library.QuantizationArgs(num_bits=bits, symmetric=symmetric, group_size=32)
    scheme = library.QuantizationScheme(targets=["Linear"], weights=arguments)
    state = {
        "weight": torch.tensor(normal(20, 96)).bfloat16(),
        "weight_scale": torch.tensor(np.abs(normal(20, 3)) / 2**bits + 0.02).bfloat16(),
        "weight_zero_point": torch.tensor(octets(20, 3) % 8 * (not symmetric)).char() - 4 * (not symmetric),
    }
    stored = compressors.PackedQuantizationCompressor.compress(state, scheme)
    parts = stored["weight_packed"], stored["weight_scale"], stored.get("weight_zero_point")
    quantized = Quantized.from_compressed_tensors(*parts, shape=stored["weight_shape"], bits=bits)
    expected = compressors.PackedQuantizationCompressor.decompress(stored, scheme)["weight"]
    assert same_bits(TORCH.get(quantized.dequantize()), TORCH.get(expected))


def test_nvfp4_as_compressed_tensors_decodes_it():
    library, torch = pytest.importorskip("compressed_tensors.quantization"), TORCH.torch
    compressors = pytest.importorskip("compressed_tensors.compressors")
    stored = {
        "weight_packed": torch.tensor(octets(20, 48)),
        "weight_scale": torch.tensor(np.abs(normal(20, 6)) * 50).to(torch.float8_e4m3fn),
        "weight_global_scale": torch.tensor([1234.567]),
    }
    scheme = library.preset_name_to_scheme("NVFP4A16", ["Linear"])
    expected = compressors.NVFP4PackedCompressor.decompress(dict(stored), scheme)["weight"]
    quantized = Quantized.from_nvfp4(*stored.values(), divide=True, dtype=expected.dtype)
    assert same_bits(TORCH.get(quantized.dequantize()), TORCH.get(expected))


@pytest.mark.parametrize(("k", "nested", "dtype"), [(128, False, "float32"), (96, True, "bfloat16")])
def test_bitsandbytes(k, nested, dtype):
    functional, torch = pytest.importorskip("bitsandbytes.functional"), TORCH.torch
    weight = torch.tensor(normal(300, k)).to(getattr(torch, dtype))
    packed, state = functional.quantize_4bit(weight, quant_type="nf4", compress_statistics=nested)
    expected = TORCH.get(functional.dequantize_4bit(packed, state))
    for given in (state, state.as_dict(packed=True)):
        assert same_bits(TORCH.get(Quantized.from_bitsandbytes(packed, given).dequantize()), expected)
    if not nested:
        assert same_bits(TORCH.get(Quantized.from_nf4(packed, state.absmax, (300, k)).dequantize()), expected)
        assert same_bits(TORCH.get(anymul.quantize(weight, "nf4").dequantize()), expected)


def test_mxfp4_as_transformers_decodes_it():
    integration, torch = pytest.importorskip("transformers.integrations.mxfp4"), TORCH.torch
    blocks, scales = torch.tensor(octets(2, 5, 3, 16)), torch.tensor(octets(2, 5, 3) % 240 + 5)
    expected = integration.convert_moe_packed_tensors(blocks, scales)
    assert same_bits(TORCH.get(Quantized.from_mxfp4(blocks, scales).T.dequantize()), TORCH.get(expected))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_block_fp8_as_transformers_decodes_it(dtype):
    integration, torch = pytest.importorskip("transformers.integrations.finegrained_fp8"), TORCH.torch
    codes, scales = TORCH.put(normal(256, 384, dtype=E4M3), normal(2, 3))
    expected = integration.Fp8Dequantize(None)._dequantize_one(codes, scales, getattr(torch, dtype))
    values = Quantized.from_fp8(codes, scales, dtype=dtype).dequantize()
    assert same_bits(TORCH.get(values), TORCH.get(expected))


def test_the_ends_of_mxfp4s_scales():
    values = Quantized.from_mxfp4(
        np.full((2, 16), 0x22, np.uint8), np.array([[0], [255]], np.uint8)
    ).dequantize()
    assert np.all(values[0].astype(float) == 2.0**-127) and np.isnan(values[1]).all()


def test_nvfp4_and_fp8():
    packed, scales = octets(5, 24), normal(5, 3, dtype=E4M3)
    levels = E2M1[np.stack([packed & 15, packed >> 4], -1).reshape(5, 48)]
    expected = levels * (scales.astype(np.float32) * np.float32(0.3)).repeat(16, 1)
    assert same_bits(Quantized.from_nvfp4(packed, scales, 0.3).dequantize(), expected)
    codes, scales = normal(130, 300, dtype=E4M3), normal(2, 3)
    expected = codes.astype(np.float32) * scales.repeat(128, 0).repeat(128, 1)[:130, :300]
    assert same_bits(Quantized.from_fp8(codes, scales).dequantize(), expected)
    for scales in (normal(130, 1), normal(1)):
        assert same_bits(Quantized.from_fp8(codes, scales).dequantize(), codes.astype(np.float32) * scales)


def test_parts_that_do_not_fit():
    (qweight, scales, qzeros, g_idx), _ = weights.gptq(24, 256, 64)
    for attempt, message in [
        (lambda: Quantized.from_gptq(qweight, scales[:, :16], qzeros), "scales has shape"),
        (lambda: Quantized.from_gptq(qweight, scales, qzeros[:3]), "qzeros has shape"),
        (lambda: Quantized.from_gptq(qweight, scales[:3], qzeros[:3]), "3 scales do not fit"),
        (lambda: Quantized.from_gptq(qweight, scales, qzeros, g_idx + 1), "g_idx must"),
        (lambda: Quantized.from_gptq(qweight, scales, qzeros, bits=3), "3 bits"),
        (lambda: Quantized.from_awq(qweight, scales, qzeros), "scales has shape"),
        (lambda: Quantized.from_gguf(octets(2, 20), "Q4_0"), "blocks of 18"),
        (lambda: Quantized.from_gguf(octets(2, 176), "Q5_K"), "Q5_K is not supported"),
        (lambda: Quantized.from_nf4(octets(64), normal(3), (2, 64)), "absmax has shape"),
        (lambda: Quantized.from_mxfp4(octets(2, 3, 16), octets(2, 2)), "blocks has shape"),
        (lambda: Quantized.from_fp8(normal(130, 300, dtype=E4M3), normal(2, 2)), "scales has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            attempt()


@on(*LIBRARIES)
def test_a_weight_stays_in_its_library(target):
    (there,) = target.put(normal(64, 40).T)
    quantized = anymul.quantize(there, "int4", group=32)
    assert type(quantized.data) is type(there)
    assert same_bits(
        target.get(quantized.dequantize()), anymul.quantize(normal(64, 40).T, "int4", group=32).dequantize()
    )
    for format in FORMATS:
        host = weights.weight(format, 3, 200)
        assert same_bits(target.get(host.to(there).T.dequantize()), host.dequantize().T), format


@pytest.mark.parametrize("format", FORMATS)
def test_state_and_pickles_keep_every_bit(format):
    quantized = weights.weight(format, 3, 100, BF16)
    for copy in (Quantized.from_state(quantized.state()), pickle.loads(pickle.dumps(quantized.T)).T):
        assert copy.format == quantized.format and same_bits(copy.dequantize(), quantized.dequantize())


def _version_1(scheme, k, row):
    header = json.dumps({"version": 1, "format": "any", "k": k, "scheme": scheme}).encode()
    return {
        "header": np.frombuffer(header, np.uint8),
        "data": np.frombuffer(bytes.fromhex(row), np.uint8)[None],
    }


def test_version_1_is_read_as_it_was_released():
    """These bytes must never change: users' files hold their like."""
    codes, low, high = bytes(range(0, 256, 17))[::-1].hex(), np.arange(15, -1, -1), np.arange(16) % 4
    plain = {"values": "float32", "scales": "float16", "group": 16}
    two_levels = {**plain, "scales": "int8", "block_scales": "float16", "block": 32}
    signed = np.frombuffer(bytes.fromhex(codes), np.int8)
    for scheme, row, expected in [
        ({**plain, "levels": "int4"}, "0040 00c2", [2 * (low - 8), -3 * (low - 8)]),
        ({**plain, "levels": "uint4", "zeros": True}, "0040 00c2 01ff 0000", [2 * (low - 1), -3 * (low + 1)]),
        ({**plain, "levels": "e2m1", "group": 0}, "0040 0000", [2 * E2M1[low]] * 2),
        ({**plain, "levels": "nf4", "group": 0}, "003c 0000", [np.float32(LEVELS["nf4"].table)[low]] * 2),
        ({**plain, "levels": "int8"}, codes + "0040 00c2", [2.0 * signed, -3.0 * signed]),
        ({**two_levels, "levels": "int4", "divides": True}, "0040 0206", [low - 8, 3 * (low - 8)]),
        (
            {**two_levels, "levels": "uint4", "minimums": True},
            "0040 0042 0102 0304",
            [2 * low - 9, 4 * low - 12],
        ),
        (
            {**two_levels, "levels": "int6"},
            "04050607" * 4 + "003c 0102",
            [low + 16 * high - 32, 2 * (low - 16)],
        ),
    ]:
        values = Quantized.from_state(_version_1(scheme, 32, codes + row)).dequantize()
        assert np.array_equal(values[0], np.concatenate(expected)), scheme
    mixed = _version_1({**plain, "levels": "uint4", "group": 0}, 18, "21 43" + "00" * 14 + "003c 0000")
    assert Quantized.from_state(mixed).dequantize()[0].tolist() == [1, 3, *[0] * 14, 2, 4]


def test_a_damaged_state_is_refused():
    state = weights.weight("gptq", 8, 96).state()
    newer = np.frombuffer(state["header"].tobytes().replace(b'"version": 1', b'"version": 2'), np.uint8)
    for change, message in [
        ({"header": newer}, "version 2"),
        ({"header": state["header"][:-5]}, "damaged"),
        ({"data": state["data"][:, :-4]}, "has rows of"),
        ({"order": state["order"] // 2}, "permutation"),
    ]:
        with pytest.raises(ValueError, match=message):
            Quantized.from_state(state | change)


@pytest.mark.parametrize(("block", "down"), [((1, 128), 130), ((128, 128), 2)])
def test_fp8_tensors_are_joined_as_on_the_host(block, down):
    parts = normal(130, 300, dtype=E4M3), normal(3, down).T
    ours, theirs = (Quantized.from_fp8(*each, block=block) for each in (TORCH.put(*parts), parts))
    assert ours.header == theirs.header and same_bits(TORCH.get(ours.data), theirs.data)


@pytest.mark.parametrize("target", ["cuda", np.float16, np.dtype("float16")])
def test_a_weight_moves_only_beside_an_array(target):
    with pytest.raises(TypeError, match="takes an array"):
        anymul.quantize(normal(8, 64), "int8").to(target)
