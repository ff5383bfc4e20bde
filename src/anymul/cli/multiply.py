"""`anymul multiply`."""

import contextlib
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from anymul import settings
from anymul.backends.base import needing_extra


def multiply(
    a: Annotated[Path, Argument(help="A .npy file.")],
    b: Annotated[Path, Argument(help="A .npy file.")],
    output: Annotated[Path, Option("--output", "-o", help="The .npy file to write. It may be an input.")],
    device: Annotated[str | None, Option(help="cpu, cuda or opencl, and :INDEX if need be.")] = None,
    dtype: Annotated[str | None, Option(help="The type to compute in.")] = None,
    modulus: Annotated[int | None, Option(help="Multiply integers modulo this number.")] = None,
    memory: Annotated[str, Option(help="The most memory to work in.")] = "2GB",
    scheduler: Annotated[str | None, Option(help="A Dask scheduler whose workers see the inputs.")] = None,
) -> None:
    """Multiply two files, which may be larger than memory."""
    from rich.console import Console
    from rich.progress import Progress

    from anymul.large import files

    limit, given = settings.parse_size(memory), {"device": device, "dtype": dtype, "modulus": modulus}
    options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    console = Console(stderr=True)
    with contextlib.ExitStack() as stack:
        # Being terminated should tidy up as Ctrl-C does.
        previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
        stack.callback(signal.signal, signal.SIGTERM, previous)
        client = stack.enter_context(_connect(scheduler)) if scheduler else None
        bar = stack.enter_context(Progress(console=console, transient=True, disable=not console.is_terminal))
        task = bar.add_task("multiplying", total=None)
        files.multiply(
            a,
            b,
            output,
            limit,
            client,
            lambda done, total: bar.update(task, completed=done, total=total),
            **options,
        )


def _connect(address: str) -> Any:
    with needing_extra("dask", "--scheduler"):
        from distributed import Client
    return Client(address, set_as_default=False)
