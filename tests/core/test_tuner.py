"""The search, on kernels whose faults and speeds are planted."""

import time
from dataclasses import replace

import numpy as np
import pytest

import anymul
from anymul import backends, records
from anymul.bench.cases import Case
from anymul.core import dtypes
from anymul.core.problem import View
from anymul.dispatch import selection
from anymul.tuning.search import Tuner
from anymul.tuning.strategy import SearchStrategy

from .stand_ins import Config, Interpreted, Planted

pytestmark = pytest.mark.usefixtures("empty_cache")

PROBLEM = Case(20, 12, 30).problem


@pytest.fixture(scope="module")
def tuner():
    with Tuner(backends.find("cpu")) as tuner:
        yield tuner


def faults(outcome):
    return {trial.candidate.config.style: trial.fault for trial in outcome.trials if trial.fault}


def test_faulty_configs_are_named_and_the_best_right_one_wins(tuner):
    expected = {
        "skips rows": "rows 4-19 never written",
        "overruns": "outside the result",
        "drops a k": "against a bound",
        "crashes": "crashed",
        "hangs": "hung",
        "does not compile": "expected ';'",
    }
    outcome = tuner.tune(PROBLEM, 120, [Planted("slow", *expected, "quick")])
    assert faults(outcome).keys() == expected.keys()
    assert all(words in faults(outcome)[style] for style, words in expected.items())
    assert outcome.trials[0].candidate.config == Config("slow")
    assert outcome.winner.config == Config("quick")
    assert len(outcome.record()["skipped"]) == len(expected)


def test_the_default_keeps_a_tie(tuner):
    assert tuner.tune(PROBLEM, 12, [Planted("slow", "slow too")]).winner.config == Config("slow")


def test_a_wrong_default_is_replaced_even_by_a_slower_config(tuner):
    outcome = tuner.tune(PROBLEM, 30, [Planted("drops a k", "slow")])
    assert (outcome.winner.config, outcome.before) == (Config("slow"), None)


def test_a_winner_must_be_right_on_wide_data_too(tuner):
    outcome = tuner.tune(PROBLEM, 20, [Planted("slow", "fails on wide data")])
    assert outcome.winner.config == Config("slow")
    assert list(faults(outcome)) == ["fails on wide data"]


@pytest.mark.parametrize("style", ["hangs", "compiles for ever"])
def test_nothing_stalls_the_search_past_its_budget(tuner, style):
    start = time.monotonic()
    assert tuner.tune(PROBLEM, 1, [Planted(style)]).after is None
    assert time.monotonic() - start < 30  # it would take 1000 s


def test_ctrl_c_keeps_what_was_found(tuner):
    def interrupt(trial):
        if trial.candidate.config == Config("quick"):
            raise KeyboardInterrupt

    outcome = tuner.tune(PROBLEM, 60, [Planted("slow", "quick")], interrupt)
    assert outcome.interrupted
    assert outcome.winner.config == Config("quick")


@pytest.mark.parametrize(
    "problem",
    [
        Case(9, 9, 17, 5, dtypes.complex64, gram=True).problem,
        Case(9, 7, 17, dtype=dtypes.int8, layout="tn", into=dtypes.int32).problem,
        replace(PROBLEM, a=View(dtypes.bfloat16, (20, 30), (-70, 2))),
    ],
    ids=str,
)
def test_a_right_kernel_passes_in_any_layout(tuner, problem):
    assert tuner.trial(problem, selection.Candidate(1, Interpreted(), Config()), patience=60).fault is None


def test_the_strategy_turns_to_the_kernel_that_the_model_underrates():
    first, second = Planted("a", "b", "c"), Planted("a", "b", "c")
    candidates = selection.candidates(PROBLEM, backends.find("cpu"), [first, second])
    strategy = SearchStrategy(candidates)
    strategy.learn(strategy.take(candidates[0]), 1.0)
    untried = strategy.take()
    strategy.learn(untried, 0.5)
    assert [untried.kernel, strategy.take().kernel, strategy.take().kernel] == [second] * 3


def test_tune_stores_its_winner_for_later_calls():
    a, b = np.ones((40, 50), np.float32), np.ones((50, 60), np.float32)
    out = np.full((40, 60), np.nan, np.float32)
    plan = anymul.tune(a, b, budget=8, out=out)
    assert np.isnan(out).all()
    assert "your tuning record" in plan.reason
    assert anymul.plan(a, b).config == plan.config
    assert len(records.stored()) == 1
    np.testing.assert_array_equal(plan(a, b), 50)


def test_a_bad_budget_is_refused():
    with pytest.raises(ValueError, match="budget"):
        anymul.tune(np.ones(2), np.ones(2), budget=0)
