"""Keeps the scoreboard's timings in this folder, and makes the performance page's tables and plots from them.

    anymul bench rows sizes halves --device cuda --json run.json
    python docs/results/draw.py H100 run.json

A run is of suites, of `programs` or of `functions`, and replaces the earlier timings of its groups.
With no arguments, everything is only drawn again.
"""

import csv
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean, mean
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure

from anymul.bench.cases import by_group
from anymul.bench.functions.cases import NOTICED_SECONDS
from anymul.bench.plots import label_ticks
from anymul.bench.report import figure
from anymul.bench.suites import suites

FOLDER = Path(__file__).parent
PAGES = FOLDER.parent / "performance.md", FOLDER.parents[1] / "README.md"
CURVES = {"rows": "M, the rows of x in x @ weight.T", "sizes": "M = N = K"}
HEADINGS = ("suite", "group", "products", "TFLOP/s", "GB/s", "peer", "its TFLOP/s", "speed-up", "worst")
OURS, THEIRS = "#1f5fb0", "#8a8f98"


class Timing(NamedTuple):
    """One product, beside its fastest peer."""

    suite: str
    group: str
    product: str
    m: int
    operations: int
    nbytes: int
    seconds: float
    peer: str
    peer_seconds: float


class Race(NamedTuple):
    """A program's mean step, or a call of a function, beside the user's own way."""

    group: str
    case: str
    seconds: float
    peer_seconds: float


def rounded(*seconds: float) -> list[float]:
    return [float(f"{x:.4g}") for x in seconds]


def products(run: dict[str, Any]) -> Iterator[Timing]:
    """Yield a run's products. One that failed is an error: leaving it out would flatter anymul."""
    named = suites(re.match(r"[a-z]+", run["device"])[0])
    suite_of = {case.group: name for name, cases in named.items() for case in cases}
    for result in run["results"]:
        case, peers = result["case"], result["peers"]
        if not (result["seconds"] and peers):
            raise SystemExit(f"{result['label']}: {result['error'] or result['absent']}")
        suite, peer = suite_of.get(case["group"], ""), min(peers, key=peers.get)
        ours, theirs = rounded(result["seconds"], peers[peer])
        sizes = case["m"], result["operations"], result["bytes"]
        if suite != "headline":  # which the README shows
            yield Timing(suite, case["group"], result["label"], *sizes, ours, peer, theirs)


def programs(run: dict[str, Any]) -> Iterator[Race]:
    for result in run["results"]:
        if result["error"] or result["skipped"]:
            raise SystemExit(f"{result['name']}: {result['error'] or result['skipped']}")
        steps = result["passes"]["full"]["seconds"]
        means = (mean(steps[name][run["first_steps"] :]) for name in ("anymul", "torch"))
        yield Race(result["name"], "", *rounded(*means))


def functions(run: dict[str, Any]) -> Iterator[Race]:
    for result in run["results"]:
        if not result["agrees"]:
            raise SystemExit(f"{result['case']}: the results differ")
        if result["plain_seconds"] > NOTICED_SECONDS:
            yield Race(*result["case"].split(", ", 1), *rounded(result["seconds"], result["plain_seconds"]))


def read(path: Path) -> list[Any]:
    form = Race if "-" in path.stem else Timing
    _, *rows = csv.reader(path.read_text(encoding="utf-8").splitlines()) if path.exists() else [()]
    kinds = form.__annotations__.values()
    return [form(*(kind(x) for kind, x in zip(kinds, row, strict=True))) for row in rows]


def record(device: str, paths: Sequence[str]) -> None:
    found: dict[str, list[Any]] = {}
    for run in (json.loads(Path(path).read_text(encoding="utf-8")) for path in paths):
        if "warning" in run:
            raise SystemExit(run["warning"])
        kind = programs if "first_steps" in run else products if "summary" in run else functions
        found.setdefault(device if kind is products else f"{device}-{kind.__name__}", []).extend(kind(run))
    for name, timings in found.items():
        path = FOLDER / f"{name}.csv"
        groups = by_group((x.group, x) for x in read(path)) | by_group((x.group, x) for x in timings)
        with path.open("w", encoding="utf-8", newline="") as file:
            rows = [timings[0]._fields, *(x for members in groups.values() for x in members)]
            csv.writer(file, lineterminator="\n").writerows(rows)


