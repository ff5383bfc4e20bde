"""Generates the multiply-add and the addition for each kind of dtype.

Kernels see two types, each made of one or more vectors: a `fragment` of an operand, and an `accumulator`.
So one main loop serves floats, integers, bool, complex numbers and integers modulo a number.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from anymul.backends.opencl.codegen.elements import c_type, convert
from anymul.core import dtypes
from anymul.core.dtypes import DType
from anymul.core.problem import Problem, View
from anymul.core.semirings import Semiring, working_type

_LIMB_BITS = 27  # 256 k between promotions, with up to three products each, then stay below 2^64


class Arithmetic:
    """Real floats, and the base of the other kinds."""

    fragment_parts = acc_parts = 1
    products: Sequence[str] = ("sum.part[0] += a.part[0] * b.part[0];",)
    identity = "0"
    operations = functions = ""  # definitions that come before the multiply-add, and after it

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        self.fragment = self.sum = dtype.accumulator.real  # the types of one lane of a part

    def __str__(self) -> str:
        return f"native {self.dtype.accumulator} arithmetic"

    @property
    def fragment_bytes(self) -> int:
        return self.fragment_parts * self.fragment.itemsize

    @property
    def acc_bytes(self) -> int:
        return self.acc_parts * self.sum.itemsize

    @property
    def cost(self) -> float:
        """The float32 multiply-adds that take as long as one of these."""
        return len(self.products) * self.sum.itemsize / 4

    def operand(self, stored: Sequence[str], view: View) -> list[str]:
        """The parts of `fragment`, given the parts of an operand as they are stored."""
        return [convert(convert(part, view.dtype, self.dtype), self.dtype, self.fragment) for part in stored]

    def addition(self) -> list[str]:
        """Return statements that add the accumulator `y` to `x`."""
        return [f"x.part[{part}] += y.part[{part}];" for part in range(self.acc_parts)]

    def result(self) -> tuple[list[str], DType]:
        """The parts of the finished `sum`, and their type."""
        return ["sum.part[0]"], self.sum

    def source(self) -> str:
        newline = "\n    "
        return f"""
#define FRAGMENT_PARTS {self.fragment_parts}
#define ACC_PARTS {self.acc_parts}
typedef {c_type(self.fragment)} fragment_lane;
typedef {c_type(self.fragment)}N fragment_part;
typedef {c_type(self.sum)} acc_lane;
typedef {c_type(self.sum)}N acc_part;
typedef struct {{ fragment_part part[FRAGMENT_PARTS]; }} fragment;
typedef struct {{ acc_part part[ACC_PARTS]; }} accumulator;
{self.operations}
INLINE accumulator zero(void) {{
    accumulator sum;
    EACH(part, ACC_PARTS) sum.part[part] = {self.identity};
    return sum;
}}
INLINE accumulator multiply_add(accumulator sum, fragment a, fragment b) {{
    {newline.join(self.products)}
    return sum;
}}
INLINE accumulator add(accumulator x, accumulator y) {{
    {newline.join(self.addition())}
    return x;
}}{self.functions}"""


class Complex(Arithmetic):
    """Four real products. The two imaginary ones are summed apart, so exchanging operands changes no bit."""

    fragment_parts, acc_parts = 2, 3
    products = (
        "sum.part[0] += a.part[0] * b.part[0];",
        "sum.part[0] -= a.part[1] * b.part[1];",
        "sum.part[1] += a.part[0] * b.part[1];",
        "sum.part[2] += a.part[1] * b.part[0];",
    )

    def operand(self, stored: Sequence[str], view: View) -> list[str]:
        real, imaginary, *_ = *super().operand(stored, view), "(fragment_part)0"
        return [real, f"-{imaginary}" if view.conjugate else imaginary]

    def result(self) -> tuple[list[str], DType]:
        return ["sum.part[0]", "(sum.part[1] + sum.part[2])"], self.sum


class Integer(Arithmetic):
    """Wrapping integers, held as unsigned because C leaves signed overflow undefined."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        self.fragment = self.sum = dtypes.uint64 if dtype.itemsize == 8 else dtypes.uint32

    def operand(self, stored: Sequence[str], view: View) -> list[str]:
        return [convert(stored[0], view.dtype, self.fragment)]

    def result(self) -> tuple[list[str], DType]:
        return [convert("sum.part[0]", self.sum, self.dtype)], self.dtype


class Boolean(Integer):
    products = ("sum.part[0] |= a.part[0] & b.part[0];",)

    def addition(self) -> list[str]:
        return ["x.part[0] |= y.part[0];"]


