"""Finds the fastest config for a problem by trying them. `matmul` never does: it reads the records.

`search.Tuner` directs the work, and the search `strategy` orders the candidates. In child processes, `tasks`
check and time each candidate in the `harness`.
"""

from __future__ import annotations

from typing import Any

from anymul.arrays.base import Array
from anymul.dispatch.plan import Plan


def tune(a: Array, b: Array, *, budget: float = 10.0, **options: Any) -> Plan:
    """Find the fastest way to do `matmul(a, b, **options)` within `budget` seconds, and store it.

    Later calls with the same dtypes and layouts and nearby sizes use the winner, in any process.
    A search, which `k=` asks for, has nothing to tune: its plan is returned.
    """
    from anymul.tuning import call

    return call.tune(a, b, budget, options)
