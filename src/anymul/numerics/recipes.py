"""Recipes: how a product is made from the multiply units that a device is fastest at.

Each algorithm is a class. docs/internals/proofs.md proves their error bounds, and cites their sources.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from anymul.core import dtypes
from anymul.core.dtypes import DType
from anymul.core.problem import Problem
from anymul.core.semirings import Semiring, working_type


@dataclass(frozen=True)
class Recipe:
    """One product of the operands, converted to `primitive`. The subclasses split them first."""

    name: str
    primitive: DType  # the element type that the multiply unit takes
    accumulator: DType
    # Accumulator promotion: the unit's own sum is added to `accumulator` after this much of K; 0 for never.
    interval: int = 0
    span: int = field(default=0, kw_only=True)  # each run of this much of K is summed apart; 0 for all of K
    # The bits must stay the same if A and B change sides, so sums that would change places are kept apart.
    commutes: bool = field(default=False, kw_only=True)

    # What a main loop reads of any algorithm. GPU code cannot test a class, so it compares `algorithm`.
    algorithm = "direct"
    terms = 1  # of each float operand; terms i and j are multiplied where i + j < terms
    stored_terms = 1  # of those, how many a packing pass writes to memory
    low_weight = 1.0  # multiplies every product but that of the leading terms
    slices = (1, 1)  # the most int8 slices of each integer operand
    orders = 1  # slices i and j are multiplied where i + j < orders

    @property
    def left_terms(self) -> int:
        """The `stored_terms` of the left operand."""
        return self.stored_terms

    @property
    def is_split(self) -> bool:
        """Whether a packing pass has to split the operands first."""
        return self.stored_terms > 1 or self.orders > 1

    @cached_property
    def products(self) -> int:
        """The most products on the multiply unit that one product takes."""
        pairs = sum(i + j < self.orders for i in range(self.slices[0]) for j in range(self.slices[1]))
        return pairs * self.terms * (self.terms + 1) // 2


class Tf32(Recipe):
    """One product of float32 operands that are rounded to TF32 as they are read."""

    algorithm = "tf32"


class Fp16x3(Recipe):
    """Float32 as two float16 terms and three products, after Ootomo and Yokota. It needs the guard.

    Each row of A and column of B is scaled by a power of two of its own in each `interval` of K.
    """

    algorithm = "fp16x3"
    terms = stored_terms = 2
    low_weight = 2**-11


@dataclass(frozen=True)
class InlineFp16x3(Recipe):
    """FP16x3 whose left operand is split in the main loop, and whose guard decides for each element."""

    algorithm = "inline fp16x3"
    terms = stored_terms = 2
    left_terms = 1
    low_weight = 2**-11


class Bf16x6(Recipe):
    """Float32 as three bfloat16 terms and six products, after Henry, Tang and Heinecke."""

    algorithm = "bf16x6"
    terms = stored_terms = 3


@dataclass(frozen=True)
class InlineBf16x6(Recipe):
    """BF16x6 with no packing pass: the main loop splits each stage in registers."""

    algorithm = "inline bf16x6"
    terms = 3
    by_element: bool = False  # an extreme value sends only its own sums to native arithmetic, not the tile's


@dataclass(frozen=True)
class Int8Slices(Recipe):
    """Ozaki scheme I for integers: products of signed base-256 digits, shifted and added."""

    algorithm = "int8 slices"
    slices: tuple[int, int] = (1, 1)
    orders: int = 1


class Int8Residues(Recipe):
    """Ozaki scheme II: one int8 product for each of several coprime moduli. `crt` recombines them."""

    algorithm = "int8 residues"


@dataclass(frozen=True)
class Folded(Recipe):
    """A semiring's two operations, on the ordinary arithmetic units."""

    algorithm = "semiring"
    multiply: str = ""
    add: str = ""
    identity: float = 0
    limits: tuple[int, int] = (0, 0)  # at which integer sums saturate


# Tensor cores truncate as they add, so the error of an accumulator that is never promoted grows with K.
FLOAT_INTERVAL = 128
# An int32 holds this many products of int8 slices, whatever their values.
INT8_INTERVAL = 2**16
SHALLOW_FOLD = 4  # up to this K, as for points in space, a semiring takes one short stage and no promotion

