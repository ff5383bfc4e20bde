"""The contract's score of a product, and its bound."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from anymul.accuracy import exact
from anymul.core import dtypes
from anymul.core.dtypes import DType

ALWAYS_ALLOWED = 16  # a score up to this meets the contract whatever the native library scores
_SAMPLED_ELEMENTS = 2**21  # of each operand, at most, so that a long K stays quick to check


@dataclass(frozen=True)
class Verdict:
    """A result's score and its bound. A wrong integer, or a misplaced NaN or infinity, scores infinity."""

    score: float
    bound: float
    worst: str  # the element that scored highest, in words

    @property
    def passed(self) -> bool:
        return self.score <= self.bound

    def __str__(self) -> str:
        return f"score {self.score:.3g} against a bound of {self.bound:.3g}; {self.worst}"


class Reference:
    """The exact `a @ b` on a sample of its elements, against which results are scored.

    The operands have two or more axes, and their batches broadcast. The sample is about `lines` rows and
    columns, edges included, of some of the matrices; `None` takes every element. Operands and results may
    be any arrays that NumPy's integer arrays can index, given a `host` that turns them into NumPy's:
    only the sample is copied.
    """

    def __init__(
        self,
        a: Any,
        b: Any,
        dtype: DType | None = None,
        *,
        modulus: int | None = None,
        lines: int | None = 64,
        host: Callable[[Any], np.ndarray] = np.asarray,
    ) -> None:
        batch = np.broadcast_shapes(tuple(a.shape[:-2]), tuple(b.shape[:-2]))
        self._host = host
        self._batch, self._rows, self._columns = _sample(batch, a.shape[-2], b.shape[-1], a.shape[-1], lines)
        left = self._take(a, self._rows)
        right = self._take(b.swapaxes(-1, -2), self._columns).mT
        self.dtype = dtype or dtypes.promote(dtypes.parse(left.dtype), dtypes.parse(right.dtype))
        with np.errstate(all="ignore"):
            self._a, self._b = left.astype(self.dtype.numpy), right.astype(self.dtype.numpy)
            if self.dtype.is_exact:
                self._integers = exact.modular(left, right, modulus) if modulus else self._a @ self._b
            else:
                self._parts = [_RealProduct(*pair, self.dtype) for pair in _real_operands(self._a, self._b)]

    def score(self, result: Any) -> float:
        return float(self._scores(self._elements(result)).max(initial=0))

    def native_score(self, native: Callable[[], Any] | None = None) -> float:
        """The score of the product that `native` computes; by default NumPy's, narrow types in float32."""
        if self.dtype.is_exact:
            return 0
        wide = self.dtype.accumulator.numpy
        with np.errstate(all="ignore"):
            scores = self._scores(
                self._elements(native()) if native else self._a.astype(wide) @ self._b.astype(wide)
            )
        # A library's misplaced NaN or infinity excuses nothing.
        return float(scores[np.isfinite(scores)].max(initial=0))

    def judge(self, result: Any, native: Callable[[], Any] | None = None, exactly: bool = False) -> Verdict:
        """Hold `result` to the contract, or `exactly` to a score of zero.

        `native` computes the product with the device's own library, where that is not NumPy. It is called
        only if the verdict depends on it.
        """
        elements = self._elements(result)
        scores = self._scores(elements)
        score = float(scores.max(initial=0))
        bound: float = 0 if exactly or self.dtype.is_exact else ALWAYS_ALLOWED
        if 0 < bound < score < math.inf:
            bound = max(bound, 2 * self.native_score(native))
        return Verdict(score, bound, self._describe(elements, scores) if score else "every element is exact")

    def _take(self, array: Any, *positions: np.ndarray) -> np.ndarray:
        """The sampled matrices of `array` along one axis, cut down to these rows, or rows and columns."""
        lengths = array.shape[:-2]
        indices = self._batch[len(self._batch) - len(lengths) :]
        matrices = [(i % n).reshape(-1, *[1] * len(positions)) for i, n in zip(indices, lengths, strict=True)]
        taken = self._host(array[(*matrices, *np.ix_(*positions))])
        return taken if matrices else taken[None]

    def _elements(self, result: Any) -> np.ndarray:
        return self._take(result, self._rows, self._columns)

    def _scores(self, elements: np.ndarray) -> np.ndarray:
        if self.dtype.is_exact:
            stored = elements.view(np.uint8) if elements.dtype == bool else elements
            return np.where(stored == self._integers.astype(elements.dtype), 0, math.inf)
        parts = (elements.real, elements.imag) if self.dtype.is_complex else (elements,)
        with np.errstate(all="ignore"):
            return np.max(
                [exact.scores(part) for exact, part in zip(self._parts, parts, strict=True)], axis=0
            )

    def _describe(self, elements: np.ndarray, scores: np.ndarray) -> str:
        worst = matrix, row, column = np.unravel_index(scores.argmax(), scores.shape)
        place = [
            int(i) for i in (*(axis[matrix] for axis in self._batch), self._rows[row], self._columns[column])
        ]
        if self.dtype.is_exact:
            right = self._integers[worst]
        else:
            values = [part.high[worst] + part.special[worst] for part in self._parts]
            right = complex(*values) if self.dtype.is_complex else values[0]
        return f"element {place} is {elements[worst].item()} where the product is {right}"


