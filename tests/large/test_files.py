import errno
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

from anymul.cli import app
from anymul.large import blocks, files


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def numbers(*shape, dtype="f4", order="C"):
    return np.random.default_rng(sum(shape)).integers(0, 9, shape).astype(dtype, order=order)


def multiply(a, b, *options, output="c.npy"):
    for name, array in (("a.npy", a), ("b.npy", b)):
        if array is not None:
            np.save(name, array)
    return CliRunner().invoke(app, ["multiply", "a.npy", "b.npy", "-o", output, *options])


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (numbers(70, 300), numbers(300, 50)),
        (numbers(70, 300, dtype=">f4", order="F"), numbers(300, 50, dtype=">i2")),
        (numbers(3, 1, 20, 30, order="F"), numbers(4, 30, 20)),
        (numbers(9000, dtype="i1"), numbers(9000, dtype="i1")),
        (numbers(40), numbers(3, 40, 90)),
        (numbers(30, 900) == 0, numbers(900, 30) == 1),
        (numbers(9, 400, dtype="g"), numbers(400, 9, dtype="c16")),
        (numbers(4, 0), numbers(0, 4)),
        (numbers(0, 4), numbers(4, 4)),
    ],
    ids=lambda x: f"{x.dtype}{x.shape}",
)
def test_whatever_numpy_saves(a, b):
    outcome = multiply(a, b, "--memory", "8kB")
    wraps = a.dtype.kind in "iu" and (a @ b != a.astype(float) @ b).any()
    assert (outcome.exit_code, bool(outcome.output)) == (0, wraps)
    np.testing.assert_array_equal(np.load("c.npy"), a @ b, strict=True)


def test_dtype_and_modulus():
    a, b = np.full((3, 5000), 100, np.int8), np.full((5000, 2), -100, np.int8)
    multiply(a, b, "--memory", "4kB", "--dtype", "int32")
    np.testing.assert_array_equal(np.load("c.npy"), np.full((3, 2), -50_000_000, np.int32), strict=True)
    multiply(a, b, "--memory", "4kB", "--modulus", "127")
    np.testing.assert_array_equal(np.load("c.npy"), np.full((3, 2), -50_000_000 % 127))


def test_output_may_be_an_input_and_keeps_its_mode(folder):
    a = numbers(60, 60)
    np.save("a.npy", a)
    os.chmod("a.npy", 0o640)
    assert multiply(None, a, "--memory", "8kB", output="a.npy").exit_code == 0
    np.testing.assert_array_equal(np.load("a.npy"), a @ a)
    assert os.stat("a.npy").st_mode & 0o777 == 0o640
    assert sorted(os.listdir(folder)) == ["a.npy", "b.npy"]


def truncated(length):
    def write():
        np.save("a.npy", numbers(4, 4))
        os.truncate("a.npy", length)

    return write


@pytest.mark.parametrize(
    ("write", "options", "cause"),
    [
        (lambda: None, [], "No such file"),
        (truncated(150), [], "a.npy is not a readable .npy file: it is truncated"),
        (truncated(40), [], "a.npy is not a readable"),
        (lambda: Path("a.npy").write_bytes(b"\x93NUMPY\1\0\4\0{((\n"), [], "a.npy is not a readable"),
        (truncated(0), [], "a.npy is not a readable"),
        (lambda: np.save("a.npy", np.array([[{}]])), [], "Python objects"),
        (lambda: np.save("a.npy", np.array([["x"]])), [], "not numbers"),
        (lambda: np.save("a.npy", numbers(4, 5)), [], "(4, 5) @ (4, 4)"),
        (lambda: np.save("a.npy", numbers(4, 4)), ["--dtype", "int8"], "Cannot cast"),
        (lambda: np.save("a.npy", numbers(4, 4)), ["--dtype", "bfloat16"], "cannot hold bfloat16"),
        (lambda: np.save("a.npy", numbers(4, 4)), ["--memory", "much"], "not a size"),
        (lambda: np.save("a.npy", numbers(4, 4)), ["--memory", "2B"], "too few"),
        (lambda: np.save("a.npy", numbers(4, 4)), ["--device", "abacus"], "abacus"),
        (lambda: np.save("a.npy", numbers(4, 4)), ["-o", "."], "not a regular file"),
    ],
)
def test_bad_input_gives_one_line(write, options, cause):
    write()
    outcome = multiply(None, numbers(4, 4), *options)
    assert outcome.exit_code == 1 and outcome.output.count("\n") == 1 and cause in outcome.output
    assert not os.path.exists("c.npy")


