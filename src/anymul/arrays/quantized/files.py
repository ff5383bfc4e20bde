"""Reads GGUF files and safetensors checkpoints, each through its own library."""

from __future__ import annotations

import contextlib
import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from anymul.arrays.quantized import checkpoints
from anymul.arrays.quantized.checkpoints import Tensors, naming
from anymul.arrays.quantized.weight import Quantized
from anymul.backends.base import needing_extra

_TYPES = {
    **{f"{letter}{bits}": f"<{letter.lower()}{bits // 8}" for letter in "IU" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    "BOOL": bool,
    "C64": np.complex64,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
_INDEX = ".safetensors.index.json"
_LFS_POINTER = b"version https://git-lfs"


def load(path: Path) -> Tensors:
    if not path.is_dir() and not path.name.endswith(_INDEX):
        if (start := _start(path)).startswith(b"GGUF"):
            return _gguf(path)
        if start[8:9] != b"{":  # a safetensors header follows its length
            raise ValueError(f"{path} is neither a GGUF nor a safetensors file, and pickles are not read")
    tensors: Tensors = {}
    for shard in _shards(path):
        found = _safetensors(shard)
        if twice := found.keys() & tensors.keys():
            raise ValueError(f"{shard}: tensor {min(twice)!r} is in another file too; name the one to read")
        tensors |= found
    for index in _indexes(path):
        if missing := _weight_map(index).keys() - tensors.keys():
            raise ValueError(f"{index}: tensor {min(missing)!r} is in none of the shards")
    return checkpoints.assembled(tensors, _config(path if path.is_dir() else path.parent))


def _start(path: Path) -> bytes:
    """Return a file's first bytes. Raises if it is what a clone without Git LFS leaves in its place."""
    with path.open("rb") as file:
        if (start := file.read(len(_LFS_POINTER))) == _LFS_POINTER:
            raise ValueError(f"{path} is only a Git LFS pointer; fetch the weights with `git lfs pull`")
    return start


def _json(path: Path) -> dict[str, Any]:
    try:
        return _object(json.loads(path.read_bytes()), path)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None


def _object(value: Any, where: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{where} should be a JSON object, not {value!r:.40}")
    return value


def _json_if_there(path: Path) -> Any:
    return _json(path) if path.exists() else {}


def _weight_map(index: Path) -> dict[str, str]:
    """Return the name of each tensor's shard."""
    entries = _json(index)
    if not isinstance(entries.get("weight_map"), dict):
        raise ValueError(f"{index} has no weight_map")
    return entries["weight_map"]


def _listed(folder: Path, ending: str) -> list[Path]:
    """Return the files with this ending, less the hidden ones that macOS leaves beside each."""
    return sorted(folder.glob(f"[!.]*{ending}"))


def _indexes(path: Path) -> list[Path]:
    return _listed(path, _INDEX) if path.is_dir() else [path] * path.name.endswith(_INDEX)


def _shards(path: Path) -> list[Path]:
    if indexes := _indexes(path):
        return sorted({index.parent / name for index in indexes for name in _weight_map(index).values()})
    shards = _listed(path, ".safetensors") if path.is_dir() else [path]
    if not shards:
        raise FileNotFoundError(f"{path} holds no .safetensors file; a GGUF file must be named itself")
    return shards


def _config(folder: Path) -> dict[str, Any]:
    """Return what the files beside a checkpoint say of its quantisation, and the model's "dtype"."""
    model, gptq = _json_if_there(folder / "config.json"), _json_if_there(folder / "quantize_config.json")
    model = {**(model.get("text_config") or {}), **model}  # where a multimodal model may keep it
    config = model.get("quantization_config") or model.get("compression_config")
    dtype = model.get("dtype") or model.get("torch_dtype")
    config = _object(config or (gptq and {"quant_method": "gptq", **gptq}), f"{folder}: quantization_config")
    for name in ("bits", "group_size"):
        if not isinstance(config.get(name), int | None):
            raise ValueError(f"{folder}: the config's {name} should be a whole number, not {config[name]!r}")
    return {**config, "dtype": dtype}


def _safetensors(path: Path) -> Tensors:
    with needing_extra("quantized", "load_quantized"):
        import safetensors

    _start(path)
    content, tensors = path.read_bytes(), {}
    try:
        entries = safetensors.deserialize(content)  # its NumPy front end knows neither bfloat16 nor fp8
    except safetensors.SafetensorError as error:
        cut = "".join(f" at tensor {name!r}" for name in _first_cut(content))
        raise ValueError(f"{path} is cut or damaged{cut}: {error}") from None
    for name, entry in sorted(entries):
        with naming(name):
            if entry["dtype"] not in _TYPES:
                raise ValueError(f"its dtype {entry['dtype']} is not supported")
            tensors[name] = np.frombuffer(entry["data"], _TYPES[entry["dtype"]]).reshape(entry["shape"])
    return tensors


def _first_cut(content: bytes) -> Iterator[str]:
    """Yield the name of the first tensor that ends past the file, since the library's error names none."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, struct.error):
        (length,) = struct.unpack_from("<Q", content)
        header = json.loads(content[8 : 8 + length])
        ends = {name: entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"}
        yield min((end, name) for name, end in ends.items() if 8 + length + end > len(content))[1]


def _gguf(path: Path) -> Tensors:
    with needing_extra("quantized", "load_quantized"):
        import gguf

    class Reader(gguf.GGUFReader):
        def _build_tensors(self, start: int, fields: list[Any]) -> None:
            """Name the tensor at fault. Only that depends on this private method."""
            for field in fields:
                with naming(field.name):
                    super()._build_tensors(start, [field])
            super()._build_tensors(start, fields)

    try:
        reader = Reader(path)
    except (ValueError, LookupError) as error:
        raise ValueError(f"{path} is cut or damaged: {error}") from None
    if reader.byte_order != "I":
        raise ValueError(f"{path} is big-endian, which is not supported")
    tensors: Tensors = {}
    for tensor in reader.tensors:
        kind, stored = tensor.tensor_type.name, np.asarray(tensor.data)
        with naming(tensor.name):
            if kind in _TYPES:
                tensors[tensor.name] = stored.view(_TYPES[kind]).copy()
            elif stored.ndim == 1:
                tensors[tensor.name] = Quantized.from_gguf(stored[None], kind).dequantize()[0]
            else:
                tensors[tensor.name] = Quantized.from_gguf(stored, kind)
    return tensors
