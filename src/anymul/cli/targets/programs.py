"""The targets of `anymul bench` that stand alone: `programs`, `new-shapes` and the tables of races."""

import importlib
import json
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import typer

from anymul.backends.base import Device, needing_extra
from anymul.cli.targets.results import Results

PROGRAMS, NEW_SHAPES, ACCELERATE, JIT = "programs", "new-shapes", "accelerate", "jit"
GROUPED, INVARIANT, REWRITTEN = "grouped", "invariant", "rewritten"
STEPS = {PROGRAMS: 24, NEW_SHAPES: 100}


class ProgramOptions(NamedTuple):
    """The options of `anymul bench` that `programs` and `new-shapes` share."""

    device: Device
    steps: int
    cache: str
    seed: int
    timeout: float
    json_path: Path | None

    @property
    def states(self) -> list[str]:
        from anymul.bench.processes import CACHE_STATES

        asked = _names(self.cache, CACHE_STATES, "--cache")
        return [state for state in CACHE_STATES if state in asked]

    def write(self, content: dict[str, Any]) -> None:
        if self.json_path:
            facts = {"device": f"{self.device} {self.device.name}", "steps": self.steps, "seed": self.seed}
            self.json_path.write_text(json.dumps(facts | content, indent=1), encoding="utf-8")


def programs(request: ProgramOptions, only: str, jobs: int, small: bool) -> bool:
    """Time the programs, printing each pass as it ends, and return whether all went well."""
    from anymul.bench.programs import catalogue, report, runner

    start, device, states = time.perf_counter(), request.device, request.states
    known = [name for name, program in catalogue.PROGRAMS.items() if device.kind in program.kinds]
    if not known:
        raise ValueError(f"the programs are PyTorch's, which runs on cpu and cuda, not on {device}")
    if request.steps <= runner.FIRST_STEPS:
        raise ValueError(
            f"--steps must be over {runner.FIRST_STEPS}, the first steps that a speed leaves out"
        )
    names, on_cpu = _names(only, known, "--only"), device.kind == "cpu"
    scale: catalogue.Scale = "small" if small else "cpu" if on_cpu else "cuda"
    setup = catalogue.Setup("cpu" if on_cpu else str(device), scale, request.steps, request.seed)

    results: dict[str, runner.Result] = {}
    told: set[str] = set()  # the programs whose failure or skip has been printed
    _echo(report.HEADINGS, report.WIDTHS)
    for state, result in runner.run(names, setup, states, jobs, request.timeout):
        if state in result.passes or result.name not in told:
            _echo(report.row(state, result), report.WIDTHS)
        if result.error or result.skipped:
            told.add(result.name)
        results[result.name] = result
        request.write({"scale": scale, "jobs": jobs, **report.as_json(list(results.values()))})
    for line in report.conclusions(list(results.values())):
        typer.echo(line)
    typer.echo(f"device: {device} {device.name}, seconds in all: {time.perf_counter() - start:.1f}")
    return not any(result.error for result in results.values())


def new_shapes(request: ProgramOptions) -> None:
    """Time first and repeated calls, printing each row as it ends."""
    from anymul.bench import new_shapes, report

    if request.steps > new_shapes.MOST_SIZES:
        raise ValueError(f"--steps must be at most {new_shapes.MOST_SIZES} for {NEW_SHAPES}")
    found: dict[str, list[dict[str, Any]]] = {"sweeps": [], "stacks": []}
    for result in new_shapes.run(
        request.device, request.states, request.steps, request.seed, request.timeout
    ):
        if isinstance(result, new_shapes.Stacks):
            found["stacks"].append(result._asdict())
            typer.echo(str(result))
        else:
            if not found["sweeps"]:
                _echo(new_shapes.HEADINGS, new_shapes.WIDTHS)
            found["sweeps"].append(result._asdict())
            _echo(result.row(), new_shapes.WIDTHS)
        request.write(found)
    if found["sweeps"] and (
        warning := report.too_busy(statistics.mean(s["waiting"] for s in found["sweeps"]))
    ):
        typer.echo(warning)
    typer.echo(f"device: {request.device} {request.device.name}")


def statements(
    target: str, device: Device, only: str, budget: float | None, small: bool, json_path: Path | None
) -> bool:
    """Time the target's statements, printing each row as it ends, and return whether all results agreed."""
    if target == JIT:
        with needing_extra("jax", f"anymul bench {JIT}"):
            importlib.import_module("jax")
    with needing_extra("torch", f"anymul bench {target}"):
        module = "grouped.races" if target in (GROUPED, INVARIANT) else "programs.statements"
        statements = importlib.import_module(f"anymul.bench.{module}")
    known = statements.TABLES.get((target, device.kind))
    if not known:
        kinds = " and ".join(kind for name, kind in sorted(statements.TABLES) if name == target)
        raise ValueError(f"{target} runs on {kinds}, not on {device}")
    results = Results(device, json_path)
    names = _names(only, list(known), "--only")
    _echo(statements.HEADINGS, statements.WIDTHS)
    for name in names:
        results.append(statements.measure(name, known[name], device, 1 if budget is None else budget, small))
        _echo(results[-1].row(), statements.WIDTHS)
    results.conclude()
    return all(result.agrees for result in results)


def _names(text: str, known: Sequence[str], option: str) -> list[str]:
    """Return the names in a list with commas, or all the known ones for an empty list."""
    names = list(dict.fromkeys(text.replace(",", " ").split()))
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"{option} takes {', '.join(known)}, not {unknown[0]!r}")
    return names or list(known)


def _echo(entries: Sequence[str], widths: Sequence[int]) -> None:
    typer.echo("  ".join(entry.ljust(width) for entry, width in zip(entries, widths, strict=True)).rstrip())
