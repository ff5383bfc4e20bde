"""`anymul run`, compared with `python`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import anymul

SOURCE = str(Path(anymul.__file__).parents[1])
SURROUNDINGS = """
import os, sys
print(sys.argv, __name__, __file__, __spec__ and __spec__.name, sys.path, sorted(os.environ.items()))
print("numpy" in sys.modules, getattr(sys, "customised", None), sys.stdin.read())
import numpy
print(sys.path, type(numpy.__loader__))
"""


@pytest.fixture
def execute(tmp_path):
    def execute(*command, accelerated=True):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([SOURCE, str(tmp_path / "site")])}
        prefix = [sys.executable, *(["-m", "anymul", "run"] if accelerated else [])]
        done = subprocess.run(
            [*prefix, *command],
            cwd=tmp_path,
            env=environment | {"ANYMUL_LIBRARY": "1"},
            input="typed",
            capture_output=True,
            text=True,
        )
        return done.returncode, done.stdout, done.stderr

    return execute


@pytest.mark.parametrize(
    ("command", "ending", "status"),
    [
        (["tools/main.py", "--profile", "--help", "--", "-m", "two words"], "sys.exit(3)", 3),
        (["-m", "tools.main", "-x"], "numpy.ones((90, 90), int).dot(numpy.ones((80, 90), int))", 1),
    ],
)
def test_a_program_runs_as_under_python(tmp_path, execute, command, ending, status):
    for name, text in (
        ("tools/main", SURROUNDINGS + ending),
        ("site/sitecustomize", "import sys; sys.customised = 1"),
    ):
        (tmp_path / name).parent.mkdir()
        (tmp_path / f"{name}.py").write_text(text)
    result = execute(*command)
    assert result == execute(*command, accelerated=False)
    assert result[0] == status


def test_a_missing_script_gets_pythons_message(execute):
    status, _, message = execute("absent.py")
    assert status == 2
    assert "can't open file" in message


def test_the_profile_tells_who_ran_each_product(execute):
    pytest.importorskip("torch")
    program = """
import anymul, numpy as np
a, b = np.ones((64, 64), int), np.ones((6, 6))
for _ in range(3):
    a @ a, b.dot(b), np.linalg.multi_dot([b, b]), np.tensordot(a, a, 1)
    np.einsum("ij,jk", b, b, optimize=True)
def later():
    import torch
    torch.ones(200, 200) @ torch.ones(200, 200), torch.ones(2, 2) @ torch.ones(2, 2)
later()
raise SystemExit(4)
"""
    status, _, report = execute("--profile", "-c", program)
    assert status == 4
    assert report.startswith("anymul: 17 products took")
    assert set(re.findall(r"% +(\d+) +(\w+) +(.*)", report)) == {
        ("3", "anymul", "numpy.matmul int64[64,64] int64[64,64]"),
        ("6", "NumPy", "numpy.dot float64[6,6] float64[6,6]"),
        ("3", "anymul", "numpy.tensordot int64[64,64] int64[64,64]"),
        ("3", "NumPy", "numpy.einsum 'ij,jk' float64[6,6] float64[6,6]"),
        ("1", "anymul", "torch.mm float32[200,200] float32[200,200]"),
        ("1", "PyTorch", "torch.mm float32[2,2] float32[2,2]"),
    }


def test_a_library_that_cannot_be_accelerated_does_not_stop_the_program(tmp_path, execute):
    (tmp_path / "cupy.py").write_text("")
    status, printed, message = execute("-c", "import cupy; print('done')")
    assert (status, printed) == (0, "done\n")
    assert message.startswith("anymul: cupy is not accelerated: ")
