"""anymul inside PyTorch. Importing this registers the operators in `torch.ops.anymul`."""

from anymul.backends.base import needing_extra

with needing_extra("torch", "anymul.torch"):
    from anymul.torch import grouped, operators
    from anymul.torch.acceleration import accelerate
    from anymul.torch.experts import register_experts
    from anymul.torch.quantized_layers import QuantizedLinear, quantize

__all__ = ["QuantizedLinear", "accelerate", "grouped", "operators", "quantize", "register_experts"]
