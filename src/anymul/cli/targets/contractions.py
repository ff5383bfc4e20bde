"""What `anymul bench`, `explain` and `verify` do with tensor contractions."""

import random
import re
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from anymul.backends.base import Device
from anymul.cli.products import parse_dtype
from anymul.cli.targets.results import Results
from anymul.core import dtypes

if TYPE_CHECKING:
    from anymul.bench.contractions.cases import Case
    from anymul.bench.contractions.runner import Result

CONTRACTIONS, GATES = "contractions", "gates"
_WIDTH = 34


def is_contraction(target: str) -> bool:
    return target in (CONTRACTIONS, GATES) or "->" in target


def select(targets: Sequence[str], scale: str, only: str = "") -> list["Case"]:
    from anymul.bench.contractions import cases

    suites = {CONTRACTIONS: cases.contractions, GATES: cases.gates}
    chosen = [
        x for each in targets for x in (suites[each](scale) if each in suites else [cases.from_text(each)])
    ]
    return [case for case in chosen if re.search(only, f"{case.group} {case.name}")]


def bench(
    chosen: list["Case"],
    device: Device,
    dtype: str | None,
    *,
    order: str,
    sample: int | None,
    seed: int,
    budget: float | None,
    limit: float | None,
    json_path: Path | None,
) -> bool:
    """Check and time the cases, printing each as it ends, and return whether all were right."""
    from anymul.bench import report
    from anymul.bench.contractions import runner

    if order not in ("K", "C"):
        raise ValueError(f"--order takes K or C, not {order!r}")
    if sample:
        chosen = [
            chosen[i]
            for i in sorted(random.Random(seed).sample(range(len(chosen)), min(sample, len(chosen))))
        ]
    work = _with_dtypes(chosen, dtype)
    arrays, start = runner.Arrays(device, seed), time.perf_counter()
    results = Results(device, json_path, order=order, seed=seed)
    for case, each in work:
        if limit is not None and results and time.perf_counter() - start > limit:
            typer.echo(f"{len(work) - len(results)} cases were not started, because of --limit")
            break
        results.append(result := runner.run(case, each, arrays, order, 0.2 if budget is None else budget))
        times = "  ".join(f"{name} {report.duration(x):<8}" for name, x in result.seconds.items())
        verdict = f"FAILED: {result.fault}" if result.fault else ""
        typer.echo(
            f"{case.name:<{_WIDTH}} {each.name:<10} {result.speed():5.2f}x  {times} {verdict}".rstrip()
        )
    _summarise(results)
    results.conclude(f", seconds in all: {time.perf_counter() - start:.1f}")
    return not any(result.fault for result in results)


def verify(chosen: list["Case"], device: Device, dtype: str | None) -> bool:
    """Hold each case to the accuracy contract in both orders of its result, and return whether all passed."""
    from anymul.bench.contractions import runner

    arrays, passed = runner.Arrays(device, seed=0), True
    for case, each in _with_dtypes(chosen, dtype):
        operands = arrays.operands(case, each)
        results = (runner.prepared(case, arrays, operands, order)() for order in "KC")
        fault = next(filter(None, (runner.fault(case, arrays, operands, result) for result in results)), None)
        typer.echo(f"{device}  {case.name:<{_WIDTH}} {each.name:<10} {f'FAILED: {fault}' if fault else 'ok'}")
        passed &= not fault
    return passed


def _with_dtypes(chosen: list["Case"], names: str | None) -> list[tuple["Case", dtypes.DType]]:
    """Return each case with each of its dtypes. Raises if one cannot be checked."""
    if not chosen:
        raise ValueError("no case is left to run")
    if not all(map(_is_pair, chosen)):
        raise ValueError(
            "a contraction must have two operands, no diagonal, and no sum over just one of them"
        )
    work = [
        (case, parse_dtype(name))
        for case in chosen
        for name in (names or ("complex64" if case.group == GATES else "float32,float64")).split(",")
    ]
    if any(each.is_exact or each.itemsize < 4 for _, each in work):
        raise ValueError("contractions are run in float32, float64, complex64 and complex128")
    return work


def _is_pair(case: "Case") -> bool:
    terms = (*case.equation.inputs, case.equation.output)
    shared = all(sum(label in term for term in terms) > 1 for label in case.lengths)
    return len(terms) == 3 and shared and all(len(set(term)) == len(term) for term in terms)


def _summarise(results: Sequence["Result"]) -> None:
    from anymul.bench.contractions.runner import TBLIS

    for dtype in dict.fromkeys(result.dtype for result in results):
        rows = [result for result in results if result.dtype == dtype]
        groups = dict.fromkeys(result.group for result in rows)
        for group in [*groups, None] if len(groups) > 1 else [None]:
            members = [result for result in rows if group in (None, result.group)]
            speeds = [result.speed() for result in members]
            line = f"mean {statistics.geometric_mean(speeds):.2f}x, least {min(speeds):.2f}x"
            if beside := [result.speed(TBLIS) for result in members if TBLIS in result.seconds]:
                line += f"; {statistics.geometric_mean(beside):.2f}x {TBLIS}"
            title = f"{group or 'all'} ({len(members)})"
            typer.echo(f"{title:<{_WIDTH}} {dtype:<10} {line}")
