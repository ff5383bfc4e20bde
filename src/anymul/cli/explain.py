"""`anymul explain`."""

import itertools
from collections.abc import Callable
from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

from anymul import settings
from anymul.cli import products
from anymul.cli.targets import contractions
from anymul.core import dtypes, semirings
from anymul.core.problem import Problem, dense
from anymul.dispatch import panels
from anymul.dispatch.plan import Plan
from anymul.dispatch.semirings import neighbours, refined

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
    semiring: products.SemiringName = None,
    nearest: Annotated[
        int | None,
        Option(help="Search for so many neighbours, of M points among N.", rich_help_panel=products.SHAPES),
    ] = None,
    weights: products.Weights = None,
    precision: products.Precision = "full",
    kernel: products.KernelName = None,
    source: Annotated[bool, Option("--source", help="Print the assembly, PTX or OpenCL C too.")] = False,
) -> None:
    """Show how products would run, and why. Nothing is run or timed."""
    processor = products.find_device(device, target)

    def show(problem: Problem, annotated: Callable[[str], str] = str) -> None:
        chosen, config, reason = refined.choose(problem, processor, kernel)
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
            if nearest is None:
                show(products.under_semiring(products.problem_of(case, weights), semiring))
                continue
            metric = semirings.metric(semiring or "euclidean", "nearest")
            x, y = (dense(case.dtype, (count, case.k)) for count in (case.m, case.n))
            neighbours.check(x.shape, y.shape, nearest)
            result = products.under_semiring(products.problem_of(case, weights), metric.name).dtype
            typer.echo(f"{neighbours.plan(_never, processor, metric, x, y, nearest, result)}\n")
    tensors = contractions.select([each for each in targets if each not in others], processor.kind)
    for tensor, name in itertools.product(tensors, dtype.split(",")):
        for equation, arranged, problem in tensor.products(dtypes.named(name), processor, precision, kernel):
            typer.echo(f"{'step':<10} {equation}")
            show(problem, arranged.with_copies)


def _never(*arrays: object) -> NoReturn:
    raise AssertionError("this plan was made without arrays")
