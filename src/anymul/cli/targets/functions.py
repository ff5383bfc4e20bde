"""`anymul bench functions`."""

import re
from pathlib import Path

import typer

from anymul.backends.base import Device
from anymul.cli.targets.results import Results

FUNCTIONS = "functions"
_WIDTH, _WORST = 48, 10


def bench(device: Device, only: str, budget: float | None, json_path: Path | None) -> bool:
    """Time the cases, printing each as it ends and then the worst, and return whether all results agreed."""
    from anymul.bench import report
    from anymul.bench.functions import cases, runner

    def echo(result: runner.Result) -> None:
        times = "".join(f"{report.duration(x):<10}" for x in (result.plain_seconds, result.seconds))
        typer.echo(f"{result.case:<{_WIDTH}}{times}{f'{result.speed:.2f}x' if result.agrees else 'WRONG'}")

    if device.kind not in cases.LIBRARIES:
        raise ValueError(f"{FUNCTIONS} runs on cpu and cuda, not on {device}")
    chosen = [case for case in cases.cases(device.kind) if re.search(only, str(case))]
    if not chosen:
        raise ValueError("no case is left to run")
    results = Results(device, json_path)
    typer.echo(f"{'case':<{_WIDTH}}{'plain':<10}{'anymul':<10}speed")
    for name in dict.fromkeys(case.library for case in chosen):
        try:
            library = runner.Namespace(name, device)
        except ImportError as error:
            typer.echo(f"{name} is skipped: {error}")
            continue
        for case in (case for case in chosen if case.library == name):
            results.append(runner.measure(case, library, 0.05 if budget is None else budget))
            echo(results[-1])
    least = cases.NOTICED_SECONDS
    typer.echo(f"the worst of those that take the user's own way over {report.duration(least)}:")
    noticed = [result for result in results if result.plain_seconds > least]
    for result in sorted(noticed, key=lambda result: result.speed)[:_WORST]:
        echo(result)
    results.conclude()
    return all(result.agrees for result in results)
