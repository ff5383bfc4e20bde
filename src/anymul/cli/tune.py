"""`anymul tune`."""

import os
import shutil
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from anymul import backends, records
from anymul.backends.base import Device
from anymul.cli import products
from anymul.core.problem import Problem
from anymul.dispatch.semirings import refined
from anymul.records import journal

if TYPE_CHECKING:
    from anymul.tuning.search import Outcome

TARGETS = f"{products.TARGETS} Or, after `--`, a command to run, whose products are then tuned."
HEADINGS = ("product", "tried", "before", "after", "speed-up", "kernel")


def tune(
    targets: Annotated[list[str], Argument(help=TARGETS, show_default=False)],
    budget: Annotated[float, Option(min=0.1, help="Seconds for each product.")] = 10,
    device: products.DeviceName = None,
    dtype: products.DTypes = "float32",
    layout: products.Layouts = "nn",
    into: products.Into = None,
    modulus: products.Modulus = None,
    rows: products.Rows = products.DECODING_ROWS,
    semiring: products.SemiringName = None,
    weights: products.Weights = None,
    sample: products.Sample = None,
    seed: products.Seed = 0,
    precision: products.Precision = "full",
    kernel: products.KernelName = None,
    export: Annotated[
        Path | None, Option(help="Also add the records that beat the model to this file.")
    ] = None,
) -> None:
    """Find the fastest config for each product, and store it. Ctrl-C keeps what was found."""
    from rich.console import Console
    from rich.progress import Progress

    from anymul.bench import cases
    from anymul.tuning.search import Tuner

    if shutil.which(targets[0]) and not targets[0].endswith(".csv"):
        work = _problems_of(targets)
    else:
        processor = products.find_device(device)
        chosen = products.select(targets, processor, dtype, layout, into, modulus, rows, precision, seed=seed)
        sampled = cases.sample(chosen, sample or len(chosen), seed)
        work = {processor: [products.problem_of(case, weights) for case in sampled]}
        if semiring:
            work[processor] = [*filter(None, (_tiled(each, semiring, processor) for each in work[processor]))]
    work = {
        on: list({records.key(problem): problem for problem in problems}.values())
        for on, problems in work.items()
    }
    if export and (len(work) > 1 or (export.exists() and export.stat().st_size and not records.read(export))):
        raise ValueError(
            f"--export adds one device's records to a file of records, and cannot write {export}"
        )

    console = Console(markup=False, highlight=False)
    outcomes: list[Outcome] = []
    # A bar that redrew itself from a thread would disturb the timings.
    progress = Progress(console=console, auto_refresh=False, transient=True, disable=not console.is_terminal)
    bar = progress.add_task("tuning", total=sum(map(len, work.values())) * budget)

    def advance(start: float, trial: object) -> None:
        progress.update(
            bar, completed=len(outcomes) * budget + min(time.monotonic() - start, budget), refresh=True
        )

    try:
        with progress:
            for processor, problems in work.items():
                kernels = [processor.kernel(kernel)] if kernel else None
                with Tuner(processor) as tuner:
                    for problem in problems:
                        outcomes.append(
                            tuner.tune(problem, budget, kernels, partial(advance, time.monotonic()))
                        )
                        _keep(processor, outcomes[-1], export)
    finally:
        _conclude(console, outcomes)


def _tiled(problem: Problem, semiring: str, device: Device) -> Problem | None:
    problem = products.under_semiring(problem, semiring)
    return refined.tiled_product(problem, device, refined.choose(problem, device).config)


def _problems_of(command: list[str]) -> dict[Device, list[Problem]]:
    """Run a command, and see what it multiplies."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "problems.jsonl")
        path.touch()
        try:
            status = subprocess.call(command, env=os.environ | {"ANYMUL_JOURNAL": str(path)})
        except KeyboardInterrupt:
            status = 0  # a long program shows its shapes in its first steps
        entries = journal.read(path)
    if status or not entries:
        raise ValueError(
            f"{command[0]} " + (f"failed with status {status}" if status else "never called anymul")
        )
    work: dict[Device, list[Problem]] = {}
    for name, problem in entries:
        work.setdefault(backends.find(name), []).append(problem)
    return work


def _keep(device: Device, outcome: "Outcome", export: Path | None) -> None:
    if outcome.after:
        records.store(device, outcome.problem, outcome.record())
        if export and outcome.winner is not outcome.modelled:
            records.write(
                export, device, {**records.read(export), records.key(outcome.problem): outcome.record()}
            )
    if outcome.interrupted:
        raise KeyboardInterrupt


def _conclude(console: Any, outcomes: list["Outcome"]) -> None:
    from anymul.bench.report import duration, table

    def cells(outcome: "Outcome") -> list[str]:
        times = [duration(seconds) if seconds else "-" for seconds in (outcome.before, outcome.after)]
        gain = f"{outcome.gain:.2f}" if outcome.gain else "-"
        kernel = outcome.winner.kernel.name if outcome.after else "none was timed"
        return [str(outcome.problem), str(len(outcome.trials)), *times, gain, kernel]

    if outcomes:
        console.print(table(HEADINGS, list(map(cells, outcomes))))
    for outcome in outcomes:
        for candidate, _, _, fault in outcome.trials:
            if fault:
                typer.echo(
                    f"skipped {candidate.kernel.name} {candidate.config} for {outcome.problem}: {fault}"
                )
    if gains := [outcome.gain for outcome in outcomes if outcome.gain]:
        mean = statistics.geometric_mean(gains)
        typer.echo(f"speed-up {mean:.3f} as a geometric mean; the records are in {records.folder()}")
