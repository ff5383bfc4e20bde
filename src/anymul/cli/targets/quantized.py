"""What `anymul bench` and `verify` do with quantised weights."""

from __future__ import annotations

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean
from typing import TYPE_CHECKING

import typer

from anymul import settings
from anymul.backends.base import Device, needing_extra
from anymul.backends.probes import with_bias
from anymul.core import dtypes
from anymul.core.encoding import VALUE_TYPES
from anymul.core.problem import Feature, Problem, View, dense
from anymul.dispatch.quantized import USUAL_ROWS
from anymul.numerics.quantized import rounding
from anymul.numerics.quantized.rounding import FP8_PAIR

if TYPE_CHECKING:
    from anymul.bench.cases import Case

QUANTIZED = "quantized"
_VERIFIED_LAYER = 222, 1104  # N and K
_BUDGET = 0.5  # seconds for a case
# A format's default set has these rows, with layers of these N and K.
# In float32, 4 or 8 rows can need a binary of their own.
_DEFAULT_ROWS = sorted({*USUAL_ROWS, 4, 8})
_USUAL_LAYERS = ((4096, 4096), (14336, 4096), (1024, 4096), (3072, 768), (1600, 1600))


def problem_of(case: Case, format: str) -> Problem:
    """Return the problem of `x @ quantize(weight, format).T`, for an x and a weight of the case's dtype."""
    if case.dtype not in VALUE_TYPES or case.modulus or case.into or case.batch > 1:
        raise ValueError(f"--weights takes single products of float32, bfloat16 or float16, not {case}")
    encoding = rounding.header_for("fp8" if format == FP8_PAIR else format, case.dtype, case.k).encoding
    rows, codes = encoding.row_bytes(case.k), View(encoding, (), (), aligned=True)
    x, c = (dense(case.dtype, (case.m, length)) for length in (case.k, case.n))
    x = codes.with_axes([(case.m, rows), (case.k, 1)]) if format == FP8_PAIR else x.with_axes(x.axes())
    b = codes.with_axes([(case.k, 1), (case.n, rows)])
    return Problem(x, b, c.with_axes(c.axes()), case.dtype, case.precision)


def usual_problems(case: Case, format: str) -> Iterator[Problem]:
    """Yield the products of a language model's layers in the case's dtype, without a bias and with one."""
    for m, (n, k) in itertools.product(_DEFAULT_ROWS, _USUAL_LAYERS):
        yield (problem := problem_of(replace(case, m=m, n=n, k=k), format))
        yield with_bias(problem)


def bench(
    device: Device,
    named: Sequence[Case],
    only: str,
    kernel: str | None,
    budget: float | None,
    small: bool,
    json_path: Path | None,
) -> bool:
    """Print each case's times and the geometric means of the speeds, and return whether all were right."""
    with needing_extra("torch", f"anymul bench {QUANTIZED}"):
        from anymul.bench import quantized

    peers, results = quantized.PEERS[: 4 if device.kind == "cuda" else 2], []
    speeds: dict[tuple[str, int, str], list[float]] = defaultdict(list)
    cases = quantized.cases(device, [(x.m, x.n, x.k) for x in named], only, small)
    int4: dict[tuple[int, ...], float] = {}
    typer.echo(f"{'format MxNxK':<24}{'kernel':<17}{'us':>9}" + "".join(f"{f'{x}, us':>20}" for x in peers))
    for case in cases:
        results.append(result := quantized.run(case, device, kernel, _BUDGET if budget is None else budget))
        ours = result.seconds[quantized.ANYMUL]
        theirs = "".join(
            f"{1e6 * result.seconds[x]:>20.1f}" if x in result.seconds else " " * 20 for x in peers
        )
        typer.echo(
            f"{case!s:<24}{result.kernel:<17}{1e6 * ours:>9.1f}{theirs}{'  WRONG' * (not result.passed)}"
        )
        for peer in result.seconds.keys() & peers:
            speeds[case.format, case.m, peer].append(result.seconds[peer] / ours)
        if case.format == "int4":
            int4[case[1:]] = ours
        elif case[1:] in int4:
            speeds[case.format, case.m, "anymul's int4"].append(int4[case[1:]] / ours)
    for (format, m, peer), ratios in sorted(speeds.items()):
        if len(ratios) > 1:
            typer.echo(f"{format}, M = {m}: {geometric_mean(ratios):.2f}x {peer} over {len(ratios)} layers")
    if json_path:
        entries = [result._asdict() | {"case": result.case._asdict()} for result in results]
        json_path.write_text(json.dumps({"device": device.name, "results": entries}, indent=1))
    return all(result.passed for result in results)


def verify(device: Device, types: Sequence[dtypes.DType] = ()) -> bool:
    """Print the score of each format, for few rows and for many, and return whether all of them pass."""
    from anymul.bench.cases import Case
    from anymul.dispatch import panels, selection
    from anymul.tuning.harness import Harness

    passed, (n, k) = True, _VERIFIED_LAYER
    cases = [
        Case(m, n, k, dtype=dtype) for dtype in types or (dtypes.float32, dtypes.bfloat16) for m in (4, 600)
    ]
    problems = [(format, problem_of(case, format)) for format in rounding.FORMATS for case in cases]
    if any(Feature.FP8_PAIR in kernel.features for kernel in device.kernels):
        problems += [(FP8_PAIR, problem_of(case, FP8_PAIR)) for case in cases if case.dtype in dtypes.HALVES]
    for format, problem in problems:
        kernel, config, _ = selection.choose(problem, device)
        assert kernel, "only the library's product has no kernel"
        schedule = panels.schedule(problem, kernel, config, settings.scratch_limit())
        assert schedule, "a config is chosen only if it fits"
        score, fault = Harness(device, problem).check(schedule)
        case = f"{device} {format:<6}{problem.dtype.name:<9}{problem.m:>4}x{n}x{k}"
        typer.echo(f"{case} {kernel.name:<16}{score:>7.3g}  {fault or 'ok'}")
        passed &= not fault
    return passed
