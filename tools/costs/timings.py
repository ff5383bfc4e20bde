"""The CSV file of timings: a row for each sample and config."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

from tools.costs.samples import Sample

COLUMNS = (*Sample._fields, "kernel", "config", "microseconds")


def row(sample: Sample, kernel: str, config: Any, seconds: float) -> tuple[object, ...]:
    """Return a timing as the file holds it. Fields of the config that have their defaults are left out."""
    given = [(x.name, value) for x in fields(config) if (value := getattr(config, x.name)) != x.default]
    text = " ".join(f"{name}={value}" for name, value in given)
    return (*sample, kernel, text, f"{seconds * 1e6:.4g}")
