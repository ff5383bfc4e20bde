"""Which of NumPy's and CuPy's calls `accelerate()` takes, as far as the two libraries agree.

Only arguments that are well understood are taken. For any others a handler returns `NotImplemented`, and the
library gives its own result or error.
"""

from __future__ import annotations

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from types import FrameType
from typing import Any

import numpy as np

from anymul.api.profile import ANYMUL, Profile
from anymul.arrays.base import Array, Library
from anymul.backends.base import Device, Scope, Unavailable
from anymul.core import forking
from anymul.core.contractions import equations
from anymul.core.contractions.equations import Axes, Equation
from anymul.core.options import Options
from anymul.core.problem import View
from anymul.dispatch import contractions, selection
from anymul.dispatch.calls import Call, Numbers
from anymul.dispatch.contractions import EinsumRequest
from anymul.dispatch.execution import Allocate, Run
from anymul.dispatch.plan_cache import PlanCache
from anymul.dispatch.vendors import LEFT

DTYPES = frozenset(np.dtype(letter) for letter in "?bBhHiIlLqQefdFD")  # those that all three multiply
_REFUSALS = (ValueError, TypeError, Unavailable)  # of bad arguments, or of a compiler that cannot run here
_STRATEGIES, _ORDERS = ("greedy", "optimal"), ("C", "F", "A", "K")
# Modules that only pass a call on.
_BETWEEN = ("numpy.", "cupy.", "torch._dynamo.", "anymul.hooks.", "anymul.api.profile")
_undisturbed: list[Callable[..., Any]] = []  # calls a function with Dynamo off, once that is imported


