"""`anymul devices`."""

import typer

from anymul import backends


def devices() -> None:
    """List the devices that anymul can use, and say why any back end has none."""
    found, reasons = backends.survey()
    for device in found:
        facts = (
            device.architecture,
            f"{device.memory / 2**30:.0f} GiB",
            f"{device.bandwidth / 1e9:.0f} GB/s",
        )
        typer.echo(f"{device!s:<9} {device.name} ({', '.join(facts)})")
        typer.echo(f"{'':<9} kernels: {', '.join(kernel.name for kernel in device.kernels) or 'none'}")
    for kind, reason in reasons.items():
        typer.echo(f"{kind:<9} unavailable: {reason}")
