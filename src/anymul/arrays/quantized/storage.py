"""What a quantised weight needs from the library that holds its bytes: copies, gathers and decoding."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from anymul import arrays
from anymul.arrays.base import Array, Library
from anymul.core import dtypes
from anymul.core.dtypes import DType
from anymul.numerics.quantized import importers, rows
from anymul.numerics.quantized.rows import Header


class Storage:
    """The operations for NumPy. Other libraries take the way through the host unless they have their own."""

    def __init__(self, library: Library) -> None:
        self.library = library

    def to_host(self, array: Array) -> np.ndarray:
        host = np.asarray(array)
        return host if host.dtype.isnative else host.astype(host.dtype.newbyteorder("="))

    def beside(self, like: Array, host: np.ndarray) -> Array:
        """Return a host array as one of this library, on the device of `like`."""
        return host

    def take(self, array: Array, columns: Array) -> Array:
        """Return these places along the last axis."""
        return array.take(columns, axis=-1)

    def dequantize(self, header: Header, data: Array, order: Array, dtype: DType) -> Array:
        weights = rows.dequantize(header, self.to_host(data))
        if order is not None:
            weights = weights.take(np.argsort(self.to_host(order)), axis=-1)
        with np.errstate(all="ignore"):
            return self.beside(data, weights.astype(dtype.numpy, copy=False))

    def transposed(self, array: Array) -> Array:
        return array.swapaxes(-1, -2)

    def fp8(
        self, codes: Array, scales: Array, block: Sequence[int] | None, dtype: str
    ) -> tuple[Header, Array]:
        """Return the header and rows of e4m3 values with their blocks' scales."""
        header, data, _ = importers.fp8(self.to_host(codes), to_host(scales), block, dtype)
        return header, self.beside(codes, data)


class _OnItsDevice(Storage):
    """A library that decodes in its own operations, so that nothing waits for the host."""

    operations: rows.Operations

    def dequantize(self, header: Header, data: Array, order: Array, dtype: DType) -> Array:
        weights = self.library.cast(rows.decode(header, data, self.operations), header.encoding.decoded)
        return self.library.cast(weights if order is None else self.take(weights, order.argsort()), dtype)


class _PyTorch(_OnItsDevice):
    def __init__(self, library: Library) -> None:
        super().__init__(library)
        self.torch = torch = importlib.import_module("torch")
        tables: dict[tuple[Any, ...], Array] = {}  # a CUDA graph cannot capture a copy from the host

        def look_up(table: tuple[float, ...], codes: Array) -> Array:
            if (entries := tables.get(key := (table, codes.device))) is None:
                entries = torch.tensor(table, dtype=torch.float32, device=codes.device)
                if type(entries) is torch.Tensor:  # and not a tracer's stand-in
                    tables[key] = entries
            return entries[codes.int()]

        def as_floats(stored: Array, dtype: DType) -> Array:
            if dtype.itemsize > 1:  # a view of wider elements must be aligned
                stored = (
                    stored.flatten().clone().view(getattr(torch, dtype.name)).view(*stored.shape[:-1], -1)
                )
            return stored.view(getattr(torch, dtype.name)).float()

        self.operations = rows.Operations(torch.stack, torch.repeat_interleave, as_floats, look_up)

    def to_host(self, array: Array) -> np.ndarray:
        tensor = array.detach().cpu()
        name = str(tensor.dtype).removeprefix("torch.")
        if name.startswith(("bfloat", "float8")):
            bits = tensor.view(self.torch.int16 if tensor.itemsize == 2 else self.torch.uint8).numpy()
            return bits.view(getattr(importlib.import_module("ml_dtypes"), name))
        return tensor.numpy(force=True)

    def beside(self, like: Array, host: np.ndarray) -> Array:
        with self.torch.inference_mode(False):  # or training could not save it for the backward pass
            return self.library.adopt(host).to(like.device)

    def take(self, array: Array, columns: Array) -> Array:
        return array.index_select(-1, columns)

    def dequantize(self, header: Header, data: Array, order: Array, dtype: DType) -> Array:
        return super().dequantize(header, data, order, dtype).contiguous()

    def fp8(
        self, codes: Array, scales: Array, block: Sequence[int] | None, dtype: str
    ) -> tuple[Header, Array]:
        """Join the parts on their device, since activations come this way at every step."""
        torch = self.torch
        if not isinstance(scales, torch.Tensor) or scales.device != codes.device or scales.numel() == 1:
            return super().fp8(codes, scales, block, dtype)
        like_codes, like_scales = (
            np.broadcast_to(np.zeros((), dtypes.parse(x.dtype).numpy), x.shape) for x in (codes, scales)
        )
        header, height = importers.fp8_header(like_codes, like_scales, block, dtype)
        *outer, n, k = codes.shape
        starts = header.encoding.offsets(k)
        with torch.inference_mode(False), torch.no_grad():
            scales = scales.repeat_interleave(min(height, n), -2)[..., :n, :] if height > 1 else scales
            gaps = starts["scales"] - k, header.encoding.row_bytes(k) - starts["end"]
            before, after = (codes.new_zeros((*outer, n, gap), dtype=torch.uint8) for gap in gaps)
            octets = scales.float().flatten().contiguous().view(torch.uint8).view(*outer, n, -1)
            return header, torch.cat([codes.view(torch.uint8), before, octets, after], -1).contiguous()


