"""The programs' results as lines and JSON."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from anymul.bench.processes import CACHE_STATES, EMPTY, FULL
from anymul.bench.programs.child import ACCELERATED, PLAIN
from anymul.bench.programs.runner import FIRST_STEPS, Result
from anymul.bench.report import duration, too_busy

HEADINGS = ("program", "cache", "speed", "plain step", "step", "slowest", "in all", "compiled", "remarks")
WIDTHS = (16, 5, 6, 10, 8, 8, 8, 8, 0)


def row(state: str, result: Result) -> list[str]:
    """Return the entries under `HEADINGS` for one pass. Of the times, "in all" has the first steps."""
    failure = f"FAILED: {result.error}" if result.error else ""
    if state not in result.passes:
        return [result.name, state, *[""] * 6, failure or f"skipped: {result.skipped}"]
    measured, speed = result.passes[state], result.speed(state)
    ours, plain = measured.seconds[ACCELERATED], measured.seconds.get(PLAIN)
    return [
        result.name,
        state,
        f"{speed:.2f}x" if speed else "",
        duration(statistics.mean(plain[FIRST_STEPS:])) if plain else "",
        *(duration(of(ours[FIRST_STEPS:])) for of in (statistics.mean, max)),
        duration(sum(ours)),
        str(measured.compiled),
        "; ".join([failure] if failure else _remarks(state, result)),
    ]


def _remarks(state: str, result: Result) -> Iterator[str]:
    if state == FULL and result.added_seconds is not None:
        yield f"an empty cache adds {result.added_seconds:.1f} s ({result.speed(EMPTY):.2f}x)"
    for name, difference in result.passes[state].differences.items():
        if name == ACCELERATED:
            yield f"agrees to {difference:.0e}"
        else:
            yield f"{result.speed(state, name):.2f}x {name}, which agrees to {difference:.0e}"
    if result.passes[state] is result.compared:
        yield from (f"no {name}: {reason}" for name, reason in result.absent.items())
    if state == FULL and (warning := too_busy(result.passes[state].waiting)):
        yield warning


def summarise(results: Sequence[Result]) -> dict[str, dict[str, Any]]:
    """Return the geometric mean and the worst of the speeds, for each state of the cache."""
    summary = {}
    for state in CACHE_STATES:
        if speeds := {r.name: speed for r in results if not r.error and (speed := r.speed(state))}:
            summary[state] = {
                "programs": len(speeds),
                "geometric_mean": statistics.geometric_mean(speeds.values()),
                "worst": min(speeds.values()),
                "at": min(speeds, key=speeds.__getitem__),
            }
    return summary


def conclusions(results: Sequence[Result]) -> Iterator[str]:
    for state, figures in summarise(results).items():
        text = "{} cache: geometric mean {geometric_mean:.2f}x over {programs}, worst {worst:.2f}x at {at}"
        yield text.format(state, **figures)
    if added := [(r.added_seconds, r.name) for r in results if r.added_seconds is not None]:
        yield "an empty cache adds at most {:.1f} s, at {}".format(*max(added))


def as_json(results: Sequence[Result]) -> dict[str, Any]:
    return {"first_steps": FIRST_STEPS, "results": list(map(_record, results)), "summary": summarise(results)}


def _record(result: Result) -> dict[str, Any]:
    passes = {
        state: {
            "speed": result.speed(state),
            "slowest_step": max(measured.seconds[ACCELERATED][FIRST_STEPS:]),
            "compiled": measured.compiled,
            "waiting": measured.waiting,
            "differences": {name: None if x == math.inf else x for name, x in measured.differences.items()},
            "seconds": measured.seconds,
        }
        for state, measured in result.passes.items()
    }
    return vars(result) | {"skipped": result.skipped, "added_seconds": result.added_seconds, "passes": passes}
