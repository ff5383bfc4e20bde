"""Finds the shortest path between all pairs of a random graph's vertices, by repeated min-plus squaring.

python examples/shortest_paths.py [--vertices 2048] [--device cuda]
"""

import argparse

import numpy as np

import anymul

NO_PATH = np.iinfo(np.int32).max  # sums saturate, so adding a length to it leaves it so


def shortest_paths(lengths, device=None):
    """Each squaring doubles the number of edges that a path may have. No length may be negative."""
    while True:
        longer = anymul.matmul(lengths, lengths, semiring="min_plus", device=device)
        if np.array_equal(longer, lengths):
            return lengths
        lengths = longer


def main(command_line=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vertices", type=int, default=2048)
    parser.add_argument("--degree", type=float, default=3, help="the mean number of edges from a vertex")
    parser.add_argument("--device")
    options = parser.parse_args(command_line)

    random, shape = np.random.default_rng(0), (options.vertices,) * 2
    is_edge = random.random(shape) < options.degree / options.vertices
    lengths = np.where(is_edge, random.integers(1, 100, shape, np.int32), NO_PATH)
    np.fill_diagonal(lengths, 0)
    paths = shortest_paths(lengths, options.device)
    joined = paths[paths < NO_PATH]
    print(
        f"{joined.size / paths.size:.1%} of the pairs are joined, and the farthest are {joined.max()} apart"
    )


if __name__ == "__main__":
    main()