class _JAX(_OnItsDevice):
    def __init__(self, library: Library) -> None:
        super().__init__(library)
        self.jax = importlib.import_module("jax")
        jnp = self.jax.numpy
        self.operations = rows.Operations(
            jnp.stack,
            jnp.repeat,
            lambda stored, dtype: stored.view(dtype.numpy).astype(jnp.float32),
            lambda table, codes: jnp.array(table, jnp.float32)[codes],
        )
        pytree = self.jax.tree_util
        weight = importlib.import_module("anymul.arrays.quantized").Quantized
        pytree.register_pytree_node(weight, weight.tree_flatten, weight.tree_unflatten)

    def beside(self, like: Array, host: np.ndarray) -> Array:
        with self.jax.ensure_compile_time_eval():
            return self.jax.device_put(host, min(like.devices(), key=lambda device: device.id))

    def dequantize(self, header: Header, data: Array, order: Array, dtype: DType) -> Array:
        # XLA's CPU flushes subnormals, and may divide by way of a reciprocal.
        is_concrete = self.library.front_end([data]) is None
        way = Storage if is_concrete else _OnItsDevice
        return way.dequantize(self, header, data, order, dtype)


class _CuPy(Storage):
    def to_host(self, array: Array) -> np.ndarray:
        return array.get()

    def beside(self, like: Array, host: np.ndarray) -> Array:
        with like.device:
            return importlib.import_module("cupy").asarray(host)

    def take(self, array: Array, columns: Array) -> Array:
        with array.device:
            return array.take(columns, axis=-1)


class _PyOpenCL(Storage):
    def to_host(self, array: Array) -> np.ndarray:
        if not array.flags.forc:
            strided, array = array, type(array)(array.queue, array.shape, array.dtype)
            self.library.assign(array, strided)
        return array.get()

    def beside(self, like: Array, host: np.ndarray) -> Array:
        to_device = importlib.import_module("pyopencl.array").to_device
        return to_device(like.queue, np.ascontiguousarray(host), like.allocator)

    def take(self, array: Array, columns: Array) -> Array:
        return self.beside(array, self.to_host(array).take(self.to_host(columns), axis=-1))

    def transposed(self, array: Array) -> Array:
        return array.transpose((*range(array.ndim - 2), array.ndim - 1, array.ndim - 2))


class _Dask(Storage):
    """A weight's bytes stay in memory, as NumPy's."""

    def to_host(self, array: Array) -> np.ndarray:
        return of(computed := array.compute()).to_host(computed)


_SPECIAL = {"PyTorch": _PyTorch, "JAX": _JAX, "CuPy": _CuPy, "PyOpenCL": _PyOpenCL, "Dask": _Dask}
_BY_TYPE: dict[type, Storage] = {}
_of_library = cache(lambda library: _SPECIAL.get(library.name, Storage)(library))


def of(array: Any) -> Storage:
    """Return the operations of the array's library."""
    if (storage := _BY_TYPE.get(type(array))) is None:
        storage = _BY_TYPE[type(array)] = _of_library(arrays.library_of(array))
    return storage


def to_host(array: Any) -> Any:
    """Return any library's array as NumPy's, and None as it is."""
    return None if array is None else of(array).to_host(array)


def moved(array: Array, like: Array) -> Array:
    """Return the array in the library and on the device of `like`, and None as it is."""
    return None if array is None else of(like).beside(like, to_host(array))


def values_type(dtype: Any) -> str:
    """Return the name of a dtype that quantised weights can be decoded to."""
    if (parsed := dtypes.parse(dtype)) not in (dtypes.float32, *dtypes.HALVES):
        raise TypeError(f"quantised weights are decoded to float32, bfloat16 or float16, not {parsed}")
    return parsed.name
