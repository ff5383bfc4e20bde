"""`anymul compile`."""

from functools import partial
from typing import Annotated

import typer
from typer import Argument

from anymul import backends, settings
from anymul.cli import products
from anymul.compile import cache
from anymul.dispatch import panels, selection


def compile(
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
) -> None:
    """Fill the cache with the kernels for these products, so that running them needs no compiler."""
    from rich.console import Console
    from rich.progress import track

    from anymul.compile import workers

    processor = products.find_device(device, target)
    cases = products.select(targets, processor, dtype, layout, into, modulus, rows, precision)
    jobs = []
    for problem in dict.fromkeys(map(products.problem_of, cases)):
        chosen, config, _ = selection.choose(problem, processor, kernel)
        assert chosen
        parts = panels.parts(problem, chosen, config, settings.scratch_limit())
        jobs += [workers.Job(chosen.name, part, config) for part in parts]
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
    typer.echo(f"{len(cases)} products are ready for {processor.architecture} in {cache.folder()}")
