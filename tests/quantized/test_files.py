"""`load_quantized`, on files that each format's own library wrote."""

import json

import numpy as np
import pytest

import anymul
from anymul import Quantized
from quantized import weights
from quantized.weights import BF16, E4M3, normal, octets, same_bits, words

gguf, torch = pytest.importorskip("gguf"), pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")


def write_gguf(path, kinds):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("norm", normal(8))
    for name, (kind, blocks) in kinds.items():
        writer.add_tensor(name, blocks, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write(folder, tensors, config=None, name="model.safetensors"):
    from anymul.arrays.torch import LIBRARY

    tensors = {key: x if torch.is_tensor(x) else LIBRARY.adopt(x) for key, x in tensors.items()}
    safetensors.save_file(tensors, folder / name)
    if config:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder / name


def test_gguf(tmp_path):
    kinds = {kind.lower(): (kind, weights.gguf_blocks(kind, 4, 256)) for kind in weights.GGUF}
    halves = normal(2, 32, dtype=BF16)
    loaded = anymul.load_quantized(
        write_gguf(tmp_path / "m.gguf", kinds | {"b": ("BF16", halves.view("u1"))})
    )
    assert same_bits(loaded["norm"], normal(8)) and same_bits(loaded["b"], halves)
    for name, (kind, blocks) in kinds.items():
        assert same_bits(loaded[name].dequantize(), gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind]))


def test_bad_gguf_files_name_the_tensor(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", {"up": ("Q5_K", octets(4, 176))})
    with pytest.raises(ValueError, match=r"'up'.*Q5_K is not supported"):
        anymul.load_quantized(path)
    content = path.read_bytes()
    for length, message in ((len(content) - 100, "cut or damaged: tensor 'up'"), (40, "cut or damaged")):
        (cut := tmp_path / f"{length}.gguf").write_bytes(content[:length])
        with pytest.raises(ValueError, match=message):
            anymul.load_quantized(cut)


@pytest.mark.parametrize("version", [1, 2])
def test_gptq_in_shards(tmp_path, version):
    parts, expected = weights.gptq(24, 256, 64, version=version, shuffled=True)
    tensors = dict(zip(("up.qweight", "up.scales", "up.qzeros", "up.g_idx"), parts, strict=True))
    config = {"quant_method": "gptq", "bits": 4, "checkpoint_format": "gptq" + "_v2" * (version - 1)}
    shards = {name: f"{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shards.values()):
        write(tmp_path, {name: tensors[name] for name in tensors if shards[name] == shard}, config, shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    if version == 2:
        (tmp_path / "config.json").write_text(json.dumps({"text_config": {"quantization_config": config}}))
    loaded = anymul.load_quantized(tmp_path)
    assert list(loaded) == ["up.weight"] and same_bits(loaded["up.weight"].dequantize(), expected)


def test_every_other_layout(tmp_path):
    functional = pytest.importorskip("bitsandbytes.functional")
    nf4, state = functional.quantize_4bit(
        torch.tensor(normal(8, 64)), quant_type="nf4", compress_statistics=True
    )
    awq = words(octets(64, 16) & 15), normal(2, 16, dtype=np.float16), words(octets(2, 16) & 15)
    integers, fp8 = (
        (words(octets(8, 64) & 15), normal(8, 2, dtype=BF16)),
        (normal(8, 256, dtype=E4M3), normal(1, 2)),
    )
    mxfp4, nvfp4 = (
        (octets(2, 8, 2, 16), octets(2, 8, 2) % 200),
        (octets(8, 32), normal(8, 4, dtype=E4M3), normal(1)),
    )
    own = weights.weight("gptq", 8, 96)
    tensors = {
        "nf4.weight": nf4,
        **{f"nf4.weight.{name}": x for name, x in state.as_dict(packed=True).items()},
        **{f"own.weight_{name}": x for name, x in own.state().items()},
        "norm": normal(3, dtype=BF16),
    }
    for prefix, names, parts in [
        ("awq.", "qweight scales qzeros", awq),
        ("packed.", "weight_packed weight_scale weight_shape", (*integers, np.array([8, 64]))),
        ("fp8.", "weight weight_scale_inv", fp8),
        ("experts_", "blocks scales", mxfp4),
        ("divided.", "weight_packed weight_scale weight_global_scale", nvfp4),
        ("multiplied.", "weight weight_scale weight_scale_2", [x.copy() for x in nvfp4]),
    ]:
        tensors |= {prefix + name: part for name, part in zip(names.split(), parts, strict=True)}
    expected = {
        "nf4.weight": Quantized.from_bitsandbytes(nf4.numpy(), state),
        "own.weight": own,
        "awq.weight": Quantized.from_awq(*awq),
        "packed.weight": Quantized.from_compressed_tensors(*integers),
        "fp8.weight": Quantized.from_fp8(*fp8),
        "experts": Quantized.from_mxfp4(*mxfp4),
        "divided.weight": Quantized.from_nvfp4(*nvfp4, divide=True, dtype=BF16),
        "multiplied.weight": Quantized.from_nvfp4(*nvfp4),
    }
    loaded = anymul.load_quantized(str(write(tmp_path, tensors)))
    assert same_bits(loaded.pop("norm"), normal(3, dtype=BF16)) and loaded.keys() == expected.keys()
    for name, weight in expected.items():
        assert same_bits(loaded[name].dequantize(), weight.dequantize()), name


def test_bad_checkpoints_name_the_tensor(tmp_path):
    (qweight, scales, qzeros, _), _ = weights.gptq(24, 256, 64)
    tensors = {"up.qweight": qweight, "up.scales": scales, "up.qzeros": qzeros}
    for given, config, message in [
        ({"up.qweight": qweight, "up.qzeros": qzeros}, None, "'up.weight'.*'up.scales' is missing"),
        (tensors | {"up.qzeros": qzeros[:2].copy()}, None, "'up.weight': qzeros has shape"),
        (tensors, {"quant_method": "gptq", "bits": 3}, "'up.weight'.*3 bits"),
        (tensors, {"quant_method": "gptq", "checkpoint_format": "marlin"}, "'up.weight'.*marlin"),
        (tensors, {"quant_method": "hqq"}, "'up.qweight'.*'hqq' is not supported"),
    ]:
        with pytest.raises(ValueError, match=message):
            anymul.load_quantized(write(tmp_path, given, config))
    path = write(tmp_path, {"up.qweight": qweight})
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"cut or damaged at tensor 'up\.qweight'"):
        anymul.load_quantized(path)
    torch.save({"weight": torch.ones(2)}, tmp_path / "model.bin")
    with pytest.raises(ValueError, match="pickles are not read"):
        anymul.load_quantized(tmp_path / "model.bin")


def test_what_else_a_downloaded_folder_may_hold(tmp_path):
    write(tmp_path, {"norm": normal(3)}, {})
    (tmp_path / "._model.safetensors").write_bytes(bytes(100))
    assert list(anymul.load_quantized(tmp_path)) == ["norm"]
    for name, content, message in [
        ("config.json", b'{"quantization_config": {"bits": "4"}}', "bits should be a whole number, not '4'"),
        ("config.json", b'{"quantization_config": "gptq"}', "should be a JSON object"),
        ("config.json", b"[]", "should be a JSON object"),
        ("other.safetensors", (tmp_path / "model.safetensors").read_bytes(), "'norm' is in another file too"),
        ("other.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(ValueError, match=message):
            anymul.load_quantized(tmp_path)
