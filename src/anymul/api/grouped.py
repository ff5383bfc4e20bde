"""`grouped_matmul`: each run of rows times a matrix of its own."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any

from anymul.arrays.base import Array
from anymul.core import front_ends
from anymul.core.epilogue.tracing import Epilogue
from anymul.core.options import Options
from anymul.dispatch import grouped
from anymul.dispatch.plan import Plan

_OPTIONS = {"dtype", "casting", "precision", "device", "kernel", "batch_invariant"}
_DEFAULTS = Options()


def grouped_matmul(
    a: Array,
    b: Array,
    offsets: Array,
    /,
    out: Array = None,
    *,
    epilogue: Epilogue | None = None,
    **options: Any,
) -> Array:
    """Multiply each run of `a`'s rows by its own matrix: `a[offsets[g - 1] : offsets[g]] @ b[g]`.

    Args:
        a: (rows, k). Its rows past the last offset give zeros.
        b: (groups, k, n).
        offsets: each group's end row, as int32 or int64 on the operands' device.
        epilogue: its arrays broadcast against (groups, rows, n), so a bias for each group is (groups, 1, n).
        options: `matmul`'s `dtype`, `casting`, `precision`, `kernel` and `batch_invariant`.
    """
    if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
        return front_ends.load("torch.compile").grouped_matmul(a, b, offsets, out, epilogue, options)
    return grouped.multiply("m", a, b, offsets, out, epilogue, _checked(epilogue, options))


def _checked(epilogue: Epilogue | None, options: dict[str, Any]) -> Options:
    if not isinstance(epilogue, Epilogue | None):
        raise TypeError(
            f"epilogue must come from a function decorated with anymul.epilogue, not {epilogue!r}"
        )
    if unknown := options.keys() - _OPTIONS:
        raise TypeError(f"grouped_matmul has no option {unknown.pop()!r}")
    return Options(**options).checked() if options else _DEFAULTS


def plan(
    a: Array, b: Array, offsets: Array, out: Array, epilogue: Epilogue | None, options: dict[str, Any]
) -> Plan:
    """Prepare `grouped_matmul`. The plan keeps `offsets`, whose values may change between its calls."""

    def run(a: Array, b: Array, out: Array, _: Epilogue | None) -> Array:
        return grouped_matmul(a, b, offsets, out, epilogue=epilogue, **options)

    return replace(grouped.plan("m", a, b, offsets, out, epilogue, _checked(epilogue, options)), run=run)
