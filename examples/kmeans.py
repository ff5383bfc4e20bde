"""Clusters points by Lloyd's algorithm, whose costly step is a search for each point's nearest centre.

python examples/kmeans.py [--points 200000] [--clusters 256] [--device cuda]
"""

import argparse

import numpy as np

import anymul


def kmeans(points, centres, steps, device=None):
    """Return the centres, each point's cluster, and the mean squared distance before each step."""
    errors = []
    for _ in range(steps):
        squares, labels = (x[:, 0] for x in anymul.nearest(points, centres, 1, "sqeuclidean", device=device))
        errors.append(squares.mean())
        sums, counts = np.zeros(centres.shape), np.bincount(labels, minlength=len(centres))[:, None]
        np.add.at(sums, labels, points)
        centres = np.where(counts > 0, sums / np.maximum(counts, 1), centres).astype(points.dtype)
    return centres, labels, errors


def main(command_line=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=200_000)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--clusters", type=int, default=256)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--device")
    options = parser.parse_args(command_line)

    random = np.random.default_rng(0)
    sources = 3 * random.standard_normal((options.clusters, options.width), np.float32)
    points = sources[random.integers(options.clusters, size=options.points)]
    points += random.standard_normal(points.shape, np.float32)
    for step, error in enumerate(
        kmeans(points, points[: options.clusters], options.steps, options.device)[2]
    ):
        print(f"step {step}: mean squared distance {error:.2f}")


if __name__ == "__main__":
    main()