def outside_dynamo(handler: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Call a handler. Within a `torch.compile` region Dynamo would trace it, and make its arrays tensors."""
    if "torch._dynamo" not in sys.modules:
        return handler(*arguments, **keywords)
    if not _undisturbed:
        from anymul.arrays import torch_private

        _undisturbed.append(sys.modules["torch"].compiler.disable(lambda call: call()))
        sys.modules["torch"].compiler.disable(torch_private.hide_from_dynamo)(outside_dynamo)
    return _undisturbed[0](partial(handler, *arguments, **keywords))


def is_anymuls_call() -> bool:
    """Return whether anymul itself made this call, if only through the library's own functions.

    The `library` kernel, the accuracy checks' references and the scoreboard's peers all need the originals.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame and (module := str(frame.f_globals.get("__name__"))).startswith(_BETWEEN):
        frame = frame.f_back
    return frame is not None and module.startswith("anymul.")


class Router(ABC):
    """The handlers of one library's products. Each takes the arguments of the function that it stands for."""

    library: Library
    array_type: Any

    def __init__(self, profile: Profile | None, cache: PlanCache, has_thresholds: bool) -> None:
        """Without thresholds, it takes every call that it can, whichever is faster."""
        self.profile, self._cache, self.has_thresholds = profile, cache, has_thresholds

    @abstractmethod
    def leaves_product(self, device: Device, a: View, b: View) -> bool:
        """Return whether the library's `matmul` is as fast. The sizes may be symbolic."""

    @abstractmethod
    def leaves_contraction(
        self, equation: Equation, operands: Sequence[Array], dtype: np.dtype[Any], by_gemm: bool
    ) -> bool:
        """Return whether the library is as fast. `by_gemm` says that it would use its matrix product."""

    @abstractmethod
    def is_apart(self, out: Array, operands: Sequence[Array]) -> bool:
        """Return whether `out` shares no memory with the operands."""

    @abstractmethod
    def run(self, compute: Callable[[], Array], operands: Sequence[Array], dtype: np.dtype[Any]) -> Array:
        """Return `compute()` as the library would give it, or `NotImplemented` if it must do so itself."""

    def einsum_allocator(
        self, equation: Equation, operands: Sequence[Array], dtype: np.dtype[Any]
    ) -> Allocate | None:
        """Return what makes an array laid out as a plain `einsum`'s result, or None if any layout will do."""
        return None

    def dtype_of(self, operands: Sequence[Array], out: Array = None) -> np.dtype[Any] | None:
        """Return the result's dtype, or None if the call is not for anymul, whatever its shapes are."""
        if not self._are_plain(operands, out) or is_anymuls_call():
            return None
        dtype = operands[0].dtype
        for array in operands[1:]:
            dtype = np.promote_types(dtype, array.dtype)
        return dtype if out is None or out.dtype == dtype else None

    def _are_plain(self, operands: Sequence[Array], out: Array) -> bool:
        for array in operands if out is None else (*operands, out):
            if self.array_type is not type(array) or array.dtype not in DTYPES:
                return False
        return True

    def matmul(self, a: Array, b: Array, out: Array = None) -> Array:
        """Return the product in C order, or `NotImplemented`. The caller has checked `out`."""
        if not self._are_plain((a, b), out):
            return NotImplemented
        signature = self.library.signature
        key = (self.has_thresholds, signature(a), signature(b), *(() if out is None else (signature(out),)))
        run = self._cache.runs.get(key)
        if run is LEFT or (dtype := self.dtype_of((a, b), out)) is None:
            return NotImplemented
        if run is None:
            try:
                run = self._cache.for_new_shape(key) or self._first_of_its_kind(key, a, b, out)
            except _REFUSALS:
                run = self._cache.runs.keep(key, LEFT)
        return NotImplemented if run is LEFT else self._taken(lambda: run(a, b, out, None), (a, b), dtype)

    @forking.postponed()
    def _first_of_its_kind(self, key: Any, a: Array, b: Array, out: Array) -> Run:
        given, device = (a, b) if out is None else (a, b, out), self.library.device(a)
        if not (device.has_kernels() and all(map(self.library.addressable, given))):
            return self._cache.runs.keep(key, LEFT)
        call = Call(self.library, device, (a, b), out, None, Options(order="C"), Scope.PROGRAM)
        leaves = self.leaves_product if self.has_thresholds else lambda *_: False

        def run_for(numbers: Numbers) -> Run:
            left, right, *result = call.views(numbers)
            if not (left and right and all(result) and left.shape and right.shape):
                return LEFT
            plan = None if leaves(device, left, right) else call.plan(numbers)
            return plan.run if plan and plan.kernel != selection.LIBRARY else LEFT

        return self._cache.add_kind(key, run_for) or LEFT

    def dot(self, *arguments: Any, **keywords: Any) -> Array:
        if len(arguments) + len(keywords) > 3 or len(arguments) < 2 or keywords.keys() - {"out"}:
            return NotImplemented
        a, b, out, *_ = *arguments, keywords.get("out")
        if not (self._are_plain((a, b), out) and a.ndim and b.ndim):
            return NotImplemented
        if out is not None and not (out.ndim and out.flags.c_contiguous):
            return NotImplemented
        if b.ndim > 2:
            return self._contract(EinsumRequest(Axes((-1,), (-2,)), order="C"), (a, b), out, by_gemm=False)
        if out is not None and not (out.shape == a.shape[:-1] + b.shape[1:] and self.is_apart(out, (a, b))):
            return NotImplemented
        return self.matmul(a, b, out)

    def tensordot(self, *arguments: Any, **keywords: Any) -> Array:
        if len(arguments) + len(keywords) > 3 or len(arguments) < 2 or keywords.keys() - {"axes"}:
            return NotImplemented
        a, b, axes = (*arguments, keywords.get("axes", 2))[:3]
        try:
            request = type(axes) in (int, tuple, list) and EinsumRequest(Axes.of(axes), order="C")
        except _REFUSALS:
            return NotImplemented
        result = self._contract(request, (a, b), None, by_gemm=True) if request else NotImplemented
        return np.asarray(result) if isinstance(result, np.generic) else result

    def einsum(self, *operands: Any, out: Array = None, optimize: Any = False, **keywords: Any) -> Array:
        is_optimised = optimize is True or (type(optimize) is str and optimize in _STRATEGIES)
        order = keywords.pop("order", "K")
        is_understood = (is_optimised or optimize is False) and type(order) is str and order in _ORDERS
        if keywords or len(operands) < 3 or not is_understood:
            return NotImplemented
        if type(operands[0]) is str:
            subscripts, operands = operands[0], operands[1:]
        elif all(type(labels) in (list, tuple) for labels in operands[1::2]):
            try:
                subscripts, operands = equations.from_sublists(operands)
            except _REFUSALS:
                return NotImplemented
        else:
            return NotImplemented
        return self._contract(EinsumRequest(subscripts, order=order), operands, out, by_gemm=is_optimised)

    def _contract(
        self, request: EinsumRequest, operands: Sequence[Array], out: Array, by_gemm: bool
    ) -> Array:
        if (dtype := self.dtype_of(operands, out)) is None:
            return NotImplemented
        signature = self.library.signature
        key = (
            (self.has_thresholds, request, by_gemm, out is not None and signature(out)),
            *map(signature, operands),
        )
        try:
            run: contractions.Run = self._cache.runs.get(key) or self._cache.runs.keep(
                key, self._contraction(request, operands, out, dtype, by_gemm)
            )
            if run is LEFT or not (out is None or self.is_apart(out, operands)):
                return NotImplemented
            return self._taken(lambda: run(*operands, out, None), operands, dtype)
        except _REFUSALS:
            return NotImplemented

    def _contraction(
        self,
        request: EinsumRequest,
        operands: Sequence[Array],
        out: Array,
        dtype: np.dtype[Any],
        by_gemm: bool,
    ) -> contractions.Run:
        """Return the run, or `LEFT`, for arrays with these signatures. Raises if they do not fit together."""
        equation = contractions.equation_of(request.subscripts, tuple(x.ndim for x in operands))
        is_einsum = isinstance(request.subscripts, str)
        lengths = equation.lengths([x.shape for x in operands], broadcast=is_einsum)
        if out is not None and out.shape != tuple(lengths[label] for label in equation.output):
            return LEFT
        # An optimised `einsum` has its own rules for its steps' dtypes, and for giving a scalar.
        if is_einsum and by_gemm and not (equation.output and all(x.dtype == dtype for x in operands)):
            return LEFT
        # A plain one never rounds a product of two factors to float16, as a step would.
        if (len(operands) > 2 and dtype.char == "e") or not _sums_a_product(equation):
            return LEFT
        if self.has_thresholds and self.leaves_contraction(equation, operands, dtype, by_gemm):
            return LEFT
        allocate = None
        if out is None and equation.output and request.order == "K" and not by_gemm:
            allocate = self.einsum_allocator(equation, operands, dtype)

        def run(*given: Array) -> Array:
            return contractions.contract(request, given[:-2], allocate(given[0]) if allocate else given[-2])

        return run

    def _taken(self, compute: Callable[[], Array], operands: Sequence[Array], dtype: np.dtype[Any]) -> Array:
        result = self.run(compute, operands, dtype)
        if self.profile and result is not NotImplemented:
            self.profile.credit(ANYMUL)
        return result


def _sums_a_product(equation: Equation) -> bool:
    """Return whether some index is summed over two operands, without which there is no matrix product."""
    labels = [label for term in equation.inputs for label in set(term) if label not in equation.output]
    return len(set(labels)) < len(labels)


def multiplications(equation: Equation, operands: Sequence[Array]) -> int:
    """Return the count for the whole contraction as one nest of loops."""
    return math.prod(equation.lengths([x.shape for x in operands]).values())


def transposed_elements(equation: Equation, operands: Sequence[Array]) -> int:
    """Return the size of the operands that must be copied before a GEMM can read them as matrices."""
    (first, second), total = equation.inputs, 0
    for term, array in zip(equation.inputs, operands, strict=True):
        axes = sorted(zip(array.strides, array.shape, term, strict=True))
        roles = [(label in first, label in second, label in equation.output) for _, n, label in axes if n > 1]
        changes = sum(x != y for x, y in pairwise(roles))
        total += array.size * (changes >= len(set(roles)) > 0)
    return total