FP16X3 = Fp16x3("two scaled float16 planes", dtypes.float16, dtypes.float32, FLOAT_INTERVAL)
INLINE_FP16X3 = InlineFp16x3(
    "two scaled float16 planes, of B in the main loop; float64 for the elements that the guard rejects",
    dtypes.float16,
    dtypes.float32,
    64,
)
BF16X6 = Bf16x6("three bfloat16 planes", dtypes.bfloat16, dtypes.float32, FLOAT_INTERVAL)
INLINE_BF16X6 = InlineBf16x6(
    "three bfloat16 planes, split in the main loop; native arithmetic for extreme values",
    dtypes.bfloat16,
    dtypes.float32,
)
TF32 = Tf32("tf32", dtypes.float32, dtypes.float32)
WIDENED = Recipe("float64 arithmetic", dtypes.float64, dtypes.float64)
INT8_RESIDUES = Int8Residues("int8 residues", dtypes.int8, dtypes.int32)


def native(problem: Problem) -> Recipe:
    """Return the recipe of the dtype's own arithmetic."""
    if problem.semiring:
        return folded(problem.semiring, problem.dtype, is_shallow=problem.k <= SHALLOW_FOLD)
    accumulator = problem.dtype.accumulator.real
    if problem.dtype is dtypes.bool_ and problem.k >= 2**31:
        accumulator = dtypes.int64
    return Recipe(
        f"native {accumulator} arithmetic",
        accumulator,
        accumulator,
        2 * FLOAT_INTERVAL if accumulator is dtypes.float32 else 0,
    )


def folded(semiring: Semiring, dtype: DType, is_shallow: bool) -> Folded:
    """Return the recipe of a semiring that is one fold, for a result of `dtype`."""
    working, add = working_type(dtype), str(semiring.add)
    interval = 2 * FLOAT_INTERVAL if add == "add" and not (dtype.is_exact or is_shallow) else 0
    limits = (dtype.limits.min, dtype.limits.max) if dtype.is_exact else (0, 0)
    operations = semiring.multiply, add, semiring.identity(dtype), limits
    return Folded(f"{semiring} in {working} arithmetic", working, working, interval, *operations)


def operand_types(problem: Problem) -> tuple[DType, DType]:
    """Return the narrowest types known to hold the operands once they are converted to the product's."""
    a, b = (x.dtype if problem.dtype.holds(x.dtype) else problem.dtype for x in (problem.a, problem.b))
    return a, b


def narrow_floats(problem: Problem, fp8: bool) -> Recipe | None:
    """Return one product of 16-bit floats, or of `fp8` on a device with it, if that holds the operands."""
    types = operand_types(problem)
    if problem.dtype.accumulator is not dtypes.float32:
        return None
    if problem.dtype is dtypes.float32 and any(dtype.is_exact for dtype in types):
        return None  # only float operands may be summed the way that tensor cores sum
    # cuBLAS has no product of two e5m2 matrices, so nothing would excuse the short sums of the fp8 units.
    if fp8 and all(dtype in dtypes.FP8 for dtype in types) and dtypes.float8_e4m3fn in types:
        return Recipe("fp8 products, drained into float32", types[0], dtypes.float32, FLOAT_INTERVAL)
    primitive = next((half for half in dtypes.HALVES if all(map(half.holds, types))), None)
    return Recipe(f"{primitive} products, float32 sums", primitive, dtypes.float32) if primitive else None


def int8_slices(problem: Problem) -> Recipe:
    """Return the int8 slices whose products give the integer product modulo the width of its dtype."""
    width = problem.dtype.itemsize
    # Making every slice signed can carry into one more.
    a, b = (min(width, dtype.itemsize + (dtype.digits > 7)) for dtype in operand_types(problem))
    orders = min(width, a + b - 1)
    name = "int8 products" if orders == 1 else f"int8 digits, as many of {a} by {b} as the values need"
    interval = INT8_INTERVAL if problem.k > INT8_INTERVAL or width == 8 else 0
    return Int8Slices(name, dtypes.int8, native(problem).accumulator, interval, slices=(a, b), orders=orders)
