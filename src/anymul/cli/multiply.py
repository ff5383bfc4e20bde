"""`anymul multiply`."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, echo

from anymul.backends.base import needing_extra
from anymul.cli.products import parse_dtype, parse_size

# Those that can be caught, and that end a process without a fault in its code. Some systems lack some.
_ENDING_SIGNALS = "HUP QUIT TERM USR1 USR2 ALRM VTALRM PROF XCPU PWR IO BREAK"


def multiply(
    a: Annotated[Path, Argument(help="A .npy file.")],
    b: Annotated[Path, Argument(help="A .npy file.")],
    output: Annotated[Path, Option("--output", "-o", help="The .npy file to write. It may be an input.")],
    transpose_a: Annotated[bool, Option("--transpose-a", help="Multiply by the transpose of A.")] = False,
    transpose_b: Annotated[bool, Option("--transpose-b", help="Multiply by the transpose of B.")] = False,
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

    if output.suffix.lower() != ".npy" and not output.is_dir():
        raise ValueError(f"the result is written in NumPy's format, so {output} should end in .npy")
    limit = parse_size("--memory", memory)
    given = {"device": device, "dtype": dtype and _dtype_name(dtype), "modulus": modulus}
    options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    console = Console(stderr=True)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_exiting_on_signals())
        client = stack.enter_context(_connect(scheduler)) if scheduler else None
        bar = stack.enter_context(Progress(console=console, transient=True, disable=not console.is_terminal))
        task = bar.add_task("multiplying", total=None)
        wrapped = files.multiply(
            a,
            b,
            output,
            limit,
            client,
            lambda done, total: bar.update(task, completed=done, total=total),
            (transpose_a, transpose_b),
            **options,
        )
    if wrapped:
        echo("anymul: some integer sums overflowed and wrapped around; a wider --dtype avoids that", err=True)


@contextlib.contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Raise `SystemExit` where a signal would end the process at once, so that it tidies up as on Ctrl-C."""
    numbers = [getattr(signal, f"SIG{name}", None) for name in _ENDING_SIGNALS.split()]
    caught = [n for n in numbers if n and signal.getsignal(n) is signal.SIG_DFL]  # `nohup` must still work

    def handle_all(handler: Any) -> None:
        for number in caught:
            signal.signal(number, handler)

    def leave(number: int, frame: object) -> None:
        handle_all(lambda *_: None)  # a closing terminal sends two, and the second must not stop the tidying
        sys.exit(128 + number)

    handle_all(leave)
    try:
        yield
    finally:
        handle_all(signal.SIG_DFL)


def _dtype_name(word: str) -> str:
    with contextlib.suppress(TypeError):
        return parse_dtype(word).name
    return word  # which may be one of NumPy's spellings, such as f8


def _connect(address: str) -> Any:
    with needing_extra("dask", "--scheduler"):
        from distributed import Client
    return Client(address, set_as_default=False)
