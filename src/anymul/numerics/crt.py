"""CRT bases: a wide integer product as int8 products modulo coprime numbers, and the way back.

Let `y[i]` be congruent to `x * inverses[i]` modulo `moduli[i]`. By the Chinese remainder theorem

    x = sum(y[i] * cofactors[i]) - q * product,    where q = round(sum(y[i] / moduli[i])),

as long as `|x|` is less than half the product. The inverses can be folded into one operand's residues.
This is the integer core of Ozaki scheme II (Ozaki, Uchino and Imamura, 2025).
"""

from __future__ import annotations

import bisect
import math
from dataclasses import dataclass


def _coprime_from_the_top(largest: int) -> tuple[int, ...]:
    chosen: list[int] = []
    for candidate in range(largest, 1, -1):
        if math.gcd(candidate, math.prod(chosen)) == 1:
            chosen.append(candidate)
    return tuple(chosen)


MODULI = _coprime_from_the_top(256)  # a residue nearest to zero fits an int8, in which 128 wraps to -128
_MARGIN = 1 - 2**-10  # keeps the sum that gives q clear of a tie, even in float32


@dataclass(frozen=True)
class Basis:
    moduli: tuple[int, ...]

    @property
    def product(self) -> int:
        return math.prod(self.moduli)

    @property
    def capacity(self) -> int:
        """The largest magnitude that is rebuilt safely."""
        numerator, denominator = _MARGIN.as_integer_ratio()
        return self.product * numerator // (2 * denominator)

    @property
    def cofactors(self) -> tuple[int, ...]:
        return tuple(self.product // modulus for modulus in self.moduli)

    @property
    def inverses(self) -> tuple[int, ...]:
        """The inverse of each cofactor, modulo its modulus."""
        return tuple(pow(cofactor, -1, m) for cofactor, m in zip(self.cofactors, self.moduli, strict=True))


_BASES = [Basis(MODULI[:count]) for count in range(1, len(MODULI) + 1)]
_CAPACITIES = [basis.capacity for basis in _BASES]


def basis_for(magnitude: int) -> Basis:
    """Return the fewest moduli that rebuild every integer from `-magnitude` to `magnitude`."""
    return _BASES[bisect.bisect_left(_CAPACITIES, magnitude)]


def basis_modulo(modulus: int, k: int) -> Basis:
    """Return the basis for sums of `k` products of the residues modulo `modulus` that are nearest to zero.

    A modulus that fits a byte is its own basis: the rebuilt sum is then only congruent, which is enough.
    """
    return Basis((modulus,)) if modulus <= MODULI[0] else basis_for(k * (modulus // 2) ** 2)
