from types import SimpleNamespace

import pytest

from anymul import timing
from anymul.timing import race


def recording(log, name, seconds):
    def stopwatch(untimed, timed):
        log.append((name, untimed, timed))
        return seconds

    return stopwatch


def test_blocks_settle_alternate_and_keep_to_the_budget():
    log, costs = [], {"a": 1e-4, "b": 1e-3}
    assert race({name: recording(log, name, cost) for name, cost in costs.items()}, 0.17) == costs
    blocks = log[2:]
    assert "".join(name for name, _, _ in blocks) == "abbaabba"
    assert all(untimed for _, untimed, _ in blocks)
    assert sum(costs[name] * (untimed + timed) for name, untimed, timed in blocks) == pytest.approx(0.17, 0.1)


def test_slow_work_gets_one_round():
    log = []
    race({"a": recording(log, "a", 1.0), "b": recording(log, "b", 2.0)}, 0.05)
    assert log[2:] == [(name, 0, 1) for name in "abba"]


@pytest.mark.parametrize(("waited", "used", "share"), [(1, 3, 0.25), (1, 0, 0), (0, 3, 0), (1, -0.01, 0)])
def test_contention_counts_only_waits_that_other_processes_explain(monkeypatch, waited, used, share):
    assert 0 <= timing._waited_and_used()[0] <= timing._waited_and_used()[0]
    monkeypatch.setattr(timing, "_waited_and_used", iter([(0, 0), (waited, used)]).__next__)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=iter([10.0, 14.0]).__next__))
    assert timing.contention()() == share
