"""Results as lines, tables, JSON and a page."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, NamedTuple

from rich import box
from rich.table import Table
from rich.text import Text

from anymul.backends.base import Device
from anymul.bench import page
from anymul.bench.cases import by_group
from anymul.bench.runner import Result
from anymul.timing import TOO_BUSY

HEADINGS = ("product", "kernel", "time", "TFLOP/s", "GB/s", "roofline", "score", "speed-up over")
SUMMARY_HEADINGS = ("group", "against", "cases", "geometric mean", "worst", "at")
BANDWIDTH = "copy bandwidth"
WORTH_SHOWING = 0.25  # a group that stays further below copy bandwidth is not about memory


class Summary(NamedTuple):
    group: str
    against: str
    cases: int
    geometric_mean: float
    worst: float
    at: str

    def row(self) -> list[str]:
        style = "{:.0%}" if self.against == BANDWIDTH else "{:.2f}x"
        figures = map(style.format, (self.geometric_mean, self.worst))
        return [self.group, self.against, str(self.cases), *figures, self.at]


def summarise(results: Sequence[Result]) -> Iterator[Summary]:
    """For each group, the ratios to each peer, to the best of them and to copy bandwidth."""
    for group, members in by_group((r.case.group, r) for r in results if r.seconds).items():
        ratios = by_group((name, (ratio, r)) for r in members for name, ratio in r.ratios.items())
        if len(ratios) > 1:
            ratios["the best peer"] = [(r.worst, r) for r in members if r.ratios]
        ratios["(control)"] = [(r.control, r) for r in members if r.control]
        if statistics.geometric_mean(r.bandwidth for r in members) >= WORTH_SHOWING or not any(
            ratios.values()
        ):
            ratios[BANDWIDTH] = [(r.bandwidth, r) for r in members]
        for against, pairs in ratios.items():
            if pairs:
                worst, where = min(pairs, key=lambda pair: pair[0])
                mean = statistics.geometric_mean(ratio for ratio, _ in pairs)
                yield Summary(group, against, len(pairs), mean, worst, str(where.case))


def most_telling(results: Sequence[Result], count: int = 5) -> Iterator[Result]:
    """The first failures and the worst ratios of each group."""
    for members in by_group((result.case.group, result) for result in results).values():
        yield from [result for result in members if result.error][:count]
        timed = [result for result in members if result.seconds]
        yield from sorted(timed, key=lambda r: (r.worst, r.roofline))[:count]


def too_busy(waiting: float) -> str | None:
    """Return a warning if `waiting`, a share from `timing.contention`, is too large to trust the timings."""
    if waiting < TOO_BUSY:
        return None
    return f"the machine was too busy to trust these figures: others took {waiting:.0%} of the time"


def duration(seconds: float) -> str:
    scale, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{figure(seconds * scale)} {unit}"


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def row(result: Result) -> list[str]:
    """Return the entries under `HEADINGS`."""
    case, seconds = result.case, result.seconds
    if not seconds:
        return [str(case), result.kernel, "", "", "", "", "", f"FAILED {result.error}"]
    ratios = result.ratios | ({"(control)": result.control} if result.control else {})
    remarks = [f"{name} {ratio:.2f}x" for name, ratio in ratios.items()]
    remarks += [f"no {name}: {why}" for name, why in result.absent.items() if name in case.peers]
    rates = (case.problem.operations / seconds / 1e12, case.nbytes / seconds / 1e9)
    score = "" if result.score is None else f"{result.score:.1f}"
    figures = [duration(seconds), *map(figure, rates), f"{result.roofline:.0%}", score]
    return [str(case), result.kernel, *figures, ", ".join(remarks)]


def line(entries: Sequence[str]) -> str:
    return " | ".join(filter(None, entries))


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in headings:
        grid.add_column(heading, overflow="fold")
    for entries in rows:
        grid.add_row(*map(Text, entries))
    return grid


def write_html(path: Path, device: Device, facts: Mapping[str, Any], results: Sequence[Result]) -> None:
    points = [page.Point("anymul", r.case, r.seconds) for r in results if r.seconds]
    points += [
        page.Point(name, r.case, time, is_peer=True) for r in results for name, time in r.peers.items()
    ]
    tables = [
        page.Table("Summary", SUMMARY_HEADINGS, [summary.row() for summary in summarise(results)]),
        page.Table("Products", HEADINGS, list(map(row, results))),
    ]
    facts = {**page.device_facts(device, (result.case.dtype for result in results)), **facts}
    page.write(path, "anymul bench", device, facts, points, tables)


def as_json(facts: Mapping[str, Any], results: Sequence[Result]) -> dict[str, Any]:
    return {
        **facts,
        "results": list(map(_record, results)),
        "summary": [summary._asdict() for summary in summarise(results)],
    }


def _record(result: Result) -> dict[str, Any]:
    case = result.case
    record = {field.name: getattr(result, field.name) for field in fields(result)}
    return record | {
        "case": asdict(case) | {"dtype": case.dtype.name, "into": case.into and case.into.name},
        "label": str(case),
        "score": None if result.score == math.inf else result.score,
        "operations": case.problem.operations,
        "bytes": case.nbytes,
        "ratios": result.ratios,
    }
