"""PyTorch tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache

import numpy as np
import torch

from anymul import backends, dtypes
from anymul.arrays.base import Array, ForeignDevice, Library
from anymul.backends.base import Device
from anymul.dtypes import DType
from anymul.problem import ALIGNMENT, View, dense

_foreign = cache(ForeignDevice)


class PyTorch(Library):
    name = "PyTorch"
    out_of_memory = torch.OutOfMemoryError

    @staticmethod
    def signature(array: Array) -> Hashable:
        return (
            array.shape,
            array.stride(),
            array.dtype,
            array.device,
            array.data_ptr() % ALIGNMENT,
            array.requires_grad,
            array.is_conj(),
            array.is_neg(),
        )

    address = staticmethod(torch.Tensor.data_ptr)

    def owns(self, array: object) -> bool:
        return isinstance(array, torch.Tensor)

    def device(self, array: Array) -> Device:
        if array.is_cpu or (array.is_cuda and not torch.version.hip):
            return backends.find(str(array.device))
        return _foreign("rocm" if array.is_cuda else array.device.type, array.device.index or 0)

    def view(self, array: Array) -> View:
        aligned = array.data_ptr() % ALIGNMENT == 0
        return View(dtypes.parse(array.dtype), tuple(array.shape), array.stride(), aligned, array.is_conj())

    def addressable(self, array: Array) -> bool:
        return not array.is_neg()

    def adopt(self, array: object) -> Array:
        if isinstance(array, torch.Tensor):
            return array.resolve_neg()
        if hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray):
            return torch.from_dlpack(array)
        host = np.asarray(array)
        dtype = dtypes.named(host.dtype.name)
        host = np.require(host, dtype.numpy, ["C", "W", "A"])
        return torch.from_numpy(host.view(f"i{dtype.itemsize}") if dtype in dtypes.EXTENDED else host).view(
            getattr(torch, dtype.name)
        )

    def allocator(self, view: View, device: Device) -> Callable[[Array], Array]:
        shape, strides, dtype = view.shape, view.strides, getattr(torch, view.dtype.name)
        if device.kind == "cuda":
            # What torch.compile's own code allocates with: it skips the dispatcher.
            empty, current, index = (
                torch._C._dynamo.guards._empty_strided_cuda,
                torch._C._cuda_getDevice,
                device.index,
            )
            return lambda like: (
                empty(shape, strides, dtype)
                if current() == index
                else like.new_empty_strided(shape, strides, dtype=dtype)
            )
        if strides == dense(view.dtype, shape).strides:
            return lambda like: like.new_empty(shape, dtype=dtype)
        return lambda like: like.new_empty_strided(shape, strides, dtype=dtype)

    def stream(self, device: Device) -> Callable[[Array], int | None]:
        if device.kind != "cuda":
            return super().stream(device)
        current, index = torch._C._cuda_getCurrentRawStream, device.index
        return lambda array: current(index)

    def cast(self, array: Array, dtype: DType) -> Array:
        return array.to(getattr(torch, dtype.name))

    def wrote(self, out: Array) -> None:
        torch.autograd.graph.increment_version(out)

    def promote(self, a: DType, b: DType) -> DType:
        if a in dtypes.FP8 or b in dtypes.FP8:
            return dtypes.promote(a, b)
        try:
            return dtypes.parse(torch.promote_types(getattr(torch, a.name), getattr(torch, b.name)))
        except RuntimeError:  # PyTorch has no rule for its wide unsigned types
            return dtypes.promote(a, b)

    def multiplies(self, dtype: DType, device: Device) -> bool:
        halves_are_slow = device.kind == "cpu" and dtype in dtypes.HALVES
        return not device.kernels or not (dtype.is_exact or dtype in dtypes.FP8 or halves_are_slow)

    def matmul(self, a: Array, b: Array) -> Array:
        return torch.matmul(a, b)


LIBRARY = PyTorch()
