"""Finds the quantised weights among a checkpoint's tensors, by the names of their parts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from anymul.arrays.quantized.weight import Quantized

Tensors = dict[str, Any]
_METHODS = (None, "gptq", "awq", "compressed-tensors", "bitsandbytes", "fp8", "mxfp4", "modelopt")
_BITSANDBYTES = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


@contextmanager
def naming(tensor: str) -> Iterator[None]:
    """Put a tensor's name in the errors that it causes."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"tensor {tensor!r}: {error}") from None


class _Parts:
    """The tensors whose names start with one prefix. Those that are taken leave the checkpoint."""

    def __init__(self, tensors: Tensors, prefix: str, config: Mapping[str, Any]) -> None:
        self.tensors, self.prefix, self.config = tensors, prefix, config

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def optional(self, name: str) -> Any:
        return self.tensors.pop(self.prefix + name, None)

    def take(self, name: str) -> Any:
        if name not in self:
            raise ValueError(f"its part {self.prefix + name!r} is missing")
        return self.optional(name)

    def dtype(self, otherwise: str = "float32") -> str:
        """Return the model's dtype, to which its own library would decode the weight."""
        return (
            self.config["dtype"] if self.config["dtype"] in ("float16", "bfloat16", "float32") else otherwise
        )

    def schemes(self) -> list[dict[str, Any]]:
        """Return compressed-tensors' descriptions of the weights."""
        return [x["weights"] for x in self.config.get("config_groups", {}).values() if x.get("weights")]


def _stored(parts: _Parts) -> Quantized:
    return Quantized.from_state(
        {"header": parts.take("_header"), "data": parts.take("_data"), "order": parts.optional("_order")}
    )


def _gptq_or_awq(parts: _Parts) -> Quantized:
    config, g_idx = parts.config, parts.optional("g_idx")
    qweight, scales, qzeros = map(parts.take, ("qweight", "scales", "qzeros"))
    is_awq = g_idx is None and scales.shape[1:] != qweight.shape[1:]
    layout = str(config.get("checkpoint_format") or config.get("format") or "").lower()
    if config.get("quant_method", "awq" if is_awq else "gptq") == "awq":
        layout = str(config.get("version") or layout or "gemm").lower()
        if layout != "gemm" or config.get("bits", 4) != 4:
            raise ValueError(
                f"AWQ is supported in 4 bits as gemm, not in {config.get('bits', 4)} as {layout}"
            )
        return Quantized.from_awq(qweight, scales, qzeros)
    if layout not in ("", "gptq", "gptq_v2") or config.get("is_marlin_format"):
        raise ValueError(f"GPTQ's layout {layout or 'marlin'} is not supported, only gptq and gptq_v2")
    bits = None if config.get("dynamic") else config.get("bits")  # "dynamic" lets layers differ
    return Quantized.from_gptq(
        qweight,
        scales,
        qzeros,
        g_idx,
        bits=bits,
        group=config.get("group_size"),
        version=1 + (layout == "gptq_v2"),
    )


