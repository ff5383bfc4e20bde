import ctypes.util
import json
import os
import time
from functools import partial

import numpy as np
import pytest
from typer.testing import CliRunner

import anymul
from anymul import backends
from anymul.bench import cases, report, runner, work
from anymul.bench.cases import LAYOUTS, Case
from anymul.bench.rigs import host
from anymul.cli import app
from anymul.compile import workers
from anymul.core import dtypes
from anymul.dispatch import selection

QUICK = runner.Settings(budget=0.002, peers=("numpy",))


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture
def rig():
    return runner.rig_for(backends.find("cpu"))


def test_shapes_and_tables_share_a_run(tmp_path):
    table, output = tmp_path / "[layers].csv", tmp_path / "out.json"
    table.write_text("k,n\n24,40\n")
    options = ["--device", "cpu", "--rows", "1,3", "--peers", "numpy", "--budget", 0.002, "--control"]
    outcome = invoke("bench", "9x7x17", f"{table}:int32", *options, "--json", output)
    assert outcome.exit_code == 0, outcome.output
    assert "[layers]" in outcome.output
    written = json.loads(output.read_text())
    labels = [result["label"] for result in written["results"]]
    assert labels == ["9x7x17 float32 nn", "1x40x24 int32 nt", "3x40x24 int32 nt"]
    for result in written["results"]:
        assert result["kernel"] not in ("", "library") and result["config"] and result["control"] > 0
        assert result["ratios"] == {"numpy": result["peers"]["numpy"] / result["seconds"]}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nonsense"], "not a shape"),
        (["missing.csv"], "missing.csv"),
        (["8:float7"], "no dtype float7"),
        (["8", "--layout", "nx"], "layout"),
        (["8", "--peers", "abacus"], "no peer 'abacus'"),
        (["8", "--only", "("], "regular expression"),
        (["8", "--rows", "x"], "--rows"),
        (["8", "--json", "."], "'.'"),
        (["8", "--arrays", "abacus"], "not among the arrays"),
        (["8", "--call", "abacus"], "call must be one of"),
    ],
)
def test_bad_arguments_give_one_line(arguments, cause):
    outcome = invoke("bench", "--device", "cpu", *arguments)
    assert outcome.exit_code == 1
    assert cause in outcome.output and outcome.output.count("\n") == 1


def test_wrong_result_is_not_timed_and_the_run_goes_on(rig, monkeypatch):
    def flawed(a, b):
        product = a @ b
        product[-1, -1] += len(a) == 300
        return product

    monkeypatch.setattr(anymul, "matmul", flawed)
    wrong, broken, right = runner.run(
        rig, [Case(300, 90, 8), Case(8, 8, 8, kernel="none"), Case(9, 9, 9)], QUICK
    )
    assert wrong.seconds is None and "element [299, 89]" in wrong.error
    assert "no kernel 'none'" in broken.error
    assert right.error is None and right.seconds > 0


def test_each_interface_meets_the_same_work_in_its_own_library(rig, monkeypatch):
    monkeypatch.setattr(rig, "pause", lambda: None)
    monkeypatch.setattr(work, "start_jax", lambda: pytest.importorskip("jax"))  # with 64-bit types left off
    products = [Case(9, 7, 5, layout="tn"), Case(9, 7, 5, batch=2)]
    varied = cases.through(products, ["numpy", "torch", "jax", "dask"], cases.CALLS)
    for case, result in zip(varied, runner.run(rig, varied, runner.Settings(0.001)), strict=True):
        assert result.error is None and list(result.ratios) == [case.arrays], result
        operands = rig.operands(case, 0)
        ours = work.in_anymul(case, {}, *(rig.place(case, x) for x in operands))()
        np.testing.assert_allclose(ours, rig.peers[case.arrays].prepare(case, *operands)(), atol=1e-5)


def test_a_dropped_epilogue_is_not_timed(rig, monkeypatch):
    monkeypatch.setattr(anymul, "linear", lambda x, weight, bias, activation: x @ weight.T + bias)
    assert "wrong" in runner.measure(rig, Case(9, 7, 5, call="linear"), QUICK).error


def test_child_takes_over_from_a_lost_device(rig, monkeypatch):
    monkeypatch.setattr(rig, "lost", lambda: True)
    monkeypatch.setattr(anymul, "matmul", None)
    first, second = runner.run(rig, [Case(9, 9, 9)] * 2, QUICK)
    assert first.error and second.error is None and second.ratios["numpy"] > 0


