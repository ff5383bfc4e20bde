"""`anymul verify`."""

import importlib.util
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated, NamedTuple

import numpy as np
import typer
from typer import Argument, Option

import anymul
from anymul import backends
from anymul.backends.base import Device, Unsupported
from anymul.cli import products
from anymul.cli.targets import contractions, distances, grouped, quantized
from anymul.core import dtypes

if TYPE_CHECKING:
    from anymul.bench.cases import Case

HEADINGS = ("dtype", "shape", "data", "score", "native", "bound", "verdict")
# Split recipes are chosen only for large products, which would take a CPU minutes to check.
SHAPES = {"cuda": "1030x1100x1200,1001x9x7x17", "cpu": "206x220x600,1001x9x7x17"}
TARGETS = """Shapes (SIZE, MxNxK or BATCHxMxNxK); by default a large product and a stack.
Add `:DTYPE,...` to one to give it its own dtypes. Or `contractions`, `gates`, or one such as
'abc,cd->dba:64'. Or `distances`, for semirings, cdist and nearest, `quantized`, `grouped` or `invariant`."""


class Check(NamedTuple):
    """The outcome for one family of data."""

    data: str
    score: float
    native: float
    bound: float
    fault: str | None

    @property
    def severity(self) -> tuple[bool, float]:
        return bool(self.fault), self.score / (self.bound or 1)


def verify(
    targets: Annotated[list[str] | None, Argument(help=TARGETS, show_default=False)] = None,
    device: Annotated[str | None, Option(help="By default every device.")] = None,
    dtype: Annotated[str | None, Option(help="A list; by default every dtype.")] = None,
    shape: Annotated[str | None, Option(help="More shapes, as a list.")] = None,
    every: Annotated[bool, Option("--all", help="Show every data family, not only the worst.")] = False,
) -> None:
    """Hold anymul's kernels to the accuracy contract on this machine, beside the native library."""
    from rich.console import Console
    from rich.progress import track

    from anymul.bench import report

    os.environ["ANYMUL_LIBRARY"] = "0"
    console, failed = Console(markup=False, highlight=False), False
    given = [*(targets or ()), *(shape.split(",") if shape else ())]
    tensors = [*filter(contractions.is_contraction, given)]
    has_weights = quantized.QUANTIZED in given
    given = [target for target in given if target not in (*tensors, distances.DISTANCES, quantized.QUANTIZED)]
    by_rows = [target for target in given if target in grouped.TARGETS]
    given = [target for target in given if target not in by_rows]
    has_distances = distances.DISTANCES in (targets or ())
    for hardware in [backends.find(device)] if device else anymul.devices():
        if has_weights:
            failed |= not quantized.verify(
                hardware, [*map(products.parse_dtype, dtype.split(","))] if dtype else ()
            )
        if tensors:
            failed |= not contractions.verify(contractions.select(tensors, "small"), hardware, dtype)
        if has_distances:
            failed |= not distances.verify(hardware, dtype)
        for target in by_rows:
            failed |= not grouped.verify(target, hardware, dtype, partial(_native, hardware))
        if (tensors or by_rows or has_distances or has_weights) and not given:
            continue
        shapes = given or SHAPES.get(hardware.kind, SHAPES["cpu"]).split(",")
        rows = []
        work = [case for target in shapes for case in _cases(target, dtype)]
        for case in track(
            work, str(hardware), console=console, transient=True, disable=not console.is_terminal
        ):
            start = [case.dtype.name, case.shape]
            try:
                checks = list(_checks(hardware, case))
            except Unsupported as error:
                rows.append([*start, "", "", "", "", str(error)])
                continue
            failed |= any(check.fault for check in checks)
            for check in checks if every else [max(checks, key=lambda check: check.severity)]:
                figures = [f"{figure:.3g}" for figure in (check.score, check.native, check.bound)]
                rows.append([*start, check.data, *figures, f"FAILED: {check.fault}" if check.fault else "ok"])
        typer.echo(f"{hardware} {hardware.name}, beside {'cuBLAS' if _has_cublas(hardware) else 'NumPy'}")
        console.print(report.table(HEADINGS, rows))
    raise typer.Exit(int(failed))


def _cases(target: str, dtype: str | None) -> list["Case"]:
    from anymul.bench import cases

    shape, _, own = target.partition(":")
    names = own or dtype
    return [
        cases.from_shape(shape, dtype=each)
        for each in (map(products.parse_dtype, names.split(",")) if names else dtypes.ALL)
    ]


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
