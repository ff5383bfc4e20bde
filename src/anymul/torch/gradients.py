"""`alpha * a @ b + beta * c` for autograd and `torch.func`: its derivatives are products of the same kind."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from anymul import api
from anymul.api.affine import affine
from anymul.arrays.torch import LIBRARY, native
from anymul.arrays.torch_private import plain_apply, transforms_active
from anymul.core.dtypes import DType
from anymul.core.epilogue.text import builtin
from anymul.core.epilogue.tracing import Epilogue

_Layout = tuple[tuple[int, ...], tuple[int, ...]]  # a shape and its strides


def product(
    a: Tensor,
    b: Tensor,
    dtype: DType,
    options: dict[str, Any],
    c: Tensor | None = None,
    alpha: Any = None,
    beta: Any = None,
) -> Tensor:
    """Return the differentiable product in `dtype`. `c`, `alpha` and `beta` cannot go with vectors."""
    if not dtype.is_exact:
        a, b = LIBRARY.cast(a, dtype), LIBRARY.cast(b, dtype)
    if a.ndim == 1 and b.ndim:
        return product(a.unsqueeze(0), b, dtype, options).squeeze(-min(b.ndim, 2))
    if b.ndim == 1 and a.ndim:
        return product(a, b.unsqueeze(1), dtype, options).squeeze(-1)
    arguments = (a, b, c, builtin(alpha), builtin(beta), {**options, "dtype": native(dtype)})
    return (TransformedProduct if transforms_active() else Product).apply(*arguments)


def plain_product(
    options: dict[str, Any],
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: Any = None,
    beta: Any = None,
) -> Tensor:
    """Return `product` for plain matrices that already have the `dtype` in `options`."""
    return _apply_plainly(a, b, c, builtin(alpha), builtin(beta), options)


def _unforced(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options without `kernel=`, since a forced kernel may refuse the derivatives' shapes."""
    return {**options, "kernel": None}


def _scaled(tensor: Tensor, factor: complex | None) -> Tensor:
    return tensor if factor is None else tensor * factor


def _product_like(target: _Layout, left: Tensor, right: Tensor, options: dict[str, Any]) -> Tensor:
    """Return `left @ right` summed down to a target's shape, and column-major if the target is."""
    shape, strides = target
    if strides[-2] == 1 != strides[-1]:
        return _product_in((*shape[:-2], shape[-1], shape[-2]), right.mT, left.mT, options).mT
    return _product_in(shape, left, right, options)


def _product_in(shape: tuple[int, ...], left: Tensor, right: Tensor, options: dict[str, Any]) -> Tensor:
    rank = max(left.ndim, right.ndim)
    if rank == len(shape) and 1 not in shape[:-2]:
        return api.matmul(left, right, **options)
    left, right = (x.reshape((1,) * (rank - x.ndim) + x.shape) if x.ndim < rank else x for x in (left, right))
    padded = (1,) * (rank - len(shape)) + tuple(shape)
    # Batch axes that the target was broadcast along join the contraction, so that no stack is ever made.
    for axis in reversed(range(rank - 2)):
        if padded[axis] == 1:
            left = _joined(left.movedim(axis, -2), -2)
            right = _joined(right.movedim(axis, -3), -3)
    result = api.matmul(left, right, **options)
    return result if result.ndim == len(shape) else result.reshape(shape)


def _joined(tensor: Tensor, axis: int) -> Tensor:
    """Merge the negative `axis` with the next one."""
    before, (outer, inner, *after) = tensor.shape[:axis], tensor.shape[axis:]
    return tensor.reshape(*before, outer * inner, *after)


def stacked(tensor: Tensor, axis: int | None, rank: int) -> Tensor:
    """Return a tensor with `vmap`'s axis, if it has one, ahead of `rank` others."""
    if axis is None:
        return tensor
    return tensor.movedim(axis, 0)[(slice(None), *[None] * (rank + 1 - tensor.ndim))]


class TransformedProduct(torch.autograd.Function):
    """`alpha * a @ b + beta * c` as an autograd function that `torch.func` can transform.

    `a` and `b` are stacks of matrices. `options` holds `dtype`, so that autocast leaves them alone.
    """

    @staticmethod
    def forward(
        a: Tensor, b: Tensor, c: Tensor | None, alpha: Any, beta: Any, options: dict[str, Any]
    ) -> Tensor:
        plain = c is None and alpha is None
        return api.matmul(a, b, epilogue=None if plain else Epilogue(affine, (c, alpha, beta)), **options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        a, b, c, ctx.alpha, ctx.beta, ctx.options = inputs
        needs_a, needs_b, needs_c = ctx.needs_input_grad[:3]
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None)
        ctx.save_for_forward(a, b)
        ctx.set_materialize_grads(False)
        ctx.a, ctx.b, ctx.shape = (a.shape, a.stride()), (b.shape, b.stride()), output.shape
        ctx.c = needs_c and (c.shape, c.is_complex())

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        needs_a, needs_b, needs_c = ctx.needs_input_grad[:3] if grad is not None else (False,) * 3
        alpha, beta = ctx.alpha and ctx.alpha.conjugate(), ctx.beta and ctx.beta.conjugate()
        grad_a = grad_b = grad_c = None
        if needs_a:
            grad_a = _scaled(_product_like(ctx.a, grad, b.mH, _unforced(ctx.options)), alpha)
        if needs_b:
            grad_b = _scaled(_product_like(ctx.b, a.mH, grad, _unforced(ctx.options)), alpha)
        if needs_c and grad is not None:
            shape, is_complex = ctx.c
            grad_c = _scaled(grad.sum_to_size(shape), beta)
            grad_c = grad_c if is_complex else grad_c.real
        return grad_a, grad_b, grad_c, None, None, None

    @staticmethod
    def jvp(ctx: Any, da: Tensor | None, db: Tensor | None, dc: Tensor | None, *constants: None) -> Tensor:
        a, b = ctx.saved_tensors
        pairs = [
            (left, right) for left, right in ((da, b), (a, db)) if left is not None and right is not None
        ]
        terms = [_scaled(api.matmul(*pair, **_unforced(ctx.options)), ctx.alpha) for pair in pairs]
        if dc is not None:
            terms.append(_scaled(dc.to(a.dtype), ctx.beta).expand(ctx.shape))
        return sum(terms[1:], terms[0])

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, int]:
        rank = max(x.ndim - (axis is not None) for x, axis in zip(inputs[:2], axes, strict=False))
        a, b, c = (stacked(x, axis, rank) for x, axis in zip(inputs[:3], axes, strict=False))
        if axes[0] is None and axes[1] is None:
            a = a.expand(info.batch_size, *[1] * (rank - a.ndim), *a.shape)
        return TransformedProduct.apply(a, b, c, *inputs[3:]), 0


class Product(TransformedProduct):
    """The same function for calls outside `torch.func`. With `ctx` in `forward`, `apply` is 20 us quicker."""

    setup_context = staticmethod(torch.autograd.Function.setup_context)

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = TransformedProduct.forward(*inputs)
        TransformedProduct.setup_context(ctx, inputs, output)
        return output


_apply_plainly = plain_apply(Product)
