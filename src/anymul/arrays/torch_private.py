"""Every use of PyTorch's private API, each for want of a public one that is as general or nearly as cheap.

`tests/frameworks/test_private_apis.py` pins what is assumed of each.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

# The subclasses that stand in for plain tensors while a compiler traces.
TRACING_TYPES = (FakeTensor, FunctionalTensor)

# The calling thread's state.
dispatch_mode_count = torch._C._len_torch_dispatch_stack
in_pre_dispatch_mode = partial(
    torch._C._dispatch_tls_is_dispatch_key_included, torch.DispatchKey.PreDispatch
)  # as `torch.export` traces
transforms_active = torch._C._are_functorch_transforms_active
is_jit_tracing = torch._C._is_tracing
any_autocast_enabled = torch._C._is_any_autocast_enabled

# By the kind of device, a function that reads `torch.backends.{mkldnn,cuda}.matmul.fp32_precision`.
FLOAT32_SETTINGS = {
    kind: partial(torch._C._get_fp32_precision_getter, backend, "matmul")
    for kind, backend in (("cpu", "mkldnn"), ("cuda", "cuda"))
}

# Context managers.
without_autocast = torch._C._DisableAutocast
below_autograd = torch._C._AutoDispatchBelowAutograd


def in_dual_level() -> bool:
    """Whether forward-mode differentiation is on, so that a tensor may have a tangent."""
    return forward_ad._current_level >= 0


def empty_strided(kind: str) -> Callable[..., torch.Tensor]:
    """Return the function of (shape, strides, dtype) that allocates on the CPU or on the current GPU."""
    guards = torch._C._dynamo.guards
    return guards._empty_strided_cuda if kind == "cuda" else guards._empty_strided_cpu


def raw_stream(index: int) -> Callable[[], int]:
    """Return a function that gives the handle of a GPU's current stream, without making a `Stream`."""
    return partial(torch._C._cuda_getCurrentRawStream, index)


def onednn_supports(dtype: torch.dtype) -> bool:
    """Whether oneDNN has kernels for float16 or bfloat16 on this CPU."""
    if not torch.backends.mkldnn.is_available():
        return False
    ops = torch.ops.mkldnn
    return ops._is_mkldnn_fp16_supported() if dtype is torch.float16 else ops._is_mkldnn_bf16_supported()


def cpu_sums_in_float16() -> bool:
    """Whether the CPU's float16 products may accumulate in float16."""
    return torch._C._get_cpu_allow_fp16_reduced_precision_reduction()


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Stop Dynamo from tracing the function and its callees.

    `torch.compiler.disable` does the same, but imports the whole compiler and adds a wrapper to each call.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., torch.Tensor]:
    """Return `function.apply` without its search of the arguments for `torch.func`'s wrappers."""
    return super(torch.autograd.Function, function).apply


def unregister(library: torch.library.Library) -> None:
    """Remove the library's kernels now, and not when it is collected."""
    library._destroy()
