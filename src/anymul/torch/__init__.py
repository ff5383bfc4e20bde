"""anymul inside PyTorch. Importing this registers the operators in `torch.ops.anymul`."""

from anymul.torch import operators
from anymul.torch.acceleration import accelerate

__all__ = ["accelerate", "operators"]
