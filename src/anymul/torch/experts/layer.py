"""A mixture-of-experts layer for `transformers`, on `grouped_matmul`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from anymul import api
from anymul.api.acceleration import is_batch_invariant
from anymul.arrays.torch import LIBRARY, signature
from anymul.arrays.torch_private import in_dual_level, transforms_active
from anymul.core.options import Options
from anymul.dispatch import grouped
from anymul.torch.experts import decoding, passes
from anymul.torch.grouped import is_column_major, weights_gradient


def register_experts() -> None:
    """Let a `transformers` model be given `experts_implementation="anymul"`."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS.register("anymul", experts_forward)


def experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Return each token's weighted sum of its experts' outputs. It copies no weights, and never waits."""
    names = "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"
    up, down = ([getattr(experts, name + x) for x in ("", "_bias")[: 1 + experts.has_bias]] for name in names)
    gate = experts._apply_gate if experts.has_gate else experts.act_fn  # the hook that each model defines
    has_norm, is_invariant = getattr(experts, "has_post_expert_norm", False), is_batch_invariant("torch")
    is_compiling = torch.compiler.is_compiling()
    is_swiglu = not is_compiling and _is_swiglu(experts)
    if not (has_norm or is_invariant or is_compiling) and (
        first := decoding.up(experts.is_transposed, is_swiglu, hidden_states, top_k_index, *up)
    ):
        rows = first[0] if is_swiglu else gate(first[0])
        result = decoding.down(experts.is_transposed, rows, top_k_weights, first[1], *down)
        if result is not None:
            return result

    routes, options = _Routes.of(top_k_index, len(up[0])), Options(batch_invariant=is_invariant)
    up_weights, down_weights = (x[0] if experts.is_transposed else x[0].mT for x in (up, down))
    has_own_rules = not (is_compiling or transforms_active() or in_dual_level())
    if has_own_rules and _is_gathered(hidden_states, up_weights):
        rows = _Gathered.apply(hidden_states, up_weights, routes, options)
    else:
        rows = api.grouped_matmul(
            hidden_states[routes.sources], up_weights, routes.offsets, **options.keywords()
        )
    shares = top_k_weights.reshape(-1, 1)[routes.order]
    is_linear = not (experts.has_bias or has_norm)  # then the shares may scale the narrower rows
    if is_linear and is_swiglu and has_own_rules and passes.take(rows):
        rows = passes.Swiglu.apply(rows, shares.float())
    elif is_linear:
        rows = (gate(rows) * shares).to(rows.dtype)
    else:
        rows = gate(rows + routes.picked(up[1]).to(rows.dtype) if experts.has_bias else rows)
    rows = api.grouped_matmul(rows, down_weights, routes.offsets, **options.keywords())
    if experts.has_bias:
        rows = rows + routes.picked(down[1]).to(rows.dtype)
    if has_norm:
        rows = experts._apply_post_expert_norm(rows, routes.chosen.clamp(max=len(routes.offsets) - 1))
    if not is_linear:
        rows = (rows * (shares * (routes.chosen < len(routes.offsets))[:, None])).to(rows.dtype)
    result = _Summed.apply(rows, routes) if has_own_rules else rows[routes.places].sum(1)
    return result.to(hidden_states.dtype)


def _is_swiglu(experts: Any) -> bool:
    """Whether the gate is `transformers`' default, with SiLU. Under another private name, this says no."""
    is_default = getattr(getattr(experts, "_apply_gate", None), "__name__", "") == "_default_apply_gate"
    return experts.has_gate and is_default and type(experts.act_fn).__name__ in ("SiLU", "SiLUActivation")


class _Routes(NamedTuple):
    """The tokens' choices, sorted by expert into the rows of a grouped product.

    An index past the last expert stands for one on another rank. Such rows come after the last offset.
    """

    chosen: Tensor  # each row's expert
    order: Tensor  # each row's number among the choices
    sources: Tensor  # each row's token
    places: Tensor  # (tokens, top_k): each choice's row
    offsets: Tensor

    @staticmethod
    def of(choices: Tensor, experts: int) -> _Routes:
        # A radix sort takes a pass for each byte.
        chosen, order = torch.sort(choices.reshape(-1).int(), stable=True)
        numbers = torch.arange(max(len(order), experts), device=order.device)
        places = torch.empty_like(order).scatter(0, order, numbers[: len(order)]).view(choices.shape)
        offsets = torch.searchsorted(chosen, numbers[:experts].int(), right=True)
        return _Routes(chosen, order, order // choices.shape[1], places, offsets)

    def picked(self, biases: Tensor) -> Tensor:
        return biases[self.chosen.clamp(max=len(biases) - 1)]


def _is_gathered(tokens: Tensor, weights: Tensor) -> bool:
    """Whether a kernel can read the rows where they lie."""
    is_plain = (
        all(signature(x) and not x.is_neg() for x in (tokens, weights)) and tokens.dtype is weights.dtype
    )
    return bool(is_plain and tokens.numel()) and grouped.reads_through_index(LIBRARY.device(tokens))


class _Gathered(torch.autograd.Function):
    """The grouped product of each row's token. It keeps the tokens for the gradient, and not their copies."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weights: Tensor, routes: _Routes, options: Options) -> Tensor:
        ctx.save_for_backward(tokens, weights)
        ctx.routes, ctx.options = routes, options
        return grouped.multiply_indexed(tokens, weights, routes.sources, routes.offsets, options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (tokens, weights), routes, by_tokens, by_weights = ctx.saved_tensors, ctx.routes, None, None
        if ctx.needs_input_grad[0]:
            by_rows = grouped.multiply("m", grad, weights.mH, routes.offsets, None, None, ctx.options)
            by_tokens = _Summed.apply(by_rows, routes)
        if ctx.needs_input_grad[1]:
            rows = tokens.index_select(0, routes.sources)
            by_weights = weights_gradient(rows, grad, routes.offsets, is_column_major(weights), ctx.options)
        return by_tokens, by_weights, None, None


class _Summed(torch.autograd.Function):
    """The sum of each token's rows, in one pass. Its derivative is a gather, where PyTorch's would sort."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, routes: _Routes) -> Tensor:
        ctx.sources = routes.sources
        if passes.take(rows):
            return passes.combine(rows, routes.places)
        return torch.nn.functional.embedding_bag(routes.places, rows, mode="sum")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad.index_select(0, ctx.sources), None
