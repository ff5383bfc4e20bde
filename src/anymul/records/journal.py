"""A list of the problems that a program plans, kept for `anymul tune -- PROGRAM`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from anymul import dtypes
from anymul.backends.base import Device
from anymul.problem import Problem, View


def append(path: Path, device: Device, problem: Problem) -> None:
    problem = problem.plain()
    entry = {"device": str(device), "problem": problem}
    text = json.dumps(
        entry, default=lambda value: value.name if isinstance(value, dtypes.DType) else vars(value)
    )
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


def _revive(fields: dict[str, Any]) -> Any:
    if "dtype" not in fields:
        return fields
    fields = {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
    fields["dtype"] = dtypes.named(fields["dtype"])
    return View(**fields) if "shape" in fields else Problem(**fields)
