"""Transforms two-electron integrals to molecular orbitals, and sums the MP2 correlation energy.

python examples/orbital_transform.py [--orbitals 64] [--occupied 12]
"""

import argparse
import time

import numpy as np

import anymul


def model(orbitals, occupied):
    """Return random integrals with the symmetry of real ones, orthogonal orbitals, and their energies."""
    rng = np.random.default_rng(0)
    factors = rng.standard_normal((orbitals, orbitals, orbitals)) / orbitals
    factors += factors.transpose(0, 2, 1)
    coefficients, _ = np.linalg.qr(rng.standard_normal((orbitals, orbitals)))
    energies = np.linspace(-1, 1, orbitals) + np.where(np.arange(orbitals) < occupied, -1, 1)
    return anymul.einsum("xpq,xrs->pqrs", factors, factors), coefficients, energies


def mp2_energy(einsum, integrals, coefficients, energies, occupied):
    """The four indices are transformed one at a time, in the order that takes least work."""
    holes, particles = coefficients[:, :occupied], coefficients[:, occupied:]
    iajb = einsum("pqrs,pi,qa,rj,sb->iajb", integrals, holes, particles, holes, particles, optimize=True)
    gaps = energies[:occupied, None] - energies[occupied:]
    amplitudes = iajb / np.add.outer(gaps, gaps)
    return 2 * einsum("iajb,iajb->", amplitudes, iajb) - einsum("iajb,ibja->", amplitudes, iajb)


def main(command_line=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--orbitals", type=int, default=64)
    parser.add_argument("--occupied", type=int, default=12)
    options = parser.parse_args(command_line)

    arguments, energies = (*model(options.orbitals, options.occupied), options.occupied), {}
    for name, einsum in {"anymul": anymul.einsum, "NumPy": np.einsum}.items():
        mp2_energy(einsum, *arguments)  # the first call compiles
        start = time.perf_counter()
        energies[name] = mp2_energy(einsum, *arguments)
        print(f"{name:7} {energies[name]:.12f} in {1e3 * (time.perf_counter() - start):.1f} ms")
    return energies


if __name__ == "__main__":
    main()
