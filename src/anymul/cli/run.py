"""`anymul run`."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

# Everything from the first argument that is not this command's own goes to Python as it is.
CONTEXT = {"allow_interspersed_args": False, "ignore_unknown_options": True}
COMMAND = "What would follow `python`: a script, or -m and a module, and then its arguments."


def run(
    command: Annotated[list[str], Argument(help=COMMAND, show_default=False)],
    profile: Annotated[
        bool, Option("--profile", help="At exit, print where the time in products went.")
    ] = False,
) -> None:
    """Run a Python program with the products of NumPy, CuPy and PyTorch accelerated."""
    # A new interpreter has not imported NumPy yet, so the program's own settings for the BLAS still work.
    startup, paths = str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")
    if not os.path.isdir(startup):
        raise ValueError("run needs anymul installed as files, and this one is in an archive")
    environment = os.environ | {
        "PYTHONPATH": startup + os.pathsep + paths if paths else startup,
        "ANYMUL_RUN": "profile" if profile else "plain",
    }
    if sys.platform == "win32":  # where the shell would not wait for a process that replaced itself
        raise typer.Exit(subprocess.call([sys.executable, *command], env=environment))
    os.execve(sys.executable, [sys.executable, *command], environment)
