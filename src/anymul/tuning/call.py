"""`anymul.tune`: tuning for the caller's arrays, whose own library is one more contender."""

from __future__ import annotations

import time
from functools import partial
from typing import Any

from anymul import api, arrays, records, timing
from anymul.arrays.base import Array
from anymul.backends.base import Unsupported
from anymul.core.problem import Feature
from anymul.dispatch import plan_cache, selection
from anymul.dispatch.plan import Plan
from anymul.dispatch.semirings import refined
from anymul.tuning.search import Tuner, least_gain

_LIBRARY_SHARE = 0.1  # of the budget


def tune(a: Array, b: Array, budget: float, options: dict[str, Any]) -> Plan:
    if not budget > 0:
        raise ValueError(f"budget must be a positive number of seconds, not {budget}")
    deadline = time.monotonic() + budget
    prepare = partial(api.plan, a, b, **options)
    plan = prepare()
    device, problem = plan.device, plan.problem
    if not (device and device.kernels and problem) or options.get("kernel") == selection.LIBRARY:
        return plan  # an empty product, or one that only the library can do
    is_alone = options.get("kernel") or options.get("semiring")  # the library has no part in the race
    if not (problem := refined.tiled_product(problem, device, plan.config)):
        return plan
    try:
        library = (
            None
            if is_alone or problem.features & (Feature.QUANTIZED | Feature.GROUPS)
            else prepare(kernel=selection.LIBRARY)
        )
    except Unsupported:
        library = None
    share = budget * _LIBRARY_SHARE if library else 0
    forced = options.get("kernel")
    kernels = [device.kernel(forced)] if forced and forced != refined.Refined.name else None
    with Tuner(device) as tuner:
        outcome = tuner.tune(problem, deadline - time.monotonic() - share, kernels)
    if outcome.after:
        records.store(device, problem, outcome.record())
        plan_cache.forget()
        if library and not outcome.interrupted and 10 * outcome.after < share:
            ours = prepare(kernel=outcome.winner.kernel.name)
            if _gain(library, ours, a, b, share) > least_gain(device):
                records.store(device, problem, outcome.record() | {"library": arrays.library_of(a, b).name})
                plan_cache.forget()
    if outcome.interrupted:
        raise KeyboardInterrupt
    return prepare()


def _gain(plan: Plan, rival: Plan, a: Array, b: Array, budget: float) -> float:
    """Return how many times faster `plan` is than `rival`.

    It races the public calls, since the library's cannot be made on bare memory.
    """
    results = [plan(a, b)]

    def call(contender: Plan) -> None:
        results[0] = contender(a, b)

    def wait() -> None:
        results[0][(0,) * results[0].ndim].item()

    stopwatches = {
        "plan": timing.wall_clock(partial(call, plan), wait),
        "rival": timing.wall_clock(partial(call, rival), wait),
    }
    seconds = timing.race(stopwatches, budget / 2, partial(timing.wait_for_idle_threads, budget / 20))
    return seconds["rival"] / seconds["plan"]
