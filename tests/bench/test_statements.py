"""`anymul bench accelerate` and `anymul bench jit`."""

import json

import pytest
from typer.testing import CliRunner

from anymul.cli import app
from anymul.hooks import routing


def bench(*arguments):
    return CliRunner().invoke(
        app, ["bench", "--device", "cpu", "--small", "--budget", "0", *map(str, arguments)]
    )


@pytest.mark.parametrize(
    ("target", "only"),
    [("accelerate", "einsum,stacks"), ("jit", "gradient,stacks"), ("rewritten", "tensor-vector,log,gelu")],
)
def test_rows_are_checked_and_timed(tmp_path, target, only):
    pytest.importorskip("jax")
    outcome = bench(target, "--only", only, "--json", tmp_path / "out")
    assert outcome.exit_code == 0, outcome.output
    results = json.loads((tmp_path / "out").read_text())["results"]
    assert [(x["name"], x["agrees"], x["seconds"] > 0) for x in results] == [
        (x, True, True) for x in only.split(",")
    ]


def test_a_wrong_result_gets_no_speed(monkeypatch):
    monkeypatch.setattr(routing.Router, "_taken", lambda router, compute, *_: compute() + 1)
    outcome = bench("accelerate", "--only", "half-dot,einsum")
    assert outcome.exit_code == 1
    assert "WRONG" in outcome.output


def test_functions_are_checked_and_timed(monkeypatch):
    def functions(only):
        return CliRunner().invoke(
            app, ["bench", "functions", "--device", "cpu", "--budget", "0", "--only", only]
        )

    outcome = functions("(grouped|nearest five|tensordot), (numpy|torch), (tiny|medium, changing)")
    assert outcome.exit_code == 0 and "grouped, torch, medium, changing" in outcome.output, outcome.output
    monkeypatch.setattr(routing.Router, "_taken", lambda router, compute, *_: compute() + 1)
    outcome = functions("accelerate int32, numpy, medium$")
    assert outcome.exit_code == 1 and "WRONG" in outcome.output
