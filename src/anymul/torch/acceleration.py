"""`accelerate()`: puts anymul in the place of PyTorch's own matrix kernels.

`@`, `matmul`, `einsum` and `linear` all end in the few operators below, and so do their backward passes.
Replacing those operators' kernels leaves autograd, autocast and the rest to PyTorch, and costs other
operators nothing, where a `TorchFunctionMode` would put Python in the way of every one.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anymul.api.acceleration import Acceleration, Undo
from anymul.api.affine import scaling
from anymul.api.profile import ANYMUL, Profile
from anymul.arrays import torch_private
from anymul.arrays.torch import memory_signature
from anymul.arrays.torch_matmul import this_thread
from anymul.backends.base import Unavailable
from anymul.core.epilogue.tracing import Epilogue
from anymul.dispatch.execution import Run
from anymul.dispatch.plan_cache import Key, PlanCache
from anymul.dispatch.vendors import LEFT
from anymul.torch import routing

# Each operator, and the dimensions of its two operands. Those that add a third tensor take it first.
PRODUCTS = {"mm": (2, 2), "bmm": (3, 3), "mv": (2, 1), "dot": (1, 1)}
SUMS = {"addmm": (2, 2), "baddbmm": (3, 3), "addmv": (2, 1)}

_cache = PlanCache()


class _Bias:
    """The epilogue that adds one tensor, as a run sees it. Making an `Epilogue` takes a microsecond more."""

    __slots__ = ("arrays",)
    key = scaling(torch.empty(0), 1, 1).key  # type: ignore[union-attr]

    def __init__(self, bias: Tensor) -> None:
        self.arrays = (bias,)

    def scalars(self, program: object) -> tuple[()]:
        return ()


def _kernel(operator: str, key: str, profile: Profile | None) -> Callable[..., Tensor]:
    """Return the replacement for one operator's kernel under a dispatch key.

    It runs below autograd, autocast and every mode, so only the tensors' memory matters. PyTorch passes by
    name only those arguments that differ from their defaults.
    """
    name = operator.removesuffix(".out")
    ranks, known_run = (PRODUCTS | SUMS)[name], _cache.runs.get
    pytorch = torch.library.get_kernel(f"aten::{operator}", key).call_boxed
    if profile:
        pytorch = profile.crediting("PyTorch", pytorch)
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, key))
    is_small = routing.is_small(key, ranks)
    setting = torch_private.FLOAT32_SETTINGS[key.lower()]

    def planned(call: Key, a: Tensor, b: Tensor, out: Tensor | None, epilogue: Epilogue | None) -> Run:
        if None in call:
            return LEFT
        try:
            run = _cache.for_new_shape(call) or _cache.add_kind(
                call, routing.planner(ranks, a, b, out, epilogue)
            )
        except (ValueError, Unavailable):  # shapes that do not fit, or a compiler that cannot run here
            run = None
        return run or _cache.runs.keep(call, LEFT)

    def general(c: Tensor | None, a: Tensor, b: Tensor, named: dict[str, Any]) -> Tensor:
        tensors, out, epilogue = (a, b) if c is None else (c, a, b), named.get("out"), None
        left, right, addend, result = (x is None or memory_signature(x) for x in (a, b, c, out))
        factors = c is None or routing.factors(c, a, b, named.get("alpha", 1), named.get("beta", 1))
        if not factors or this_thread.wants_pytorch or is_small(a, b):
            return pytorch(keys, *tensors, **named)
        if isinstance(factors, tuple):
            epilogue = scaling(c, *factors)
        call: Key = (name, setting(), epilogue and epilogue.key), left, right
        call += (addend,) * len(epilogue.arrays if epilogue else ()) + (result,) * (out is not None)
        run = known_run(call) or planned(call, a, b, out, epilogue)
        return pytorch(keys, *tensors, **named) if run is LEFT else run(a, b, out, epilogue)

    # The usual calls, which programs that the host bounds make thousands of times a second.

    def product(a: Tensor, b: Tensor, **named: Any) -> Tensor:
        if not named and is_small(a, b):
            return pytorch(keys, a, b)
        if named or this_thread.wants_pytorch:
            return general(None, a, b, named)
        call = (name, setting(), None), memory_signature(a), memory_signature(b)
        run = known_run(call) or planned(call, a, b, None, None)
        return pytorch(keys, a, b) if run is LEFT else run(a, b, None, None)

    def product_and_sum(c: Tensor, a: Tensor, b: Tensor, **named: Any) -> Tensor:
        if named:
            return general(c, a, b, named)
        if is_small(a, b) and c.data_ptr():
            return pytorch(keys, c, a, b)
        call = (name, setting(), _Bias.key), memory_signature(a), memory_signature(b), memory_signature(c)
        run = known_run(call) or planned(call, a, b, None, scaling(c, 1, 1))
        return pytorch(keys, c, a, b) if run is LEFT else run(a, b, None, _Bias(c))  # type: ignore[arg-type]

    kernel = product if name in PRODUCTS else product_and_sum
    torch_private.hide_from_dynamo(kernel)
    return kernel


def _timed(kernel: Callable[..., Tensor], operator: str, key: str, profile: Profile) -> Callable[..., Tensor]:
    def timed(*tensors: Tensor, **named: Any) -> Tensor:
        def wait() -> None:
            if key == "CUDA" and not torch.cuda.is_current_stream_capturing():
                torch.cuda.current_stream(tensors[-1].device).synchronize()

        return profile.time(f"torch.{operator}", tensors, ANYMUL, lambda: kernel(*tensors, **named), wait)

    torch_private.hide_from_dynamo(timed)
    return timed


def install(profile: Profile | None) -> Undo:
    """Replace PyTorch's kernels, and return the function that restores them."""
    keys = ["CPU", "CUDA"] if torch.backends.cuda.is_built() else ["CPU"]
    operators = [name + overload for name in PRODUCTS | SUMS for overload in ("", ".out")]
    kernels = [(operator, _kernel(operator, key, profile), key) for operator in operators for key in keys]
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for operator, kernel, key in kernels:
            chosen = _timed(kernel, operator, key, profile) if profile else kernel
            library.impl(operator, chosen, key, allow_override=True)
    return lambda: torch_private.unregister(library)


def accelerate() -> Acceleration:
    """Run PyTorch's matrix products through anymul from now on, in every thread.

    Use the result as a context manager, or call its `undo()`, to give PyTorch its own kernels back.
    """
    return Acceleration(["torch"]).__enter__()
