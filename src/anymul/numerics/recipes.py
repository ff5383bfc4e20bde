"""Recipes: how a product is made from the multiply units that a device is fastest at.

docs/accuracy.md gives the argument for each.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from anymul.core import dtypes
from anymul.core.dtypes import DType
from anymul.core.problem import Problem


@dataclass(frozen=True)
class Recipe:
    name: str
    primitive: DType  # the element type that the multiply unit takes
    sums: DType
    chunk: int = 0  # the unit's own sum is drained into `sums` after this much of K; 0 for never
    planes: int = 1  # of each float operand; planes i and j are multiplied where i + j < planes
    low_weight: float = 1  # what every product but that of the leading planes is multiplied by
    scaled: bool = False  # each line of an operand has a power of two of its own for each chunk
    inline: bool = False  # the main loop splits each tile itself, in registers
    digits: tuple[int, int] = (1, 1)  # the most signed base-256 digits in each integer operand
    orders: int = 1  # digits i and j are multiplied where i + j < orders

    @property
    def is_split(self) -> bool:
        """Whether a pass over the operands has to come first."""
        return self.stored_planes > 1 or self.orders > 1

    @property
    def stored_planes(self) -> int:
        """Of each float operand, in memory."""
        return 1 if self.inline else self.planes

    @cached_property
    def products(self) -> int:
        """The most products of planes that one product takes."""
        pairs = sum(i + j < self.orders for i in range(self.digits[0]) for j in range(self.digits[1]))
        return pairs * self.planes * (self.planes + 1) // 2


# Tensor cores truncate as they add, so the error of an undrained sum grows with K.
FLOAT_CHUNK = 128
# An int32 holds this many products of int8 digits, whatever they are.
DIGIT_CHUNK = 2**16

HALF_PAIRS = Recipe(
    "two scaled float16 planes",
    dtypes.float16,
    dtypes.float32,
    FLOAT_CHUNK,
    2,
    low_weight=2**-11,
    scaled=True,
)
BFLOAT_TRIPLES = Recipe("three bfloat16 planes", dtypes.bfloat16, dtypes.float32, FLOAT_CHUNK, 3)
INLINE_TRIPLES = replace(
    BFLOAT_TRIPLES,
    name="three bfloat16 planes, split in the main loop; native arithmetic for extreme values",
    chunk=0,
    inline=True,
)
TF32 = Recipe("tf32", dtypes.float32, dtypes.float32)
WIDENED = Recipe("float64 arithmetic", dtypes.float64, dtypes.float64)


def native(problem: Problem) -> Recipe:
    """The dtype's own arithmetic."""
    sums = problem.dtype.accumulator.real
    if problem.dtype is dtypes.bool_ and problem.k >= 2**31:
        sums = dtypes.int64
    return Recipe(f"native {sums} arithmetic", sums, sums, 2 * FLOAT_CHUNK if sums is dtypes.float32 else 0)


def operand_types(problem: Problem) -> tuple[DType, DType]:
    """The narrowest types known to hold the operands once they are converted to the product's."""
    a, b = (x.dtype if problem.dtype.holds(x.dtype) else problem.dtype for x in (problem.a, problem.b))
    return a, b


def narrow_floats(problem: Problem, fp8: bool) -> Recipe | None:
    """One product of 16-bit floats, or of `fp8` where the device has it, if that holds the operands."""
    types = operand_types(problem)
    if problem.dtype.accumulator is not dtypes.float32:
        return None
    if problem.dtype is dtypes.float32 and any(dtype.is_exact for dtype in types):
        return None  # only float operands may be summed the way that tensor cores sum
    # cuBLAS has no product of two e5m2 matrices, so nothing would excuse the short sums of the fp8 units.
    if fp8 and all(dtype in dtypes.FP8 for dtype in types) and dtypes.float8_e4m3fn in types:
        return Recipe("fp8 products, drained into float32", types[0], dtypes.float32, FLOAT_CHUNK)
    primitive = next((half for half in dtypes.HALVES if all(map(half.holds, types))), None)
    return Recipe(f"{primitive} products, float32 sums", primitive, dtypes.float32) if primitive else None


def int8_digits(problem: Problem) -> Recipe:
    """Signed base-256 digits, whose products give the integer product modulo the width of its dtype."""
    width = problem.dtype.itemsize
    # Making every digit signed can carry into one more.
    a, b = (min(width, dtype.itemsize + (dtype.digits > 7)) for dtype in operand_types(problem))
    orders = min(width, a + b - 1)
    name = "int8 products" if orders == 1 else f"int8 digits, as many of {a} by {b} as the values need"
    chunk = DIGIT_CHUNK if problem.k > DIGIT_CHUNK or width == 8 else 0
    return Recipe(name, dtypes.int8, native(problem).sums, chunk, digits=(a, b), orders=orders)
