"""Faults that give right results, under Oclgrind, compute-sanitizer and a mock of compute-sanitizer."""

import re
import shutil
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from anymul import lab
from anymul.cli import app
from anymul.lab import session
from anymul.lab.report import KernelReport
from anymul.lab.sanitizers import ComputeSanitizer, Oclgrind

LADDER = Path(lab.__file__).parent / "ladder"
needs_oclgrind = pytest.mark.skipif(not shutil.which("oclgrind"), reason="Oclgrind is not installed")


def edited(folder, rung, name, old, new):
    """A copy of a ladder's kernel, with the last `old` replaced."""
    before, found, after = (LADDER / rung).read_text().rpartition(old)
    assert found
    path = folder / (name + Path(rung).suffix)
    path.write_text(before + new + after)
    return path


def tiles(folder, name, old, new, **declared):
    return lab.load(edited(folder, "opencl/2_local_tiles.cl", name, old, new), TILE=8, **declared)


def sanitized(kernel, timeout=30):
    """Take every variant as verified, and run only the sanitizers."""
    variants = kernel.declaration.variants()
    result = KernelReport(kernel, variants, dict.fromkeys(variants, 1))
    session._Session(None, None, 0, timeout).sanitize(result, [])
    return result


@needs_oclgrind
@pytest.mark.opencl
def test_a_missing_barrier_and_a_read_past_a_fail_the_command(tmp_path):
    faults = {
        "racy": ("barrier(CLK_LOCAL_MEM_FENCE);", ""),
        "greedy": ("row < m && start + x < k", "start + x < k"),  # the extra rows are never stored
    }
    paths = [edited(tmp_path, "opencl/2_local_tiles.cl", name, *edit) for name, edit in faults.items()]
    result = CliRunner().invoke(app, ["lab", *map(str, paths), "--shapes", "8"])
    assert result.exit_code == 1
    assert result.output.count("0 of 2 variants verified") == 2
    assert re.search(r"race in local memory, at racy.cl:1[48] and racy.cl:1[48]: is a barrier", result.output)
    assert "a read of 4 bytes outside an array in global memory, at greedy.cl:14" in result.output


@needs_oclgrind
@pytest.mark.opencl
@pytest.mark.parametrize(
    ("old", "new", "declared", "expected"),
    [
        ("float sum = 0;", "float sum = 0; if (row >= m) return;", {}, "not every work-item .* the barrier"),
        ("if (row < m && column", "if (row <= m && column", {}, "a write of 4 bytes outside an array"),
        ("a_tile[TILE][TILE]", "a_tile[TILE - 1][TILE]", {}, "outside an array"),
        ("= sum;", "+= sum;", {"grid": "cdiv(n, 8), cdiv(m, 8), 2"}, "race in global memory"),
        ("barrier(CLK_LOCAL_MEM_FENCE);", "", {"require": "m % 128 == 0"}, "race in local memory"),
    ],
)
def test_oclgrind_names_other_faults(tmp_path, old, new, declared, expected):
    result = sanitized(tiles(tmp_path, "k", old, new, **declared))
    assert not result.verified
    assert re.search(expected, *result.faults.values())


@needs_oclgrind
@pytest.mark.opencl
def test_a_kernel_that_oclgrind_cannot_run_is_not_checked_and_not_failed(tmp_path):
    endless = "while (*(volatile global float *)a < INFINITY) {} float sum = 0;"
    for new, timeout, reason in ((endless, 2, "it took over 2 s"), ("typo;", 30, "undeclared identifier")):
        result = sanitized(tiles(tmp_path, "k", "float sum = 0;", new), timeout)
        assert result.verified
        assert not result.sanitized
        assert reason in "".join(result.unchecked)


@pytest.mark.opencl
def test_without_a_sanitizer_the_verdict_says_what_was_not_checked(monkeypatch):
    monkeypatch.setattr(Oclgrind, "executable", lambda self: None)
    report = lab.run(lab.load(LADDER / "opencl/1_cell.cl", ROWS=1), shapes=[8], budget=0)
    assert report.passed
    assert "NOT CHECKED for races and out-of-bounds accesses: oclgrind is not installed" in str(report)
    assert "and checked" not in str(report)


