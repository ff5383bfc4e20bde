"""Contracts a square lattice of tensors through opt_einsum, with anymul as its back end.

python examples/tensor_network.py [--side 5] [--bond 10]
"""

import argparse
import itertools
import time

import numpy as np
import opt_einsum


def lattice(side, bond):
    """Return the subscripts and tensors of a lattice in which each site shares a bond with each neighbour."""
    rng, labels, terms = np.random.default_rng(0), {}, []
    for row, column in itertools.product(range(side), repeat=2):
        neighbours = [(row - 1, column), (row, column - 1), (row, column + 1), (row + 1, column)]
        bonds = [
            frozenset({(row, column), site}) for site in neighbours if 0 <= min(site) <= max(site) < side
        ]
        terms.append("".join(labels.setdefault(each, opt_einsum.get_symbol(len(labels))) for each in bonds))
    return ",".join(terms) + "->", [rng.random((bond,) * len(term)) for term in terms]


def main(command_line=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=5)
    parser.add_argument("--bond", type=int, default=10)
    options = parser.parse_args(command_line)

    subscripts, tensors = lattice(options.side, options.bond)
    contract = opt_einsum.contract_expression(subscripts, *(tensor.shape for tensor in tensors))
    values = {}
    for backend in ("anymul", "numpy"):
        contract(*tensors, backend=backend)  # the first call compiles
        start = time.perf_counter()
        values[backend] = float(contract(*tensors, backend=backend))
        print(f"{backend:7} {values[backend]:.12e} in {1e3 * (time.perf_counter() - start):.1f} ms")
    return values


if __name__ == "__main__":
    main()
