"""`anymul explain`."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

from anymul import settings
from anymul.arrays.numpy import LIBRARY
from anymul.cli import products
from anymul.cli.targets import contractions
from anymul.core import semirings, shapes
from anymul.core.options import Options
from anymul.core.problem import Problem, dense
from anymul.dispatch import panels
from anymul.dispatch.plan import Plan
from anymul.dispatch.promotion import resolve_types
from anymul.dispatch.semirings import neighbours, refined

TARGETS = f"{products.TARGETS} Or two .npy files, or a contraction, such as 'abc,cd,be->dea:64,d=24'."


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

    if len(targets) == 2 and all(each.lower().endswith((".npy", ".npz")) for each in targets):
        if weights or nearest:
            raise ValueError("--weights and --nearest take shapes, not files")
        options = Options(into and products.parse_dtype(into).name, precision=precision, modulus=modulus)
        if problem := _problem_of_files(Path(targets[0]), Path(targets[1]), options.checked()):
            return show(products.under_semiring(problem, semiring))
        return typer.echo("a matrix is empty, so nothing is multiplied")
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
        for equation, arranged, problem in tensor.products(
            products.parse_dtype(name), processor, precision, kernel
        ):
            typer.echo(f"{'step':<10} {equation}")
            show(problem, arranged.with_copies)


def _problem_of_files(left: Path, right: Path, options: Options) -> Problem | None:
    """Return the product of two files' arrays, of which only the headers are read, or None if it is empty."""
    from anymul.large import files

    a, b = (replace(LIBRARY.view(files.load(path)), aligned=True) for path in (left, right))
    dtype, _, _ = resolve_types(LIBRARY, [a.dtype, b.dtype], None, None, options)
    arranged = shapes.arrange(a, b, None, None)
    if 0 in (*a.shape, *b.shape):
        return None
    c = arranged.as_matrices(arranged.fresh(dtype, "C"))
    problem = Problem(arranged.a, arranged.b, c, dtype, options.precision, modulus=options.modulus)
    return shapes.fold(problem)[0]


def _never(*arrays: object) -> NoReturn:
    raise AssertionError("this plan was made without arrays")
