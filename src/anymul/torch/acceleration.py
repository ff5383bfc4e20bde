"""`accelerate()`: puts anymul in the place of PyTorch's own matrix kernels.

`@`, `matmul`, `einsum` and `linear` all end in the few operators below, and so do their backward passes.
Replacing those operators' kernels leaves autograd, autocast and the rest to PyTorch, and costs other
operators nothing, where a `TorchFunctionMode` would put Python in the way of every one.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from anymul.affine import scaling
from anymul.arrays.torch import signature, this_thread
from anymul.epilogues.tracing import Epilogue
from anymul.planning import keep, recall
from anymul.plans import Plan
from anymul.torch import routing
from anymul.torch.routing import LEFT

# Each operator, and the dimensions of its two operands. Those that add a third tensor take it first.
PRODUCTS = {"mm": (2, 2), "bmm": (3, 3), "mv": (2, 1), "dot": (1, 1)}
SUMS = {"addmm": (2, 2), "baddbmm": (3, 3), "addmv": (2, 1)}
# Each dispatch key, and the name under which PyTorch keeps the float32 precision for it.
BACKENDS = {"CPU": "mkldnn", "CUDA": "cuda"}

_float32_precision = torch._C._get_fp32_precision_getter


def _kernel(operator: str, key: str) -> Callable[..., Tensor]:
    """The replacement for one operator's kernel. It decides once for each kind of call."""
    name, backend = operator.removesuffix(".out"), BACKENDS[key]
    ranks = (PRODUCTS | SUMS)[name]
    pytorch = torch.library.get_kernel(f"aten::{operator}", key).call_boxed
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, key))

    def route(a: Tensor, b: Tensor, out: Tensor | None, epilogue: Epilogue | None, addend: Hashable) -> Plan:
        precision = _float32_precision(backend, "matmul")
        result = out is None or signature(out, False)
        kind = (name, precision, signature(a, False), signature(b, False), result, addend)
        if plan := recall(kind):
            return plan
        return keep(kind, LEFT if None in kind else routing.route(ranks, a, b, out, epilogue, precision))

    def product(a: Tensor, b: Tensor, **named: Any) -> Tensor:
        out = named.get("out")
        if not this_thread.wants_pytorch and (plan := route(a, b, out, None, True)) is not LEFT:
            return plan.run(a, b, out, None)
        return pytorch(keys, a, b, **named)

    def product_and_sum(c: Tensor, a: Tensor, b: Tensor, **named: Any) -> Tensor:
        # PyTorch passes only the arguments that differ from their defaults.
        out, alpha, beta = named.get("out"), named.get("alpha", 1), named.get("beta", 1)
        epilogue = scaling(c, alpha, beta)
        addend: Hashable = signature(c, False)
        if named and addend:
            addend = (addend, epilogue and epilogue.key) if routing.can_scale(c, a, b, alpha, beta) else None
        if not this_thread.wants_pytorch and (plan := route(a, b, out, epilogue, addend)) is not LEFT:
            return plan.run(a, b, out, epilogue)
        return pytorch(keys, c, a, b, **named)

    kernel = product if name in PRODUCTS else product_and_sum
    _hide_from_dynamo(kernel)
    return kernel


def _hide_from_dynamo(function: Callable[..., Tensor]) -> None:
    """Like `torch.compiler.disable`, but with no wrapper to call and no compiler to import."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


class Acceleration:
    """One call of `accelerate()`. The kernels stay replaced until every such call is undone."""

    _lock = threading.Lock()
    _active: set[Acceleration] = set()  # noqa: RUF012
    _library: Any = None

    def __enter__(self) -> Acceleration:
        with self._lock:
            if not self._active:
                Acceleration._library = _replace_kernels()
            self._active.add(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def undo(self) -> None:
        """Give PyTorch its own kernels back."""
        with self._lock:
            if self._active == {self}:
                self._library._destroy()
            self._active.discard(self)


def _replace_kernels() -> torch.library.Library:
    keys = BACKENDS if torch.backends.cuda.is_built() else ["CPU"]
    operators = [name + overload for name in PRODUCTS | SUMS for overload in ("", ".out")]
    kernels = [(operator, _kernel(operator, key), key) for operator in operators for key in keys]
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for operator, kernel, key in kernels:
            library.impl(operator, kernel, key, allow_override=True)
    return library


def accelerate() -> Acceleration:
    """Run PyTorch's matrix products through anymul from now on, in every thread.

    Use the result as a context manager, or call its `undo()`, to give PyTorch its own kernels back.
    """
    return Acceleration().__enter__()
