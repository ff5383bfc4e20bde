"""The scripts in examples/, at small sizes."""

import math
import runpy
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.mark.parametrize(("flag", "tolerance"), [("--decode=2", 1e-5), ("--decode=0 --autocast", 1e-2)])
def test_gpt2(flag, tolerance, device, planned, capsys):
    sizes = "--layers=1 --width=32 --vocabulary=101 --batch=2 --tokens=16 --steps=4 --rounds=1"
    losses = example("gpt2")["main"](f"{sizes} --device={device} {flag}".split())
    assert losses["anymul"] == pytest.approx(losses["PyTorch"], abs=tolerance)
    assert losses["anymul"][-1] < losses["anymul"][0]
    assert planned
    assert "differ" not in capsys.readouterr().out


def test_fused_layer(device, capsys):
    example("fused_layer")["main"](f"--shape 16 24 32 --seconds 0.01 --device {device}".split())
    assert capsys.readouterr().out.count("x eager") == 3


def test_count_triangles(capsys):
    example("count_triangles")["main"](["--vertices=300", "--density=1"])
    assert capsys.readouterr().out == f"{math.comb(300, 2)} edges, {math.comb(300, 3)} triangles\n"


def test_transform_points(capsys):
    script = example("transform_points")
    points = np.float32([[1, 0, np.pi / 2], [0, 2, np.pi]])
    np.testing.assert_allclose(script["twist"](points), [[0, 1, np.pi / 2], [0, -2, np.pi]], atol=1e-6)
    moved = script["move"](points, script["about_z"](np.float32(np.pi)), np.float32([1, 1, 0]))
    np.testing.assert_allclose(moved, [[0, 1, np.pi / 2], [1, -1, np.pi]], atol=1e-6)
    script["main"](["--points=1000"])
    assert "twisted" in capsys.readouterr().out
