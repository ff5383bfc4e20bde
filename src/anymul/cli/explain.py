"""`anymul explain`."""

import itertools
from collections.abc import Callable
from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

from anymul import settings
from anymul.cli import products
from anymul.cli.targets import contractions
from anymul.core import dtypes
from anymul.core.problem import Problem
from anymul.dispatch import panels, selection
from anymul.dispatch.plan import Plan

TARGETS = f"{products.TARGETS} Or a tensor contraction, such as 'abc,cd,be->dea:64,d=24'."


def explain(
    targets: Annotated[list[str], Argument(help=TARGETS, show_default=False)],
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

    def show(problem: Problem, annotated: Callable[[str], str] = str) -> None:
        chosen, config, reason = selection.choose(problem, processor, kernel)
        assert chosen
        parts = panels.parts(problem, chosen, config, settings.scratch_limit())
        scratch = max(chosen.scratch(part, config) for part in parts)
        plan = Plan(
            _never,
            chosen.name,
            annotated(reason),
            processor,
            problem,
            config,
            chosen.recipe(problem, config),
            scratch,
        )
        typer.echo(f"{plan}\n")
        if source:
            typer.echo(plan.source())

    if others := [each for each in targets if not contractions.is_contraction(each)]:
        for case in products.select(others, processor, dtype, layout, into, modulus, rows, precision):
            show(products.problem_of(case))
    tensors = contractions.select([each for each in targets if each not in others], processor.kind)
    for tensor, name in itertools.product(tensors, dtype.split(",")):
        for equation, arranged, problem in tensor.products(dtypes.named(name), processor, precision, kernel):
            typer.echo(f"{'step':<10} {equation}")
            show(problem, arranged.with_copies)


def _never(*arrays: object) -> NoReturn:
    raise AssertionError("this plan was made without arrays")
