"""The examples, at small sizes, and what the command line does with contractions."""

import json
import runpy
from pathlib import Path

import pytest
from typer.testing import CliRunner

import anymul
from anymul.bench.contractions import cases
from anymul.cli import app

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("orbital_transform", "--orbitals=9 --occupied=3"), ("tensor_network", "--side=3 --bond=3")],
)
def test_an_example_agrees_with_numpy(name, sizes):
    ours, numpys = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](sizes.split()).values()
    assert ours == pytest.approx(numpys, rel=1e-12) and ours != 0


def run(line):
    return CliRunner().invoke(app, line.split())


def test_bench_checks_and_times(tmp_path):
    path = tmp_path / "results.json"
    outcome = run(
        f"bench contractions gates --device cpu --small --only dac,|3.and.7 --budget 0 --json {path}"
    )
    assert outcome.exit_code == 0, outcome.output
    results = json.loads(path.read_text())["results"]
    assert [result["dtype"] for result in results] == ["float32", "float64", "complex64"]
    assert {"anymul", "numpy"} <= results[0]["seconds"].keys() and "numpy copy" in results[2]["seconds"]
    assert len(cases.contractions("cpu")) == 24 and len(cases.gates("cpu")) == 24 * 23 // 2


@pytest.mark.parametrize("command", ["bench --budget 0", "verify"])
def test_a_wrong_result_fails(command, monkeypatch):
    line, einsum = f"{command} aebf,fce->abc:6 --device cpu --dtype float32", anymul.einsum
    assert run(line).exit_code == 0
    monkeypatch.setattr(anymul, "einsum", lambda *given, **options: einsum(*given, **options) * 1.001)
    outcome = run(line)
    assert outcome.exit_code == 1 and "FAILED" in outcome.output


def test_explain_shows_each_step_and_any_copy():
    shown = run("explain abc,cd,be->dea:64,d=24 --device cpu").output
    assert shown.count("step ") == 2 and "copy" not in shown
    assert "over several axes" in run("explain aebf,dfce->abcd:16 --device cpu").output
    assert (
        "A transposed in a copy" in run("explain aebf,efc->abc:32,e=4,f=4 --device cpu --kernel small").output
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bench ab,bc->ac", "not a contraction such as"),
        ("bench ab,bc->ac:a=4,b=4", "no length for 'c'"),
        ("bench ab,bc,cd->ad:4", "two operands"),
        ("bench contractions --dtype int8", "float32, float64"),
        ("bench contractions --order F", "K or C"),
        ("bench contractions 64x64x64", "no other target"),
    ],
)
def test_bad_input_is_named(line, message):
    outcome = run(f"{line} --device cpu")
    assert outcome.exit_code == 1 and message in outcome.output


def test_a_contraction_takes_an_abbreviated_dtype():
    assert "float16" in run("explain ab,bc->ac:8 --dtype fp16 --device cpu").output