class Modular(Arithmetic):
    """Integers modulo a number, cut into limbs for schoolbook multiplication and reduced once at the end."""

    def __init__(self, dtype: DType, modulus: int) -> None:
        self.dtype, self.modulus = dtype, modulus
        self.fragment, self.sum = dtypes.uint32, dtypes.uint64
        width = (modulus - 1).bit_length()
        limbs = self.fragment_parts = -(-width // _LIMB_BITS)
        self.bits = -(-width // limbs)
        self.acc_parts = 2 * limbs  # the last takes only carries
        self.products = [
            f"sum.part[{i + j}] += convert_ulongN(a.part[{i}]) * convert_ulongN(b.part[{j}]);"
            for i in range(limbs)
            for j in range(limbs)
        ]
        self.functions = f"""
#define MODULUS {modulus}UL
#define LIMB_BITS {self.bits}
#define LIMB_MASK ((1UL << LIMB_BITS) - 1)
INLINE ulongN reduced_once(ulongN x) {{ return x >= MODULUS ? x - MODULUS : x; }}
INLINE ulongN residue_of_unsigned(ulongN x) {{ return x % MODULUS; }}
INLINE ulongN residue_of_signed(longN x) {{
    return reduced_once(as_ulongN(x % (long)MODULUS) + MODULUS);
}}
INLINE ulongN residue_of_sum(accumulator sum) {{
    sum = add(sum, zero());
    ulongN residue = sum.part[ACC_PARTS - 1] % MODULUS;
    for (int part = ACC_PARTS - 2; part >= 0; part--) {{
        for (int bit = 0; bit < LIMB_BITS; bit++) residue = reduced_once(residue << 1);
        residue = reduced_once(residue + reduced_once(sum.part[part]));
    }}
    return residue;
}}"""

    def __str__(self) -> str:
        return f"residues in {self.fragment_parts} limbs of {self.bits} bits"

    def operand(self, stored: Sequence[str], view: View) -> list[str]:
        kind, wide = ("signed", dtypes.int64) if view.dtype.kind == "i" else ("unsigned", dtypes.uint64)
        residue = f"residue_of_{kind}({convert(stored[0], view.dtype, wide)})"
        return [
            f"convert_uintN({residue} >> {i * self.bits} & LIMB_MASK)" for i in range(self.fragment_parts)
        ]

    def addition(self) -> list[str]:
        carries = [
            f"x.part[{part + 1}] += x.part[{part}] >> {self.bits}, x.part[{part}] &= {2**self.bits - 1}UL;"
            for part in range(self.acc_parts - 1)
        ]
        return super().addition() + carries

    def result(self) -> tuple[list[str], DType]:
        return ["residue_of_sum(sum)"], self.sum


class Folded(Arithmetic):
    """A semiring's two operations on operands of the `element` type, for a result of `dtype`."""

    def __init__(self, dtype: DType, multiply: str, add: str, identity: float, element: DType) -> None:
        self.dtype, self.fragment, self.sum = dtype, element, working_type(dtype)
        self.multiply, self.add, self.identity = multiply, add, _literal(identity, self.sum)
        self.products = [f"sum.part[0] = {add}_of(sum.part[0], multiply_terms(a.part[0], b.part[0]));"]
        self.operations = f"""
INLINE acc_part add_of(acc_part x, acc_part y) {{ return x + y; }}
INLINE acc_part minimum_of(acc_part x, acc_part y) {{ return x < y || x != x ? x : y; }}
INLINE acc_part maximum_of(acc_part x, acc_part y) {{ return x > y || x != x ? x : y; }}
INLINE acc_part multiply_terms(fragment_part a, fragment_part b) {{
    const fragment_part zero = 0, one = 1;
    return convert_{c_type(self.sum)}N({self._term()});
}}"""

    def __str__(self) -> str:
        return f"{self.multiply} and {self.add} in {self.sum} arithmetic"

    def _term(self) -> str:
        is_exact = self.fragment.is_exact
        if self.multiply == "add" and is_exact:
            lowest, highest = (_literal(x, self.sum) for x in (self.dtype.limits.min, self.dtype.limits.max))
            return f"a + max(min(b, {highest} - max(a, zero)), {lowest} - min(a, zero))"
        return {
            "add": "a + b",
            "minimum": "minimum_of(a, b)",
            "absolute_difference": "abs_diff(a, b)" if is_exact else "fabs(a - b)",
            "squared_difference": "(a - b) * (a - b)",
            "not_equal": "a != b ? one : zero",
            "differing_bits": "popcount((a ^ b) & 255)",
        }[self.multiply]

    def operand(self, stored: Sequence[str], view: View) -> list[str]:
        if self.fragment is self.sum:
            return super().operand(stored, view)
        return [convert(stored[0], view.dtype, self.fragment)]

    def addition(self) -> list[str]:
        return [f"x.part[0] = {self.add}_of(x.part[0], y.part[0]);"]


def _literal(value: float, dtype: DType) -> str:
    if dtype.is_exact:
        return f"({c_type(dtype)}){int(value) % 2**64:#x}UL"
    return f"({c_type(dtype)}){str(float(value)).replace('inf', 'INFINITY')}"


def arithmetic_of(problem: Problem) -> Arithmetic:
    return _arithmetic(problem.dtype, problem.modulus, problem.semiring)


@lru_cache(maxsize=256)
def _arithmetic(dtype: DType, modulus: int | None, semiring: Semiring | None) -> Arithmetic:
    if semiring:
        return Folded(
            dtype, semiring.multiply, str(semiring.add), semiring.identity(dtype), working_type(dtype)
        )
    if modulus:
        return Modular(dtype, modulus)
    return {"f": Arithmetic, "c": Complex, "b": Boolean}.get(dtype.kind, Integer)(dtype)
