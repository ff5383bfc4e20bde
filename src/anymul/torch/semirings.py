"""The derivatives of semirings, distances and `nearest`, for autograd and `torch.func`.

Most are sums over the (m, k, n) terms, which are made again a few rows at a time. Tied terms share a
derivative evenly, as under `torch.amin`, and a Euclidean distance of 0 has none, as under `torch.cdist`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from anymul import api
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


def _shares(is_chosen: Tensor, like: Tensor) -> Tensor:
    return is_chosen.to(like.dtype) / is_chosen.sum(-2, keepdim=True).clamp(min=1)


def _slopes(semiring: Semiring, a: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """Return each element's derivatives by a and by b. All are (..., m, k, n), or broadcast to it."""
    if semiring is semirings.LOG:
        is_empty = c == -math.inf
        weights = torch.where(is_empty, 0, torch.softmax(torch.where(is_empty, 0, a + b), -2))
        return weights, weights
    if semiring is semirings.COSINE:
        p, q = (torch.linalg.vector_norm(each, dim=-2, keepdim=True) for each in (a, b))
        return ((1 - c) * (a / p) - b / q) / p, ((1 - c) * (b / q) - a / p) / q
    if not semiring.is_metric:
        terms = a + b if semiring.multiply == "add" else torch.minimum(a, b)
        best = terms.amin(-2, keepdim=True) if semiring.add == "minimum" else terms.amax(-2, keepdim=True)
        weights = _shares(terms == best, terms)
        if semiring.multiply == "add":
            return weights, weights
        left = weights * ((a < b).to(a.dtype) + (a <= b)) / 2
        return left, weights - left
    difference = a - b
    if semiring is semirings.EUCLIDEAN:
        slope = torch.where(c == 0, 0, difference / torch.where(c == 0, 1, c))
    elif semiring is semirings.SQEUCLIDEAN:
        slope = 2 * difference
    elif semiring is semirings.CHEBYSHEV:
        slope = difference.sign() * _shares(difference.abs() == c, difference)
    else:
        slope = difference.sign() * (semiring is semirings.CITYBLOCK)  # a count of mismatches is flat
    return slope, -slope


def _by_rows(semiring: Semiring, a: Tensor, b: Tensor, c: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield some rows at a time, and their `_slopes`."""
    working = torch.promote_types(c.dtype, torch.float32)
    a, b, c = (each.to(working) for each in (a, b, c))
    row_terms = math.prod(c.shape[:-2]) * a.shape[-1] * c.shape[-1]
    step = max(1, (_TERMS if a.is_cpu else _TERMS_ON_GPU) // max(1, row_terms))
    for top in range(0, max(1, c.shape[-2]), step):
        rows = slice(top, top + step)
        yield rows, *_slopes(semiring, a[..., rows, :, None], b[..., None, :, :], c[..., rows, None, :])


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
