"""The page's plots, as inline SVG."""

from __future__ import annotations

import io
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from anymul.backends.base import Device
from anymul.bench.cases import Case, by_group
from anymul.bench.page import Point

# Text stays text, which the browser draws, and a dollar in a kernel's name starts no formula.
_SETTINGS: Any = {"svg.fonttype": "none", "text.parse_math": False, "font.family": "sans-serif"}
_PLAIN = FuncFormatter(lambda value, _: f"{value:,.10g}")


@matplotlib.rc_context(_SETTINGS)
def roofline(device: Device, points: Sequence[Point]) -> str:
    def intensity(case: Case) -> float:
        return case.problem.operations / case.nbytes

    axes = _scatter(points, intensity, "operations for each byte of the operands and the result")
    peaks: dict[float, list[str]] = {}
    for dtype in dict.fromkeys(point.case.dtype for point in points):
        peaks.setdefault(device.peak(dtype), []).append(dtype.name)
    known = [*(intensity(point.case) for point in points), *(peak / device.bandwidth for peak in peaks)]
    for peak, names in peaks.items():
        x = np.array([min(known) / 3, peak / device.bandwidth, max(known) * 3])
        axes.plot(x, np.minimum(x * device.bandwidth, peak) / 1e9, color="0.25", linewidth=1.2, zorder=1)
        axes.text(x[-1], peak / 1e9, f"{', '.join(names)} peak", ha="right", va="bottom")
    return _svg(axes)


@matplotlib.rc_context(_SETTINGS)
def speed_against_size(points: Sequence[Point]) -> str:
    def size(case: Case) -> float:
        return (case.batch * case.m * case.n * case.k) ** (1 / 3)

    axes = _scatter(points, size, "size of a square product with as many operations")
    axes.set_xscale("log", base=2)
    return _svg(axes)


def _scatter(points: Sequence[Point], position: Callable[[Case], float], label: str) -> Any:
    axes = Figure(figsize=(11, 4.8), layout="constrained").subplots()
    axes.set(xscale="log", yscale="log", xlabel=label, ylabel="GFLOP/s")
    axes.grid(color="0.9")
    axes.set_axisbelow(True)
    mixes_types = len({point.case.dtype for point in points}) > 1
    series = by_group((p.name + f" ({p.case.dtype})" * mixes_types, p) for p in points)
    styles = itertools.cycle(itertools.product("osD^v", range(10)))
    lines = []
    for members, (marker, colour) in zip(series.values(), styles, strict=False):
        members.sort(key=lambda point: position(point.case))
        x, y = np.array([(position(p.case), p.case.problem.operations / p.seconds / 1e9) for p in members]).T
        fill, dashes = ("none", "--") if members[0].is_peer else ("full", "-")
        lines += axes.plot(x, y, marker, color=f"C{colour}", fillstyle=fill)
        # A line between unlike products would suggest a trend that is not there.
        squares = [p.case.m == p.case.n == p.case.k and not p.case.stack for p in members]
        axes.plot(x[squares], y[squares], dashes, color=f"C{colour}", linewidth=1)
    axes.figure.legend(
        lines, list(series), loc="outside right upper", frameon=False, ncols=1 + len(series) // 22
    )
    return axes


def label_ticks(axes: Any) -> None:
    """Give logarithmic axes at least three ticks each, in plain numbers."""
    for axis in (axes.xaxis, axes.yaxis):
        low, high = axis.get_view_interval()
        axis.set_major_formatter(_PLAIN)
        axis.set_minor_locator(NullLocator())
        if sum(low <= tick <= high for tick in axis.get_majorticklocs()) < 3:
            is_narrow = high < 10 * low  # it may hold only one of 1, 2 and 5
            axis.set_major_locator(MaxNLocator(6) if is_narrow else LogLocator(subs=(1, 2, 5)))


def _svg(axes: Any) -> str:
    label_ticks(axes)
    text = io.StringIO()
    axes.figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