CLEAN = {
    "memcheck": "ERROR SUMMARY: 0 errors",
    "racecheck": "RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)",
}
OVERREAD = """Invalid __global__ read of size 4 bytes
    at matmul(int, int, int, const float *, const float *, float *)+0x2c0 in /my kernels/k.cu:14
    by thread (0,3,0) in block (0,2,0)
    Access to 0x7f3c2e000a64 is out of bounds
    and is 1 bytes after the nearest allocation at 0x7f3c2e000000 of size 2660 bytes

ERROR SUMMARY: 8 errors"""
RACE = """Error: Race reported between Write access at matmul(int, int)+0x1f0 in k.cu:14
    and Read access at matmul(int, int)+0x2b0 in k.cu:17 [128 hazards]

RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)"""
MOCK = """#!{python}
import pickle, sys
from pathlib import Path
options, folder = dict(zip(sys.argv[1::2], sys.argv[2::2])), Path(sys.argv[-1])
class Reader(pickle.Unpickler):  # which spares it the import of anymul
    def find_class(self, module, name):
        return type(name, (), {{"__init__": lambda *arguments: None}})
variants = Reader((folder / "job").open("rb")).load()[2]
is_hit = options["--tool"] == {tool!r} and any(dict(v.values)["TILE"] in {faulty!r} for v in variants)
log = "COMPUTE-SANITIZER\\n" + ({log!r} if is_hit else {clean!r}[options["--tool"]])
Path(options["--log-file"]).write_text("".join(f"========= {{line}}\\n" for line in log.splitlines()))
(folder / "progress").write_text("null\\n" * len(variants))
sys.exit(int(options["--error-exitcode"]) * is_hit)
"""


@pytest.fixture
def mock(tmp_path, monkeypatch):
    pytest.importorskip("cuda.core")

    def install(tool=None, log="", faulty=()):
        path = tmp_path / "compute-sanitizer"
        path.write_text(MOCK.format(python=sys.executable, tool=tool, log=log, faulty=faulty, clean=CLEAN))
        path.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))

    return install


def test_compute_sanitizers_report_fails_only_the_variant_that_caused_it(mock):
    mock("racecheck", RACE, [16])
    result = sanitized(lab.load(LADDER / "cuda/3_shared_tiles.cu", TILE=(8, 16)))
    assert list(map(str, result.verified)) == ["TILE=8"]
    assert list(result.findings()) == [
        "FAILED TILE=16: a read-write race in shared memory, at k.cu:14 and k.cu:17: "
        "is a __syncthreads() missing? (found by compute-sanitizer)",
        "NOT CHECKED for races in global memory, which compute-sanitizer does not look for",
    ]


def test_a_sanitizer_that_cannot_attach_checks_nothing(mock):
    mock("memcheck", "Error: Device not supported.\n\nERROR SUMMARY: 1 error", [8])
    result = sanitized(lab.load(LADDER / "cuda/3_shared_tiles.cu", TILE=8))
    assert not result.faults
    assert result.sanitized == ["races in shared memory"]
    assert result.unchecked[0].endswith("accesses: under compute-sanitizer, Error: Device not supported.")


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (OVERREAD, "a read of 4 bytes outside an array in global memory, at k.cu:14"),
        (OVERREAD.replace("out of bounds", "misaligned"), "a read of 4 bytes that is misaligned, in global"),
        (RACE.replace("Error", "Warning").replace("Read", "Write"), "a write-write race in shared memory"),
    ],
)
def test_compute_sanitizers_log_is_read(log, expected):
    lines = "".join(f"========= {line}\n" for line in f"COMPUTE-SANITIZER\n{log}".splitlines())
    assert ComputeSanitizer("memcheck").fault(lines).startswith(expected)


def test_racecheck_is_not_asked_about_tritons_specialised_warps(tmp_path):
    pytest.importorskip("cuda.core")
    path = edited(tmp_path, "cuda/7_triton_tiles.py", "k", "DEPTH), SPLITS)", "DEPTH), warp_specialize=True)")
    assert "Triton's own dispatch" in ComputeSanitizer("racecheck").refusal(lab.load(path))


@pytest.mark.gpu
def test_compute_sanitizer_tells_right_kernels_from_racy_and_greedy_ones(tmp_path):
    if not ComputeSanitizer("memcheck").executable():
        pytest.skip("compute-sanitizer is not installed")
    rung = "cuda/3_shared_tiles.cu"
    right = lab.load(LADDER / "cuda/7_triton_tiles.py", ROWS=64, COLUMNS=64, SPLITS=1)
    result = sanitized(right)
    assert result.sanitized == ["out-of-bounds accesses", "races in shared memory"], [*result.findings()]
    assert not result.faults, [*result.findings()]
    for name, old, new, expected in (
        ("racy", "__syncthreads();", "", r"race in shared memory, at racy.cu:\d+"),
        ("greedy", "row < m && start + x < k", "start + x < k", "a read of 4 bytes outside .* greedy.cu:14"),
    ):
        result = sanitized(lab.load(edited(tmp_path, rung, name, old, new), TILE=16))
        assert re.search(expected, "".join(result.faults.values())), [*result.findings()]
