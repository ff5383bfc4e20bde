"""The element types, and the promotion and casting rules between them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

numpy_matmul = np.matmul  # kept, because callers may patch `numpy.matmul` with anymul's


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. Each exists once, so compare with `is`."""

    name: str
    kind: str  # NumPy's letter: b, i, u, f or c
    itemsize: int
    digits: int  # bits of the significand, or of an integer's magnitude

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return named, (self.name,)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self in EXTENDED:
            import ml_dtypes

            return np.dtype(getattr(ml_dtypes, self.name))
        return np.dtype(self.name)

    @cached_property
    def limits(self) -> Any:
        """NumPy's `iinfo`, or the `finfo` of the real part."""
        if self in EXTENDED:
            import ml_dtypes  # only when needed: it takes longer to load than NumPy

            return ml_dtypes.finfo(self.numpy)
        return (np.iinfo if self.is_exact else np.finfo)(self.numpy)

    @property
    def is_exact(self) -> bool:
        return self.kind in "biu"

    @property
    def is_complex(self) -> bool:
        return self.kind == "c"

    @property
    def rank(self) -> int:
        """Orders the kinds: bool, integer, real, complex."""
        return {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}[self.kind]

    @property
    def real(self) -> DType:
        return {complex64: float32, complex128: float64}.get(self, self)

    @cached_property
    def decoded(self) -> DType:
        """The type of the values, which differs only for an `encoding.Encoding`."""
        return self

    @property
    def accumulator(self) -> DType:
        """The type in which a product of this type is summed."""
        if self.is_exact:
            return int64 if self.itemsize == 8 else int32
        return float32 if self.itemsize < 4 else self

    def holds(self, other: DType) -> bool:
        """Whether every value of `other` converts to this type unchanged."""
        if self.rank < other.rank or self.digits < other.digits:
            return False
        return (self.kind, other.kind) != ("u", "i") and (self, other) != (float16, bfloat16)


bool_ = DType("bool", "b", 1, 1)
int8 = DType("int8", "i", 1, 7)
int16 = DType("int16", "i", 2, 15)
int32 = DType("int32", "i", 4, 31)
int64 = DType("int64", "i", 8, 63)
uint8 = DType("uint8", "u", 1, 8)
uint16 = DType("uint16", "u", 2, 16)
uint32 = DType("uint32", "u", 4, 32)
uint64 = DType("uint64", "u", 8, 64)
float8_e4m3fn = DType("float8_e4m3fn", "f", 1, 4)
float8_e5m2 = DType("float8_e5m2", "f", 1, 3)
float16 = DType("float16", "f", 2, 11)
bfloat16 = DType("bfloat16", "f", 2, 8)
float32 = DType("float32", "f", 4, 24)
float64 = DType("float64", "f", 8, 53)
complex64 = DType("complex64", "c", 8, 24)
complex128 = DType("complex128", "c", 16, 53)

INTEGERS = (int8, int16, int32, int64, uint8, uint16, uint32, uint64)
FP8 = (float8_e4m3fn, float8_e5m2)
HALVES = (float16, bfloat16)
EXTENDED = (*FP8, bfloat16)  # NumPy knows these only through ml_dtypes
ALL = (bool_, *INTEGERS, *FP8, *HALVES, float32, float64, complex64, complex128)
BY_NAME = {dtype.name: dtype for dtype in ALL}


def named(name: str) -> DType:
    if name not in BY_NAME:
        raise TypeError(f"anymul has no dtype {name}; it has {', '.join(BY_NAME)}")
    return BY_NAME[name]


def parse(dtype: Any) -> DType:
    """The element type that a name, or any array library's dtype object, stands for."""
    name = str(dtype).removeprefix("torch.")
    return named(name if name in BY_NAME else np.dtype(dtype).name)


def promote(a: DType, b: DType) -> DType:
    """NumPy's promotion, in which fp8 counts as bfloat16 unless the other type holds it."""
    if a not in EXTENDED and b not in EXTENDED:
        return named(np.promote_types(a.numpy, b.numpy).name)
    wider = (bfloat16, float16, float32, float64, complex64, complex128)
    return next((dtype for dtype in wider if dtype.holds(a) and dtype.holds(b)), float64)


@cache
def check_casts(a: DType, b: DType, product: DType, result: DType, out: DType, casting: Any) -> None:
    """Raise NumPy's own error unless `casting` turns `a` and `b` to `product`, and `result` to `out`."""

    def native(dtype: DType) -> np.dtype[Any]:
        return (float16 if dtype in EXTENDED else dtype).numpy

    for left, right, loop, stored in ((a, b, product, product), (result, result, result, out)):
        numpy_matmul.resolve_dtypes(
            (native(left), native(right), native(stored)), signature=(native(loop),) * 3, casting=casting
        )
    # float16 stood in for the extended types, which settles only the rules that go by kind.
    for source, target in ((a, product), (b, product), (result, out)):
        allowed = target.holds(source) if casting == "safe" else source is target
        if casting in ("no", "equiv", "safe") and not allowed and {source, target} & set(EXTENDED):
            raise TypeError(
                f"Cannot cast ufunc 'matmul' operand from {source} to {target} with rule {casting!r}"
            )
