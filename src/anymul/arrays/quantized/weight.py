"""`Quantized`: a weight of 4-bit, 6-bit or 8-bit codes, with its scales."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from anymul.arrays.base import Array
from anymul.arrays.quantized import storage
from anymul.arrays.quantized.storage import to_host, values_type
from anymul.core import dtypes
from anymul.core.encoding import encoding_of
from anymul.numerics.quantized import importers
from anymul.numerics.quantized.rows import Header, Packed


class Quantized:
    """A quantised weight of shape (..., N, K), which `linear` and `matmul` decode as they multiply.

    Make one with `quantize`, `load_quantized` or one of the `from_` methods. Those take any library's arrays,
    and keep the result in the library and on the device of the first.
    """

    __slots__ = ("data", "header", "is_transposed", "order")

    def __init__(self, header: Header, data: Array, order: Array = None, is_transposed: bool = False) -> None:
        self.header, self.is_transposed = header, is_transposed
        self.data = data  # the rows, as bytes
        self.order = order  # with GPTQ's `g_idx`: stored column j is the weight's column order[j]

    @classmethod
    def of(cls, packed: Packed, like: Array) -> Quantized:
        """Return a weight that was packed on the host, in the library and on the device of `like`."""
        return cls(*packed).to(like)

    @property
    def shape(self) -> tuple[int, ...]:
        *batch, n, _ = self.data.shape
        return (*batch, self.header.k, n) if self.is_transposed else (*batch, n, self.header.k)

    @property
    def ndim(self) -> int:
        return self.data.ndim

    @property
    def format(self) -> str:
        return self.header.format

    @property
    def dtype(self) -> np.dtype[Any]:
        """NumPy's name for the type of the values that `dequantize` gives."""
        return self.header.encoding.decoded.numpy

    @property
    def nbytes(self) -> int:
        return math.prod(self.data.shape) + (0 if self.order is None else 4 * self.header.k)

    @property
    def T(self) -> Quantized:
        """The same memory with the last two axes exchanged."""
        return Quantized(self.header, self.data, self.order, not self.is_transposed)

    mT = T

    def dequantize(self, dtype: Any = None) -> Array:
        """Return the weight's values as an array, in its own dtype or converted from that to another."""
        operations = storage.of(self.data)
        wanted = self.header.encoding.decoded if dtype is None else dtypes.parse(dtype)
        weights = operations.dequantize(self.header, self.data, self.order, wanted)
        return operations.transposed(weights) if self.is_transposed else weights

    def with_dtype(self, dtype: Any) -> Quantized:
        """Return a weight that shares this one's memory, and whose values are rounded to another dtype."""
        encoding = encoding_of(self.header.encoding.scheme._replace(values=values_type(dtype)))
        return Quantized(self.header._replace(encoding=encoding), self.data, self.order, self.is_transposed)

    def to(self, like: Array) -> Quantized:
        """Return the weight in the library and on the device of the array `like`."""
        if not (hasattr(like, "shape") and hasattr(like, "dtype")) or isinstance(like, type):
            raise TypeError(
                f"to() takes an array on the wanted device, not {like!r}; for a dtype, call with_dtype()"
            )
        data, order = (storage.moved(x, like) for x in (self.data, self.order))
        return Quantized(self.header, data, order, self.is_transposed)

    def __repr__(self) -> str:
        return (
            f"<Quantized {self.format} {self.shape} of {self.header.encoding.decoded}, {self.nbytes:,} bytes>"
        )

    def __array__(self, *arguments: Any, **options: Any) -> np.ndarray:
        raise TypeError("a Quantized weight is an operand of linear and matmul only; call its dequantize()")

    # The stored format.

    def state(self) -> dict[str, Array]:
        """Return the arrays that store the weight. Every later release reads them with `from_state`."""
        if self.is_transposed:
            raise ValueError("a transposed weight cannot be stored: store its .T")
        header = storage.moved(np.frombuffer(self.header.dumps().encode(), np.uint8).copy(), self.data)
        return {"header": header, "data": self.data} | ({} if self.order is None else {"order": self.order})

    @classmethod
    def from_state(cls, state: Mapping[str, Array]) -> Quantized:
        """Return the weight that `state()` stored, after checking that its parts fit together."""
        if missing := {"header", "data"} - state.keys():
            raise ValueError(f"the quantised weight has no {missing.pop()}")
        header, data, order = (
            Header.loads(to_host(state["header"]).tobytes()),
            state["data"],
            state.get("order"),
        )
        check_rows(header, data)
        if order is not None:
            columns = to_host(order)
            if columns.dtype != np.int32 or not np.array_equal(np.sort(columns), np.arange(header.k)):
                raise ValueError(f"order must be an int32 permutation of {header.k} columns")
        storage.of(data)  # which tells JAX of this type
        return cls(header, data, order)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.is_transposed:
            return getattr, (self.T, "T")
        return Quantized.from_state, (self.state(),)

    def tree_flatten(self) -> tuple[tuple[Array, Array], tuple[str, bool]]:
        """Return the arrays and the rest, for JAX, to which a weight is a pytree."""
        return (self.data, self.order), (self.header.dumps(), self.is_transposed)

    @classmethod
    def tree_unflatten(cls, rest: tuple[str, bool], leaves: Sequence[Array]) -> Quantized:
        return cls(Header.loads(rest[0]), leaves[0], leaves[1], rest[1])

    # The importers. Each keeps every value of its format's own decoder.

    @classmethod
    def from_gguf(cls, blocks: Array, kind: Any) -> Quantized:
        """Import GGUF's bytes (..., N, bytes in a row) of Q4_0, Q8_0, Q4_K, Q6_K or MXFP4."""
        return cls.of(importers.gguf(to_host(blocks), getattr(kind, "name", kind)), blocks)

    @classmethod
    def from_gptq(
        cls,
        qweight: Array,
        scales: Array,
        qzeros: Array,
        g_idx: Array = None,
        *,
        bits: int | None = None,
        group: int | None = None,
        version: int = 1,
    ) -> Quantized:
        """Import GPTQ's tensors. `version` is 2 for a "gptq_v2" checkpoint, whose zeros are not one less.

        `bits` and `group` follow from the shapes, unless K's last group is short and there is no `g_idx`.
        """
        parts = to_host(qweight), to_host(scales), to_host(qzeros), to_host(g_idx)
        return cls.of(importers.gptq(*parts, bits, group, version), qweight)

    @classmethod
    def from_awq(cls, qweight: Array, scales: Array, qzeros: Array) -> Quantized:
        """Import AWQ's tensors, in its GEMM layout."""
        return cls.of(importers.awq(to_host(qweight), to_host(scales), to_host(qzeros)), qweight)

    @classmethod
    def from_compressed_tensors(
        cls,
        weight_packed: Array,
        weight_scale: Array,
        weight_zero_point: Array = None,
        g_idx: Array = None,
        *,
        shape: Sequence[int] | None = None,
        bits: int = 4,
        group: int | None = None,
    ) -> Quantized:
        """Import compressed-tensors' integers. `shape` is its `weight_shape`, which tells K from padding."""
        parts = to_host(weight_packed), to_host(weight_scale), to_host(weight_zero_point), to_host(g_idx)
        sides = None if shape is None else [int(side) for side in shape]
        return cls.of(importers.compressed_tensors(*parts, sides, bits, group), weight_packed)

    @classmethod
    def from_nf4(
        cls, packed: Array, absmax: Array, shape: Sequence[int], *, block: int = 64, dtype: Any = "float32"
    ) -> Quantized:
        """Import bitsandbytes' NF4 bytes, with a float32 `absmax` for each block."""
        parts = to_host(packed), to_host(absmax)
        return cls.of(importers.nf4(*parts, tuple(shape), block, None, values_type(dtype)), packed)

    @classmethod
    def from_bitsandbytes(cls, packed: Array, state: Any) -> Quantized:
        """Import NF4 with its `QuantState`, or the entries of its `as_dict()`. `absmax` may be quantised."""
        given = dict(state.as_dict() if hasattr(state, "as_dict") else state)
        for name in [name for name in given if name.startswith("quant_state.")]:
            given |= json.loads(to_host(given.pop(name)).tobytes())
        try:
            if given["quant_type"] != "nf4":
                raise ValueError(f"bitsandbytes' {given['quant_type']} is not supported, only nf4")
            absmax = to_host(given["absmax"])
            if "nested_absmax" in given:
                nested = to_host(given["nested_quant_map"]), to_host(given["nested_absmax"])
                absmax = importers.nested_absmax(
                    absmax, *nested, given["nested_blocksize"], given["nested_offset"]
                )
            layout = tuple(given["shape"]), given["blocksize"], to_host(given["quant_map"])
            return cls.of(
                importers.nf4(to_host(packed), absmax, *layout, values_type(given["dtype"])), packed
            )
        except KeyError as error:
            raise ValueError(f"bitsandbytes' state has no {error}") from None

    @classmethod
    def from_mxfp4(cls, blocks: Array, scales: Array, *, dtype: Any = "bfloat16") -> Quantized:
        """Import MXFP4's bytes (..., N, K / 32, 16) or (..., N, K / 2), and exponents (..., N, K / 32)."""
        return cls.of(importers.mxfp4(to_host(blocks), to_host(scales), values_type(dtype)), blocks)

    @classmethod
    def from_nvfp4(
        cls, packed: Array, scales: Array, global_scale: Any, *, divide: bool = False, dtype: Any = "float32"
    ) -> Quantized:
        """Import NVFP4. The scales are multiplied by `global_scale`; compressed-tensors' must `divide`."""
        parts = to_host(packed), to_host(scales), to_host(global_scale)
        return cls.of(importers.nvfp4(*parts, bool(divide), values_type(dtype)), packed)

    @classmethod
    def from_fp8(
        cls, weight: Array, scales: Array, *, block: Sequence[int] | None = None, dtype: Any = "float32"
    ) -> Quantized:
        """Import e4m3 values, times a scale for each block of 128 x 128, for each row, or for all."""
        return cls(*storage.of(weight).fp8(weight, scales, block, values_type(dtype)))


def check_rows(header: Header, data: Array) -> None:
    """Raise unless the array can be the header's rows. A kernel would read past shorter ones."""
    size = header.encoding.row_bytes(header.k)
    if dtypes.parse(data.dtype) is not dtypes.uint8 or data.ndim < 2 or data.shape[-1] != size:
        raise ValueError(
            f"{header.format} with K = {header.k} has rows of {size} bytes, and the data is "
            f"{data.dtype} of shape {tuple(data.shape)}"
        )