def speed(timing: Timing | Race) -> float:
    return timing.peer_seconds / timing.seconds


def times(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 10 else f"{figure(ratio)}x"


def mean_and_worst(members: Sequence[Any]) -> list[str]:
    return [times(of([*map(speed, members)])) for of in (geometric_mean, min)]


def row(members: Sequence[Timing]) -> list[str]:
    return [
        f"`{members[0].suite}`" if members[0].suite else "",
        members[0].group,
        str(len(members)),
        figure(geometric_mean(x.operations / x.seconds for x in members) / 1e12),
        figure(geometric_mean(x.nbytes / x.seconds for x in members) / 1e9),
        ", ".join(sorted({f"`{x.peer}`" for x in members})),
        figure(geometric_mean(x.operations / x.peer_seconds for x in members) / 1e12),
        *mean_and_worst(members),
    ]


def product_rows(timings: Sequence[Timing]) -> Iterator[Sequence[str]]:
    yield HEADINGS
    yield from map(row, by_group((x.group, x) for x in sorted(timings, key=lambda x: x.suite)).values())


def program_rows(races: Sequence[Race]) -> Iterator[Sequence[str]]:
    yield "program", "plain step, ms", "under `accelerate()`, ms", "speed-up"
    for race in sorted(races, key=speed, reverse=True):
        steps = (figure(1e3 * x) for x in (race.peer_seconds, race.seconds))
        yield f"`{race.group}`", *steps, times(speed(race))
    yield "the geometric mean", "", "", mean_and_worst(races)[0]


def function_rows(races: Sequence[Race]) -> Iterator[Sequence[str]]:
    yield "function", "cases", "speed-up", "worst", "the worst case"
    for name, members in by_group((x.group, x) for x in races).items():
        yield name, str(len(members)), *mean_and_worst(members), min(members, key=speed).case


def table(rows: Iterable[Sequence[str]]) -> str:
    headings, *lines = (f"| {' | '.join(entries)} |\n" for entries in rows)
    return "".join([headings, "|---" * (headings.count("|") - 1) + "|\n", *lines])


@matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
def plot(timings: Sequence[Timing], path: Path) -> None:
    """Draw a panel for each suite of `CURVES` and each of its dtypes."""
    grid = [[*by_group((x.group, x) for x in timings if x.suite == suite).values()] for suite in CURVES]
    canvas = Figure(figsize=(10, 5.6), layout="constrained")
    for panels, groups, label in zip(
        canvas.subplots(2, len(grid[0]), squeeze=False), grid, CURVES.values(), strict=True
    ):
        for axes, members in zip(panels, groups, strict=True):
            sizes = [x.m for x in members]
            ours, theirs = zip(
                *((x.operations / x.seconds / 1e12, x.operations / x.peer_seconds / 1e12) for x in members),
                strict=True,
            )
            lines = axes.plot(sizes, ours, "o-", color=OURS, markersize=3, zorder=3)
            lines += axes.plot(sizes, theirs, "s--", color=THEIRS, markersize=3)
            axes.set(xscale="log", yscale="log", xlabel=label, title=members[0].group.split()[-1])
            label_ticks(axes)
            axes.grid(color="0.9")
            axes.spines[["top", "right"]].set_visible(False)
        panels[0].set_ylabel("TFLOP/s")
    canvas.legend(lines, ["anymul", "the fastest peer"], loc="outside upper center", ncols=2, frameon=False)
    canvas.savefig(path, metadata={"Date": None, "Creator": None})


def main(device: str = "", *runs: str) -> None:
    record(device, runs)
    for path in FOLDER.glob("*.csv"):
        timings, kind = read(path), path.stem.partition("-")[2]
        if not kind and CURVES.keys() <= {x.suite for x in timings}:
            plot(timings, path.with_suffix(".svg"))
        rows = {"": product_rows, "programs": program_rows, "functions": function_rows}[kind](timings)
        marked, replacement = rf"(<!-- results/{path.name} -->\n)(\|.*\n)*", rf"\g<1>{table(rows)}"
        for page in PAGES:
            page.write_text(re.sub(marked, replacement, page.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
