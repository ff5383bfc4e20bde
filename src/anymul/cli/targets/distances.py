"""`anymul bench distances` and `anymul verify distances`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

import typer

import anymul
from anymul.backends.base import Device
from anymul.cli.targets.results import Results
from anymul.core import semirings

DISTANCES = "distances"
_BUDGET = 1.0
_SIZES = 37, 300, 45  # m, n and d
_NEIGHBOURS = 9


def bench(
    device: Device,
    data: str,
    only: str,
    budget: float | None,
    peers: str,
    small: bool,
    seed: int,
    json_path: Path | None,
) -> bool:
    """Print a line for each case as it ends, and return whether all were right."""
    from anymul.bench.distances import cases, runner

    if peers not in ("", "all", "none"):
        raise typer.BadParameter(f"for {DISTANCES} it is all or none, not {peers!r}", param_hint="--peers")
    if data != "normal" and not (data.endswith(".npy") and Path(data).is_file()):
        raise typer.BadParameter(f"for {DISTANCES} it is a .npy file, not {data!r}", param_hint="--data")
    suite = cases.cases(device.kind) if data == "normal" else cases.of_file(data)
    chosen = [case for case in suite if re.search(only, str(case))]
    if not chosen:
        raise typer.BadParameter(f"no case matches {only!r}", param_hint="--only")
    results = Results(device, json_path)
    for case in chosen:
        seconds = _BUDGET if budget is None else budget
        results.append(
            result := runner.run(case.small() if small else case, device, seconds, peers != "none", seed)
        )
        times = [
            f"{name} {1e3 * time:.3f} ms" + f" ({time / result.seconds['anymul']:.2f}x)" * (name != "anymul")
            for name, time in result.seconds.items()
        ]
        typer.echo(
            f"{result.case:<66} {'; '.join([*times, f'FAILED: {result.fault}' if result.fault else 'ok'])}"
        )
    results.conclude()
    return not any(result.fault for result in results)


def verify(device: Device, dtype: str | None) -> bool:
    """Print a line for each semiring and metric, and return whether all meet the contract."""
    passed = True
    for kind in (dtype or "float32").split(","):
        for name in (*semirings.SEMIRINGS, *semirings.METRICS):
            fault = next(_faults(device, name, "uint8" if name == "bit_hamming" else kind), None)
            typer.echo(f"{device} {kind:<9} {name:<12} {f'FAILED: {fault}' if fault else 'ok'}")
            passed &= not fault
    return passed


def _faults(device: Device, name: str, dtype: str) -> Iterator[str]:
    from anymul.accuracy import distances

    for family in distances.FAMILIES if "float" in dtype else ("normal",):
        x, y = distances.points(family, dtype, *_SIZES)
        if name in semirings.SEMIRINGS:
            faults = [
                distances.semiring_fault(anymul.matmul(x, y.T, semiring=name, device=device), x, y.T, name)
            ]
        else:
            faults = [
                distances.cdist_fault(anymul.cdist(x, y, name, device=device), x, y, name),
                distances.nearest_fault(*anymul.nearest(x, y, _NEIGHBOURS, name, device=device), x, y, name),
            ]
        yield from (f"{family}: {fault}" for fault in faults if fault)
