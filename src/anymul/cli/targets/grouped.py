"""What `anymul verify` does with grouped and batch-invariant products."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import typer

import anymul
from anymul.backends.base import Device
from anymul.cli import products
from anymul.cli.targets.programs import GROUPED, INVARIANT
from anymul.core import dtypes
from anymul.core.dtypes import DType
from anymul.core.options import Options

TARGETS = GROUPED, INVARIANT
_OFFSETS, _ROWS = np.array([0, 150, 151, 151, 290]), 300
_K, _N = 600, 264
_LONG_K = 2200  # which a batch-invariant product cuts

Native = Callable[[np.ndarray, np.ndarray], Any]


def verify(target: str, device: Device, names: str | None, native: Native) -> bool:
    """Print each dtype's worst score, and return whether all pass. `native` is `GroupedReference.judge`'s."""
    passed = True
    for dtype in map(products.parse_dtype, names.split(",")) if names else dtypes.ALL:
        if target == INVARIANT and (dtype.is_exact or device.kind == "opencl"):
            continue
        checks = (_grouped if target == GROUPED else _invariant)(device, dtype, native)
        fault, score, data = max(checks, key=lambda check: (bool(check[0]), check[1]))
        verdict = f"FAILED: {fault}" if fault else "ok"
        typer.echo(f"{device} {target:<10}{dtype.name:<14}{data:<32}{score:>8.3g}  {verdict}")
        passed &= not fault
    return passed


def _grouped(device: Device, dtype: DType, native: Native) -> Iterator[tuple[str, float, str]]:
    """Yield the fault, score and name of each family, for the product and for the weights' gradient."""
    from anymul import accuracy
    from anymul.accuracy.grouped import GroupedReference
    from anymul.dispatch import grouped

    for family, ragged in itertools.product(accuracy.families(dtype), "mk"):
        a, b = accuracy.operands(family, dtype, _ROWS, _N, _K if ragged == "m" else _ROWS)
        if ragged == "m":
            b = np.stack([np.roll(b, group, 1) for group in range(len(_OFFSETS))])
        result = grouped.multiply(ragged, a, b, _OFFSETS, None, None, Options(device=device))
        reference = GroupedReference(ragged, a, b, _OFFSETS, dtypes.parse(result.dtype), lines=32)
        verdict = reference.judge(result, native, accuracy.is_exact(family, dtype))
        yield "" if verdict.passed else verdict.worst, verdict.score, family + ", gradient" * (ragged == "k")


def _invariant(device: Device, dtype: DType, native: Native) -> Iterator[tuple[str, float, str]]:
    """Yield the same, with a fault too if a row alone has other bits, or `a @ a.T` is not symmetric."""
    from anymul import accuracy

    def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return anymul.matmul(a, b, device=device, batch_invariant=True)

    for family in accuracy.families(dtype):
        a, b = accuracy.operands(family, dtype, _ROWS, _N, _LONG_K)
        whole, gram = product(a, b), product(a, a.T)
        verdict = accuracy.Reference(a, b).judge(whole, native(a, b), accuracy.is_exact(family, dtype))
        fault = "" if verdict.passed else verdict.worst
        if not np.array_equal(product(a[-1:], b), whole[-1:], equal_nan=True):
            fault = "a row alone has other bits"
        elif not np.array_equal(gram, gram.T, equal_nan=True):
            fault = "a @ a.T is not symmetric"
        yield fault, verdict.score, family
