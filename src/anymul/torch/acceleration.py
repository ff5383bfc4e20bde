"""`accelerate()`: puts anymul in the place of PyTorch's own matrix kernels.

`@`, `matmul`, `einsum` and `linear` all end in a few operators, and so do their backward passes.
Replacing those operators' kernels leaves autograd, autocast and the rest to PyTorch, and costs other
operators nothing, where a `TorchFunctionMode` would put Python in the way of every one.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from anymul.api.acceleration import Acceleration, Undo
from anymul.api.affine import scaling
from anymul.api.distances import cdist
from anymul.api.profile import ANYMUL, Profile
from anymul.arrays import torch_private
from anymul.arrays.torch import memory_signature, signature
from anymul.arrays.torch_matmul import this_thread
from anymul.backends.base import Unavailable, Unsupported
from anymul.core.epilogue.tracing import Epilogue
from anymul.core.options import Options
from anymul.dispatch import grouped
from anymul.dispatch.execution import Run
from anymul.dispatch.plan_cache import Key, PlanCache
from anymul.dispatch.vendors import LEFT
from anymul.torch import dispatcher, routing, small_products
from anymul.torch.routing import KEYS, OPERATORS, Operator

_DISTANCES = ("_cdist_forward", "_euclidean_dist")
_METRICS = {1: "cityblock", 2: "euclidean", math.inf: "chebyshev"}  # by `torch.cdist`'s p
GROUPED = "_grouped_mm"

_caches = PlanCache(), PlanCache()  # the second is for batch-invariant products


class _Bias:
    """The epilogue that adds one tensor, as a run sees it. Making an `Epilogue` takes a microsecond more."""

    __slots__ = ("arrays",)
    key = scaling(torch.empty(0), 1, 1).key  # type: ignore[union-attr]

    def __init__(self, bias: Tensor) -> None:
        self.arrays = (bias,)

    def scalars(self, program: object) -> tuple[()]:
        return ()


def _pytorchs_own(original: Any, key: str, profile: Profile | None) -> tuple[Callable[..., Tensor], Any]:
    """Return the function that calls PyTorch's kernel, and the dispatch keys that it takes first."""
    call = profile.crediting("PyTorch", original.call_boxed) if profile else original.call_boxed
    return call, torch.DispatchKeySet(getattr(torch.DispatchKey, key))


