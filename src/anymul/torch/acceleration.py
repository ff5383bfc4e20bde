"""`accelerate()`: puts anymul in the place of PyTorch's own matrix kernels.

`@`, `matmul`, `einsum` and `linear` all end in the few operators below, and so do their backward passes.
Replacing those operators' kernels leaves autograd, autocast and the rest to PyTorch, and costs other
operators nothing, where a `TorchFunctionMode` would put Python in the way of every one.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from anymul.affine import scaling
from anymul.arrays.torch import checker, signature, this_thread
from anymul.epilogues.tracing import Epilogue
from anymul.planning import keep, recall
from anymul.plans import Plan
from anymul.problem import ALIGNMENT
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
        if named:  # PyTorch passes only the arguments that differ from their defaults
            return scaled_sum(c, a, b, named)
        layer = (operator, a.shape, b.shape)
        if (known := recall(layer)) and (result := known.run(a, b, c, None)) is not None:
            return result
        epilogue = scaling(c, 1, 1)
        plan = route(a, b, None, epilogue, signature(c, False))
        if plan is LEFT:
            return pytorch(keys, c, a, b)
        if not (a.data_ptr() | b.data_ptr() | c.data_ptr()) % ALIGNMENT:
            keep(layer, _shortcut(plan, a, b, c, backend))
        return plan.run(a, b, None, epilogue)

    def scaled_sum(c: Tensor, a: Tensor, b: Tensor, named: dict[str, Any]) -> Tensor:
        if factors := routing.factors(c, a, b, named.get("alpha", 1), named.get("beta", 1)):
            out, epilogue, addend = named.get("out"), scaling(c, *factors), signature(c, False)
            plan = route(a, b, out, epilogue, addend and (addend, epilogue and epilogue.key))
            if plan is not LEFT:
                return plan.run(a, b, out, epilogue)
        return pytorch(keys, c, a, b, **named)

    kernel = product if name in PRODUCTS else product_and_sum
    _hide_from_dynamo(kernel)
    return kernel


class _Bias:
    """As much of `scaling(c, 1, 1)` as a plan's run reads. Making one runs no Python."""

    __slots__ = ("arrays",)


def _shortcut(plan: Plan, a: Tensor, b: Tensor, c: Tensor, backend: str) -> Plan:
    """A plan whose run takes the bias in place of `out`, and returns None unless the call is like this one.

    Decoding a token is bound by the host, and most of its products are layers with a bias. So those are
    recognised by one check of all three tensors, and not by a signature of each.
    """
    is_alike, run, precision = checker(a, b, c), plan.run, _float32_precision(backend, "matmul")

    def run_if_alike(a: Tensor, b: Tensor, c: Tensor, _: object) -> Tensor | None:
        if not is_alike(a, b, c) or (a.data_ptr() | b.data_ptr() | c.data_ptr()) % ALIGNMENT:
            return None
        if _float32_precision(backend, "matmul") != precision:
            return None
        bias: Any = _Bias()
        bias.arrays = (c,)
        return run(a, b, None, bias)

    return replace(plan, run=run_if_alike)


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
