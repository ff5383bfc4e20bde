"""The ladders, planted faults and the page."""

import html
import re
import shutil

import pytest
from typer.testing import CliRunner

from anymul import lab
from anymul.cli import app
from anymul.lab import session
from anymul.lab.kernel import CompileError

DEVICES = [pytest.param("opencl", marks=pytest.mark.opencl), pytest.param("cuda", marks=pytest.mark.gpu)]
DIALECTS = {
    "opencl": (".cl", "kernel", "global", "get_global_id(0)", "get_global_id(1)"),
    "cuda": (".cu", "__global__", "", "blockIdx.x * blockDim.x + threadIdx.x", "blockIdx.y"),
}


def planted(folder, kind, name="planted", skip="false", first="0", last="k", then="", declared=""):
    suffix, qualifier, space, column, row = DIALECTS[kind]
    path = folder / f"{name}{suffix}"
    path.write_text(f"""// anymul: block = 8
    // anymul: grid = cdiv(n, 8), m
    {qualifier} void matmul(int m, int n, int k, {space} float *a, {space} float *b, {space} float *c) {{
        const int column = {column}, row = {row};
        if (column >= n || {skip}) return;
        float sum = {first};
        for (int i = 0; i < {last}; i++) sum += a[row * k + i] * b[i * n + column];
        c[row * n + column] = sum;
        {then}
    }}
    {declared}""")
    return path


@pytest.mark.parametrize("kind", DEVICES)
def test_the_ladder_verifies_and_is_timed(kind):
    report = lab.run(device=kind, shapes=["9x7x17"], budget=0)
    assert report.passed, str(report)
    for entry in report.entries:
        assert entry.verified == dict.fromkeys(entry.variants, len(session.EDGE_SHAPES))
        if kind == "opencl" and shutil.which("oclgrind"):
            assert entry.sanitized, str(report)
        assert not any("threads for each element" in note for note in entry.notes)
        (measured,) = entry.measurements
        assert min(measured.upload, measured.seconds, measured.download, *measured.peers.values()) > 0
        assert {"one CPU thread", "anymul"} <= set(measured.peers)
        assert measured.score < 16
    assert report.entries[2 if kind == "cuda" else 1].measurements[0].resources.shared >= 2 * 8 * 8 * 4


@pytest.mark.parametrize("kind", DEVICES)
def test_planted_faults_are_named(kind, tmp_path):
    faults = {
        "rows 128-258 never written": {"skip": "row >= 128"},
        "4 bytes written outside the result": {"then": "c[m * n] = 1;"},
        "k = 66 left out of the sums": {"last": "k - 1"},
        "it reads outside a or b": {"last": "k + 1"},
        "rows 5 of columns 0-134 are wrong": {"then": "if (row == 5) c[row * n + column] += 1;"},
        "it adds to what c held": {"first": "c[row * n + column]"},
        r"\.(cl:9:|cu\(9\)).*typo": {"then": "typo;"},
    }
    paths = [planted(tmp_path, kind, f"k{i}", **fault) for i, fault in enumerate(faults.values())]
    report = lab.run(*paths, shapes=[8])
    for entry, expected in zip(report.entries, faults, strict=True):
        assert re.search(expected, "".join(entry.faults.values())), str(report)
        assert not entry.measurements


@pytest.mark.opencl
def test_a_log_that_ignores_the_line_directive_is_mended(tmp_path, monkeypatch):
    from anymul.backends.opencl.runtime import compiler

    def refuse(device, source, options):
        line = 1 + [text.strip() for text in source.splitlines()].index("typo;")
        raise compiler.BuildError(f"<kernel>:{line}:9: error: use of undeclared identifier 'typo'")

    monkeypatch.setattr(compiler, "build_source", refuse)
    path = planted(tmp_path, "opencl", then="typo;")
    kernel = lab.load(path)
    problem = kernel.problem(8, 8, 8)
    with pytest.raises(CompileError, match=re.escape(f"{path.name}:9:9: error")):
        kernel.build(problem, kernel.candidates(problem)[0])


