"""`anymul cache`."""

from typing import Annotated

import typer
from typer import Option

import anymul.compile.cache as binaries
from anymul import records, settings
from anymul.cli.products import parse_size


def cache(
    clear: Annotated[bool, Option("--clear", help="Delete the compiled kernels.")] = False,
    clear_records: Annotated[bool, Option("--clear-records", help="Delete your tuning records.")] = False,
    limit: Annotated[
        str | None, Option(help="Keep the kernels to this size from now on, such as 500MB.")
    ] = None,
) -> None:
    """Show, clear or bound the compiled kernels and tuning records on disk."""
    from rich.filesize import decimal

    if limit is not None:
        binaries.set_limit(parse_size("--limit", limit))
    if clear:
        binaries.trim(0)
    if clear_records:
        for path in records.stored():
            path.unlink()
    sizes = [status.st_size for _, status in binaries.entries()]
    typer.echo(f"folder   {settings.cache_folder()}")
    typer.echo(f"kernels  {len(sizes)}, taking {decimal(sum(sizes))} of at most {decimal(binaries.limit())}")
    typer.echo(f"records  {sum(len(records.read(path)) for path in records.stored())}")
