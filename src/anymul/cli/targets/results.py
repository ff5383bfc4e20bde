"""What the targets of `anymul bench` that print a line for each case do with their results."""

import json
from pathlib import Path
from typing import Any

import typer

from anymul import timing
from anymul.backends.base import Device


class Results(list[Any]):
    """A run's results, which are named tuples. The JSON file is written again after each."""

    def __init__(self, device: Device, json_path: Path | None, **facts: Any) -> None:
        self._path, self._waiting = json_path, timing.contention()
        self._facts = {"device": f"{device} {device.name}", **facts}

    def append(self, result: Any) -> None:
        super().append(result)
        if self._path:
            content = self._facts | {"results": [each._asdict() for each in self]}
            self._path.write_text(json.dumps(content, indent=1), encoding="utf-8")

    def conclude(self, remark: str = "") -> None:
        """Print the device, and a warning if the machine was too busy."""
        from anymul.bench import report

        if warning := report.too_busy(self._waiting()):
            typer.echo(warning)
        typer.echo(f"device: {self._facts['device']}{remark}")