def _compressed_tensors(parts: _Parts) -> Quantized:
    packed, scales = parts.take("weight_packed"), parts.take("weight_scale")
    if packed.dtype == np.uint8:
        parts.optional("weight_shape")
        if scales.dtype.name != "float8_e4m3fn":
            return Quantized.from_mxfp4(packed, scales, dtype=parts.dtype("bfloat16"))
        overall = parts.take("weight_global_scale")
        return Quantized.from_nvfp4(packed, scales, overall, divide=True, dtype=parts.dtype("bfloat16"))
    shape = parts.take("weight_shape").tolist()
    fitting = [bits for bits in range(1, 9) if packed.shape[-1] == -(-shape[-1] * bits // 32)]
    declared = [x["num_bits"] for x in parts.schemes() if x["num_bits"] in fitting]
    bits = (declared or [bits for bits in fitting if bits in (4, 8)] or fitting or [4])[0]
    return _integers(parts, packed, scales, shape, bits)


def _integers(parts: _Parts, codes: Any, scales: Any, shape: Any, bits: int) -> Quantized:
    sizes = [x["group_size"] for x in parts.schemes() if x.get("group_size")]
    group = next((x for x in sizes if scales.ndim and -(-shape[-1] // x) == scales.shape[-1]), None)
    zeros, g_idx = parts.optional("weight_zero_point"), parts.optional("weight_g_idx")
    if zeros is None and parts.schemes() and not any(x.get("symmetric", True) for x in parts.schemes()):
        parts.take("weight_zero_point")
    return Quantized.from_compressed_tensors(codes, scales, zeros, g_idx, shape=shape, bits=bits, group=group)


def _scaled(parts: _Parts) -> Quantized:
    """Read a `weight` of bytes that has a scale: fp8, int8, or Model Optimizer's NVFP4."""
    weight = parts.take("weight")
    scales = parts.take("weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale")
    if weight.dtype == np.uint8:
        return Quantized.from_nvfp4(weight, scales, parts.take("weight_scale_2"), dtype=parts.dtype())
    if weight.dtype == np.int8:
        return _integers(parts, weight, scales, weight.shape, 8)
    blocks = [parts.config.get("weight_block_size"), *(x.get("block_structure") for x in parts.schemes())]
    return Quantized.from_fp8(weight, scales, block=next(filter(None, blocks), None), dtype=parts.dtype())


def _bitsandbytes(parts: _Parts) -> Quantized:
    names = (*_BITSANDBYTES, *(f"quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4")))
    state = {name: parts.take(f".{name}") for name in names if f".{name}" in parts}
    return Quantized.from_bitsandbytes(parts.take(""), state)


def _mxfp4(parts: _Parts) -> Quantized:
    separator = "_" if "_blocks" in parts else "."
    blocks, scales = parts.take(f"{separator}blocks"), parts.take(f"{separator}scales")
    return Quantized.from_mxfp4(blocks, scales, dtype=parts.dtype("bfloat16"))


def _unsupported(parts: _Parts) -> Quantized:
    raise ValueError("its format is not supported")


# The end of a name that gives a weight away, that tensor's dtype, the end of the weight's name, its reader.
_MARKS: tuple[tuple[str, str | None, str, Callable[[_Parts], Quantized]], ...] = (
    ("weight_header", "uint8", "weight", lambda x: _stored(_Parts(x.tensors, x.prefix + "weight", x.config))),
    ("qweight", None, "weight", _gptq_or_awq),
    ("qzeros", None, "weight", _gptq_or_awq),
    ("weight_packed", None, "weight", _compressed_tensors),
    ("weight_scale_inv", None, "weight", _scaled),
    ("weight_scale", None, "weight", _scaled),
    (".absmax", None, "", _bitsandbytes),
    (".quant_map", None, "", _bitsandbytes),
    ("_blocks", "uint8", "", _mxfp4),
    (".blocks", "uint8", "", _mxfp4),
    ("SCB", None, "weight", _unsupported),  # bitsandbytes' LLM.int8()
)


def assembled(tensors: Tensors, config: Mapping[str, Any]) -> Tensors:
    """Return the tensors, with the parts of each quantised weight replaced by it."""
    if (method := config.get("quant_method")) not in _METHODS:
        packed = [name for name, x in tensors.items() if x.dtype.kind in "iu" and x.ndim > 1]
        with naming(min(packed or tensors or [""])):
            raise ValueError(f"its quant_method {method!r} is not supported, only {', '.join(_METHODS[1:])}")
    for mark, dtype, ending, read in _MARKS:
        for name in [name for name in tensors if name.endswith(mark)]:
            if name in tensors and dtype in (None, tensors[name].dtype.name):
                prefix = name.removesuffix(mark)
                with naming(prefix + ending):
                    tensors[prefix + ending] = read(_Parts(tensors, prefix, config))
    if method == "fp8":
        for name, tensor in tensors.items():
            if not isinstance(tensor, Quantized) and tensor.dtype.name == "float8_e4m3fn" and tensor.ndim > 1:
                raise ValueError(f"tensor {name!r}: its scales are missing")
    return tensors
