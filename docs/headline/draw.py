"""Redraws the README's chart and table from the runs of `anymul bench headline --json` in this folder."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure

FOLDER = Path(__file__).parent
README = FOLDER.parents[1] / "README.md"
USUAL, STRONGEST, LOSS = "#a9c4e8", "#1f5fb0", "#c8372d"
PEERS = {
    "numpy": "NumPy",
    "torch": "PyTorch",
    "cupy": "CuPy",
    "jax": "JAX",
    "flashlib": "FlashLib",
    "numpy.cast": "NumPy through float32",
}


class Ratio(NamedTuple):
    times: float
    peer: str

    @property
    def figure(self) -> str:
        return f"{self.times:.{2 if self.times < 2 else 1 if self.times < 20 else 0}f}x"

    def __str__(self) -> str:
        figure = f"**{self.figure}**" if self.times < 1 else self.figure
        return f"{figure} {PEERS.get(self.peer, f'`{self.peer}`')}"


class Row(NamedTuple):
    title: str
    usual: Ratio
    strongest: Ratio


def read(path: Path) -> list[Row]:
    """A product that failed, or lacks one of its peers, is an error: leaving it out would flatter anymul."""
    rows = []
    for result in json.loads(path.read_text(encoding="utf-8"))["results"]:
        case, found = result["case"], result["ratios"]
        if set(found) != set(case["peers"]):
            raise SystemExit(f"{path.name}, {case['group']}: {result['error'] or result['absent']}")
        ratios = [Ratio(found[peer], peer) for peer in case["peers"]]
        rows.append(Row(f"{path.stem}, {case['group']}", ratios[0], min(ratios)))
    return rows


def line(row: Row) -> str:
    return f"| {row.title} | {row.usual} | {'the same' if row.strongest == row.usual else row.strongest} |\n"


@matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
def draw(rows: list[Row], path: Path) -> None:
    figure = Figure(figsize=(8, 1 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for shift, label, colour, ratios in (
        (-0.2, "the usual call", USUAL, [row.usual for row in rows]),
        (0.2, "the strongest peer", STRONGEST, [row.strongest for row in rows]),
    ):
        places = [index + shift for index in range(len(rows))]
        colours = [LOSS if ratio.times < 1 else colour for ratio in ratios]
        axes.barh(places, [ratio.times - 1 for ratio in ratios], 0.38, left=1, color=colours, label=label)
        for place, ratio in zip(places, ratios, strict=True):
            axes.text(1.04 * max(ratio.times, 1), place, ratio.figure, va="center", size=7)
    ticks = (0.5, 1, 2, 5, 10, 100, 1000)
    axes.set(xscale="log", xlim=(0.3, 1500), ylim=(len(rows) - 0.5, -0.5), xlabel="speed-up; red is a loss")
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(rows)), [row.title for row in rows])
    axes.minorticks_off()
    axes.axvline(1, color="0.2", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    runs = {path.stem: read(path) for path in sorted(FOLDER.glob("*.json"), reverse=True)}
    draw([row for rows in runs.values() for row in rows], FOLDER / "chart.svg")
    text = README.read_text(encoding="utf-8")
    for device, rows in runs.items():
        text = re.sub(rf"(?m)(^\| {re.escape(device)}, .*\n)+", "".join(map(line, rows)), text)
    README.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
