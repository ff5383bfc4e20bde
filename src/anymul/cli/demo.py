"""`anymul demo`."""

import typer

from anymul import backends, timing
from anymul.core import dtypes

PRODUCTS = (
    ("1024", dtypes.float32),
    ("1024", dtypes.float64),
    ("384", dtypes.float16),
    ("512", dtypes.int32),
    ("100000x3x3x3", dtypes.float32),
    ("1000000x3x3", dtypes.float64),
)
COLUMNS = (0, 1, 2, 6, 7)  # as much of the scoreboard as fits a narrow terminal


def demo() -> None:
    """Multiply a few NumPy arrays on each device, check the results, and time them against NumPy."""
    from rich.console import Console

    from anymul.bench import cases, report, runner
    from anymul.bench.rigs.host import HostRig, openblas_overrides

    console, failed = Console(markup=False, highlight=False), False
    products = [cases.from_shape(shape, dtype=dtype, peers=("numpy",)) for shape, dtype in PRODUCTS]
    found, reasons = backends.survey()
    for device in found:
        transfers = "" if device.kind == "cpu" else ", with the transfers from and to the host"
        console.print(f"{device}: {device.name}{transfers}", style="bold")
        with console.status("compiling, checking and timing"):
            waiting = timing.contention()
            results = list(runner.run(HostRig(device), products, runner.Settings(budget=0.15)))
        rows = [[entries[i] for i in COLUMNS] for entries in (report.HEADINGS, *map(report.row, results))]
        console.print(report.table(rows[0], rows[1:]))
        if warning := report.too_busy(waiting()):
            console.print(f"Warning: {warning}.")
        failed |= any(result.error and result.kernel for result in results)
    for kind, reason in reasons.items():
        console.print(f"{kind}: skipped, because {reason}")
    if overrides := " and ".join(openblas_overrides()):
        console.print(f"NumPy's floats may be slowed here. For a fair race, unset {overrides}.")
    console.print("Products are MxNxK. The score is the worst error in units of roundoff; 0 is exact.")
    raise typer.Exit(int(failed))
