"""`anymul compile`."""

from functools import partial
from typing import Annotated

import typer
from typer import Argument, Option

from anymul import backends, records, settings
from anymul.cli import products
from anymul.cli.targets import quantized
from anymul.compile import cache
from anymul.dispatch import panels, selection


def compile(
    targets: Annotated[list[str] | None, Argument(help=products.TARGETS, show_default=False)] = None,
    device: products.DeviceName = None,
    target: products.Architecture = None,
    dtype: products.DTypes = "float32",
    layout: products.Layouts = "nn",
    into: products.Into = None,
    modulus: products.Modulus = None,
    rows: products.Rows = products.DECODING_ROWS,
    weights: products.Weights = None,
    precision: products.Precision = "full",
    kernel: products.KernelName = None,
    listed: Annotated[bool, Option("--list", help="Print what would be compiled, and stop.")] = False,
) -> None:
    """Fill the cache, so that products need no compiler. Without shapes, build each dtype's default set."""
    from rich.console import Console
    from rich.progress import track

    from anymul.compile import workers

    processor = products.find_device(device, target)
    cases = products.select(targets or ["1"], processor, dtype, layout, into, modulus, rows, precision)
    if targets or weights:
        if weights and not targets:
            problems = [problem for case in cases for problem in quantized.usual_problems(case, weights)]
        else:
            problems = [products.problem_of(case, weights) for case in cases]
        jobs, subject = [], f"{len(problems)} products are"
        for problem in dict.fromkeys(problems):
            chosen, config, _ = selection.choose(problem, processor, kernel)
            assert chosen
            parts = panels.parts(problem, chosen, config, settings.scratch_limit())
            jobs += [workers.CompileJob(chosen.name, part, config) for part in parts]
    else:
        types = dict.fromkeys(case.dtype for case in cases)
        jobs = [job for each in types for job in workers.default_set(processor, each)]
        jobs = [job for job in jobs if kernel in (None, job.kernel)]
        subject = f"the default set of {dtype}, {len(jobs)} builds, is"
    if listed:
        for job in jobs:
            typer.echo(
                f"{job.kernel}  {records.key(job.problem)}{'-bias' * bool(job.problem.extras)}  {job.config}"
            )
        return
    cache.check_writable()  # a product would carry on without the cache, but here it is the point
    find = partial(backends.target, target) if target else partial(backends.find, str(processor))
    console = Console(stderr=True)
    done = workers.precompile(find, jobs)
    failures = [
        f"{job.problem}: {error}"
        for job, error in track(
            done, "compiling", len(jobs), console=console, disable=not console.is_terminal
        )
        if error
    ]
    if failures:
        raise ValueError("\n".join([f"{len(failures)} of {len(jobs)} kernels did not compile", *failures]))
    typer.echo(f"{subject} ready for {processor.architecture} in {cache.folder()}")
