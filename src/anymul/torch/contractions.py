"""A pairwise contraction for autograd's reverse mode. Its derivatives are contractions, so none is copied."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from anymul.arrays.torch import is_exotic, native, parse, signature
from anymul.core.contractions.equations import Equation
from anymul.dispatch.contractions import EinsumRequest, Run, contract


def differentiable(request: EinsumRequest, otherwise: Run) -> Run:
    """Return the run of a pairwise step. `otherwise` takes tensors that PyTorch must see for more reasons."""
    dtype = native(parse(request.dtype))

    def run(a: Tensor, b: Tensor, out: Tensor | None, epilogue: None) -> Tensor:
        is_plain = all(x.dtype is dtype and signature(x) and not is_exotic(x) for x in (a, b))
        return Pair.apply(a, b, request) if is_plain and out is None else otherwise(a, b, out, None)

    return run


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, request: EinsumRequest) -> Tensor:
        needs_a, needs_b, _ = ctx.needs_input_grad
        ctx.save_for_backward(b if needs_a else None, a if needs_b else None)
        # A forced kernel may refuse the derivatives' shapes.
        ctx.request, ctx.shapes = request._replace(order="K", kernel=None), (a.shape, b.shape)
        return contract(request, (a, b), None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        terms, output = ctx.request.subscripts

        def gradient(side: int, other: Tensor | None) -> Tensor | None:
            if other is None:
                return None
            # A label that only this operand has is of length 1, and the reshape restores it.
            kept = tuple(label for label in terms[side] if label in output + terms[1 - side])
            request = ctx.request._replace(subscripts=Equation((output, terms[1 - side]), kept))
            return contract(request, (grad, other.conj()), None).reshape(ctx.shapes[side])

        return (*map(gradient, (0, 1), ctx.saved_tensors), None)
