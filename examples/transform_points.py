"""Moves a point cloud: rigidly, and then with a rotation of its own for every point.

python examples/transform_points.py [--points 1000000]
"""

import argparse

import numpy as np

import anymul


def about_z(angles):
    """A rotation matrix for each angle."""
    cos, sin, zero = np.cos(angles), np.sin(angles), np.zeros_like(angles)
    entries = [cos, -sin, zero, sin, cos, zero, zero, zero, zero + 1]
    return np.stack(entries, axis=-1).reshape(*np.shape(angles), 3, 3)


def move(points, rotation, shift):
    """One pass over the cloud: the shift is added inside the kernel."""
    return anymul.linear(points, rotation, shift)


def twist(points):
    """Turns each point by an angle that equals its height: a stack of tiny products."""
    return anymul.matmul(about_z(points[:, 2]), points[:, :, None])[:, :, 0]


def main(command_line=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=1_000_000)
    options = parser.parse_args(command_line)

    points = np.random.default_rng(0).standard_normal((options.points, 3), np.float32)
    moved = move(points, about_z(np.float32(np.pi / 2)), np.float32([10, 0, 0]))
    for name, cloud in {"given": points, "moved": moved, "twisted": twist(moved)}.items():
        print(f"{name:8} centre {cloud.mean(axis=0, dtype=np.float64).round(2)}")


if __name__ == "__main__":
    main()
