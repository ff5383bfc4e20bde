import json
import math
import pkgutil
from functools import partial

import pytest
from typer.testing import CliRunner

from anymul import settings
from anymul.bench import processes
from anymul.bench.programs import catalogue, child, report, runner
from anymul.bench.programs.catalogue import PROGRAMS, Setup
from anymul.bench.programs.child import Pass
from anymul.cli import app
from anymul.compile import cache

torch = pytest.importorskip("torch")
SMALL = Setup("cpu", "small", steps=5)


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", "--device", "cpu", *map(str, arguments)])


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """Spinning threads make tiny steps very slow on a busy machine."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name != "minilm"])
def test_copies_of_a_program_agree_and_its_steps_differ(name):
    for package in PROGRAMS[name].packages:
        pytest.importorskip(package)
    build, copies = pkgutil.resolve_name(f"anymul.bench.programs.{PROGRAMS[name].build}"), []
    for _ in range(2):
        torch.manual_seed(0)
        step = build(SMALL)
        copies.append([step().detach() for _ in range(2)])
    assert child.difference(*copies) == 0
    assert not torch.equal(*copies[0])


def test_sizes_start_with_the_largest_and_do_not_repeat():
    sizes = SMALL.sizes(10, 30)
    drawn = [next(sizes) for _ in range(21)]
    assert drawn[0] == 30 and sorted(drawn) == list(range(10, 31))


def test_a_nan_in_any_step_is_a_disagreement():
    right = [torch.ones(2), torch.ones(2)]
    assert child.difference([torch.ones(2), torch.tensor([1, math.nan])], right) == math.inf
    assert child.difference([torch.ones(2), torch.full((2,), 1.5)], right) == 0.5


def test_a_stall_after_the_first_steps_counts_against_the_speed():
    passes = {
        "empty": Pass({"anymul": [9, 1, 1, 1, 1, 7]}),
        "full": Pass({"anymul": [2, 1, 1, 1, 1, 1], "torch": [2] * 6}),
    }
    stalled, even = (
        runner.Result("a", passes),
        runner.Result("b", {"full": Pass({"anymul": [1] * 6, "torch": [8] * 6})}),
    )
    assert (stalled.speed("empty"), stalled.speed("full"), stalled.added_seconds) == (0.5, 2, 13)
    assert report.summarise([stalled, even])["full"] == {
        "programs": 2,
        "geometric_mean": pytest.approx(4),
        "worst": 2,
        "at": "a",
    }


def test_the_empty_pass_compiles_and_leaves_the_cache_full(tmp_path, set_environment):
    set_environment(ANYMUL_CACHE_DIR=tmp_path / "cache")
    outcome = bench("programs", "--only", "graphsage", "--small", "--steps", 5, "--json", tmp_path / "out")
    assert outcome.exit_code == 0, outcome.output
    assert "an empty cache adds" in outcome.output and "geometric mean" in outcome.output
    (result,) = json.loads((tmp_path / "out").read_text())["results"]
    empty, full = result["passes"].values()
    assert len(cache.entries()) >= empty["compiled"] > 0
    assert full["differences"]["anymul"] < 1e-5
    assert [len(seconds) for seconds in full["seconds"].values()] == [5, 5]


def test_a_program_without_its_package_is_skipped(monkeypatch):
    monkeypatch.setitem(PROGRAMS, "vit", catalogue.Program("", packages=("not_installed",)))
    outcome = bench("programs", "--only", "vit")
    assert outcome.exit_code == 0 and outcome.output.count("skipped: it needs not_installed") == 1


def test_a_late_child_fails_its_program_and_the_rest_go_on():
    results = [result for _, result in runner.run(["pinn", "experts"], SMALL, [processes.FULL], 1, 0.01)]
    assert [(result.name, "no answer" in result.error) for result in results] == [
        ("pinn", True),
        ("experts", True),
    ]


def test_new_shapes_are_timed_through_both_calls(tmp_path):
    outcome = bench("new-shapes", "--steps", 2, "--cache", "full", "--json", tmp_path / "out")
    assert outcome.exit_code == 0, outcome.output
    written = json.loads((tmp_path / "out").read_text())
    pairs = [("matmul", "anymul"), ("matmul", "numpy"), ("accelerate", "anymul"), ("accelerate", "torch")]
    found = {(sweep["call"], sweep["contender"], sweep["axis"]) for sweep in written["sweeps"]}
    assert found == {(*pair, axis) for pair in pairs for axis in "MNK"}
    assert all(len(sweep["new"]) == len(sweep["repeated"]) == 2 for sweep in written["sweeps"])
    assert [stacks["cache"] for stacks in written["stacks"]] == ["full"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["programs", "--only", "bret"], "not 'bret'"),
        (["programs", "--cache", "warm"], "not 'warm'"),
        (["programs", "--steps", 4], "must be over 4"),
        (["programs", "64"], "no other target"),
        (["programs", "--dtype", "float64"], "--dtype does not apply"),
        (["new-shapes", "--small"], "--small does not apply"),
        (["new-shapes", "--steps", 251], "at most 250"),
        (["64", "--steps", 9], "--steps does not apply"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    outcome = bench(*arguments)
    assert outcome.exit_code == 1 and cause in outcome.output


def test_an_empty_cache_gets_the_default_background_workers(monkeypatch):
    monkeypatch.delenv("ANYMUL_COMPILE_WORKERS")
    with processes.fresh_process(processes.EMPTY) as child:
        assert child.call(partial(settings.compile_workers, 4)) == 3
