"""`anymul explain`."""

from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

from anymul import settings
from anymul.cli import products
from anymul.dispatch import panels, selection
from anymul.dispatch.plan import Plan


def explain(
    targets: Annotated[list[str], Argument(help=products.TARGETS, show_default=False)],
    device: products.DeviceName = None,
    target: products.Architecture = None,
    dtype: products.DTypes = "float32",
    layout: products.Layouts = "nn",
    into: products.Into = None,
    modulus: products.Modulus = None,
    rows: products.Rows = products.DECODING_ROWS,
    precision: products.Precision = "full",
    kernel: products.KernelName = None,
    source: Annotated[bool, Option("--source", help="Print the assembly, PTX or OpenCL C too.")] = False,
) -> None:
    """Show how products would run, and why. Nothing is run or timed."""
    processor = products.find_device(device, target)
    for case in products.select(targets, processor, dtype, layout, into, modulus, rows, precision):
        problem = products.problem_of(case)
        chosen, config, reason = selection.choose(problem, processor, kernel)
        assert chosen
        parts = panels.parts(problem, chosen, config, settings.scratch_limit())
        scratch = max(chosen.scratch(part, config) for part in parts)
        plan = Plan(
            _never, chosen.name, reason, processor, problem, config, chosen.recipe(problem, config), scratch
        )
        typer.echo(f"{plan}\n")
        if source:
            typer.echo(plan.source())


def _never(*arrays: object) -> NoReturn:
    raise AssertionError("this plan was made without arrays")
