"""The derivatives of semirings, distances and `nearest`, for autograd and `torch.func`.

Most are sums over the (m, k, n) terms, which are made again a few rows at a time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from anymul import api
from anymul.api.slopes import slopes
from anymul.arrays.torch import LIBRARY, is_exotic, is_followed, native
from anymul.arrays.torch_private import TRACING_TYPES, without_autocast
from anymul.core import semirings
from anymul.core.dtypes import DType
from anymul.core.semirings import Semiring
from anymul.dispatch.semirings import neighbours
from anymul.torch import gradients, operators

_TERMS = 2**22  # that are made at a time
_TERMS_ON_GPU = 2**26


def product(a: Tensor, b: Tensor, dtype: DType, options: dict[str, Any]) -> Tensor:
    """Return the differentiable product under `options["semiring"]`, in `dtype`."""
    if not semirings.of_product(options["semiring"], dtype):
        return gradients.product(a, b, dtype, {**options, "semiring": None})
    if a.ndim == 1 and b.ndim:
        return product(a.unsqueeze(0), b, dtype, options).squeeze(-min(b.ndim, 2))
    if b.ndim == 1 and a.ndim:
        return product(a, b.unsqueeze(1), dtype, options).squeeze(-1)
    return _Product.apply(a, b, {**options, "dtype": native(dtype)})


def nearest(x: Any, y: Any, k: int, metric: Semiring, dtype: Any, device: Any) -> tuple[Tensor, Tensor]:
    """Search outside autograd, and give the distances the derivatives of the pairs that were found."""
    x, y = (each if isinstance(each, Tensor) else LIBRARY.adopt(each) for each in (x, y))
    for each in (x, y):
        if is_exotic(each) or type(each) not in (Tensor, torch.nn.Parameter, *TRACING_TYPES):
            raise TypeError(
                f"nearest: needs dense tensors that are not subclasses, not this {type(each).__name__}"
            )
    result = neighbours.distance_type(LIBRARY, x, y, metric, dtype)
    distances, indices = operators.nearest(x.detach(), y.detach(), k, metric.name, native(result), device)
    if result.is_exact or not is_followed([x, y]):
        return distances, indices
    pairs = api.cdist(x[:, None], y[indices], metric.name, dtype=native(result))[:, 0]
    return torch.where(pairs.isfinite(), distances + (pairs - pairs.detach()), distances), indices


def _by_rows(semiring: Semiring, a: Tensor, b: Tensor, c: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield some rows at a time, and their `slopes`."""
    working = torch.promote_types(c.dtype, torch.float32)
    a, b, c = (each.to(working) for each in (a, b, c))
    row_terms = math.prod(c.shape[:-2]) * a.shape[-1] * c.shape[-1]
    step = max(1, (_TERMS if a.is_cpu else _TERMS_ON_GPU) // max(1, row_terms))
    for top in range(0, max(1, c.shape[-2]), step):
        rows = slice(top, top + step)
        yield rows, *slopes(torch, semiring, a[..., rows, :, None], b[..., None, :, :], c[..., rows, None, :])


def _by_products(semiring: Semiring, a: Tensor, b: Tensor, c: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of float32 distances from two products, in float64 since their terms cancel."""
    a, b, c, grad = (each.double() for each in (a, b, c, grad))
    if semiring is semirings.COSINE:
        p, q = (
            torch.linalg.vector_norm(a, dim=-1, keepdim=True),
            torch.linalg.vector_norm(b, dim=-2, keepdim=True),
        )
        weights, along = grad / (p * q), grad * (1 - c)
        own = along.sum(-1, keepdim=True) / (p * p), along.sum(-2, keepdim=True) / (q * q)
    else:
        is_root = semiring is semirings.EUCLIDEAN
        weights = torch.where(c == 0, 0, grad / torch.where(c == 0, 1, c)) if is_root else 2 * grad
        own = weights.sum(-1, keepdim=True), weights.sum(-2, keepdim=True)
    return a * own[0] - api.matmul(weights, b.mT), b * own[1] - api.matmul(a.mT, weights)


def _by_logarithms(a: Tensor, b: Tensor, c: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of the log semiring from its own products, one for each sign of `grad`.

    Such a sum of `grad * exp(a + b - c)` cannot overflow. It has no derivative where `grad` is 0.
    """
    # A row that had only zeros would leave the fast product.
    parts = torch.stack([grad, -grad]).clamp(min=torch.finfo(grad.dtype).tiny)
    logarithms = torch.where(c == -math.inf, c, parts.log() - c)
    by_a = torch.exp(a + api.matmul(logarithms, b.mT, semiring="log"))
    by_b = torch.exp(b + api.matmul(a.mT, logarithms, semiring="log"))
    return by_a[0] - by_a[1], by_b[0] - by_b[1]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(a: Tensor, b: Tensor, options: dict[str, Any]) -> Tensor:
        return api.matmul(a, b, **options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        a, b, options = inputs
        ctx.semiring = semirings.named(options["semiring"])
        ctx.save_for_backward(a, b, output)
        ctx.save_for_forward(a, b, output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (a, b, c), semiring = ctx.saved_tensors, ctx.semiring
        with without_autocast():
            if c.dtype is torch.float32 and semiring in (
                semirings.EUCLIDEAN,
                semirings.SQEUCLIDEAN,
                semirings.COSINE,
            ):
                grad_a, grad_b = _by_products(semiring, a, b, c, grad)
            elif (
                semiring is semirings.LOG
                and c.dtype.itemsize >= 4
                and c.numel()
                and not torch.is_grad_enabled()
            ):
                grad_a, grad_b = _by_logarithms(a, b, c, grad)
            else:
                parts, grad_b = [], grad.new_zeros(())
                for rows, by_a, by_b in _by_rows(semiring, a, b, c):
                    parts.append((by_a * grad[..., rows, None, :]).sum(-1))
                    grad_b = grad_b + (by_b * grad[..., rows, None, :]).sum(-3)
                grad_a = torch.cat(parts, -2)
        pairs = zip((grad_a, grad_b), (a, b), ctx.needs_input_grad, strict=False)
        return *(
            total.sum_to_size(x.shape).to(x.dtype) if is_needed else None for total, x, is_needed in pairs
        ), None

    @staticmethod
    def jvp(ctx: Any, da: Tensor | None, db: Tensor | None, _: None) -> Tensor:
        a, b, c = ctx.saved_tensors
        da, db = (torch.zeros_like(x) if dx is None else dx for x, dx in ((a, da), (b, db)))
        parts = [
            (by_a * da[..., rows, :, None] + by_b * db[..., None, :, :]).sum(-2)
            for rows, by_a, by_b in _by_rows(ctx.semiring, a, b, c)
        ]
        return torch.cat(parts, -2).to(c.dtype)

    @staticmethod
    def vmap(
        info: Any, axes: tuple[Any, ...], a: Tensor, b: Tensor, options: dict[str, Any]
    ) -> tuple[Tensor, int]:
        rank = max(x.ndim - (axis is not None) for x, axis in zip((a, b), axes, strict=False))
        return _Product.apply(
            gradients.stacked(a, axes[0], rank), gradients.stacked(b, axes[1], rank), options
        ), 0
