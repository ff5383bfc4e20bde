"""PyTorch tensors."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from anymul import backends
from anymul.arrays.base import Array, ForeignDevice, Library
from anymul.backends.base import Device
from anymul.core import dtypes, front_ends
from anymul.core.dtypes import DType
from anymul.core.problem import ALIGNMENT, View

MAX_SHAPES = 8192
MAX_KINDS_PER_SHAPE = 8

_guards = torch._C._dynamo.guards  # the fast checks and allocators behind torch.compile's own code
_grad_enabled = torch.is_grad_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
transforms_active = torch._C._are_functorch_transforms_active
_foreign = cache(ForeignDevice)
# A kind of plain tensor: its check, whether it requires grad, and its signatures if aligned and if not.
# One that autocast would convert has none.
Kind = tuple[Callable[[Array], bool], bool, str | None, str | None]
_seen: dict[torch.Size, tuple[Kind, ...]] = {}


class _Thread(threading.local):
    wants_pytorch = False  # the `library` kernel is running, so `accelerate()` must stand aside


this_thread = _Thread()


def signature(tensor: Array, recording: bool = True) -> Hashable:
    """A plain tensor's layout and whether autograd follows it, or None if it is more than memory.

    `recording` is false below autograd, where `requires_grad` has already been dealt with.
    """
    if _dispatch_modes():
        return None
    try:
        kinds = _seen[tensor.shape]
    except (KeyError, TypeError, RuntimeError):  # a new shape, a symbolic one, or a nested tensor's
        kinds = ()
    for kind in kinds:
        # One check covers the type, dtype, device, strides and dispatch keys, the thread's included,
        # in a tenth of the time that reading them takes.
        if kind[0](tensor):
            break
    else:
        if not _is_plain(tensor):
            return None
        kind = _remember(tensor)
    _, requires_grad, aligned, unaligned = kind
    layout = unaligned if tensor.data_ptr() % ALIGNMENT else aligned
    if recording and forward_ad._current_level >= 0 and _has_tangent(tensor):
        return None
    return (layout, "followed") if requires_grad and recording and layout and _grad_enabled() else layout


def is_followed(tensors: Sequence[Array]) -> bool:
    """Whether autograd, in either direction, or a `torch.func` transform follows one of the tensors."""
    return (
        transforms_active()
        or (_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        or (forward_ad._current_level >= 0 and any(map(_has_tangent, tensors)))
    )


def _is_plain(tensor: Array) -> bool:
    """Whether the tensor is just memory, and no mode of PyTorch's wants to see what is done to it."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or is_exotic(tensor):
        return False
    if torch._C._is_tracing() or torch._C._dispatch_tls_is_dispatch_key_included(
        torch.DispatchKey.PreDispatch
    ):
        return False
    if transforms_active() or tensor.is_meta:
        return False
    try:
        return bool(tensor.data_ptr()) or not tensor.numel()
    except RuntimeError:  # a wrapper, which has no storage
        return False


def _remember(tensor: Array) -> Kind:
    if len(_seen) >= MAX_SHAPES:
        _seen.clear()
    shape = tensor.shape
    layout = f"{shape} {tensor.stride()} {tensor.dtype} {tensor.device} {tensor.is_conj()} {tensor.is_neg()}"
    aligned, unaligned = (None, None) if autocast_type(tensor) else (f"{layout} aligned", layout)
    kind = (checker(tensor), tensor.requires_grad, aligned, unaligned)
    _seen[shape] = (kind, *_seen.get(shape, ()))[:MAX_KINDS_PER_SHAPE]
    return kind


def checker(*tensors: Array) -> Callable[..., bool]:
    """A function that says whether other tensors differ from these in nothing but their addresses."""
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def allocator_here(view: View, device: Device) -> Callable[[], Array]:
    """For the CPU, or for the current GPU."""
    empty = _guards._empty_strided_cuda if device.kind == "cuda" else _guards._empty_strided_cpu
    return partial(empty, view.shape, view.strides, native(view.dtype))


def may_not_be_current(device: Device) -> bool:
    return device.kind == "cuda" and torch.cuda.device_count() > 1


def current_stream(device: Device) -> Callable[[], int | None]:
    return (
        partial(torch._C._cuda_getCurrentRawStream, device.index) if device.kind == "cuda" else lambda: None
    )


def is_exotic(tensor: Array) -> bool:
    """Whether the tensor is not a strided array of numbers."""
    return tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized


def _has_tangent(tensor: Array) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def autocast_type(tensor: Array) -> torch.dtype | None:
    """The dtype in which autocast would multiply the tensor now, if it has a say."""
    if not torch._C._is_any_autocast_enabled() or tensor.dtype not in _AUTOCAST_TYPES:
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


@contextlib.contextmanager
def _at_full_precision(tensor: Array) -> Iterator[None]:
    """Suspend `accelerate()`, and whichever of PyTorch's settings would lower this tensor's precision."""
    settings = torch.backends.cuda.matmul if tensor.is_cuda else torch.backends.mkldnn.matmul
    name, full = {
        torch.float16: ("allow_fp16_reduced_precision_reduction", False),
        torch.bfloat16: ("allow_bf16_reduced_precision_reduction", False),
    }.get(tensor.dtype if tensor.is_cuda else None, ("fp32_precision", "ieee"))
    before = getattr(settings, name)
    with contextlib.ExitStack() as restore:
        if before not in (full, "none"):
            setattr(settings, name, full)
            restore.callback(setattr, settings, name, before)
        restore.callback(setattr, this_thread, "wants_pytorch", this_thread.wants_pytorch)
        this_thread.wants_pytorch = True
        yield


class PyTorch(Library):
    name = "PyTorch"
    out_of_memory = RuntimeError  # only the CUDA allocator raises its subclass OutOfMemoryError
    default_float = dtypes.float32

    signature = staticmethod(signature)  # type: ignore[assignment]
    address = staticmethod(torch.Tensor.data_ptr)

    def owns(self, array: object) -> bool:
        return isinstance(array, torch.Tensor)

    def front_end(self, arrays: Sequence[Array]) -> Callable[..., Array] | None:
        tensors = [*filter(self.owns, arrays)]
        if not all(map(signature, tensors)):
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
        shape, strides, dtype = view.shape, view.strides, native(view.dtype)

        def dispatched(like: Array) -> Array:
            return like.new_empty_strided(shape, strides, dtype=dtype)

        if device.kind not in ("cpu", "cuda"):
            return dispatched
        allocate, index = allocator_here(view, device), device.index
        if not may_not_be_current(device):
            return lambda like: allocate()
        return lambda like: allocate() if torch._C._cuda_getDevice() == index else dispatched(like)

    def stream(self, device: Device) -> Callable[[Array], int | None]:
        current = current_stream(device)
        return lambda array: current()

    def cast(self, array: Array, dtype: DType) -> Array:
        if array.dtype is native(dtype):
            return array
        if array.is_complex() and dtype.kind not in "cb":
            array = array.real  # which `to` would take with a warning
        return array.to(native(dtype))

    def check_writable(self, out: Array) -> None:
        if any(n > 1 and stride == 0 for n, stride in zip(out.shape, out.stride(), strict=True)):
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

    def matmul(self, a: Array, b: Array) -> Array:
        with _at_full_precision(a):
            return torch.matmul(a, b)


LIBRARY = PyTorch()
