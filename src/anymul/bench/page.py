"""Results as one self-contained HTML page, for the scoreboard and the lab."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

from anymul.backends.base import Device, needing_extra
from anymul.bench.cases import Case
from anymul.core.dtypes import DType

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2127; max-width: 78rem; margin: 2rem auto;
       padding: 0 1rem; }
h2 { margin: 2rem 0 .5rem; font-size: 1.2rem; }
h3 { margin: .5rem 0 0; font-size: 1rem; font-weight: 500; }
dl { display: grid; grid-template-columns: max-content auto; gap: 0 1rem; }
dt { color: #5f6b7c; }
dd { margin: 0; }
svg { width: 100%; height: auto; }
.scrolls { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .6rem; text-align: left; border-bottom: 1px solid #dce0e5; }
tbody tr:hover { background: #f1f4f8; }
pre { margin: .25rem 0; padding: .5rem .75rem; background: #f6f7f9; white-space: pre-wrap;
      overflow-wrap: anywhere; }
"""


class Table(NamedTuple):
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


class Point(NamedTuple):
    name: str
    case: Case
    seconds: float
    is_peer: bool = False


def device_facts(device: Device, dtypes: Iterable[DType]) -> dict[str, str]:
    return {
        "device": f"{device} {device.name}",
        "memory": f"{device.memory / 2**30:.1f} GiB",
        "theoretical bandwidth": f"{device.bandwidth / 1e9:,.0f} GB/s",
        **{f"peak {dtype}": f"{device.peak(dtype) / 1e9:,.0f} GFLOP/s" for dtype in dtypes},
    }


def prepare(path: Path) -> None:
    """Fail before a long run, where `write` would fail after it."""
    with needing_extra("plot", "a report"):
        importlib.import_module("matplotlib")
    path.open("a").close()


def write(
    path: Path,
    title: str,
    device: Device,
    facts: Mapping[str, object],
    points: Sequence[Point],
    tables: Sequence[Table],
    remarks: Sequence[tuple[str, str]] = (),
) -> None:
    """Write the page. `remarks` are headings, each with a log that may be empty."""
    prepare(path)
    from anymul.bench import plots

    body = [
        _tag("h1", title),
        "<dl>",
        *(_tag("dt", name) + _tag("dd", fact) for name, fact in facts.items()),
        "</dl>",
    ]
    body += [_tag("h3", heading) + (_tag("pre", log) if log else "") for heading, log in remarks]
    if points:
        body += [_tag("h2", "Roofline"), plots.roofline(device, points)]
        body += [_tag("h2", "Speed against size"), plots.speed_against_size(points)]
    for table in tables:
        head = "".join(_tag("th", heading) for heading in table.headings)
        rows = "\n".join(f"<tr>{''.join(_tag('td', cell) for cell in row)}</tr>" for row in table.rows)
        body += [
            _tag("h2", table.title),
            f'<div class="scrolls"><table><thead><tr>{head}</tr></thead>',
            f"<tbody>\n{rows}</tbody></table></div>",
        ]
    start = '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
    head = f'<meta name="viewport" content="width=device-width">{_tag("title", title)}<style>{_STYLE}</style>'
    path.write_text("\n".join([start, head, *body, "</html>\n"]), encoding="utf-8")


def _tag(name: str, text: object) -> str:
    return f"<{name}>{escape(str(text))}</{name}>"
