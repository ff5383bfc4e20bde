"""The command line. Each command is the function of its own name in a module of that name."""

import importlib
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

import anymul
from anymul.backends.base import Unavailable

COMMANDS = (
    *("demo", "devices", "run", "multiply", "explain"),
    *("tune", "compile", "bench", "verify", "lab", "cache"),
)

app = typer.Typer(
    help="One fast, accurate matmul for any array, dtype and shape.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"anymul {anymul.__version__}")
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Bad input and a lack of resources end the command with one line, not a traceback."""

    @wraps(command)
    def run(*arguments: Any, **options: Any) -> None:
        try:
            command(*arguments, **options)
        except BrokenPipeError:
            raise  # the reader has left, which Typer takes quietly
        except (ValueError, TypeError, OSError, MemoryError, Unavailable, ModuleNotFoundError) as error:
            typer.echo(f"anymul: {error}", err=True)
            raise typer.Exit(1) from None

    return run


for _name in COMMANDS:
    _module = importlib.import_module(f"{__name__}.{_name}")
    app.command(context_settings=getattr(_module, "CONTEXT", None))(reporting_errors(getattr(_module, _name)))
