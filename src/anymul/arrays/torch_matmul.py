"""PyTorch's own product at full precision, whatever its settings are.

The settings belong to the whole process, so they are only read. Where they would lower a product's precision,
it is computed in a wider type, which they do not touch.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from anymul.arrays import torch_private

# TF32 holds every float16 exactly, and both TF32 and oneDNN's bfloat16 mode hold every bfloat16.
_WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}
_CUBLAS = torch.backends.cuda.matmul


class _Thread(threading.local):
    wants_pytorch = False  # the `library` kernel is running, so `accelerate()` must stand aside


this_thread = _Thread()


def float32_precision(kind: str) -> str:
    """Return PyTorch's setting for float32 products on "cpu" or "cuda": "ieee", "tf32" or "bf16".

    It reflects the legacy flags and the settings that it inherits from.
    """
    setting = torch_private.FLOAT32_SETTINGS[kind]()
    return "ieee" if setting == "none" else setting


def lowers_precision(dtype: torch.dtype, kind: str) -> bool:
    """Whether the settings let `torch.matmul` lose precision in this dtype, on this kind of device."""
    return _lowers_arithmetic(dtype, kind) or _lowers_split_k(dtype, kind)


def _lowers_arithmetic(dtype: torch.dtype, kind: str) -> bool:
    if kind == "cpu":
        if dtype is torch.float16:
            return torch_private.cpu_sums_in_float16()
        return dtype is torch.float32 and float32_precision(kind) != "ieee"
    if kind != "cuda":
        return False
    if dtype in (torch.float32, torch.complex64):
        return float32_precision("cuda") != "ieee" or os.environ.get("NVIDIA_TF32_OVERRIDE") == "1"
    return dtype is torch.float16 and _CUBLAS.allow_fp16_accumulation


def _lowers_split_k(dtype: torch.dtype, kind: str) -> bool:
    """Whether cuBLAS may round split-K partial sums to 16 bits, as PyTorch lets it by default."""
    if kind != "cuda" or torch.version.hip:
        return False
    if dtype is torch.float16:
        return _CUBLAS.allow_fp16_reduced_precision_reduction
    return dtype is torch.bfloat16 and _CUBLAS.allow_bf16_reduced_precision_reduction


def at_full_precision(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b` for plain tensors of one dtype."""
    kind = a.device.type
    if _lowers_split_k(a.dtype, kind) and not _lowers_arithmetic(a.dtype, kind):
        return _unaccelerated(_with_float32_result, a, b)
    return of_any_tensors(a, b)


def of_any_tensors(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b` through `torch.matmul`, which sparse tensors and subclasses give their own meaning."""
    return _unaccelerated(_widened if _lowers_arithmetic(a.dtype, a.device.type) else torch.matmul, a, b)


def _unaccelerated(multiply: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    before, this_thread.wants_pytorch = this_thread.wants_pytorch, True
    try:
        return multiply(a, b)
    finally:
        this_thread.wants_pytorch = before


def _widened(a: Tensor, b: Tensor) -> Tensor:
    wider = _WIDER[a.dtype]
    if a.dtype is torch.float16 and a.is_cpu and float32_precision("cpu") == "bf16":
        wider = torch.float64
    return torch.matmul(a.to(wider), b.to(wider)).to(a.dtype)


def _with_float32_result(a: Tensor, b: Tensor) -> Tensor:
    """Multiply 16-bit operands on the tensor cores into float32, in which cuBLAS then keeps partial sums."""
    too_old = a.dtype is torch.bfloat16 and torch.cuda.get_device_capability(a.device) < (8, 0)
    if too_old or not (a.numel() and b.numel()):
        return _widened(a, b)
    left, right = (a if a.ndim > 1 else a[None]), (b if b.ndim > 1 else b[:, None])
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    if right.ndim == 2:
        sums = torch.mm(left.flatten(0, -2), right, out_dtype=torch.float32)
    else:
        left, right = (x.expand(*batch, -1, -1).flatten(0, -3) for x in (left, right))
        sums = torch.bmm(left, right, out_dtype=torch.float32)
    return sums.to(a.dtype).reshape((*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ())))
