"""`accelerate()` for NumPy: the handlers behind its trampolines, and the switching of both on and off."""

from __future__ import annotations

import atexit
import contextlib
import math
import struct
from collections.abc import Callable, Sequence
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import threadpoolctl

from anymul import settings
from anymul.api.acceleration import Undo
from anymul.api.profile import Profile
from anymul.arrays import numpy_private
from anymul.arrays.base import Array
from anymul.arrays.numpy import LIBRARY, thread_limit
from anymul.backends.base import Device
from anymul.backends.cpu.runtime import cpython, threads
from anymul.core import dtypes
from anymul.core.contractions.equations import Equation, Term
from anymul.core.problem import View
from anymul.dispatch.execution import Allocate
from anymul.dispatch.plan_cache import PlanCache
from anymul.hooks import routing, trampolines
from anymul.hooks.trampolines import Hook, Word

_BLAS_TYPES = "fdFD"
_LEAST_NANOSECONDS = 2**17  # of NumPy's time: a few times what the way through Python costs
# NumPy's nanoseconds for a multiplication and for a matrix of a stack, and the longest side that is taken.
# Its loop for bools stops at the first true term. Beyond 32, the BLAS wins: for a while after each of its
# calls its threads spin, which halves the speed of anymul's.
_COSTS = {"?": (1 / 16, 8, math.inf), "e": (4, 0, math.inf), **dict.fromkeys(_BLAS_TYPES, (1 / 16, 32, 32))}
_INTEGER_COSTS = (1, 0, math.inf)
_LEAST_COPIED = 2**18  # elements. NumPy transposes fewer within the cache
_LONG_ROW = 16  # elements, from which the vector loops of NumPy's `einsum` run at memory's rate
_WORTH_THREADS = 2**20  # elements that are each read once
_PRODUCTS_PER_COPY = 64  # multiplications that the BLAS does while NumPy transposes one element

_FUNCTIONS = {x: numpy_private.original(x.name.lower()) for x in (Hook.DOT, Hook.TENSORDOT, Hook.EINSUM)}
_unpack_loop = struct.Struct(f"3N{trampolines.LOOP_WORDS - 3}n").unpack
_cache = PlanCache()


class _Router(routing.Router):
    library, array_type = LIBRARY, np.ndarray

    def leaves_product(self, device: Device, a: View, b: View) -> bool:
        are_matrices = max(len(a.shape), len(b.shape)) <= 2
        return are_matrices and dtypes.promote(a.dtype, b.dtype).numpy.char in _BLAS_TYPES

    def leaves_contraction(
        self, equation: Equation, operands: Sequence[Array], dtype: np.dtype[Any], by_gemm: bool
    ) -> bool:
        if not by_gemm:
            return dtype.char != "e" and _einsum_streams(equation, operands)
        if dtype.char not in _BLAS_TYPES:
            return False
        copied = len(operands) == 2 and routing.transposed_elements(equation, operands)
        return copied < _LEAST_COPIED or (
            routing.multiplications(equation, operands) > _PRODUCTS_PER_COPY * copied
        )

    def is_apart(self, out: Array, operands: Sequence[Array]) -> bool:
        return not any(np.may_share_memory(out, x) for x in operands)

    def einsum_allocator(
        self, equation: Equation, operands: Sequence[Array], dtype: np.dtype[Any]
    ) -> Allocate:
        """Return an allocator of the layout that NumPy's iterator chooses from the operands' strides."""
        summed = {label for term in equation.inputs for label in term}.difference(equation.output)
        labels, terms, views = (*equation.output, *sorted(summed)), [], []
        for term, array in zip(equation.inputs, operands, strict=True):
            terms.append(distinct := tuple(dict.fromkeys(term)))
            views.append(array if distinct == term else np.einsum(str(Equation((term,), distinct)), array))
        iterator: Any = np.nditer
        result = iterator(
            [*views, None],
            ["reduce_ok", "zerosize_ok"],
            [["readonly"]] * len(views) + [["readwrite", "allocate"]],
            [None] * len(views) + [dtype],
            op_axes=[[x.index(i) if i in x else -1 for i in labels] for x in (*terms, equation.output)],
        ).operands[-1]
        return LIBRARY.allocator(LIBRARY.view(result), LIBRARY.device(result))

    def run(self, compute: Callable[[], Array], operands: Sequence[Array], dtype: np.dtype[Any]) -> Array:
        """Compute, but have NumPy repeat a product that it might warn about: kernels raise no flags."""
        errors = np.geterr() if dtype.kind in "fc" else None
        if errors and errors["under"] != "ignore":  # which no result would show
            return NotImplemented
        token = thread_limit.set(min((blas.num_threads for blas in _blas_libraries()), default=None))
        try:
            result = compute()
        finally:
            thread_limit.reset(token)
        if errors and not np.isfinite(result).all():
            is_silent = errors["over"] == errors["invalid"] == "ignore"
            if len(operands) > 2 or not (is_silent or _only_spreads_nans(operands, result)):
                return NotImplemented
        # C's long and long long may be equal as dtypes, yet each has a scalar type of its own.
        return result.view(dtype) if result.dtype.char != dtype.char and result.flags.owndata else result

    def loop(self, dtype: np.dtype[Any], words: bytes) -> Array:
        return self.matmul(*_stacks(dtype, words))


