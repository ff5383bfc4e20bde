"""A product as a sum of products of blocks along K, with the meaning that it has in one piece."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from anymul import arrays
from anymul.api.product import matmul
from anymul.arrays.base import Array
from anymul.backends.base import require
from anymul.core import dtypes, shapes
from anymul.core.epilogue.tracing import Epilogue, Function
from anymul.core.options import Options
from anymul.core.problem import dense
from anymul.dispatch.promotion import resolve_types


def arranged(a: Array, b: Array, axes: Any = None) -> shapes.Shapes:
    """`matmul`'s check of the shapes, for arrays that are not in memory."""
    return shapes.arrange(dense(dtypes.uint8, a.shape), dense(dtypes.uint8, b.shape), None, axes)


def result_dtype(a: Array, b: Array, epilogue: Epilogue | None = None, **options: Any) -> np.dtype[Any]:
    """What `matmul` makes of arrays like these. It raises what `matmul` would, shapes apart."""

    def empty(array: Array) -> Array:
        return np.empty_like(array, shape=(0, 0))

    epilogue = epilogue and epilogue.with_arrays(list(map(empty, epilogue.arrays)))
    return matmul(empty(a), empty(b), epilogue=epilogue, **options).dtype


@dataclass(frozen=True)
class Series:
    """Sums blocks of NumPy or CuPy arrays in the order given. No method changes its arguments."""

    product: np.dtype[Any]  # the dtype of the whole product, before any epilogue
    result: np.dtype[Any]
    options: Mapping[str, Any]  # for `matmul`, other than `epilogue`

    @classmethod
    def of(
        cls, a: Array, b: Array, options: Mapping[str, Any], epilogue: Epilogue | None = None, k: int = 0
    ) -> Series:
        """The series for `matmul(a, b, epilogue=epilogue, **options)`, whose sums have `k` terms."""
        result = product = result_dtype(a, b, epilogue, **options)
        if epilogue:
            inputs = [dtypes.parse(array.dtype) for array in (a, b, *epilogue.arrays)]
            product = resolve_types(arrays.library_of(a), inputs, None, epilogue, Options(**options), k)[
                0
            ].numpy
        return cls(product, result, options)

    @property
    def accumulator(self) -> np.dtype[Any]:
        """Narrow floats are rounded once, at the end. Integers wrap to the same bits whenever they wrap."""
        narrow = dtypes.BY_NAME.get(self.product.name) in dtypes.HALVES
        return np.dtype(np.float32) if narrow else self.product

    def whole(self, a: Array, b: Array, epilogue: Epilogue | None = None, out: Array = None) -> Array:
        """The result where K is in one piece."""
        return matmul(a, b, out, epilogue=epilogue, **self.options)

    def extend(self, total: Array | None, a: Array, b: Array) -> Array:
        """`total + a @ b`."""
        require(not self.options.get("semiring"), "semiring= needs the whole of K in memory at once")
        is_fixed = self.options.get("batch_invariant") and self.product.kind not in "biu"
        require(not is_fixed, "batch_invariant=True needs all of K in one block, which must fit the device")
        if self.accumulator != self.product:
            a, b = map(self._rounded, (a, b))
        term = matmul(a, b, **{**self.options, "dtype": self.accumulator, "casting": "unsafe"})
        return term if total is None else self.add(total, term, out=term)

    def add(self, x: Array, y: Array, out: Array = None) -> Array:
        if modulus := self.options.get("modulus"):
            room = (modulus - 1) - y  # neither the modulus nor x + y need fit the dtype
            return np.where(x > room, x - room - 1, x + y)
        with np.errstate(all="ignore"):
            return np.add(x, y, out=out)

    def finish(self, total: Array, epilogue: Epilogue | None = None) -> Array:
        if epilogue is None:
            return self._rounded(total)
        # A product with nothing to sum runs the epilogue in a kernel, under the very rules of a fused one.
        *batch, m, n = total.shape
        a, b = (np.empty_like(total, self.product, shape=(*batch, *shape)) for shape in ((m, 0), (0, n)))
        arguments = (total, *epilogue.arguments)
        on_total = Epilogue(_on_total(epilogue.function), arguments, epilogue.keywords, epilogue.activation)
        out = np.empty_like(total, self.result)
        return matmul(a, b, out, dtype=self.product, casting="unsafe", epilogue=on_total)

    def _rounded(self, array: Array) -> Array:
        with np.errstate(all="ignore"):
            return array.astype(self.product, copy=False)


@lru_cache(maxsize=256)
def _on_total(function: Function) -> Function:
    return lambda nothing, total, /, *arguments, **named: function(total, *arguments, **named)
