"""Counts a random graph's triangles exactly, in integers.

python examples/count_triangles.py [--vertices 4096] [--device cuda]
"""

import argparse

import numpy as np

import anymul


@anymul.epilogue
def along_edges(paths, adjacency):
    return paths * adjacency


def count_triangles(adjacency, device=None):
    """Each path of two steps whose ends are adjacent closes a triangle, and each triangle has six."""
    closed = anymul.matmul(
        adjacency, adjacency, dtype=np.int32, epilogue=along_edges(adjacency), device=device
    )
    return int(closed.sum(dtype=np.int64)) // 6


def main(command_line=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vertices", type=int, default=4096)
    parser.add_argument("--density", type=float, default=0.1, help="the chance of each edge")
    parser.add_argument("--device")
    options = parser.parse_args(command_line)

    upper = np.triu(np.random.default_rng(0).random((options.vertices,) * 2) < options.density, 1)
    adjacency = (upper | upper.T).astype(np.int8)
    print(f"{upper.sum()} edges, {count_triangles(adjacency, options.device)} triangles")


if __name__ == "__main__":
    main()
