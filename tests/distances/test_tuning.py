"""`explain` and `tune` for semirings, distances and searches."""

from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

import anymul
from anymul import settings
from anymul.accuracy.distances import cdist_fault, points
from anymul.cli import app
from anymul.core import semirings
from anymul.dispatch import panels, selection
from anymul.records import journal
from anymul.tuning.harness import Harness

X, Y = points("normal", "float32", 40, 60, 48)


@pytest.mark.parametrize(
    ("words", "second", "options"),
    [
        ("--layout nt --semiring min_plus", Y.T, {"semiring": "min_plus"}),
        ("--layout nt --semiring cosine", Y.T, {"semiring": "cosine"}),
        ("--nearest 3 --semiring cosine", Y, {"k": 3, "metric": "cosine"}),
    ],
)
def test_explain_says_what_the_call_would_do(words, second, options):
    output = CliRunner().invoke(app, ["explain", "40x60x48", "--device", "cpu", *words.split()]).output
    assert str(anymul.plan(X, second, **options)) in output


@pytest.mark.parametrize(("name", "other"), [("min_plus", "max_plus"), ("mismatches", "cityblock")])
def test_the_tuner_tells_one_semiring_from_another(name, other):
    plan = anymul.plan(X, Y.T, semiring="min_plus")
    right, wrong = (replace(plan.problem, semiring=semirings.named(each)) for each in (name, other))
    harness = Harness(plan.device, right)
    for problem in (right, wrong):
        kernel, config, _ = selection.choose(problem, plan.device)
        _, fault = harness.check(panels.schedule(problem, kernel, config, settings.scratch_limit()))
        assert bool(fault) == (problem is wrong)


def test_a_journal_keeps_the_semiring(tmp_path):
    plan = anymul.plan(X, Y.T, semiring="min_plus")
    journal.append(tmp_path / "journal", plan.device, plan.problem)
    assert journal.read(tmp_path / "journal") == [("cpu", plan.problem)]


def test_a_distance_is_tuned_by_its_first_pass(tmp_path, set_environment):
    set_environment(ANYMUL_CACHE_DIR=tmp_path)
    plan = anymul.tune(X, np.ascontiguousarray(Y.T), semiring="euclidean", budget=8)
    assert "your tuning record" in plan.reason
    assert not cdist_fault(plan(X, np.ascontiguousarray(Y.T)), X, Y, "euclidean")
