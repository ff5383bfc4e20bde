"""`anymul explain`, `compile`, `cache`, `tune` and `verify`."""

import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import anymul
from anymul import backends, records
from anymul.cli import app
from anymul.compile import cache
from anymul.compile.workers import Worker

from . import stand_ins

pytestmark = pytest.mark.usefixtures("empty_cache")


def run(*words, status=0):
    result = CliRunner().invoke(app, list(map(str, words)), env={"COLUMNS": "200"}, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_explain_reads_two_files(tmp_path):
    a, b = np.ones((3, 50, 70), np.int8), np.ones((30, 70), np.float32).T
    for name, array in {"a": a, "b": b, "empty": b[:, :0]}.items():
        np.save(tmp_path / name, array)

    def explain(left, right, status=0):
        return run("explain", tmp_path / left, tmp_path / right, "--device", "cpu", status=status)

    assert explain("a.npy", "b.npy").strip() == str(anymul.plan(a, b))
    assert "empty" in explain("a.npy", "empty.npy")
    assert "mismatch" in explain("b.npy", "a.npy", status=1)


def test_explain_says_what_the_call_would_do():
    plan = anymul.plan(np.ones((300, 100), np.int8), np.ones((200, 100), np.int8).T, dtype="int32")
    output = run(
        "explain", "300x200x100:int8", "--layout", "nt", "--into", "int32", "--device", "cpu", "--source"
    )
    assert str(plan) in output
    assert plan.source() in output
    assert all(word in output for word in ("kernel", "recipe", "config", "scratch", "cost model", "roofline"))


def multiply_without_a_compiler():
    fetch = cache.fetch
    cache.fetch = lambda key, compile_binary: fetch(key, lambda: 1 / 0)
    return anymul.matmul(np.ones((300, 400), np.float32), np.ones((400, 200), np.float32)).sum()


def test_a_cache_filled_ahead_of_time_needs_no_compiler(tmp_path):
    (tmp_path / "shapes.csv").write_text("m,n,k\n300,200,400\n")
    run("compile", tmp_path / "shapes.csv", "--target", backends.find("cpu").architecture)
    worker = Worker()
    try:
        assert worker.call(multiply_without_a_compiler, timeout=60) == 300 * 200 * 400
    finally:
        worker.close()


def test_cache_shows_bounds_and_clears(empty_cache):
    cache.fetch(("kernel",), lambda: b"code")
    records.write(records.folder() / "cpu.json", backends.find("cpu"), {"key": {}})
    (empty_cache / "notes.txt").write_text("the user's")
    assert "kernels  1, taking 36 bytes of at most 5.0 MB" in run("cache", "--limit", "5MB")
    assert "kernels  0, taking 0 bytes of at most 5.0 MB\nrecords  1" in run("cache", "--clear")
    assert "records  0" in run("cache", "--clear-records")
    assert (empty_cache / "notes.txt").exists()


def test_tune_finds_the_products_of_a_program(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(anymul.__file__).parents[1]))
    script = (
        "import anymul, numpy\nfor m in 63, 64, 64: anymul.matmul(numpy.ones((m, 32)), numpy.ones((32, 48)))"
    )
    output = run("tune", "--budget", 8, "--", sys.executable, "-c", script)
    assert output.count("float64 @ (32, 48)") == 1
    assert "your tuning record" in anymul.plan(np.ones((64, 32)), np.ones((32, 48))).reason


def test_tune_exports_only_to_a_file_of_records(tmp_path):
    (tmp_path / "thesis.txt").write_text("chapter 1")
    assert "--export" in run("tune", 64, "--export", tmp_path / "thesis.txt", status=1)
    assert (tmp_path / "thesis.txt").read_text() == "chapter 1"


def test_verify_passes_the_cpu():
    output = run("verify", "--device", "cpu", "--dtype", "float32,int8", "--shape", "40x30x50", "--all")
    assert "lognormal_10" in output
    assert "FAILED" not in output


def test_verify_fails_a_wrong_kernel(monkeypatch):
    monkeypatch.setattr(backends.find("cpu"), "kernels", [stand_ins.Planted("skips rows")])
    assert "rows 4-8 never written" in run(
        "verify", "--device", "cpu", "--dtype", "float32", "--shape", 9, status=1
    )


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("tune 12x", "'12x' is not a shape"),
        ("tune missing.csv", "missing.csv"),
        ("explain 64 --kernel magic", "no kernel 'magic'"),
        ("explain 64 --modulus 7", "integer operands"),
        ("explain 64 --precision low", "precision"),
        ("compile 64 --target z80", "z80"),
        ("cache --limit lots", "'lots' is not a size"),
        ("cache --limit 5", "no unit"),
        ("verify --dtype float7", "float7"),
        ("verify quantized --dtype float7", "float7"),
        ("explain a.npy", "explain A.npy B.npy"),
        ("explain a.npy b.npy", "a.npy"),
    ],
)
def test_bad_input_gets_one_line(words, cause):
    (line,) = run(*words.split(), status=1).splitlines()
    assert cause in line
