"""The CSV file of timings: a row for each sample and config."""

from __future__ import annotations

import csv
from collections import defaultdict
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from anymul.backends.base import Device, Kernel
from anymul.core.problem import Problem
from tools.costs.samples import Sample

COLUMNS = (*Sample._fields, "kernel", "config", "microseconds")
H100 = Path(__file__).with_name("h100.csv")


class Timing(NamedTuple):
    kernel: Kernel[Any]
    config: Any
    seconds: float


class Race(NamedTuple):
    """The timings of one sample."""

    sample: Sample
    problem: Problem
    timings: list[Timing]

    def estimates(self) -> list[float]:
        return [kernel.estimate(self.problem, config) for kernel, config, _ in self.timings]


def row(sample: Sample, kernel: str, config: Any, seconds: float) -> tuple[object, ...]:
    """Return a timing as the file holds it. Fields of the config that have their defaults are left out."""
    given = [(x.name, value) for x in fields(config) if (value := getattr(config, x.name)) != x.default]
    text = " ".join(f"{name}={value}" for name, value in given)
    return (*sample, kernel, text, f"{seconds * 1e6:.4g}")


def read(path: Path, device: Device) -> list[Race]:
    """Return the file's timings, grouped by sample."""
    found: defaultdict[Sample, list[list[str]]] = defaultdict(list)
    with path.open(encoding="utf-8-sig", newline="") as file:
        header, *rows = list(filter(None, csv.reader(file))) or [[]]
    if tuple(header) != COLUMNS or not rows:
        raise ValueError(f"{path} holds no timings: it needs rows under the header {','.join(COLUMNS)}")
    for *sample, kernel, config, micros in rows:
        found[Sample(*map(_value, sample))].append([kernel, config, micros])

    races, types = [], dict[str, type]()
    for drawn, own in found.items():
        races.append(race := Race(drawn, drawn.problem(), []))
        for name, config, micros in own:
            if name not in types:
                types[name] = type(device.kernel(name).legal_configs(race.problem)[0])
            given = {field: _value(text) for field, text in (pair.split("=") for pair in config.split())}
            race.timings.append(Timing(device.kernel(name), types[name](**given), float(micros) / 1e6))
    return races


def _value(text: str) -> Any:
    return int(text) if text.isdigit() else {"True": True, "False": False}.get(text, text)
