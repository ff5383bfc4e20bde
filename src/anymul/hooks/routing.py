"""Which of NumPy's and CuPy's calls `accelerate()` takes, as far as the two libraries agree.

Only arguments that are well understood are taken. For any others a handler returns `NotImplemented`, and the
library gives its own result or error.
"""

from __future__ import annotations

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from types import FrameType
from typing import Any

import numpy as np

from anymul.api.profile import ANYMUL, Profile
from anymul.arrays.base import Array, Library
from anymul.backends.base import Device, Unavailable
from anymul.core import forking
from anymul.core.contractions import equations
from anymul.core.contractions.equations import Axes, Equation
from anymul.core.options import Options
from anymul.core.problem import View
from anymul.dispatch import contractions, selection
from anymul.dispatch.calls import Call, Numbers
from anymul.dispatch.execution import Run
from anymul.dispatch.plan_cache import PlanCache
from anymul.dispatch.vendors import LEFT

DTYPES = frozenset(np.dtype(letter) for letter in "?bBhHiIlLqQefdFD")  # those that all three multiply
_REFUSALS = (ValueError, TypeError, Unavailable)  # of bad arguments, or of a compiler that cannot run here
_STRATEGIES = ("greedy", "optimal")
_BETWEEN = ("numpy.", "cupy.", "anymul.hooks.", "anymul.api.profile")  # modules that only pass a call on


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

    def empty_result(self, equation: Equation, operands: Sequence[Array], dtype: np.dtype[Any]) -> Array:
        """Return an array laid out as a plain `einsum`'s result would be, or None if any layout will do."""
        return None

    def dtype_of(self, operands: Sequence[Array], out: Array = None) -> np.dtype[Any] | None:
        """Return the result's dtype, or None if the arrays are not plain or `out` would need a cast."""
        for array in operands if out is None else (*operands, out):
            if self.array_type is not type(array) or array.dtype not in DTYPES:
                return None
        dtype = operands[0].dtype
        for array in operands[1:]:
            dtype = np.promote_types(dtype, array.dtype)
        return None if (out is not None and out.dtype != dtype) or is_anymuls_call() else dtype

    def matmul(self, a: Array, b: Array, out: Array = None) -> Array:
        """The result is in C order. The caller has checked `out`."""
        if (dtype := self.dtype_of((a, b), out)) is None:
            return NotImplemented
        signature = self.library.signature
        key = (self.has_thresholds, signature(a), signature(b), *(() if out is None else (signature(out),)))
        run = self._cache.runs.get(key)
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
        call = Call(self.library, device, (a, b), out, None, Options(order="C"), whole_program=True)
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
        if (dtype := self.dtype_of((a, b), out)) is None or not (a.ndim and b.ndim):
            return NotImplemented
        if a.shape[-1] != b.shape[-2:][0]:
            return NotImplemented
        if out is not None:
            shape = (*a.shape[:-1], *b.shape[:-2], *b.shape[-1:][: b.ndim - 1])
            if not (shape and out.shape == shape and out.flags.c_contiguous and self.is_apart(out, (a, b))):
                return NotImplemented
        if b.ndim <= 2:
            return self.matmul(a, b, out)
        equation = contractions.equation_of(Axes((-1,), (-2,)), (a.ndim, b.ndim))
        return self._contract(contractions.Request(equation, order="C"), (a, b), out, dtype, by_gemm=False)

    def tensordot(self, *arguments: Any, **keywords: Any) -> Array:
        if len(arguments) + len(keywords) > 3 or len(arguments) < 2 or keywords.keys() - {"axes"}:
            return NotImplemented
        a, b, axes = (*arguments, keywords.get("axes", 2))[:3]
        if (dtype := self.dtype_of((a, b))) is None or type(axes) not in (int, tuple, list):
            return NotImplemented
        try:
            equation = contractions.equation_of(Axes.of(axes), (a.ndim, b.ndim))
            equation.lengths((a.shape, b.shape), broadcast=False)
        except _REFUSALS:
            return NotImplemented
        result = self._contract(contractions.Request(equation, order="C"), (a, b), None, dtype, by_gemm=True)
        return np.asarray(result) if isinstance(result, np.generic) else result

    def einsum(self, *operands: Any, out: Array = None, optimize: Any = False, **keywords: Any) -> Array:
        is_optimised = optimize is True or (type(optimize) is str and optimize in _STRATEGIES)
        order = keywords.pop("order", "K")
        if keywords or len(operands) < 3 or not (is_optimised or optimize is False):
            return NotImplemented
        try:
            if type(operands[0]) is str:
                subscripts, operands = operands[0], operands[1:]
            elif all(type(labels) in (list, tuple) for labels in operands[1::2]):
                subscripts, operands = equations.from_sublists(operands)
            else:
                return NotImplemented
            if (dtype := self.dtype_of(operands, out)) is None or order not in ("C", "F", "A", "K"):
                return NotImplemented
            equation = contractions.equation_of(subscripts, tuple(x.ndim for x in operands))
            lengths = equation.lengths([x.shape for x in operands])
        except _REFUSALS:
            return NotImplemented
        # The libraries differ in the dtypes of their steps, and one whole sum never rounds to float16.
        is_mixed = any(x.dtype != dtype for x in operands)
        if (is_optimised and (is_mixed or not equation.output)) or (len(operands) > 2 and dtype.char == "e"):
            return NotImplemented
        shape = tuple(lengths[label] for label in equation.output)
        if out is not None and not (out.shape == shape and self.is_apart(out, operands)):
            return NotImplemented
        if out is None and shape and order == "K" and not is_optimised and _sums_a_product(equation):
            out = self.empty_result(equation, operands, dtype)
        request = contractions.Request(equation, order=order)
        return self._contract(request, operands, out, dtype, by_gemm=is_optimised)

    def _contract(
        self,
        request: contractions.Request,
        operands: Sequence[Array],
        out: Array,
        dtype: np.dtype[Any],
        by_gemm: bool,
    ) -> Array:
        equation: Any = request.subscripts
        if not _sums_a_product(equation):
            return NotImplemented
        if self.has_thresholds and self.leaves_contraction(equation, operands, dtype, by_gemm):
            return NotImplemented
        try:
            return self._taken(lambda: contractions.contract(request, operands, out), operands, dtype)
        except _REFUSALS:
            return NotImplemented

    def _taken(self, compute: Callable[[], Array], operands: Sequence[Array], dtype: np.dtype[Any]) -> Array:
        result = self.run(compute, operands, dtype)
        if self.profile and result is not NotImplemented:
            self.profile.credit(ANYMUL)
        return result


@lru_cache(maxsize=1024)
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
