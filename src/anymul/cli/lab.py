"""`anymul lab`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

FILES = "Kernels in CUDA C++ (.cu), OpenCL C (.cl) or Triton (.py). With none, the built-in ladder runs."


def lab(
    files: Annotated[list[Path] | None, Argument(help=FILES, show_default=False)] = None,
    shapes: Annotated[str, Option(help="To time: a list of SIZE or MxNxK. By default, a few squares.")] = "",
    device: Annotated[str | None, Option(help="By default, the first that can run the kernels.")] = None,
    budget: Annotated[float, Option(min=0, help="Seconds of tuning for each kernel and shape.")] = 5.0,
    timeout: Annotated[float, Option(help="Seconds after which a kernel counts as hung.")] = 30.0,
    target: Annotated[str | None, Option(help="Only compile, for a GPU such as sm_90.")] = None,
    report: Annotated[Path | None, Option(help="Also write an HTML page with plots here.")] = None,
) -> None:
    """Verify, tune and race your own kernel."""
    from rich.console import Console
    from rich.text import Text

    import anymul.lab
    from anymul.bench import page
    from anymul.bench.report import table

    console = Console(markup=False, highlight=False, emoji=False)
    kernels = [anymul.lab.load(path) for path in files or ()]
    if report:
        page.prepare(report)
    with console.status("compiling", refresh_per_second=2) as status:
        if target:
            found = anymul.lab.compile_for(target, *kernels)
        else:
            found = anymul.lab.run(
                *kernels,
                shapes=filter(None, shapes.split(",")),
                device=device,
                budget=budget,
                timeout=timeout,
                progress=lambda step: status.update(Text(step)),
            )
    typer.echo(found.summary())
    for _, headings, rows in found.tables():
        console.print(table(headings, rows))
    if report:
        found.write_html(report)
    raise typer.Exit(int(not found.passed))
