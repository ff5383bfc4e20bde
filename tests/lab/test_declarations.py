"""Reading a declaration, and compiling CUDA kernels without a GPU."""

import re

import pytest
from typer.testing import CliRunner

from anymul import lab
from anymul.cli import app
from anymul.core import dtypes

pytest.importorskip("cuda.core")

LAUNCH = "// anymul: grid = 1\n// anymul: block = 1\n"


def written(folder, name, text):
    (folder / name).write_text(text)
    return folder / name


def test_tunables_requirements_and_overrides(tmp_path):
    text = """
    // anymul: X = range(8, 33, 8)
    // anymul: Y = 1, 2
    // anymul: require = X * Y <= 32
    // anymul: require = k % X == 0
    // anymul: block = X, Y
    // anymul: layout = ntt
    """
    kernel = lab.load(written(tmp_path, "k.cu", text), grid="cdiv(n, X), m", Y=[2], dtype="float16")
    problem = kernel.problem(5, 100, 24)
    assert list(map(str, kernel.declaration.variants())) == ["X=8 Y=2", "X=16 Y=2"]
    (variant,) = kernel.candidates(problem)
    assert kernel.declaration.extent("grid", kernel.values(problem, variant)) == (13, 5, 1)
    assert [view.strides for view in problem.views] == [(24, 1), (1, 24), (1, 5)]
    assert problem.c.dtype is dtypes.float16


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("gird = 1", "'gird' is not one of"),
        ("grid = cdiv(n, TILE)", "TILE is not known here"),
        ("grid = cdiv(n", "never closed"),
        ("grid = open('x')", "open is not known here"),
        ("grid = n.__class__", "only arithmetic"),
        ("TILE = 0.5, 1", "whole numbers"),
        ("dtype = single", "dtype must be one of"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, complaint):
    path = written(tmp_path, "k.cu", f"{LAUNCH}// anymul: {line}\n")
    with pytest.raises(ValueError, match=f"{re.escape(str(path))}:3: .*{complaint}"):
        lab.load(path)


@pytest.mark.parametrize(
    ("name", "text", "options", "complaint"),
    [
        ("k.txt", "", [], "must end in .cu"),
        ("k.cu", "", [], "does not declare its grid"),
        ("k.cu", LAUNCH, ["--device", "cpu"], "runs on cuda, not on cpu"),
        ("k.cu", LAUNCH, ["--shapes", "2x3"], "is not a shape"),
        ("k.cu", LAUNCH + "// anymul: require = 1 > 2", ["--target", "sm_90"], "no variant"),
    ],
)
def test_the_command_refuses_in_one_line(tmp_path, name, text, options, complaint):
    result = CliRunner().invoke(app, ["lab", str(written(tmp_path, name, text)), *options])
    assert result.exit_code == 1
    assert complaint in result.output
    assert result.output.count("\n") == 1


def test_every_variant_of_the_cuda_ladder_compiles():
    report = lab.compile_for("sm_90")
    assert report.passed, str(report)
    assert len(report.entries) == 7
    wmma = report.entries[5]
    assert wmma.kernel.binary(wmma.kernel.problem(1, 1, 1), wmma.variants[0]).cubin.startswith(b"\x7fELF")


def test_compile_errors_point_at_the_users_line(tmp_path):
    cuda = (
        LAUNCH + "__global__ void matmul(int m, int n, int k, float *a, float *b, float *c) {\n*c = typo;\n}"
    )
    triton = "# anymul: grid = 1\nimport triton\n\n@triton.jit\ndef matmul(m, n, k, a, b, c):\n    x = typo\n"
    report = lab.compile_for("sm_80", written(tmp_path, "k.cu", cuda), written(tmp_path, "k.py", triton))
    assert not report.passed
    assert re.search(r'k\.cu\(4\): error: identifier "typo"', str(report)), str(report)
    assert re.search(r"k\.py:6: .*typo", str(report), re.DOTALL), str(report)


def test_a_wrong_signature_is_shown_the_right_one(tmp_path):
    def cuda(name, parameters, function="matmul"):
        return written(tmp_path, f"{name}.cu", f"{LAUNCH}__global__ void {function}({parameters}) {{}}")

    triton = "# anymul: grid = 1\nimport triton\n@triton.jit\ndef matmul(a, b, c, M, N, K):\n    pass\n"
    report = lab.compile_for(
        "sm_80",
        cuda("order", "float *a, float *b, float *c, int m, int n, int k"),
        cuda("double", "int m, int n, int k, double *a, double *b, double *c"),
        written(tmp_path, "k.py", triton),
        cuda("name", "int m, int n, int k, float *a, float *b, float *c", "gemm"),
        cuda("right", "const int m, unsigned n, int k, const float4 *__restrict__ a, void *b, float *c"),
    )
    order, double, python, name, right = ("".join(entry.faults.values()) for entry in report.entries)
    expected = "__global__ void matmul(int m, int n, int k, const float *a, const float *b, float *c)"
    assert expected in order
    assert expected in double
    assert "must be def matmul(m, n, k, a, b, c, ...)" in python
    assert "has no kernel matmul" in name
    assert not right
