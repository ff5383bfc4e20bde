"""`quantize` and `load_quantized`, which make the weights that `linear` and `matmul` take."""

from __future__ import annotations

import os
from pathlib import Path

from anymul import arrays
from anymul.arrays.base import Array
from anymul.arrays.quantized import Quantized, storage
from anymul.dispatch import plan_cache, quantized
from anymul.numerics.quantized import rounding

arrays.SIGNATURES[Quantized] = quantized.signature
plan_cache.RESOLVERS[Quantized] = quantized.resolve


def quantize(weight: Array, format: str, *, group: int | None = None) -> Quantized:
    """Return a weight of shape (..., N, K) rounded to the nearest values of a format, on the weight's device.

    Args:
        format: "int8", "int4", "nf4", "mxfp4", "nvfp4" or "fp8".
        group: how many weights along K share a scale: K or a multiple of 16. By default a whole row for int8,
            128 for int4, 64 for nf4, and blocks of 128 x 128 for fp8. It is 32 for mxfp4 and 16 for nvfp4.
    """
    return Quantized.of(rounding.quantize(storage.to_host(weight), format, group), weight)


def load_quantized(path: str | os.PathLike[str]) -> dict[str, Quantized | Array]:
    """Return the tensors of a GGUF file or a safetensors checkpoint by name, as `Quantized` or NumPy arrays.

    A checkpoint is a file, an index of shards, or the folder that holds either. Nothing is unpickled.
    """
    from anymul.arrays.quantized import files

    return files.load(Path(path).expanduser())
