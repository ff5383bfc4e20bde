"""A mixture-of-experts layer for `transformers`, on `grouped_matmul`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from anymul import api


def register_experts() -> None:
    """Let a `transformers` model be given `experts_implementation="anymul"`."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS.register("anymul", experts_forward)


def experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Return each token's weighted sum of its experts' outputs. It copies no weights, and never waits."""
    tokens, top_k = top_k_index.shape
    chosen, order = torch.sort(top_k_index.reshape(-1), stable=True)
    # An index past the last expert stands for one on another rank. Such rows come after the last offset.
    count = experts.num_experts
    offsets = torch.searchsorted(chosen, torch.arange(count, device=chosen.device), right=True)

    def project(rows: Tensor, name: str) -> Tensor:
        weight = getattr(experts, name)
        rows = api.grouped_matmul(rows, weight if experts.is_transposed else weight.mT, offsets)
        if not experts.has_bias:
            return rows
        bias = getattr(experts, f"{name}_bias")[chosen.clamp(max=count - 1)]
        return rows + bias.to(rows.dtype) * (chosen < count)[:, None]

    rows = hidden_states[order // top_k]
    if experts.has_gate:
        rows = experts._apply_gate(project(rows, "gate_up_proj"))  # the hook that each model defines for this
    else:
        rows = experts.act_fn(project(rows, "up_proj"))
    rows = project(rows, "down_proj")
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, chosen.clamp(max=count - 1)) * (chosen < count)[:, None]
    by_token = torch.empty_like(rows).index_copy_(0, order, rows).view(tokens, top_k, rows.shape[-1])
    return (by_token * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
