"""The passes between an experts layer's products on CUDA, each of which would be several of PyTorch's."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from anymul.arrays.torch import LIBRARY, signature
from anymul.backends.base import Launch
from anymul.core import forking
from anymul.core.problem import ALIGNMENT
from anymul.dispatch import grouped

TYPES = torch.bfloat16, torch.float16, torch.float32  # the passes compute in float32


def take(rows: Tensor) -> bool:
    """Whether the passes can take these rows, which a product has just made."""
    is_plain = signature(rows) and rows.dtype in TYPES and rows.is_contiguous() and rows.numel()
    is_aligned = is_plain and rows.data_ptr() % ALIGNMENT == 0
    return bool(is_aligned) and grouped.reads_through_index(LIBRARY.device(rows))


@lru_cache(1024)
def _built(name: str, *arguments: Any) -> Launch:
    from anymul.backends.cuda.kernels.routing import host

    with forking.postponed():
        return getattr(host, name)(*arguments)


def _launch(name: str, sizes: tuple[Any, ...], rows: Tensor, *others: Tensor) -> None:
    device = LIBRARY.device(rows)
    b, c, *extras = map(Tensor.data_ptr, others)
    launch = _built(name, device, LIBRARY.view(rows).dtype, *sizes)
    launch(LIBRARY.stream(device)(rows), rows.data_ptr(), b, c, None, *extras)


def combine(rows: Tensor, places: Tensor) -> Tensor:
    """Return `rows[places].sum(1)`."""
    result = rows.new_empty(len(places), rows.shape[1])
    _launch("combine", (LIBRARY.view(places), rows.shape[1], None), rows, rows, result, places)
    return result


class Swiglu(torch.autograd.Function):
    """`silu(gate) * up * shares`, of the rows' two halves and a column of float32."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, shares: Tensor) -> Tensor:
        ctx.save_for_backward(rows, shares)
        result = rows.new_empty(len(rows), rows.shape[1] // 2)
        _launch("swiglu", (*result.shape, True), rows, shares, result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        rows, shares = ctx.saved_tensors
        if torch.is_grad_enabled() or not take(grad):  # as when this will be differentiated again
            return torch.func.vjp(_by_pytorch, rows, shares)[1](grad)
        by_rows, by_shares = torch.empty_like(rows), torch.empty_like(shares)
        _launch("swiglu_gradient", tuple(grad.shape), rows, shares, by_rows, grad, by_shares)
        return by_rows, by_shares


def _by_pytorch(rows: Tensor, shares: Tensor) -> Tensor:
    gate, up = rows.chunk(2, -1)
    return (torch.nn.functional.silu(gate) * up * shares).to(rows.dtype)