def test_summary_shows_losses():
    results = [
        runner.Result(Case(size, 1, 1, group="g"), seconds=1, peers=peers, bandwidth=0.5)
        for size, peers in ((1, {"x": 8, "y": 2}), (2, {"x": 0.5, "y": 2}))
    ]
    found = {row.against: (round(row.geometric_mean, 9), row.worst) for row in report.summarise(results)}
    assert found == {"x": (2, 0.5), "y": (2, 2), "the best peer": (1, 0.5), "copy bandwidth": (0.5, 0.5)}


@pytest.mark.parametrize(
    ("dtype", "data"),
    [("int8", "normal"), ("uint8", "normal"), ("int16", "extremes"), ("int64", "small"), ("bool", "normal")],
)
def test_cast_through_floats_is_exact(rig, dtype, data):
    case = Case(20, 30, 1024, dtype=dtypes.named(dtype), data=data)
    a, b = rig.operands(case, 0)
    np.testing.assert_array_equal(host.numpy_cast(case, a, b)(), a @ b, strict=True)


def test_cast_through_floats_declines_what_it_would_round(rig):
    result = runner.measure(rig, Case(8, 8, 8, dtype=dtypes.int32), runner.Settings(0.002, ("numpy.cast",)))
    assert not result.peers and "cannot hold" in result.absent["numpy.cast"]


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_host_operands_have_their_layout(rig, layout, batch):
    case = Case(5, 6, 7, batch, layout=layout)
    strides = [tuple(s // 4 for s in x.strides) for x in rig.operands(case, 0)]
    assert strides == [case.problem.a.strides, case.problem.b.strides]


def test_version():
    assert invoke("--version").output == f"anymul {anymul.__version__}\n"


def test_devices_explains_each_back_end():
    output = invoke("devices").output
    assert all(kind in output for kind in backends.KINDS)


def test_demo(monkeypatch):
    monkeypatch.setattr("anymul.cli.demo.PRODUCTS", [("16", dtypes.float32)])
    outcome = invoke("demo")
    assert outcome.exit_code == 0 and "numpy" in outcome.output, outcome.output


def test_worker_survives_errors_crashes_and_hangs():
    worker = workers.Worker()
    faults = {"ValueError": partial(int, "x"), "status 3": partial(os._exit, 3)}
    for message, function in faults.items():
        with pytest.raises(ChildProcessError, match=message):
            worker.call(function)
    with pytest.raises(ChildProcessError, match="no answer"):
        worker.call(partial(time.sleep, 60), timeout=0.1)
    assert worker.call(partial(print, "noise")) is None
    assert worker.call(os.getpid) != os.getpid()
    worker.close()


def test_precompile_fills_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYMUL_CACHE_DIR", str(tmp_path))
    problem = Case(64, 64, 64).problem
    kernel, config, _ = selection.choose(problem, backends.find("cpu"), None, False)
    good, bad = (
        workers.CompileJob(kernel.name, problem, config),
        workers.CompileJob(kernel.name, problem, None),
    )
    outcomes = dict(workers.precompile(partial(backends.find, "cpu"), [good, bad]))
    assert outcomes[good] is None and outcomes[bad]
    assert list(tmp_path.rglob("*.bin"))


@pytest.mark.opencl
@pytest.mark.skipif(not ctypes.util.find_library("clblast"), reason="needs CLBlast (Debian's libclblast1)")
@pytest.mark.parametrize(("layout", "batch"), [("nt", 1), ("tn", 3)])
def test_clblast_is_given_the_same_product(layout, batch):
    rig, case = runner.rig_for(backends.find("opencl")), Case(33, 17, 9, batch, layout=layout)
    a, b = rig.operands(case, 0)
    np.testing.assert_allclose(rig.peers["clblast"].prepare(case, a, b)().get(), a @ b, atol=1e-5)


@pytest.mark.parametrize(("waiting", "warned"), [(0.01, False), (0.4, True)])
def test_a_busy_machine_is_reported(monkeypatch, waiting, warned):
    monkeypatch.setattr("anymul.timing.contention", lambda: lambda: waiting)
    outcome = invoke("bench", 9, "--device", "cpu", "--peers", "numpy", "--budget", 0.002)
    assert outcome.exit_code == 0 and ("too busy" in outcome.output) == warned


def test_verify_takes_shapes_as_tune_does():
    outcome = invoke("verify", "9x7x5:int8", 6, "--device", "cpu", "--dtype", "int32")
    assert outcome.exit_code == 0, outcome.output
    rows = [line.split()[:2] for line in outcome.output.splitlines() if line.rstrip().endswith("ok")]
    assert rows == [["int8", "9x7x5"], ["int32", "6x6x6"]]
