"""`anymul bench quantized`."""

from __future__ import annotations

import json
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

import typer

from anymul.backends.base import Device, needing_extra

QUANTIZED = "quantized"
_BUDGET = 0.5  # seconds for a case


def bench(
    device: Device, only: str, kernel: str | None, budget: float | None, small: bool, json_path: Path | None
) -> bool:
    """Print each case's times and the geometric means of the speeds, and return whether all were right."""
    with needing_extra("torch", f"anymul bench {QUANTIZED}"):
        from anymul.bench import quantized

    peers, results = (quantized.BFLOAT16, quantized.INT4), []
    speeds: dict[tuple[str, int, str], list[float]] = defaultdict(list)
    cases = quantized.cases(device, only, small)
    typer.echo(f"{'format MxNxK':<24}{'kernel':<11}{'us':>9}" + "".join(f"{f'{x}, us':>20}" for x in peers))
    for case in cases:
        results.append(result := quantized.run(case, device, kernel, _BUDGET if budget is None else budget))
        ours = result.seconds[quantized.ANYMUL]
        theirs = "".join(
            f"{1e6 * result.seconds[x]:>20.1f}" if x in result.seconds else " " * 20 for x in peers
        )
        typer.echo(
            f"{case!s:<24}{result.kernel:<11}{1e6 * ours:>9.1f}{theirs}{'  WRONG' * (not result.passed)}"
        )
        for peer in result.seconds.keys() & peers:
            speeds[case.format, case.m, peer].append(result.seconds[peer] / ours)
    for (format, m, peer), ratios in sorted(speeds.items()):
        if len(ratios) > 1:
            typer.echo(f"{format}, M = {m}: {geometric_mean(ratios):.2f}x {peer} over {len(ratios)} layers")
    if json_path:
        entries = [result._asdict() | {"case": result.case._asdict()} for result in results]
        json_path.write_text(json.dumps({"device": device.name, "results": entries}, indent=1))
    return all(result.passed for result in results)
