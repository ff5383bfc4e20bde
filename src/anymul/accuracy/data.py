"""The families of data on which the contract holds."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from anymul.core import dtypes
from anymul.core.dtypes import DType

Shape = tuple[int, ...]
Pair = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Draw:
    """Random values for the operands of one product. Floats are drawn in double precision."""

    random: np.random.Generator
    dtype: DType
    left: Shape
    right: Shape

    @property
    def k(self) -> int:
        return self.left[-1]

    @property
    def terms(self) -> int:
        """The real products that are summed into one number."""
        return self.k * (2 if self.dtype.is_complex else 1)

    @property
    def max_exponent(self) -> int:
        """The largest power of two to scale by: 30, or less where the dtype's range is narrow."""
        return min(30, self.dtype.limits.maxexp // 4)

    @property
    def ceiling(self) -> float:
        """A sum of this size is safely below overflow in the result."""
        return float(dtypes.promote(self.dtype, self.dtype).limits.max) / 4

    def parts(self, real: Callable[[Shape], np.ndarray], shape: Shape) -> np.ndarray:
        return real(shape) + 1j * real(shape) if self.dtype.is_complex else real(shape)

    def both(self, real: Callable[[Shape], np.ndarray]) -> Pair:
        return self.parts(real, self.left), self.parts(real, self.right)

    def ordinary(self, shape: Shape) -> np.ndarray:
        """Normal floats, full-range integers, or bools so sparse that about half of the product is true."""
        if self.dtype is dtypes.bool_:
            return self.random.random(shape) < math.sqrt(0.7 / max(self.k, 1))
        if self.dtype.is_exact:
            return self.random.integers(
                self.dtype.limits.min, self.dtype.limits.max, shape, self.dtype.numpy, True
            )
        return self.random.standard_normal(shape)

    def signed(self, shape: Shape) -> np.ndarray:
        return self.random.uniform(-1, 1, shape)

    def whole(self, limit: int) -> Callable[[Shape], np.ndarray]:
        return lambda shape: self.random.integers(-limit, limit, shape, endpoint=True)

    def scales(self, *shape: int) -> np.ndarray:
        return 2.0 ** self.whole(self.max_exponent)(shape)

    def picks(self) -> np.ndarray:
        """A mask for the right operand with one entry in each column."""
        return np.arange(self.k)[:, None] == self.random.integers(self.k, size=self.right[-1])


def normal(draw: Draw) -> Pair:
    return draw.both(draw.ordinary)


def positive(draw: Draw) -> Pair:
    return draw.both(draw.random.random)


def cancelling(draw: Draw) -> Pair:
    a, b = normal(draw)
    half = draw.k // 2
    a[..., half : 2 * half] = a[..., :half]
    b[..., half : 2 * half, :] = -b[..., :half, :]
    return a, b


def relu(draw: Draw) -> Pair:
    activations = draw.parts(lambda shape: np.maximum(draw.ordinary(shape), 0), draw.left)
    return activations, draw.parts(draw.ordinary, draw.right)


def softmax(sharpness: float, draw: Draw) -> Pair:
    def weights(shape: Shape) -> np.ndarray:
        powers = np.exp(sharpness * draw.ordinary(shape))
        return powers / powers.sum(axis=-1, keepdims=True)

    return draw.parts(weights, draw.left), draw.parts(draw.ordinary, draw.right)


def lognormal(sigma: float, draw: Draw) -> Pair:
    sigma = min(sigma, draw.max_exponent / 3)
    return draw.both(lambda shape: np.copysign(np.exp(sigma * draw.ordinary(shape)), draw.signed(shape)))


def scaled_outer(draw: Draw) -> Pair:
    a, b = normal(draw)
    return a * draw.scales(draw.left[-2], 1), b * draw.scales(draw.right[-1])


def scaled_inner(draw: Draw) -> Pair:
    a, b = normal(draw)
    scales = draw.scales(draw.k)
    return a * scales, b / scales[:, None]


def triangular(draw: Draw) -> Pair:
    a, b = normal(draw)
    return np.tril(a), np.triu(b)


def sparse(draw: Draw) -> Pair:
    a, b = normal(draw)
    return a * (draw.random.random(a.shape) < 0.01), b * (draw.random.random(b.shape) < 0.01)


def zero_rows(draw: Draw) -> Pair:
    a, b = normal(draw)
    a[..., 1::3, :] = 0
    b[..., 1::5] = 0
    return a, b


def identity(draw: Draw) -> Pair:
    ones = np.broadcast_to(np.eye(*draw.right[-2:], dtype=np.bool_), draw.right)
    return draw.parts(draw.ordinary, draw.left), ones


def one_hot(draw: Draw) -> Pair:
    return draw.parts(draw.ordinary, draw.left), np.broadcast_to(draw.picks(), draw.right)


def integer_valued(draw: Draw) -> Pair:
    return draw.both(draw.whole(math.isqrt((2**draw.dtype.accumulator.digits - 1) // draw.terms)))


def wide_integers(draw: Draw) -> Pair:
    """One term to a sum, with factors so long that the product of their low halves matters."""
    a, b = draw.both(draw.whole(math.isqrt((2**draw.dtype.accumulator.digits - 1) * draw.k // draw.terms)))
    return a, b * draw.picks()


def near_overflow(draw: Draw) -> Pair:
    """The largest finite numbers, against small ones."""
    a, b = draw.both(draw.signed)
    a[..., 0] = 1
    largest = float(draw.dtype.limits.max)
    return a * largest, b * min(1, draw.ceiling / largest / draw.terms)


def large_products(draw: Draw) -> Pair:
    a, b = draw.both(draw.signed)
    size = min(math.sqrt(draw.ceiling / draw.terms), float(draw.dtype.limits.max))
    return a * size, b * size


def subnormal(draw: Draw) -> Pair:
    """Subnormal numbers, against columns that lift the product back into range or leave it to underflow."""
    a, b = draw.both(draw.signed)
    b[..., ::2] *= math.sqrt(draw.dtype.limits.max)
    return a * float(draw.dtype.limits.smallest_normal), b


def non_finite(value: float, draw: Draw) -> Pair:
    a, b = normal(draw)
    position = draw.random.integers(draw.k)
    a[..., draw.left[-2] // 2, position] = value
    b[..., position, 1::3] = 0
    return a, b


def nan_rows(draw: Draw) -> Pair:
    """Missing values: one NaN in each of 1% of the rows, and in one row at least."""
    a, b = normal(draw)
    rows = draw.random.choice(draw.left[-2], math.ceil(draw.left[-2] / 100), replace=False)
    a[..., rows, draw.random.integers(draw.k, size=len(rows))] = math.nan
    return a, b


def gaussian_kernel(draw: Draw) -> Pair:
    """A kernel matrix whose entries decay to underflow, against normal data."""
    return _kernel_matrix(draw, draw.left), draw.ordinary(draw.right)


def gaussian_kernels(draw: Draw) -> Pair:
    return _kernel_matrix(draw, draw.left), _kernel_matrix(draw, draw.right)


def kernel_span(dtype: DType) -> float:
    """Return the length of a line of points on which `exp(-distance**2)` underflows at half of it."""
    return 2 * math.sqrt(-math.log(dtype.limits.smallest_subnormal))


def _kernel_matrix(draw: Draw, shape: Shape) -> np.ndarray:
    x, y = (np.sort(draw.random.uniform(0, kernel_span(draw.dtype), (*shape[:-2], n))) for n in shape[-2:])
    with np.errstate(under="ignore"):
        return np.exp(-((x[..., None] - y[..., None, :]) ** 2))


def pixels(draw: Draw) -> Pair:
    """Counts or pixels from 0 to 255, held as floats, against normal data."""
    return draw.random.integers(256, size=draw.left), draw.ordinary(draw.right)


def nearly_real(draw: Draw) -> Pair:
    """Imaginary parts so small that a product by three multiplications loses them."""
    a, b = normal(draw)
    return a.real + 1e-6j * a.imag, b.real + 1e-6j * b.imag


def small(draw: Draw) -> Pair:
    return draw.both(lambda shape: draw.random.integers(max(draw.dtype.limits.min, -99), 100, shape))


def one_large(draw: Draw) -> Pair:
    a, b = (x.astype(draw.dtype.numpy) for x in small(draw))
    a[..., -1, -1] = b[..., -1, -1] = draw.dtype.limits.max
    return a, b


def extremes(draw: Draw) -> Pair:
    ends = np.array([draw.dtype.limits.min, draw.dtype.limits.max], draw.dtype.numpy)
    return draw.both(lambda shape: draw.random.choice(ends, shape))


class DataFamily(NamedTuple):
    make: Callable[[Draw], Pair]
    kinds: str = "fc"  # the values of `DType.kind` that it has a meaning for
    exact: bool = False


_FAMILIES = {
    "normal": DataFamily(normal, "biufc"),
    "positive": DataFamily(positive),
    "cancelling": DataFamily(cancelling, "ifc"),
    "relu": DataFamily(relu),
    "softmax": DataFamily(partial(softmax, 4)),
    **{f"lognormal_{sigma}": DataFamily(partial(lognormal, sigma)) for sigma in (1, 4, 10)},
    "scaled_outer": DataFamily(scaled_outer),
    "scaled_inner": DataFamily(scaled_inner),
    "triangular": DataFamily(triangular, "biufc"),
    "sparse": DataFamily(sparse, "iufc"),
    "zero_rows": DataFamily(zero_rows, "biufc"),
    "identity": DataFamily(identity, "biufc", exact=True),
    "one_hot": DataFamily(one_hot, "biufc", exact=True),
    "integer_valued": DataFamily(integer_valued, exact=True),
    "wide_integers": DataFamily(wide_integers, exact=True),
    "near_overflow": DataFamily(near_overflow),
    "large_products": DataFamily(large_products),
    "subnormal": DataFamily(subnormal),
    "nan": DataFamily(partial(non_finite, math.nan)),
    "infinity": DataFamily(partial(non_finite, math.inf)),
    "nearly_real": DataFamily(nearly_real, "c"),
    "small": DataFamily(small, "iu"),
    "one_large": DataFamily(one_large, "iu"),
    "extremes": DataFamily(extremes, "iu"),
    "gaussian_kernel": DataFamily(gaussian_kernel, "f"),
    "gaussian_kernels": DataFamily(gaussian_kernels, "f"),
    "sharp_softmax": DataFamily(partial(softmax, 8), "f"),
    "pixels": DataFamily(pixels, "f"),
    "nan_rows": DataFamily(nan_rows),
}


def families(dtype: DType) -> list[str]:
    """The names of the families that have a meaning for `dtype`."""
    return [name for name, family in _FAMILIES.items() if dtype.kind in family.kinds]


def is_exact(family: str, dtype: DType) -> bool:
    """Whether the contract promises a score of zero."""
    return dtype.is_exact or (_FAMILIES[family].exact and dtype not in dtypes.FP8)


def operands(
    family: str,
    dtype: DType,
    m: int,
    n: int,
    k: int,
    batch: Shape = (),
    seed: int = 0,
    mirrored: bool = False,
) -> Pair:
    """C-ordered host arrays of shapes `(*batch, m, k)` and `(*batch, k, n)`.

    Some families treat the two operands differently; `mirrored` exchanges their roles.
    """
    if family not in families(dtype):
        raise ValueError(f"{dtype} has no data family {family!r}; it has {', '.join(families(dtype))}")
    if mirrored:
        m, n = n, m
    draw = Draw(np.random.default_rng(seed), dtype, (*batch, m, k), (*batch, k, n))
    a, b = _FAMILIES[family].make(draw)
    if mirrored:
        a, b = b.mT, a.mT
    return _rounded(a, draw), _rounded(b, draw)


def _rounded(values: np.ndarray, draw: Draw) -> np.ndarray:
    if draw.dtype.kind == "f" and draw.dtype.itemsize < 4:
        largest = float(draw.dtype.limits.max)
        values = np.where(np.isfinite(values), np.clip(values, -largest, largest), values)
    return values.astype(draw.dtype.numpy, order="C")
