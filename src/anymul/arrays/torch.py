"""PyTorch tensors."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, get_default_dtype, is_grad_enabled
from torch.autograd import forward_ad
from torch.nn import Parameter

from anymul import backends
from anymul.arrays import torch_matmul, torch_private
from anymul.arrays.base import Array, ForeignDevice, Library
from anymul.arrays.torch_private import (
    any_autocast_enabled,
    dispatch_mode_count,
    in_dual_level,
    in_pre_dispatch_mode,
    is_jit_tracing,
    transforms_active,
)
from anymul.backends.base import Device
from anymul.core import dtypes, front_ends
from anymul.core.dtypes import DType
from anymul.core.problem import ALIGNMENT, View
from anymul.core.symbolic import deferred

PLAIN_TYPES = (Tensor, Parameter)
_foreign = cache(ForeignDevice)


def memory_signature(tensor: Array) -> tuple[Any, ...] | None:
    """Return how a tensor lies in memory, or None if it is not a plain strided array with memory of its own.

    Raises if its storage has been shrunk, since a kernel would then run past the end.
    """
    kind = type(tensor)
    if kind is not Tensor and kind is not Parameter:
        return None
    try:
        address, capacity = tensor.data_ptr(), tensor.untyped_storage().nbytes()
        shape, strides = tensor.shape, tensor.stride()
    except RuntimeError:  # sparse, nested and oneDNN tensors, and the wrappers of `torch.func`
        return None
    dtype = tensor.dtype
    itemsize = dtype.itemsize
    start = tensor.storage_offset() * itemsize
    if (rank := len(strides)) == 2:  # the usual ranks, at a third of the general cost
        rows, columns = shape
        end = start + ((rows - 1) * strides[0] + (columns - 1) * strides[1] + 1) * itemsize
    elif rank == 1:
        end = start + ((shape[0] - 1) * strides[0] + 1) * itemsize
    elif rank == 3:
        count, rows, columns = shape
        end = (
            start
            + ((count - 1) * strides[0] + (rows - 1) * strides[1] + (columns - 1) * strides[2] + 1) * itemsize
        )
    else:
        end = start + (sum(map(operator.mul, shape, strides)) - sum(strides) + 1) * itemsize
    if end > capacity and 0 not in shape:
        raise RuntimeError(
            f"matmul: a tensor of shape {tuple(shape)} needs {end} bytes of storage and has {capacity}; its "
            "storage was freed or resized"
        )
    # Meta, zero and functional tensors have a storage whose address is null.
    if address == start and (0 not in shape or tensor.is_meta):
        return None
    return (
        dtype,
        tensor.is_cpu or tensor.device,
        address % ALIGNMENT == 0,
        dtype.is_complex and tensor.is_conj(),
        tensor.is_neg(),
        get_default_dtype(),  # which an epilogue on integers may give its result
        shape,
        strides,
    )


def signature(tensor: Array) -> Hashable:
    """Return `memory_signature` for a tensor that a kernel can take now.

    One that autograd's reverse mode follows gets a string without its sizes. One that PyTorch must see for
    any other reason gets None.
    """
    if dispatch_mode_count() or transforms_active() or is_jit_tracing() or in_pre_dispatch_mode():
        return None
    memory = memory_signature(tensor)
    if memory is None or (any_autocast_enabled() and autocast_type(tensor)):
        return None
    if in_dual_level() and _has_tangent(tensor):
        return None
    if tensor.requires_grad and is_grad_enabled():
        return _followed_signature(memory[:-2], len(memory[-1]))
    return memory


@cache
def _followed_signature(properties: tuple[Any, ...], rank: int) -> str:
    return f"requires grad: rank {rank}, {properties}"


def is_followed(tensors: Sequence[Array]) -> bool:
    """Whether autograd, in either direction, or a `torch.func` transform follows one of the tensors."""
    return (
        transforms_active()
        or (is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        or (in_dual_level() and any(map(_has_tangent, tensors)))
    )


def may_not_be_current(device: Device) -> bool:
    return device.kind == "cuda" and torch.cuda.device_count() > 1


def is_exotic(tensor: Array) -> bool:
    """Whether the tensor is not a strided array of numbers."""
    return tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized


def _has_tangent(tensor: Array) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def autocast_type(tensor: Array) -> torch.dtype | None:
    """Return the dtype to which autocast would convert the tensor now, if any."""
    if not any_autocast_enabled() or tensor.dtype not in _AUTOCAST_TYPES:
        return None
    kind = "cuda" if tensor.is_cuda else tensor.device.type  # which takes ten times as long
    enabled = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if enabled else None


_AUTOCAST_TYPES = (torch.float32, torch.float16, torch.bfloat16)


@cache
def native(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


parse = cache(dtypes.parse)  # for PyTorch's own dtype objects


def _front_end() -> Any:
    return front_ends.load("torch")


@deferred
def _here(
    empty: Callable[..., Array], shape: Any, strides: Any, dtype: torch.dtype
) -> Callable[[Array], Array]:
    return lambda like: empty(shape, strides, dtype)


@deferred
def _beside_operand(shape: Any, strides: Any, dtype: torch.dtype) -> Callable[[Array], Array]:
    return lambda like: like.new_empty_strided(shape, strides, dtype=dtype)


@deferred
def _on_gpu(index: int, *layout: Any) -> Callable[[Array], Array]:
    here, elsewhere = _here(torch_private.empty_strided("cuda"), *layout), _beside_operand(*layout)
    return lambda like: (here if torch.cuda.current_device() == index else elsewhere)(like)


class PyTorch(Library):
    name = "PyTorch"
    out_of_memory = RuntimeError  # only the CUDA allocator raises its subclass OutOfMemoryError

    signature = staticmethod(signature)  # type: ignore[assignment]
    address = staticmethod(torch.Tensor.data_ptr)

    @property
    def default_float(self) -> DType:  # type: ignore[override]
        return parse(get_default_dtype())

    def between_its_operations(self) -> Library:
        return _ON_ITS_THREADS

    def owns(self, array: object) -> bool:
        return isinstance(array, torch.Tensor)

    def front_end(self, arrays: Sequence[Array]) -> Callable[..., Array] | None:
        tensors = [*filter(self.owns, arrays)]
        if not all(map(signature, tensors)) or any(map(is_exotic, tensors)):
            return _front_end().matmul
        return _front_end().for_one_kind() if is_followed(tensors) else None

    def unfused(self, *arguments: Any, **options: Any) -> Array:
        return _front_end().matmul(*arguments, fused=False, **options)

    @contextlib.contextmanager
    def describing(self) -> Iterator[None]:
        with torch.no_grad():
            yield

    def device(self, array: Array) -> Device:
        if array.is_cpu or (array.is_cuda and not torch.version.hip):
            return backends.find("cpu" if array.is_cpu else str(array.device))
        return _foreign("rocm" if array.is_cuda else array.device.type, array.device.index or 0)

    def view(self, array: Array) -> View:
        aligned = array.data_ptr() % ALIGNMENT == 0
        return View(parse(array.dtype), tuple(array.shape), array.stride(), aligned, array.is_conj())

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
        bits = host.view(f"i{dtype.itemsize}") if dtype in dtypes.EXTENDED else host
        return torch.from_numpy(bits).view(native(dtype))

    def allocator(self, view: View, device: Device) -> Callable[[Array], Array]:
        layout = view.shape, view.strides, native(view.dtype)
        if device.kind not in ("cpu", "cuda"):
            return _beside_operand(*layout)
        if may_not_be_current(device):
            return _on_gpu(device.index, *layout)
        return _here(torch_private.empty_strided(device.kind), *layout)

    def stream(self, device: Device) -> Callable[[Array], int | None]:
        if device.kind != "cuda":
            return lambda array: None
        current = torch_private.raw_stream(device.index)
        return lambda array: current()

    def cast(self, array: Array, dtype: DType) -> Array:
        if array.dtype is native(dtype):
            return array
        if array.is_complex() and dtype.kind not in "cb":
            array = array.real  # which `to` would take with a warning
        return array.to(native(dtype))

    def reinterpret(self, array: Array, dtype: DType) -> Array:
        return array.view(native(dtype))

    def check_out_layout(self, out: View) -> None:
        if any(stride == 0 and n > 1 for n, stride in out.axes()):
            raise ValueError("matmul: out is an expanded tensor, whose elements share memory")

    def wrote(self, out: Array) -> None:
        torch.autograd.graph.increment_version(out)

    def promote(self, a: DType, b: DType) -> DType:
        if a in dtypes.FP8 or b in dtypes.FP8:
            return dtypes.promote(a, b)
        try:
            return parse(torch.promote_types(native(a), native(b)))
        except RuntimeError:  # PyTorch has no rule for its wide unsigned types
            return dtypes.promote(a, b)

    def multiplies(self, dtype: DType, device: Device) -> bool:
        halves_are_slow = device.kind == "cpu" and dtype in dtypes.HALVES and dtype not in device.unused_units
        return not device.kernels or not (dtype.is_exact or dtype in dtypes.FP8 or halves_are_slow)

    def lowers_precision(self, dtype: DType, device: Device) -> bool:
        return torch_matmul.lowers_precision(native(dtype), device.kind)

    def matmul(self, a: Array, b: Array) -> Array:
        return torch_matmul.at_full_precision(a, b)


class OnItsThreads(PyTorch):
    """PyTorch, for products that stand between its own operations."""

    def stream(self, device: Device) -> Callable[[Tensor], int | None]:
        """On the CPU, ask for PyTorch's own threads, of which a DataLoader's workers have one."""
        if device.kind != "cpu":
            return super().stream(device)
        from anymul.backends.cpu.runtime import threads

        threads.share_openmp(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
        return _pytorchs_team


def _pytorchs_team(tensor: Tensor) -> int:
    return -torch.get_num_threads()


LIBRARY, _ON_ITS_THREADS = PyTorch(), OnItsThreads()
