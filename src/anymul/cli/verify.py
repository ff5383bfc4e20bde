"""`anymul verify`."""

import importlib.util
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated, NamedTuple

import numpy as np
import typer
from typer import Option

import anymul
from anymul import backends
from anymul.backends.base import Device, Unsupported
from anymul.core import dtypes

if TYPE_CHECKING:
    from anymul.bench.cases import Case

HEADINGS = ("dtype", "shape", "data", "score", "native", "bound", "verdict")
# Recipes of planes pay only on large products, which a processor would take a minute to draw data for.
SHAPES = {"cuda": "1030x1100x1200,1001x9x7x17", "cpu": "206x220x600,1001x9x7x17"}


class Check(NamedTuple):
    data: str
    score: float
    native: float
    bound: float
    fault: str | None

    @property
    def severity(self) -> tuple[bool, float]:
        return bool(self.fault), self.score / (self.bound or 1)


def verify(
    device: Annotated[str | None, Option(help="By default every device.")] = None,
    dtype: Annotated[str | None, Option(help="A list; by default every dtype.")] = None,
    shape: Annotated[str | None, Option(help="A list of SIZE, MxNxK or BATCHxMxNxK.")] = None,
    every: Annotated[bool, Option("--all", help="Show every data family, not only the worst.")] = False,
) -> None:
    """Hold anymul's kernels to the accuracy contract on this machine, beside the native library."""
    from rich.console import Console
    from rich.progress import track

    from anymul.bench import cases, report

    os.environ["ANYMUL_LIBRARY"] = "0"
    console, failed = Console(markup=False, highlight=False), False
    types = list(map(dtypes.named, dtype.split(","))) if dtype else dtypes.ALL
    for processor in [backends.find(device)] if device else anymul.devices():
        shapes = (shape or SHAPES.get(processor.kind, SHAPES["cpu"])).split(",")
        rows = []
        work = [cases.from_shape(text, dtype=element) for element in types for text in shapes]
        for case in track(
            work, str(processor), console=console, transient=True, disable=not console.is_terminal
        ):
            start = [case.dtype.name, case.shape]
            try:
                checks = list(_checks(processor, case))
            except Unsupported as error:
                rows.append([*start, "", "", "", "", str(error)])
                continue
            failed |= any(check.fault for check in checks)
            for check in checks if every else [max(checks, key=lambda check: check.severity)]:
                figures = [f"{figure:.3g}" for figure in (check.score, check.native, check.bound)]
                rows.append([*start, check.data, *figures, f"FAILED: {check.fault}" if check.fault else "ok"])
        typer.echo(f"{processor} {processor.name}, beside {'cuBLAS' if _has_cublas(processor) else 'NumPy'}")
        console.print(report.table(HEADINGS, rows))
    raise typer.Exit(int(failed))


def _checks(device: Device, case: "Case") -> Iterator[Check]:
    from anymul import accuracy

    for i, family in enumerate(accuracy.families(case.dtype)):
        a, b = accuracy.operands(family, case.dtype, case.m, case.n, case.k, case.stack, mirrored=i % 2 == 1)
        reference, out = accuracy.Reference(a, b), accuracy.Poisoned(case.problem.c)
        native = _native(device, a, b)
        anymul.matmul(a, b, out=out.array, device=device)
        verdict = reference.judge(out.array, native, accuracy.is_exact(family, case.dtype))
        fault = out.fault() or (None if verdict.passed else verdict.worst)
        if family == "normal":
            fault = fault or _repeats_and_mirrors(device, a, b, out.array)
        native_score = reference.native_score(native)
        bound = verdict.bound and max(verdict.bound, 2 * native_score)
        yield Check(family, verdict.score, native_score, bound, fault)


def _repeats_and_mirrors(device: Device, a: np.ndarray, b: np.ndarray, first: np.ndarray) -> str | None:
    if not np.array_equal(anymul.matmul(a, b, device=device), first):
        return "a second run gave other bits"
    gram = anymul.matmul(a, a.mT, device=device)
    return None if np.array_equal(gram, gram.mT) else "a @ a.T is not symmetric"


def _native(device: Device, a: np.ndarray, b: np.ndarray) -> Callable[[], np.ndarray] | None:
    if not _has_cublas(device):
        return None
    from anymul.accuracy import cublas

    return partial(cublas.product, a, b, str(device))


def _has_cublas(device: Device) -> bool:
    if device.kind != "cuda" or not importlib.util.find_spec("torch"):
        return False
    return importlib.import_module("torch").cuda.is_available()
