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
from anymul.arrays import torch_private
from anymul.arrays.torch import memory_signature
from anymul.arrays.torch_matmul import this_thread
from anymul.core.epilogue.tracing import Epilogue
from anymul.dispatch import plan_cache
from anymul.dispatch.plan import Plan
from anymul.torch import routing
from anymul.torch.routing import LEFT

# Each operator, and the dimensions of its two operands. Those that add a third tensor take it first.
PRODUCTS = {"mm": (2, 2), "bmm": (3, 3), "mv": (2, 1), "dot": (1, 1)}
SUMS = {"addmm": (2, 2), "baddbmm": (3, 3), "addmv": (2, 1)}

_plans = plan_cache.table()


def _kernel(operator: str, key: str) -> Callable[..., Tensor]:
    """Return the replacement for one operator's kernel under a dispatch key.

    It runs below autograd, autocast and every mode, so only the tensors' memory matters. PyTorch passes by
    name only those arguments that differ from their defaults.
    """
    name = operator.removesuffix(".out")
    ranks = (PRODUCTS | SUMS)[name]
    pytorch = torch.library.get_kernel(f"aten::{operator}", key).call_boxed
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, key))
    float32_setting = torch_private.FLOAT32_SETTINGS[key.lower()]

    def planned(
        a: Tensor, b: Tensor, out: Tensor | None, epilogue: Epilogue | None, signatures: tuple[Any, ...]
    ) -> Plan:
        if out is not None:
            signatures += (memory_signature(out),)
        if not all(signatures) or this_thread.wants_pytorch:
            return LEFT
        call = (name, float32_setting(), epilogue and epilogue.key, signatures)
        if (plan := _plans.get(call)) is None:
            plan_cache.keep(_plans, call, plan := routing.route(ranks, a, b, out, epilogue))
        return plan

    def product(a: Tensor, b: Tensor, **named: Any) -> Tensor:
        out = named.get("out")
        plan = planned(a, b, out, None, (memory_signature(a), memory_signature(b)))
        return pytorch(keys, a, b, **named) if plan is LEFT else plan.run(a, b, out, None)

    def product_and_sum(c: Tensor, a: Tensor, b: Tensor, **named: Any) -> Tensor:
        out, signatures = named.get("out"), (memory_signature(a), memory_signature(b), memory_signature(c))
        factors = routing.factors(c, a, b, named.get("alpha", 1), named.get("beta", 1)) if named else (1, 1)
        if factors:
            epilogue = scaling(c, *factors)
            if (plan := planned(a, b, out, epilogue, signatures)) is not LEFT:
                return plan.run(a, b, out, epilogue)
        elif out is not None:
            memory_signature(out)  # which raises for a shrunken storage
        return pytorch(keys, c, a, b, **named)

    kernel = product if name in PRODUCTS else product_and_sum
    torch_private.hide_from_dynamo(kernel)
    return kernel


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
                torch_private.unregister(self._library)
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
