"""The constants that turn integers into residues, and back. docs/internals/proofs.md derives them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from anymul.backends.cuda.steps import Number
from anymul.numerics.crt import MODULI, Basis, basis_for

FRACTION_BITS = 19  # of the fixed-point sums that give a quotient, which leaves an int32 room for 30 moduli
FLOAT_LIMBS = 3
_FLOAT_BIAS = 2**23  # from here to its double, a float32's low bits are an integer's
_FLOAT_BIAS_BITS = 0x4B000000


@dataclass(frozen=True)
class Plane:
    """The constants that give a plane of residues from the bytes of integers whose sign bits are flipped."""

    modulus: int
    reciprocal: float
    weights: tuple[int, ...]  # four signed bytes for each word of the integer
    start: int  # added to the weighted bytes, it gives the bits of a float32 congruent to the integer


class Reducer(NamedTuple):
    """Takes a sum to `sum * factor % modulus`, by way of a 32-bit fraction of the modulus."""

    modulus: int
    multiplier: int
    half: int  # the fraction that stands for a residue of one half, which turns truncation into rounding
    factor: int
    largest: int  # of the sums for which it is right


@dataclass(frozen=True)
class FloatCrt:
    """The constants that reconstruct a real or complex sum from the first few planes."""

    planes: int
    limit: float  # on the product of the rows' lengths
    weights: tuple[tuple[tuple[float, ...], ...], ...]  # [part, limb, modulus], and then the quotient's
    reciprocal: float  # of the product of the moduli


class IntegerCrt(NamedTuple):
    """The constants that reconstruct a sum modulo 2**64, or the problem's modulus, from the first planes."""

    planes: int
    limit: int  # on the slices of two rows together
    fractions: tuple[int, ...]  # of the product of the moduli, that each residue stands for
    weights: tuple[int | Number, ...]  # of each residue, and then of the quotient
    shares: tuple[Number, ...] | None  # each weight as a fraction of the problem's modulus


CrtTable = FloatCrt | IntegerCrt


def _centred(value: int, modulus: int) -> int:
    return (value + modulus // 2) % modulus - modulus // 2


def _root_of_minus_one(modulus: int) -> int | None:
    return next((x for x in range(modulus) if (x * x + 1) % modulus == 0), None)


@cache
def float_moduli(is_complex: bool) -> tuple[int, ...]:
    """Return the moduli for floats. Modulo an odd number with a root of -1, a complex product is two real
    ones.
    """
    if not is_complex:
        return MODULI[:16]
    chosen: list[int] = []
    for candidate in range(255, 1, -2):
        if _root_of_minus_one(candidate) and math.gcd(candidate, math.prod(chosen)) == 1:
            chosen.append(candidate)
    return tuple(chosen[:17])


def integer_moduli(magnitude: int) -> tuple[int, ...]:
    """Return enough moduli for sums of this magnitude, with room for a fixed-point quotient's error."""
    return basis_for(magnitude + magnitude // 32).moduli


@cache
def planes(moduli: tuple[int, ...], words: int, is_complex: bool) -> tuple[Plane, ...]:
    """Return the constants of each plane. Complex integers have two for each modulus, one for each root of
    -1.
    """
    if not is_complex:
        return tuple(_plane(modulus, words, [1]) for modulus in moduli)
    roots = [(modulus, _root_of_minus_one(modulus) or 0) for modulus in moduli]
    return tuple(_plane(modulus, words, [1, sign * root]) for modulus, root in roots for sign in (1, -1))


def _plane(modulus: int, words: int, units: list[int]) -> Plane:
    weights = [_centred(unit * 256**place, modulus) for unit in units for place in range(4 * words)]
    least = _FLOAT_BIAS - 255 * sum(weight for weight in weights if weight < 0)
    flipped = sum(units) << 32 * words - 1
    start = least + (-flipped - least) % modulus
    packed = bytes(weight % 256 for weight in weights)
    quads = (int.from_bytes(packed[i : i + 4], "little", signed=True) for i in range(0, len(packed), 4))
    return Plane(modulus, 1 / modulus, tuple(quads), start - _FLOAT_BIAS + _FLOAT_BIAS_BITS)


@cache
def reducer(modulus: int) -> Reducer:
    """Return the reducer with the fraction `factor / modulus`, in lowest terms, that 32 bits hold best."""
    operands = (factor for factor in range(1, modulus) if math.gcd(factor, modulus) == 1)
    error, factor = min((abs(_centred(factor << 32, modulus)), factor) for factor in operands)
    multiplier, half = (_centred(round(x * 2**32 / modulus), 2**32) for x in (factor, 0.5))
    return Reducer(modulus, multiplier, half, factor, (2**31 - modulus) // max(error, 1))


def longest_sum(moduli: Iterable[int]) -> int:
    """Return how many products of residues may be added before they are reduced: a power of two."""
    terms = min(reducer(modulus).largest // min(modulus // 2 + 1, 128) ** 2 for modulus in moduli)
    return 1 << terms.bit_length() - 1


def _weights(basis: Basis, divisors: Iterable[int]) -> list[int]:
    """Return what each reduced sum is multiplied by, if it is the true residue times its divisor."""
    return [
        cofactor * _centred(inverse * pow(divisor * reducer(modulus).factor, -1, modulus), modulus)
        for modulus, cofactor, inverse, divisor in zip(
            basis.moduli, basis.cofactors, basis.inverses, divisors, strict=True
        )
    ]


@cache
def float_crt(moduli: tuple[int, ...], is_complex: bool) -> FloatCrt:
    """Return the table for these moduli, with limbs so short that float64 sums them without rounding."""
    basis = Basis(moduli)
    width = -(-basis.product.bit_length() // FLOAT_LIMBS)

    def limbs(value: int) -> list[float]:
        found = []
        for limb in range(1, FLOAT_LIMBS):
            found.append(_centred(value, 1 << limb * width))
            value -= found[-1]
        return [float(limb) for limb in (value, *reversed(found))]

    # The sum of a modulus's two planes is twice the real part, and their difference 2i times the imaginary.
    parts = [[1] * len(moduli)]
    if is_complex:
        parts = [[2] * len(moduli), [2 * (_root_of_minus_one(modulus) or 0) for modulus in moduli]]
    weights = (zip(*map(limbs, [*_weights(basis, part), -basis.product]), strict=True) for part in parts)
    limit = basis.capacity * (1 - 2**-10)
    return FloatCrt(len(moduli) * len(parts), limit, tuple(map(tuple, weights)), 1 / basis.product)


@cache
def integer_crt(moduli: tuple[int, ...], limit: int, modulus: int | None) -> IntegerCrt:
    basis = Basis(moduli)
    whole = _weights(basis, [1] * len(moduli))
    fractions = tuple(round(weight * 2**FRACTION_BITS / basis.product) for weight in whole)
    weights = tuple(_centred(weight, modulus or 2**64) for weight in (*whole, -basis.product))
    if modulus is None:
        return IntegerCrt(len(moduli), limit, fractions, weights, None)
    shares = tuple(Number(round(weight * 2**FRACTION_BITS / modulus)) for weight in weights)
    return IntegerCrt(len(moduli), limit, fractions, tuple(Number(w, wide=True) for w in weights), shares)
