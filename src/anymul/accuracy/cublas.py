"""The native product on CUDA, whose score sets the bound there. It needs PyTorch."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from anymul.core import dtypes


def product(a: np.ndarray, b: np.ndarray, device: str) -> np.ndarray:
    """`a @ b` by cuBLAS, with TF32 off and an accumulator of float32 or wider."""
    dtype = dtypes.promote(dtypes.parse(a.dtype), dtypes.parse(b.dtype))
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    left, right = (
        torch.tensor(x.astype(dtype.accumulator.numpy), device=device)
        .to(getattr(torch, dtype.name))
        .expand(*batch, -1, -1)
        .reshape(-1, *x.shape[-2:])
        for x in (a, b)
    )
    has_fp8 = torch.cuda.get_device_capability(device) >= (8, 9)
    if a.dtype == b.dtype and a.itemsize == 1 and len(left) == 1 and has_fp8:
        result = on_fp8_units(left[0], right[0], getattr(torch, a.dtype.name))
    elif dtype in dtypes.HALVES:
        result = torch.bmm(left, right, out_dtype=torch.float32)
    else:
        result = torch.bmm(left, right)
    return result.cpu().numpy().reshape(*batch, a.shape[-2], b.shape[-1])


def on_fp8_units(a: Any, b: Any, fp8: Any) -> Any:
    """Return `a @ b` by cuBLAS's fp8 kernel, in float32.

    It wants multiples of 16, and e4m3 on one side. What e4m3 cannot hold is multiplied apart.
    """
    m, n = len(a), b.shape[1]
    a, b = (torch.nn.functional.pad(x, (0, -x.shape[1] % 16, 0, -len(x) % 16)) for x in (a, b))
    largest = torch.finfo(torch.float8_e4m3fn).max
    narrow = b.T.contiguous().clamp(-largest, largest).to(torch.float8_e4m3fn).T
    one = torch.ones((), device=a.device)
    result = torch._scaled_mm(a.contiguous().to(fp8), narrow, one, one, out_dtype=torch.float32)
    return (result + a.float() @ (b.float() - narrow.float()))[:m, :n]