@pytest.mark.opencl
def test_mistakes_of_form_are_named_before_a_kernel_runs(tmp_path):
    wide, double = (planted(tmp_path, "opencl", name) for name in ("wide", "double"))
    wide.write_text(wide.read_text().replace("int m", "long m"))
    double.write_text(double.read_text().replace("float *b", "double *b"))
    typo = planted(tmp_path, "opencl", "typo", then="typo;", declared="// anymul: X = 1, 2")
    threads = lab.load(planted(tmp_path, "opencl", "threads", skip="true"), grid="n, m")
    lines = lab.run(wide, double, typo, threads, shapes=[8]).summary().splitlines()
    expected = "must be kernel void matmul(int m, int n, int k, global const float *a, global const float *b,"
    assert sum(expected in line for line in lines) == 2
    (error,) = (line for line in lines if "undeclared" in line)
    assert error.startswith("FAILED X=1 and 1 more: it did not compile: ")
    assert "it starts 8 threads for each element of c" in lines[-1]


@pytest.mark.opencl
def test_a_hang_or_a_crash_costs_one_process(tmp_path):
    endless = planted(tmp_path, "opencl", "endless", then="while (*(volatile global float *)a < INFINITY) {}")
    assert "it hung" in str(lab.run(endless, timeout=3))
    abort = "if (BAD) *(volatile global float *)(size_t)(k < 0) = 1;"
    mixed = planted(tmp_path, "opencl", then=abort, declared="// anymul: BAD = 1, 0")
    (entry,) = lab.run(mixed, shapes=[8]).entries
    assert list(map(str, entry.faults)) == ["BAD=1"]
    assert str(entry.measurements[0].variant) == "BAD=0"


@pytest.mark.opencl
def test_the_page_keeps_names_and_logs_as_text(tmp_path):
    name = "_<b onload=x>&$x^$"
    good = planted(tmp_path, "opencl", name, declared="// anymul: require = k % 16 == 0")
    broken = planted(tmp_path, "opencl", "broken", then="\n#error <script>alert(1)</script>")
    arguments = [good, broken, "--shapes", "16,17", "--report", tmp_path / "lab.html"]
    result = CliRunner().invoke(app, ["lab", *map(str, arguments)])
    assert result.exit_code == 1
    assert "(17,17) @ (17,17) does not meet its requirements" in result.output
    page = (tmp_path / "lab.html").read_text("utf-8")
    assert not re.search(r"<b |<script|(src|href)=\"[^#]", page)
    assert html.escape("<script>alert(1)") in page
    plots = re.findall("<svg.*?</svg>", page, re.DOTALL)
    assert [html.escape(name) in plot for plot in plots] == [True, True]


def test_the_scoreboard_writes_a_page(tmp_path):
    options = [
        "--device",
        "cpu",
        "--peers",
        "numpy",
        "--budget",
        "0.01",
        "--report",
        str(tmp_path / "b.html"),
    ]
    assert CliRunner().invoke(app, ["bench", "32", "20x30x40", *options]).exit_code == 0
    page = (tmp_path / "b.html").read_text("utf-8")
    assert page.count("<svg") == 2
    assert "<td>20x30x40 float32 nn</td>" in page


@pytest.mark.parametrize("slowdown", [1, 1.2, 9, 30, 1e4])
def test_each_axis_has_several_labels(slowdown):
    from anymul.bench import cases, page, plots

    case = cases.from_shape("64")
    plot = plots.speed_against_size([page.Point("x", case, 1e-5), page.Point("y", case, 1e-5 * slowdown)])
    for axis in "xy":
        ticks = re.findall(rf'id="{axis}tick_\d+">(?:(?!tick_).)*?>([\d,.]+)</text>', plot, re.DOTALL)
        assert len(set(ticks)) >= 2