def _einsum_streams(equation: Equation, operands: Sequence[Array]) -> bool:
    """Return whether NumPy's plain `einsum` runs near memory's rate, which a matrix product cannot beat."""
    rows = sorted(map(_innermost, operands, equation.inputs), reverse=True)
    size, length, inner = rows[0]
    if length < _LONG_ROW:
        return False
    work = routing.multiplications(equation, operands)
    # A kernel would have to gather each matrix from a stack whose own axis is the innermost.
    if all(inner in labels for labels in (*equation.inputs, equation.output)):
        return work < _LONG_ROW * size
    are_dot_products = len(rows) == 2 and rows[1][2] == inner and inner not in equation.output
    return work <= size and not (are_dot_products and size >= _WORTH_THREADS)


def _innermost(array: Array, term: Term) -> tuple[int, int, int]:
    """Return the array's size, and the length and label of its axis with the shortest stride."""
    axes = zip(map(abs, array.strides), array.shape, term, strict=True)
    return array.size, *min((axis for axis in axes if axis[1] > 1), default=(0, 1, -1))[1:]


@cache
def _blas_libraries() -> list[Any]:
    """Return the BLAS libraries that are loaded, whose thread counts `threadpoolctl` limits."""
    return threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers


def _only_spreads_nans(operands: Sequence[Array], result: Array) -> bool:
    """Return whether the result's NaNs are all the operands', since no term or sum can have been infinite."""
    parts = [(x.real, x.imag) if x.dtype.kind == "c" else (x,) for x in operands]
    left, right = (
        max(abs(float(end.reduce(x, None, initial=0))) for x in each for end in (np.fmin, np.fmax))
        for each in parts
    )
    largest = float(np.finfo(np.promote_types(result.dtype, np.float32)).max)
    return 4 * left * right * min(x.size for x in operands) < largest and not np.isinf(result).any()


def _stacks(dtype: np.dtype[Any], words: bytes) -> list[np.ndarray]:
    """Return A, B and C on the memory of an inner loop's arguments."""
    *addresses, count, m, k, n, a0, b0, c0, a1, a2, b1, b2, c1, c2 = _unpack_loop(words)
    layouts = ((count, m, k), (a0, a1, a2)), ((count, k, n), (b0, b1, b2)), ((count, m, n), (c0, c1, c2))
    first, stacks = int(count == 1), []
    for address, (shape, strides) in zip(addresses, layouts, strict=True):
        described = {"data": (address, False), "shape": shape[first:], "strides": strides[first:]}
        stacks.append(np.asarray(SimpleNamespace(__array_interface__={"typestr": dtype.str, **described})))
    return stacks


def _observe(profile: Profile, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Make the call again and time it. That call comes here too, and is passed on."""
    if profile.is_timing or routing.is_anymuls_call():
        return NotImplemented
    return profile.time(
        f"numpy.{function.__name__}", arguments, "NumPy", partial(function, *arguments, **keywords)
    )


def _observe_loop(profile: Profile, dtype: np.dtype[Any], words: bytes) -> Any:
    if profile.is_timing:
        return NotImplemented
    a, b, c = _stacks(dtype, words)
    return _observe(profile, dtypes.numpy_matmul, a, b, out=c)


@cache
def _takers(profile: Profile | None, has_thresholds: bool) -> dict[int, list[object]]:
    """Return each record's observer and handler. They last, since a thread may be on its way to one."""
    router = _Router(profile, _cache, has_thresholds)
    methods = {hook: getattr(router, function.__name__) for hook, function in _FUNCTIONS.items()}
    takers: dict[int, tuple[Any, Any]] = {
        hook: (profile and partial(_observe, profile, function), methods.get(hook, router.dot))
        for hook, function in (_FUNCTIONS | {Hook.DOT_METHOD: np.ndarray.dot}).items()
    }
    for dtype in trampolines.LOOP_TYPES:
        takers[dtype.num] = profile and partial(_observe_loop, profile, dtype), partial(router.loop, dtype)
    return cpython.immortal(
        {index: [x and partial(routing.outside_dynamo, x) for x in pair] for index, pair in takers.items()}
    )


def install(profile: Profile | None) -> Undo:
    """Put the trampolines in the place of NumPy's products, and return the function that restores those."""
    threads.default_threads()  # raises for a bad setting, which later would only make every handler decline
    records, has_thresholds = trampolines.records(), settings.library_allowed()
    figures = records.view(np.float64)
    for index, (observer, handler) in _takers(profile, has_thresholds).items():
        records[index, [Word.OBSERVER, Word.HANDLER]] = id(observer) if observer else 0, id(handler)
        figures[index, Word.LEAST] = _LEAST_NANOSECONDS * has_thresholds
    slots = {hook: numpy_private.vectorcall_slot(function) for hook, function in _FUNCTIONS.items()}
    slots[Hook.DOT_METHOD] = numpy_private.method_slot("dot")

    with contextlib.ExitStack() as restoring:
        for dtype in trampolines.LOOP_TYPES:
            record, replace = (
                records[dtype.num],
                partial(numpy_private.replace_matmul_loop, dtypes.numpy_matmul, dtype),
            )
            figures[dtype.num, Word.PER_PRODUCT :] = _COSTS.get(dtype.char, _INTEGER_COSTS)
            replace(int(record[Word.ENTRY]), record[Word.ORIGINAL :].ctypes.data)
            restoring.callback(replace, int(record[Word.ORIGINAL]), 0)
        for hook, slot in slots.items():
            if slot is not None:  # else this NumPy's function is of a kind that cannot be reached
                records[hook, Word.ORIGINAL] = slot.value
                restoring.callback(setattr, slot, "value", slot.value)
                slot.value = int(records[hook, Word.ENTRY])
        installed = restoring.pop_all()
    # A product in a finaliser must not reach a handler whose modules are being torn down.
    installed.callback(atexit.unregister, atexit.register(installed.close))
    return installed.close
