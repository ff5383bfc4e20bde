"""Products whose sizes are drawn from a seed, so that nothing can have been tuned on them."""

from __future__ import annotations

import importlib.util
import random
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from anymul.bench.cases import CALLS, LAYOUTS, Case, through
from anymul.core import dtypes
from anymul.core.dtypes import DType

_FLOATS = (*dtypes.HALVES, dtypes.float32, dtypes.float64)
_OTHERS = "complex64 complex128 float8_e4m3fn bool int8 uint8 int16 int32 int64"


def scattered(count: int, largest: int, types: Iterable[DType], seed: int, **fields: Any) -> list[Case]:
    """Return cases with random layouts, and sizes that are log-uniform from 32 to `largest`."""
    draw = random.Random(seed)

    def size() -> int:
        return round(32 * (largest / 32) ** draw.random())

    return [
        Case(size(), size(), size(), 1, dtype, draw.choice(LAYOUTS), group=f"random {dtype}", **fields)
        for dtype in types
        for _ in range(count)
    ]


def shape_kinds(side: int, draw: random.Random) -> dict[str, tuple[int, int, int, int]]:
    """Return M, N, K and the batch for each kind of shape, with about `side` squared elements to an array."""
    step = draw.choice((1, 16))

    def between(low: float, high: float) -> int:
        size = round(low * (high / low) ** draw.random())
        return size - size % step if size > 2 * step else size

    def around(size: float) -> int:
        return between(size / 1.4, size * 1.4)

    def stack(low: int, high: int) -> tuple[int, int, int, int]:
        m, n, k = (between(low, high) for _ in range(3))
        return m, n, k, max(2, 3 * side**2 // (m * n + n * k + k * m))

    n, k, few, many = between(3, 128), between(3, 128), between(1, 16), around(1.5 * side)
    return {
        "square": (around(side), around(side), around(side), 1),
        "tall": (around(side**2 / max(n, k)), n, k, 1),
        "deep": (between(8, 128), between(8, 128), around(side**2 / 64), 1),
        "thin": (*draw.choice(((few, many), (many, few))), around(1.5 * side), 1),
        "flat": (around(side), around(side), between(2, 96), 1),
        "tiny": stack(2, 16),
        "stack": stack(24, side // 16 + 48),
    }


def width(
    small: int, large: int, seed: int, peers: Callable[[DType], tuple[str, ...]] = lambda dtype: ()
) -> list[Case]:
    """Return each kind of shape in each kind of dtype, on sizes and layouts that are drawn afresh."""
    draw = random.Random(seed)
    types = [*(dtype for dtype in _FLOATS for _ in range(2)), *map(dtypes.named, _OTHERS.split())]
    # The floats come both small and large. The other types take turns, from one kind to the next.
    return [
        Case(
            *shape_kinds((small, large)[(row + column) % 2], draw)[kind],
            dtype,
            draw.choice(LAYOUTS),
            group=kind,
            peers=peers(dtype),
        )
        for row, kind in enumerate(shape_kinds(small, draw))
        for column, dtype in enumerate(types)
    ]


def interfaces(small: int, large: int, seed: int, types: Iterable[DType], *libraries: str) -> list[Case]:
    """A few products through each call on the first library's arrays, and through `matmul` on the others'."""
    draw = random.Random(seed)
    products = [
        Case(*shape_kinds(side, draw)[kind], dtype, layout)
        for dtype in types
        for side, kind, layout in ((small, "square", "nn"), (large, "square", "nt"), (large, "thin", "nt"))
    ]
    libraries = tuple(filter(importlib.util.find_spec, libraries))
    calls = [call for call in CALLS if call != "accelerate" or "torch" in libraries]
    varied = [
        *through(products, libraries[:1] or [None], calls),
        *through(products, libraries[1:], ["matmul"]),
    ]
    return [replace(case, group=f"{case.call} {case.arrays or ''}".strip()) for case in varied]
