"""The cold path: from arrays and options to a `Plan`, which is kept for the next call of the same kind."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from anymul import arrays, backends
from anymul.arrays import SIGNATURES
from anymul.arrays.base import Array
from anymul.backends.base import Device
from anymul.core import table as table_module
from anymul.core.epilogue.tracing import Epilogue
from anymul.core.options import Options
from anymul.dispatch import selection
from anymul.dispatch.calls import Call
from anymul.dispatch.plan import Plan

MAX_PLANS = 4096
_tables: list[dict[Any, Any]] = []


def table() -> dict[Any, Any]:
    """A place for plans, or for what is derived from them, that `forget` empties."""
    _tables.append({})
    return _tables[-1]


_plans: dict[Hashable, Plan] = table()


def lookup(a: Array, b: Array, out: Array, epilogue: Epilogue | None, options: tuple[Any, ...]) -> Plan:
    """The plan for this call. `options` holds the fields of `Options`."""
    key = None
    try:
        key = (
            SIGNATURES[type(a)](a),
            SIGNATURES[type(b)](b),
            out is None or SIGNATURES[type(out)](out),
            epilogue is None or (epilogue.key, *[SIGNATURES[type(x)](x) for x in epilogue.arrays]),
            options,
        )
        return _plans[key]
    except (KeyError, TypeError, AttributeError):  # new, or with a part to mend or refuse
        pass
    if not isinstance(epilogue, Epilogue | None):
        raise TypeError(
            f"epilogue must come from a function decorated with anymul.epilogue, not {epilogue!r}"
        )
    normal_out, checked = plain_out(out), Options(*options).checked()
    unseen = [
        x for x in (a, b, normal_out, *(epilogue.arrays if epilogue else ())) if type(x) not in SIGNATURES
    ]
    # Equality is not enough: a tensor equals the number that it holds, and may hold another by the next call.
    if unseen or normal_out is not out or any(map(operator.is_not, checked, options)):
        arrays.register(unseen)
        plan = lookup(a, b, normal_out, epilogue, checked)
        if normal_out is out:
            return plan
        if out is ...:  # NumPy's way to ask for an array where the result would be a scalar
            return replace(plan, run=lambda a, b, _, epilogue: _as_array(plan.run(a, b, None, epilogue)))
        return replace(plan, run=lambda a, b, out, epilogue: plan.run(a, b, out[0], epilogue))
    plan = build(a, b, out, epilogue, checked)
    if key is not None:
        keep(_plans, key, plan)
    return plan


def keep(kept: dict[Any, Any], key: Hashable, value: object) -> None:
    """Store a value in a `table`, in place of the oldest if there are too many."""
    if len(kept) >= MAX_PLANS:
        with contextlib.suppress(KeyError, RuntimeError):  # another thread is evicting too
            del kept[next(iter(kept))]
    kept[key] = value


def forget() -> None:
    """Drop every plan, so that changed settings and tuning records take effect."""
    table_module.forget()
    for kept in _tables:
        kept.clear()


def plain_out(out: Any) -> Array:
    """The array in NumPy's other spellings of `out=`, if there is one."""
    if not isinstance(out, tuple):
        return None if out is ... else out
    if len(out) != 1:
        raise ValueError("matmul: the 'out' tuple must have exactly one entry")
    return out[0]


def build(a: Array, b: Array, out: Array, epilogue: Epilogue | None, options: Options) -> Plan:
    """Check the call, and plan it. Nothing here depends on the arrays' values."""
    inputs = (a, b, *(epilogue.arrays if epilogue else ()))
    given = inputs if out is None else (*inputs, out)
    library = arrays.library_of(*given)
    if front_end := library.front_end(given) or library.front_end_for(options.dtype):
        plan = _handed_over(front_end, options, f"these arrays need {library.name} itself")
        return (
            replace(plan, kernel="blocks", recipe="a product of its own for each block")
            if library.is_lazy
            else plan
        )
    if out is not None and not library.owns(out):
        raise TypeError(f"matmul: out must be a {library.name} array, not {type(out).__name__}")
    device = _common_device(given)
    if (epilogue or options.axes) and not device.kernels and library.unfused:
        return _handed_over(library.unfused, options, f"anymul has no kernels for {device.name}")

    def readable(array: Array) -> bool:
        return library.owns(array) and library.addressable(array)

    if not all(map(readable, inputs)):
        return _converting(lambda x: x if readable(x) else library.adopt(x), a, b, out, epilogue, options)

    call = Call(library, device, a, b, out, epilogue, options)
    if any(view.dtype.rank > call.product.rank for view in call.inputs[:2]):
        # Kernels convert only upward. A cast that drops a fraction or an imaginary part is the library's.
        return _converting(
            lambda x: library.cast(x, call.product), a, b, out, epilogue, options, extras=False
        )
    if options.device is not None and (target := backends.find(options.device)) is not device:
        if device.kind != "cpu":
            raise ValueError(f"matmul: the operands are on {device}, but device= names {target}")
        call.target = target
    plan = call.plan(same_address=library.address(a) == library.address(b))
    run = library.around(plan.run, device)
    if out is None and not call.shapes.result:
        return replace(plan, run=lambda a, *rest: library.scalar(run(a, *rest), a))
    return replace(plan, run=run)


def _common_device(given: Sequence[Array]) -> Device:
    device, *others = (arrays.library_of(array).device(array) for array in given)
    for other in others:
        if other is not device:
            raise ValueError(f"matmul: the arrays are on two devices, {device} and {other}")
    return device


def _handed_over(front_end: Callable[..., Array], options: Options, reason: str) -> Plan:
    keywords = options.keywords()

    def run(a: Array, b: Array, out: Array, epilogue: Epilogue | None) -> Array:
        if epilogue is None:
            return front_end(a, b, out, **keywords)
        return front_end(a, b, out, epilogue=epilogue, **keywords)

    return Plan(run, selection.LIBRARY, reason)


def _converting(
    convert: Callable[[Array], Array],
    a: Array,
    b: Array,
    out: Array,
    epilogue: Epilogue | None,
    options: Options,
    extras: bool = True,
) -> Plan:
    """Convert the inputs on every call and look again: the signature of a list says nothing of its shape."""

    def converted(a: Array, b: Array, out: Array, epilogue: Epilogue | None) -> tuple[Any, ...]:
        if epilogue and extras:
            epilogue = epilogue.with_arrays(tuple(map(convert, epilogue.arrays)))
        return convert(a), convert(b), out, epilogue

    def run(*given: Any) -> Array:
        given = converted(*given)
        return lookup(*given, options).run(*given)  # type: ignore[call-arg]

    return replace(lookup(*converted(a, b, out, epilogue), options), run=run)  # type: ignore[call-arg]


def _as_array(result: Any) -> Array:
    """A product of vectors of objects is a bare object."""
    return result[...] if hasattr(result, "dtype") else np.array(result, object)