def fill_disk(*arguments, **options):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (blocks.Series, "finish", lambda *_: signal.raise_signal(signal.SIGINT)),
        (blocks.Series, "finish", lambda *_: signal.raise_signal(signal.SIGTERM)),
        (np.memmap, "flush", fill_disk),
        (shutil, "disk_usage", lambda path: SimpleNamespace(free=100)),
    ],
)
def test_failure_leaves_the_old_file_whole(folder, monkeypatch, owner, name, fault):
    a, b = numbers(20, 900), numbers(900, 20)
    monkeypatch.setattr(owner, name, fault)
    assert multiply(a, b, "--memory", "8kB", output="a.npy").exit_code != 0
    np.testing.assert_array_equal(np.load("a.npy"), a)
    assert sorted(os.listdir(folder)) == ["a.npy", "b.npy"]


@pytest.mark.parametrize(("dtype", "m", "k"), [(">f4", 1000, 1000), ("f2", 300, 20_000)])
def test_allocations_stay_within_the_limit(folder, dtype, m, k):
    np.save("a.npy", numbers(m, k, dtype=dtype) / 8)
    np.save("b.npy", numbers(k, m, dtype=dtype) / 8)
    paths = [folder / name for name in ("a.npy", "b.npy", "c.npy")]
    files.multiply(*paths, 2_000_000)  # compiles
    tracemalloc.start()
    files.multiply(*paths, 2_000_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= 2_000_000


@pytest.mark.parametrize("name", ["SIGHUP", "SIGTERM", "SIGQUIT", "SIGUSR1", "SIGXCPU"])
def test_a_signal_leaves_nothing_behind(folder, name):
    np.save("a.npy", np.ones((0, 0)))
    script = f"""
import numpy, signal
from anymul.cli import app
signal.signal(signal.{name}, signal.SIG_DFL)
numpy.memmap.flush = lambda self: signal.raise_signal(signal.{name})
app(["multiply", "a.npy", "a.npy", "-o", "c.npy"])"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    status = subprocess.run([sys.executable, "-c", script], env=environment, check=False).returncode
    assert (status, os.listdir(folder)) == (128 + getattr(signal, name), ["a.npy"])


def test_a_hangup_that_is_ignored_stays_ignored(monkeypatch):
    monkeypatch.setattr(np.memmap, "flush", lambda _: signal.raise_signal(signal.SIGHUP))
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert multiply(numbers(2, 2), numbers(2, 2)).exit_code == 0
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_inputs_can_be_transposed_and_dtypes_abbreviated():
    a, b = numbers(2, 300, 20), numbers(10, 300)
    multiply(a, b, "--transpose-a", "--transpose-b", "--memory", "8kB", "--dtype", "fp64")
    np.testing.assert_array_equal(np.load("c.npy"), a.mT.astype("f8") @ b.T, strict=True)


@pytest.mark.parametrize("dtype", ["i1", "u2", "i8"])
@pytest.mark.parametrize("memory", ["2kB", "1GB"])
def test_it_says_when_one_sum_has_wrapped(dtype, memory):
    a, b = np.zeros((2, 30, 90), dtype), np.eye(90, 40, dtype=dtype)
    a[1, 29, 39] = np.iinfo(dtype).max
    assert not multiply(a, b, "--memory", memory).output
    a[1, 29, 89] = b[89, 39] = 1
    assert "wrapped" in multiply(a, b, "--memory", memory).output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("a.npz a.npy -o c.npy", ".npz or other zip"),
        ("a.csv a.npy -o c.npy", "convert CSV"),
        ("a.npy a.npy -o c.csv", "should end in .npy"),
        ("a.npy a.npy -o c.npy --memory 2", "no unit"),
    ],
)
def test_common_mistakes_are_named(arguments, cause):
    for save, name in ((np.save, "a.npy"), (np.savez, "a.npz"), (np.savetxt, "a.csv")):
        save(name, np.ones((2, 2)))
    result = CliRunner().invoke(app, ["multiply", *arguments.split()])
    assert result.exit_code == 1 and cause in result.output
