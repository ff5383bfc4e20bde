"""A list of the problems that a program plans, kept for `anymul tune -- PROGRAM`."""

from __future__ import annotations

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from anymul.backends.base import Device
from anymul.core import dtypes, semirings
from anymul.core.encoding import Encoding, Scheme, encoding_of
from anymul.core.problem import Problem, View
from anymul.core.semirings import Semiring


def append(path: Path, device: Device, problem: Problem) -> None:
    if problem.pooling > 1:  # the tuner has no reference for these
        return
    entry = {"device": str(device), "problem": problem.plain()}
    text = json.dumps(entry, default=_describe)
    # One unbuffered write, so that the lines of several processes do not mingle.
    with path.open("ab", buffering=0) as file:
        file.write(f"{text}\n".encode())


def read(path: Path) -> list[tuple[str, Problem]]:
    """Each problem with the name of its device."""
    lines = path.read_text(encoding="utf-8").splitlines()
    return [
        (entry["device"], entry["problem"])
        for entry in (json.loads(line, object_hook=_revive) for line in lines)
    ]


def _describe(value: dtypes.DType | Semiring | View | Problem) -> Any:
    if isinstance(value, Encoding):
        return value.scheme
    if isinstance(value, dtypes.DType | Semiring):
        return value.name
    return {field.name: getattr(value, field.name) for field in fields(value)}


def _revive(entries: dict[str, Any]) -> Any:
    if "dtype" not in entries:
        return entries
    entries = {name: tuple(value) if isinstance(value, list) else value for name, value in entries.items()}
    if name := entries.get("semiring"):
        entries["semiring"] = semirings.named(name)
    dtype = entries["dtype"]
    entries["dtype"] = dtypes.named(dtype) if isinstance(dtype, str) else encoding_of(Scheme(*dtype))
    return View(**entries) if "shape" in entries else Problem(**entries)
