"""`tools/costs`: collecting timings, and fitting constants to them."""

import importlib
import itertools
import sys
from collections import Counter
from dataclasses import dataclass

import pytest

from anymul import backends
from anymul.compile.workers import CompileJob
from anymul.dispatch import selection
from tools.costs import collect, runner, timings
from tools.costs.__main__ import main
from tools.costs.constants import Constants
from tools.costs.fit import fit, held_out
from tools.costs.samples import Sample, samples
from tools.costs.scores import score
from tools.costs.timings import Race, Timing

MODEL = """
from typing import NamedTuple


class Costs(NamedTuple):
    start_us: float
    row_us: float = 0
    column_us: float = 0
    unmet_us: float = 0


COSTS = {
    "plain": Costs(
        start_us=2,  # µs
        row_us=0.02,
        column_us=0.00002,
        unmet_us=7,
    ),
}
_TILE_CYCLES, _OTHER = 1000, 5


def estimate(problem, tile):
    costs = COSTS["plain"]
    micros = costs.start_us
    micros += costs.row_us * max(problem.m / tile.rows, 1) * tile.rows**0.5 + costs.column_us * problem.n
    return (micros + min(_TILE_CYCLES / 1e4 * tile.rows, 1e9) + costs.unmet_us * (problem.k == 0)) / 1e6
"""
TRUTH = [3, 0.05, 0, 7, 400]


@dataclass(frozen=True)
class Tile:
    rows: int


@pytest.fixture
def model(tmp_path, monkeypatch):
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy" / "model.py").write_text(MODEL, "utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("toy.model")
    del sys.modules["toy.model"], sys.modules["toy"]


@pytest.fixture
def constants(model):
    return Constants("toy", "COSTS$|_CYCLES$")


@pytest.fixture
def races(model, constants):
    """Timings that the model gives with other constants, but for a ripple and one gross outlier."""
    found, ripple = [], itertools.cycle((0.97, 1, 1.03, 1.01, 0.99))
    with constants.set_to(TRUTH):
        for sample in (x for x in itertools.islice(samples(0), 60) if max(x.m, x.n) < 20_000):
            problem, tiles = sample.problem(), map(Tile, (1, 8, 32, 128))
            own = [Timing(model, tile, model.estimate(problem, tile) * next(ripple)) for tile in tiles]
            found.append(Race(sample, problem, own))
    found[0].timings[0] = found[0].timings[0]._replace(seconds=1)
    return found


def test_a_fit_finds_the_constants_drops_a_needless_term_and_keeps_an_unmet_one(model, constants, races):
    assert fit(races, constants) == pytest.approx(TRUTH, rel=0.05)
    assert model.COSTS["plain"] == (2, 0.02, 0.00002, 7)


def test_held_out_shapes_are_scored_by_fits_that_never_saw_them(constants, races, monkeypatch):
    before, after = score(races, [x.estimates() for x in races]), score(races, held_out(races, constants, 3))
    assert after.error < 0.03 < before.error and after.share > before.share

    seen = []
    monkeypatch.setattr("tools.costs.fit.fit", lambda given, _: seen.append(given) or TRUTH)
    held_out(races[:4], constants, 2)
    assert seen == [[races[1], races[3]], [races[0], races[2]]]


def test_writing_changes_only_the_numbers(model, constants, tmp_path):
    constants.write([3.14159, 1e-5, 0, 7, 12345])
    expected = MODEL.replace("=2,", "=3.14,").replace("0.02", "1e-5").replace("1000", "12300")
    assert (tmp_path / "toy" / "model.py").read_text("utf-8") == expected.replace(
        "        column_us=0.00002,\n", ""
    )


def test_cudas_constants_are_found_and_named_with_their_units():
    races = timings.read(timings.H100, backends.target("sm_90"))[:20]
    constants, estimates = Constants("anymul.backends.cuda", "COSTS$"), [x.estimates() for x in races]
    units = "_us", "_ps", "_per_byte", "_per_split", "_factor", "_extra", "_share", "_bytes", "_cycles"
    assert not [x.name for x in constants if not x.name.endswith((*units, "_instructions"))]
    with constants.set_to([x.value * 1.1 for x in constants]):
        assert all(x.estimates() > own for x, own in zip(races, estimates, strict=True))
    assert [x.estimates() for x in races] == estimates


def test_a_short_run_meets_the_default_choice_and_every_main_kernel():
    h100, kernels = backends.target("sm_90"), Counter()
    for sample in itertools.islice(samples(0), 20):
        kernels.update({x.kernel.name for x in collect.contenders(sample, h100)})
    assert kernels.keys() >= {"hopper", "unaligned", "portable", "streaming"}
    sample = Sample("bfloat16", 1, 1024, 3072, 768, "nt", bias=True)
    chosen = selection.choose(sample.problem(), h100)[:2]
    assert chosen in [x[1:] for x in collect.contenders(sample, h100)]


def test_operands_do_not_overlap_until_the_pool_is_used_up():
    cpu, view = backends.find("cpu"), Sample("float32", 1, 1001, 3, 2001, "nn").problem().a
    pool, count = runner.Pool(cpu, view.dtype), runner.pool_bytes(cpu) // view.nbytes
    *starts, again = (pool.take(view) for _ in range(count + 1))
    assert min(y - x for x, y in itertools.pairwise(starts)) >= view.nbytes
    assert again == starts[0] and starts[-1] + view.nbytes <= starts[0] + runner.pool_bytes(cpu)


def test_collected_timings_survive_a_failing_config_and_are_read_back(tmp_path, monkeypatch, capsys):
    cpu, sample = backends.find("cpu"), Sample("float32", 5, 9, 8, 7, "nt")
    kernel, config, _ = selection.choose(problem := sample.problem(), cpu)
    jobs = [CompileJob(kernel.name, problem, None), CompileJob(kernel.name, problem, config)]
    monkeypatch.setattr(collect, "_prepared", lambda *given: ((sample, jobs) for _ in range(1)))
    for _ in range(2):
        main(["collect", str(tmp_path / "cpu.csv"), "--device", "cpu"])
    assert capsys.readouterr().err.count("skipped None") == 2
    (race,) = timings.read(tmp_path / "cpu.csv", cpu)
    assert race.sample == sample and [x[:2] for x in race.timings] == [(kernel, config)] * 2


@pytest.mark.parametrize("text", ["", "m,n,k\n1,2,3\n", ",".join(timings.COLUMNS) + "\n"])
def test_a_file_without_timings_is_refused(tmp_path, text):
    (tmp_path / "bad.csv").write_text(text)
    with pytest.raises(SystemExit, match="holds no timings"):
        main(["score", str(tmp_path / "bad.csv")])