def _kernel(
    operator: Operator, key: str, original: Any, profile: Profile | None, batch_invariant: bool
) -> Callable[..., Tensor]:
    """Return the replacement for one operator's kernel under a dispatch key.

    It runs below autograd, autocast and every mode, so only the tensors' memory matters. PyTorch passes by
    name only those arguments that differ from their defaults.
    """
    cache = _caches[batch_invariant]
    name, ranks, known_run = operator.name.removesuffix(".out"), operator.ranks, cache.runs.get
    pytorch, keys = _pytorchs_own(original, key, profile)
    setting = torch_private.FLOAT32_SETTINGS[key.lower()]

    def planned(call: Key, a: Tensor, b: Tensor, out: Tensor | None, epilogue: Epilogue | None) -> Run:
        if None in call or (not batch_invariant and small_products.is_small(key, ranks, a, b)):
            return LEFT
        try:
            run = cache.for_new_shape(call) or cache.add_kind(
                call, routing.planner(ranks, a, b, out, epilogue, batch_invariant)
            )
        except (ValueError, Unavailable) as error:  # shapes that do not fit, or a compiler that cannot run
            if batch_invariant and isinstance(error, Unsupported | Unavailable):
                raise
            run = None
        return run or cache.runs.keep(call, LEFT)

    def general(c: Tensor | None, a: Tensor, b: Tensor, named: dict[str, Any]) -> Tensor:
        tensors, out, epilogue = (a, b) if c is None else (c, a, b), named.get("out"), None
        if batch_invariant and out is not None and out.shape != routing.result_shape(a, b):
            # PyTorch checks the call and resizes `out`, and its result is then replaced.
            pytorch(keys, *tensors, **named)
        left, right, addend, result = (x is None or memory_signature(x) for x in (a, b, c, out))
        factors = c is None or routing.factors(c, a, b, named.get("alpha", 1), named.get("beta", 1))
        if not factors or this_thread.wants_pytorch:
            return pytorch(keys, *tensors, **named)
        if isinstance(factors, tuple):
            epilogue = scaling(c, *factors)
        call: Key = (name, setting(), epilogue and epilogue.key), left, right
        call += (addend,) * len(epilogue.arrays if epilogue else ()) + (result,) * (out is not None)
        run = known_run(call) or planned(call, a, b, out, epilogue)
        return pytorch(keys, *tensors, **named) if run is LEFT else run(a, b, out, epilogue)

    # The usual calls, which programs that the host bounds make thousands of times a second.

    def product(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
        call: Key = (name, setting(), None), memory_signature(a), memory_signature(b)
        if out is not None:
            if batch_invariant:
                return general(None, a, b, {"out": out})
            call += (memory_signature(out),)
        run = LEFT if this_thread.wants_pytorch else known_run(call) or planned(call, a, b, out, None)
        if run is not LEFT:
            return run(a, b, out, None)
        return pytorch(keys, a, b) if out is None else pytorch(keys, a, b, out=out)

    def product_and_sum(c: Tensor, a: Tensor, b: Tensor, out: Tensor | None = None, **named: Any) -> Tensor:
        if named or (batch_invariant and out is not None):
            return general(c, a, b, named if out is None else named | {"out": out})
        call: Key = (
            (name, setting(), _Bias.key),
            memory_signature(a),
            memory_signature(b),
            memory_signature(c),
        )
        if out is not None:
            call += (memory_signature(out),)
        run = known_run(call) or planned(call, a, b, out, scaling(c, 1, 1))
        if run is not LEFT:
            return run(a, b, out, _Bias(c))  # type: ignore[arg-type]
        return pytorch(keys, c, a, b) if out is None else pytorch(keys, c, a, b, out=out)

    kernel = product_and_sum if "c" in operator.arguments else product
    torch_private.hide_from_dynamo(kernel)
    return kernel


def _distance_kernel(operator: str, key: str, profile: Profile | None) -> Callable[..., Tensor]:
    """Return the replacement for one of the two operators in which `torch.cdist` ends."""
    pytorch, keys = _pytorchs_own(_present_kernel(operator, key), key, profile)

    def kernel(x: Tensor, y: Tensor, *rest: Any) -> Tensor:
        metric = _METRICS.get(rest[0] if rest else 2)
        is_usual = x.dtype is y.dtype and x.dtype in (torch.float32, torch.float64) and x.device == y.device
        if metric and is_usual and x.numel() and y.numel() and not this_thread.wants_pytorch:
            with torch.no_grad(), contextlib.suppress(ValueError, Unavailable):  # as in `_kernel`
                if signature(x) and signature(y):
                    return cdist(x, y, metric)
        return pytorch(keys, x, y, *rest)

    torch_private.hide_from_dynamo(kernel)
    return kernel


def _grouped_kernel(key: str, profile: Profile | None, batch_invariant: bool) -> Callable[..., Tensor]:
    """Return the replacement for `grouped_mm`'s kernel under a dispatch key."""
    pytorch, keys = _pytorchs_own(_present_kernel(GROUPED, key), key, profile)
    options = Options(batch_invariant=batch_invariant)

    def kernel(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
        if ragged := routing.ragged_axis(a, b, *rest):
            try:
                with torch.no_grad(), torch_private.without_autocast():
                    return grouped.multiply(
                        ragged, a, b, rest[0], None, None, options if ragged == "m" else Options()
                    )
            except (ValueError, Unavailable) as error:
                if batch_invariant and isinstance(error, Unsupported | Unavailable):
                    raise
        return pytorch(keys, a, b, *rest)

    torch_private.hide_from_dynamo(kernel)
    return kernel


def _timed(kernel: Callable[..., Tensor], operator: str, key: str, profile: Profile) -> Callable[..., Tensor]:
    def timed(*tensors: Tensor, **named: Any) -> Tensor:
        shaped = [each for each in tensors if isinstance(each, Tensor)]

        def wait() -> None:
            if key == "CUDA" and not torch.cuda.is_current_stream_capturing():
                torch.cuda.current_stream(shaped[-1].device).synchronize()

        return profile.time(f"torch.{operator}", shaped, ANYMUL, lambda: kernel(*tensors, **named), wait)

    torch_private.hide_from_dynamo(timed)
    return timed


def _present_kernel(name: str, key: str) -> Any:
    return torch.library.get_kernel(f"aten::{name}", key)


def _add_gates(originals: dict[tuple[Operator, str], Any], undoing: ExitStack) -> None:
    """Put a gate before each Python kernel, unless they cannot be had here."""
    if not dispatcher.is_pinned():
        return
    from anymul.torch import gates  # which loads LLVM

    with suppress(Unavailable):
        for key in KEYS:
            library = undoing.enter_context(closing(dispatcher.Library(key)))
            for operator in OPERATORS:
                entry = gates.entry(
                    operator, key, originals[operator, key], _present_kernel(operator.name, key)
                )
                library.impl(operator.name, entry)


@contextmanager
def _overriding_quietly() -> Iterator[None]:
    """Swallow PyTorch's warning about a replaced kernel. It comes once, unless it is set to warn always."""
    warns_always = torch.is_warn_always_enabled()
    torch.set_warn_always(False)  # a gate's warning would go straight to stderr
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            yield
    finally:
        torch.set_warn_always(warns_always)


def install(profile: Profile | None, batch_invariant: bool = False) -> Undo:
    """Replace PyTorch's kernels, and return the function that restores them."""
    originals = {
        (operator, key): _present_kernel(operator.name, key) for operator in OPERATORS for key in KEYS
    }
    with ExitStack() as undoing, _overriding_quietly():
        library = torch.library.Library("aten", "IMPL")
        undoing.callback(torch_private.unregister, library)
        for (operator, key), original in originals.items():
            kernel = _kernel(operator, key, original, profile, batch_invariant)
            chosen = _timed(kernel, operator.name, key, profile) if profile else kernel
            library.impl(operator.name, chosen, key, allow_override=True)
        for name, key in itertools.product((*_DISTANCES, GROUPED), KEYS):
            is_grouped = name == GROUPED
            kernel = (
                _grouped_kernel(key, profile, batch_invariant)
                if is_grouped
                else _distance_kernel(name, key, profile)
            )
            library.impl(
                name, _timed(kernel, name, key, profile) if profile else kernel, key, allow_override=True
            )
        if not (profile or batch_invariant):  # each of which needs every product
            _add_gates(originals, undoing)
        # At exit PyTorch removes the Python kernels, and the gates must go with them.
        return weakref.finalize(library, undoing.pop_all().close)


def accelerate(*, batch_invariant: bool = False) -> Acceleration:
    """Run PyTorch's matrix products through anymul from now on, in every thread.

    Use the result as a context manager, or call its `undo()`, to give PyTorch its own kernels back.
    """
    return Acceleration(["torch"], batch_invariant=bool(batch_invariant)).__enter__()