class _RealProduct:
    """A real product known exactly: the whole of a real result, or one part of a complex one."""

    def __init__(self, a: np.ndarray, b: np.ndarray, dtype: DType) -> None:
        self.accumulator = dtype.accumulator.limits
        left, right = (np.where(np.isfinite(x), x, 0) for x in (a, b))
        if self.accumulator.bits == 64:
            self.high, self.low = exact.double_double(left, right)
        else:
            self.high, self.low = left @ right, np.zeros(())
        finite = np.isfinite(a).all() and np.isfinite(b).all()
        self.special = np.zeros_like(self.high) if finite else exact.non_finite(a, b)
        self.magnitude = np.abs(left) @ np.abs(right)
        # Any term may underflow, and so may the few partial products of the reference.
        self.underflow = max(a.shape[-1], 16) * float(self.accumulator.smallest_subnormal)

    def scores(self, result: np.ndarray) -> np.ndarray:
        stored, values = dtypes.parse(result.dtype).limits, result.astype(np.float64)
        error = np.abs((values - self.high) - self.low)
        if stored.bits < self.accumulator.bits:
            binade = np.frexp(np.maximum(np.abs(values), float(stored.smallest_normal)))[1]
            rounding = np.ldexp(float(stored.eps) / 4, binade)
            short_of_overflow = float(stored.max) - np.sign(values) * self.high
            error = np.where(np.isinf(values), short_of_overflow, error - rounding)
        error -= self.underflow
        scores = np.where(error <= 0, 0, error / self.magnitude / float(self.accumulator.epsneg))
        scores[np.isnan(scores)] = math.inf
        agrees = (values == self.special) | (np.isnan(values) & np.isnan(self.special))
        scores = np.where(self.special == 0, scores, np.where(agrees, 0, math.inf))
        return np.where(self.magnitude < float(self.accumulator.max) / 2, scores, 0)


def _real_operands(a: np.ndarray, b: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """The float64 operands of each part of the product."""
    if a.dtype.kind != "c":
        return [(a.astype(np.float64), b.astype(np.float64))]
    left = np.concatenate([a.real, a.imag], -1, dtype=np.float64)
    return [
        (left, np.concatenate(parts, -2, dtype=np.float64)) for parts in ([b.real, -b.imag], [b.imag, b.real])
    ]


def _sample(
    batch: tuple[int, ...], m: int, n: int, k: int, lines: int | None
) -> tuple[tuple[np.ndarray, ...], np.ndarray, np.ndarray]:
    """The index along each batch axis of the matrices to score, and their rows and columns."""
    count = math.prod(batch)
    if lines is None:
        matrices, rows, columns = np.arange(count), np.arange(m), np.arange(n)
    else:
        room = _SAMPLED_ELEMENTS // max(k, 1)
        rows, columns = _spread(m, min(lines, room)), _spread(n, min(lines, room))
        matrices = _spread(count, min(4 * lines, room) // max(len(rows), len(columns), 1))
    return np.unravel_index(matrices, batch) if batch else (), rows, columns


def _spread(length: int, count: int) -> np.ndarray:
    """Return both ends and the middle of a range, and one index from each of `count` equal intervals."""
    if length <= count + 3:
        return np.arange(length)
    starts = np.arange(count + 1) * length // max(count, 1)
    return np.union1d(
        np.random.default_rng(0).integers(starts[:-1], starts[1:]), [0, length // 2, length - 1]
    )
