"""Keeps the scoreboard's timings in this folder, and makes the performance page's tables and plots from them.

    anymul bench rows sizes halves --device cuda --json run.json
    python docs/results/draw.py H100 run.json

A run replaces the earlier timings of its groups. With no arguments, everything is only drawn again.
"""

import csv
import json
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure

from anymul.bench.cases import by_group
from anymul.bench.plots import label_ticks
from anymul.bench.report import figure
from anymul.bench.suites import suites

FOLDER = Path(__file__).parent
PAGE = FOLDER.parent / "performance.md"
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


def timings_of(run: Path) -> Iterator[Timing]:
    """Yield a run's products. One that failed is an error: leaving it out would flatter anymul."""
    content = json.loads(run.read_text(encoding="utf-8"))
    if "warning" in content:
        raise SystemExit(f"{run}: {content['warning']}")
    named = suites(re.match(r"[a-z]+", content["device"])[0])
    suite_of = {case.group: name for name, cases in named.items() for case in cases}
    for result in content["results"]:
        case, peers = result["case"], result["peers"]
        if not (result["seconds"] and peers):
            raise SystemExit(f"{run}, {result['label']}: {result['error'] or result['absent']}")
        suite, peer = suite_of.get(case["group"], ""), min(peers, key=peers.get)
        ours, theirs = (float(f"{x:.4g}") for x in (result["seconds"], peers[peer]))
        sizes = case["m"], result["operations"], result["bytes"]
        if suite != "headline":  # which the README shows
            yield Timing(suite, case["group"], result["label"], *sizes, ours, peer, theirs)


def read(path: Path) -> list[Timing]:
    _, *rows = csv.reader(path.read_text(encoding="utf-8").splitlines()) if path.exists() else [()]
    kinds = Timing.__annotations__.values()
    return [Timing(*(kind(x) for kind, x in zip(kinds, row, strict=True))) for row in rows]


def record(path: Path, runs: Sequence[str]) -> None:
    groups = by_group((x.group, x) for x in read(path))
    groups |= by_group((x.group, x) for run in runs for x in timings_of(Path(run)))
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = [Timing._fields, *(x for members in groups.values() for x in members)]
        csv.writer(file, lineterminator="\n").writerows(rows)


def row(members: Sequence[Timing]) -> list[str]:
    ratios = [x.peer_seconds / x.seconds for x in members]
    return [
        f"`{members[0].suite}`" if members[0].suite else "",
        members[0].group,
        str(len(members)),
        figure(geometric_mean(x.operations / x.seconds for x in members) / 1e12),
        figure(geometric_mean(x.nbytes / x.seconds for x in members) / 1e9),
        ", ".join(sorted({f"`{x.peer}`" for x in members})),
        figure(geometric_mean(x.operations / x.peer_seconds for x in members) / 1e12),
        *(f"{x:.2f}x" if x < 10 else f"{figure(x)}x" for x in (geometric_mean(ratios), min(ratios))),
    ]


def table(timings: Sequence[Timing]) -> str:
    groups = by_group((x.group, x) for x in sorted(timings, key=lambda x: x.suite)).values()
    lines = [f"| {' | '.join(entries)} |\n" for entries in (HEADINGS, *map(row, groups))]
    return "".join([lines[0], "|---" * len(HEADINGS) + "|\n", *lines[1:]])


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
    if runs:
        record(FOLDER / f"{device}.csv", runs)
    text = PAGE.read_text(encoding="utf-8")
    for path in FOLDER.glob("*.csv"):
        timings = read(path)
        if CURVES.keys() <= {x.suite for x in timings}:
            plot(timings, path.with_suffix(".svg"))
        text = re.sub(rf"(<!-- results/{path.name} -->\n)(\|.*\n)*", rf"\g<1>{table(timings)}", text)
    PAGE.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
