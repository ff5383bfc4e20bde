"""anymul inside PyTorch. Importing this registers the operators in `torch.ops.anymul`."""

from anymul.backends.base import needing_extra

with needing_extra("torch", "anymul.torch"):
    from anymul.torch import operators
    from anymul.torch.acceleration import accelerate
    from anymul.torch.quantized_layers import QuantizedLinear, quantize

__all__ = ["QuantizedLinear", "accelerate", "operators", "quantize"]
