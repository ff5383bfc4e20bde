"""`accelerate()` for CuPy, whose products are Python attributes that can simply be replaced.

`cupy.dot` and `cupy.cov` end in `ndarray.dot`, and `matrix_power` ends in `cupy.matmul`.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np

from anymul import settings
from anymul.api.acceleration import Undo
from anymul.api.profile import Profile
from anymul.arrays.base import Array
from anymul.arrays.cupy import LIBRARY
from anymul.backends.base import Device
from anymul.core import dtypes
from anymul.core.contractions.equations import Equation
from anymul.core.problem import View
from anymul.dispatch import vendors
from anymul.dispatch.plan_cache import PlanCache
from anymul.hooks import routing

_SMALL = 2**18  # multiplications. CuPy ends so few within the time of a launch
_cache = PlanCache()


class _Router(routing.Router):
    library, array_type = LIBRARY, cupy.ndarray

    def dtype_of(self, operands: Sequence[Array], out: Array = None) -> np.dtype[Any] | None:
        """Also leave to CuPy arrays that are not on the current device, and products that may use TF32."""
        if (dtype := super().dtype_of(operands, out)) is None:
            return None
        current = cupy.cuda.runtime.getDevice()
        if any(x is not None and x.data.device_id != current for x in (*operands, out)):
            return None
        return None if LIBRARY.lowers_precision(_named(dtype), None) else dtype  # type: ignore[arg-type]

    def leaves_product(self, device: Device, a: View, b: View) -> bool:
        columns = vendors.columns_of(b)
        most = max(math.prod(a.shape) * columns, math.prod(b.shape) * (a.rows if len(a.shape) > 1 else 1))
        return most < _SMALL or (a.dtype is b.dtype and vendors.cublas_is_as_fast(device, a, b))

    def leaves_contraction(
        self, equation: Equation, operands: Sequence[Array], dtype: np.dtype[Any], by_gemm: bool
    ) -> bool:
        if routing.multiplications(equation, operands) < _SMALL:
            return True
        is_at_peak = vendors.cublas_reaches_the_peak(LIBRARY.device(operands[0]), _named(dtype))
        return is_at_peak and not (len(operands) == 2 and routing.transposed_elements(equation, operands))

    def is_apart(self, out: Array, operands: Sequence[Array]) -> bool:
        return not any(cupy.may_share_memory(out, x) for x in operands)

    def run(self, compute: Callable[[], Array], operands: Sequence[Array], dtype: np.dtype[Any]) -> Array:
        return compute()

    def ufunc(self, *operands: Any, out: Array = None, **keywords: Any) -> Array:
        """Handle `cupy.matmul`. It takes an `out` only where that is one matrix, of the exact shape."""
        if keywords or len(operands) != 2:
            return NotImplemented
        if out is None:
            return self.matmul(*operands)
        are_matrices = all(getattr(x, "ndim", 0) == 2 for x in operands)
        return self.dot(*operands, out) if are_matrices else NotImplemented

    def einsum(self, *operands: Any, **keywords: Any) -> Array:
        """CuPy's own takes no `out` and no `order`, and casts each operand to the result's dtype."""
        return NotImplemented if keywords.keys() - {"optimize"} else super().einsum(*operands, **keywords)


@functools.cache
def _named(dtype: np.dtype[Any]) -> dtypes.DType:
    return dtypes.named(dtype.name)


def _is_small_product(arguments: Sequence[Any]) -> bool:
    """Return whether `matmul` or `dot` surely has few multiplications. It takes a fraction of a lookup."""
    if len(arguments) != 2:
        return False
    a, b = arguments
    return type(a) is type(b) is cupy.ndarray and a.size * b.size < _SMALL * (a.shape or (1,))[-1]


def _is_small_contraction(arguments: Sequence[Any]) -> bool:
    """Return the same for `einsum` or `tensordot`, which at most multiply every element by every other."""
    return math.prod(x.size for x in arguments if type(x) is cupy.ndarray) < _SMALL


def _wait() -> None:
    if not (stream := cupy.cuda.get_current_stream()).is_capturing():
        stream.synchronize()


def install(profile: Profile | None) -> Undo:
    """Replace CuPy's products, and return the function that restores them."""
    router, is_installed = _Router(profile, _cache, settings.library_allowed()), [True]

    def replacement(name: str, original: Callable[..., Any], handler: Callable[..., Any]) -> Any:
        handle = functools.partial(routing.outside_dynamo, handler)
        is_small = _is_small_product if name in ("matmul", "dot") else _is_small_contraction

        def product(*arguments: Any, **keywords: Any) -> Any:
            if router.has_thresholds and is_small(arguments):
                return original(*arguments, **keywords)
            # A name that was imported meanwhile outlasts the undoing.
            result = handle(*arguments, **keywords) if is_installed else NotImplemented
            return original(*arguments, **keywords) if result is NotImplemented else result

        def timed(*arguments: Any, **keywords: Any) -> Any:
            call = functools.partial(product, *arguments, **keywords)
            is_timed = profile and is_installed and not routing.is_anymuls_call()
            return (
                profile.time(f"cupy.{name}", arguments, "CuPy", call, _wait)
                if profile and is_timed
                else call()
            )

        return functools.wraps(original)(timed if profile else product)

    with contextlib.ExitStack() as restoring:
        restoring.callback(is_installed.clear)
        for owners, name, label, handler in (
            ((cupy.ndarray,), "__matmul__", "matmul", router.matmul),
            ((cupy.ndarray,), "dot", "dot", router.dot),
            ((cupy, cupy.linalg), "matmul", "matmul", router.ufunc),
            ((cupy, cupy.linalg), "tensordot", "tensordot", router.tensordot),
            ((cupy,), "einsum", "einsum", router.einsum),
        ):
            for owner in (owner for owner in owners if hasattr(owner, name)):
                original = getattr(owner, name)
                restore = (setattr, owner, name, original) if name in vars(owner) else (delattr, owner, name)
                setattr(owner, name, replacement(label, original, handler))
                restoring.callback(*restore)
        return restoring.pop_all().close
