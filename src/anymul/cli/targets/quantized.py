"""What `anymul bench` and `verify` do with quantised weights."""

from __future__ import annotations

import itertools
import json
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

import typer

from anymul import settings
from anymul.backends.base import Device, needing_extra

QUANTIZED = "quantized"
_VERIFIED_LAYER = 222, 1104  # N and K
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


def verify(device: Device) -> bool:
    """Print the score of each format, for few rows and for many, and return whether all of them pass."""
    from anymul.core import dtypes
    from anymul.core.problem import Problem, View, dense
    from anymul.dispatch import panels, selection
    from anymul.numerics.quantized import rounding
    from anymul.tuning.harness import Harness

    passed, (n, k) = True, _VERIFIED_LAYER
    for format, dtype, m in itertools.product(rounding.FORMATS, (dtypes.float32, dtypes.bfloat16), (4, 600)):
        encoding = rounding.header_for(format, dtype, k).encoding
        b = View(encoding, (k, n), (1, encoding.row_bytes(k)), aligned=True)
        problem = Problem(dense(dtype, (m, k)), b, dense(dtype, (m, n)), dtype)
        kernel, config, _ = selection.choose(problem, device)
        assert kernel, "only the library's product has no kernel"
        schedule = panels.schedule(problem, kernel, config, settings.scratch_limit())
        assert schedule, "a config is chosen only if it fits"
        score, fault = Harness(device, problem).check(schedule)
        case = f"{device} {format:<6}{dtype.name:<9}{m:>4}x{n}x{k}"
        typer.echo(f"{case} {kernel.name:<10}{score:>7.3g}  {fault or 'ok'}")
        passed &= not fault
    return passed
