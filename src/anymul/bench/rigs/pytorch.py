"""PyTorch's products as peers, on the CPU and on CUDA."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import numpy as np

from anymul.backends.base import require
from anymul.bench.cases import ALPHA, BETA, Case
from anymul.core import dtypes
from anymul.core.dtypes import DType
from anymul.timing import Call


def torch_dtype(dtype: DType) -> Any:
    import torch

    return getattr(torch, dtype.name)


def bits(dtype: DType) -> DType:
    """A type of the same size that NumPy and PyTorch can both exchange and index."""
    return dtype if dtype.is_complex else dtypes.named(f"int{8 * dtype.itemsize}")


def from_numpy(array: np.ndarray) -> Any:
    import torch

    dtype = dtypes.parse(array.dtype)
    return torch.from_numpy(array.view(bits(dtype).numpy)).view(torch_dtype(dtype))


def is_tensor(array: object) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


class Readable:
    """A tensor of which only the indexed elements are copied."""

    def __init__(self, tensor: Any) -> None:
        self.tensor, self.shape = tensor, tuple(tensor.shape)

    def swapaxes(self, first: int, second: int) -> Readable:
        return Readable(self.tensor.swapaxes(first, second))

    def __getitem__(self, index: tuple[np.ndarray, ...]) -> np.ndarray:
        import torch

        dtype = dtypes.parse(self.tensor.dtype)
        elements = self.tensor.view(torch_dtype(bits(dtype)))[tuple(map(torch.tensor, index))]
        return elements.cpu().numpy().view(dtype.numpy)


def matmul(case: Case, a: Any, b: Any, *addend: Any) -> Call:
    import torch

    require(not case.modulus, "PyTorch has no modular product")
    torch.set_float32_matmul_precision("high" if case.precision == "tf32" else "highest")
    if case.call == "gemm":
        return partial(torch.baddbmm if case.stack else torch.addmm, *addend, a, b, alpha=ALPHA, beta=BETA)
    if case.call == "linear":
        linear = partial(torch.nn.functional.linear, a, b.T, *addend)
        return lambda: linear().relu_()
    if case.into:
        return partial(torch.bmm if case.stack else torch.mm, a, b, out_dtype=torch_dtype(case.into))
    return partial(torch.matmul, a, b)


def widened(case: Case, a: Any, b: Any) -> Call:
    require(case.dtype in dtypes.FP8 and not case.into, "it multiplies fp8 by way of bfloat16")
    return lambda: a.bfloat16() @ b.bfloat16()


def int_mm(case: Case, a: Any, b: Any) -> Call:
    import torch

    require((case.dtype, case.into) == (dtypes.int8, dtypes.int32), "it multiplies int8 into int32")
    return partial(torch._int_mm, a, b)


def scaled_mm(case: Case, a: Any, b: Any) -> Call:
    import torch

    require(case.dtype in dtypes.FP8, "it multiplies fp8")
    one = torch.ones((), device=a.device)
    return partial(torch._scaled_mm, a, b, one, one, out_dtype=torch_dtype(case.problem.dtype))
