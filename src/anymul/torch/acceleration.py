"""`accelerate()`: puts anymul in the place of PyTorch's own matrix kernels.

`@`, `matmul`, `einsum` and `linear` all end in the few operators below, and so do their backward passes.
Replacing those operators' kernels leaves autograd, autocast and the rest to PyTorch, and costs other
operators nothing, where a `TorchFunctionMode` would put Python in the way of every one.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anymul.api.affine import scaling
from anymul.arrays.torch import signature, this_thread
from anymul.core.epilogue.tracing import Epilogue
from anymul.core.problem import ALIGNMENT
from anymul.dispatch import plan_cache
from anymul.torch import routing
from anymul.torch.routing import LEFT
from anymul.torch.shortcuts import NONE, Route

# Each operator, and the dimensions of its two operands. Those that add a third tensor take it first.
PRODUCTS = {"mm": (2, 2), "bmm": (3, 3), "mv": (2, 1), "dot": (1, 1)}
SUMS = {"addmm": (2, 2), "baddbmm": (3, 3), "addmv": (2, 1)}

_routes = plan_cache.table()  # by the kind of call
# By the address of `b` plus the size of `a`, so that a weight has one for the prompt and one for each token.
_shortcuts = {name: plan_cache.table() for name in PRODUCTS | SUMS}


def _kernel(operator: str, key: str) -> Callable[..., Tensor]:
    """The replacement for one operator's kernel. PyTorch names only arguments that are not the default."""
    name = operator.removesuffix(".out")
    ranks, float32_precision = (PRODUCTS | SUMS)[name], routing.FLOAT32_PRECISIONS[key]
    pytorch = torch.library.get_kernel(f"aten::{operator}", key).call_boxed
    keys, shortcut_at = torch.DispatchKeySet(getattr(torch.DispatchKey, key)), _shortcuts[name].get

    def routed(tensors: tuple[Tensor, ...], epilogue: Epilogue | None, named: dict[str, Any]) -> Tensor:
        """It decides once for each kind of call."""
        a, b, out, precision = *tensors[-2:], named.get("out"), float32_precision()
        layouts = [signature(x, False) for x in (tensors if out is None else (*tensors, out))]
        kind = (name, precision, bool(named), epilogue and epilogue.key, *layouts)
        if not (route := _routes.get(kind)):
            plan = routing.route(ranks, a, b, out, epilogue, precision) if all(layouts) else LEFT
            plan_cache.keep(_routes, kind, route := Route(plan, a, b, all(layouts) and not named))
        if shortcut := route.shortcut(tensors):
            plan_cache.keep(_shortcuts[name], b.data_ptr() + a.numel(), shortcut)
        if route.plan is LEFT:
            return pytorch(keys, *tensors, **named)
        return route.plan.run(a, b, out, epilogue)

    def product(a: Tensor, b: Tensor, **named: Any) -> Tensor:
        if this_thread.wants_pytorch:
            return pytorch(keys, a, b, **named)
        left, right = a.data_ptr(), b.data_ptr()
        is_alike, launch, stream, allocate = shortcut_at(right + a.numel(), NONE)
        if named or left % ALIGNMENT or not is_alike(a, b):
            return routed((a, b), None, named)
        if launch is None:
            return pytorch(keys, a, b)
        launch(stream(), left, right, (out := allocate()).data_ptr(), None)
        return out

    def product_and_sum(c: Tensor, a: Tensor, b: Tensor, **named: Any) -> Tensor:
        left, right, addend = a.data_ptr(), b.data_ptr(), c.data_ptr()
        is_alike, launch, stream, allocate = shortcut_at(right + a.numel(), NONE)
        if named or (left | addend) % ALIGNMENT or not is_alike(c, a, b):
            return scaled_sum(c, a, b, named)
        if launch is None:
            return pytorch(keys, c, a, b)
        launch(stream(), left, right, (out := allocate()).data_ptr(), None, addend)
        return out

    def scaled_sum(c: Tensor, a: Tensor, b: Tensor, named: dict[str, Any]) -> Tensor:
        factors = routing.factors(c, a, b, named.get("alpha", 1), named.get("beta", 1)) if named else (1, 1)
        return routed((c, a, b), scaling(c, *factors), named) if factors else pytorch(keys, c, a, b, **named)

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
    keys = ["CPU", "CUDA"] if torch.backends.cuda.is_built() else ["CPU"]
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
