"""The mixture-of-experts layer of a `transformers` model, on grouped products."""

from anymul.torch.experts.layer import experts_forward, register_experts

__all__ = ["experts_forward", "register_experts"]
