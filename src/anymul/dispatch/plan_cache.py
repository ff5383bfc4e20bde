"""The plan cache: from a call's arrays and options to the function that runs it.

a repeated shape      one look in a table, by the arrays' signatures or by NumPy's packed form of them
a new shape           a look by the kind of call, and that kind's traced arithmetic (`core.symbolic`)
a new kind of call    every check, and a trace
"""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np
from numpy import ndarray

from anymul import arrays, backends
from anymul.arrays import SIGNATURES
from anymul.arrays.base import Array
from anymul.backends.base import Device, Unavailable
from anymul.core import dtypes, forking, table
from anymul.core.epilogue.tracing import Epilogue
from anymul.core.options import Options
from anymul.core.symbolic import Traced
from anymul.dispatch import selection
from anymul.dispatch.calls import Call, Numbers, Variant
from anymul.dispatch.execution import Run
from anymul.dispatch.plan import Plan

MAX_SHAPES = 8192
MAX_KINDS = 1024
_MET = 4 * MAX_SHAPES - 1
_QUICK_SECONDS = 100e-6
_CALLS_BEFORE_PACKING = 1000

# Whatever else decides the call, then the signature of each array: A, B, the epilogue's, and `out`.
Key = tuple[Hashable, ...]

forget = table.forget
# For an operand type that is no library's array, the function that stands in for `resolve`.
RESOLVERS: dict[type, Callable[..., Call | Plan | Conversion]] = {}


class PlanCache:
    """Runs by their keys, and for each kind of call the planner that makes them."""

    def __init__(self) -> None:
        self.runs: table.Table[Key, Run] = table.forgettable(MAX_SHAPES)
        self._planners: table.Table[Key, Traced[Run | None]] = table.forgettable(MAX_KINDS)
        self._met = np.zeros(_MET, np.int64).data  # the hashes of keys that came once

    def for_new_shape(self, key: Key) -> Run | None:
        """Return the run for a key, if its kind of call is known."""
        kind, numbers = _split(key)
        planner = self._planners.get(kind)
        start = perf_counter()
        if not (planner and (run := planner.run(numbers))):
            return None
        # Keeping a run doubles its cost, in fresh memory. So one that was quick to make is kept when its key
        # comes again, and shapes that never repeat crowd out none that do (TinyLFU's doorkeeper).
        digest = hash(key)
        if self._met[digest % _MET] != digest and perf_counter() - start < _QUICK_SECONDS:
            self._met[digest % _MET] = digest
            return run
        return self.runs.keep(key, run)

    def add_kind(
        self, key: Key, planner: Callable[[Numbers], Run | None], trace_now: bool = True
    ) -> Run | None:
        """Let `planner` serve every key that differs from this one only in sizes, and return its run."""
        kind, numbers = _split(key)
        traced = self._planners.keep(kind, Traced(planner))
        run = (traced.run if trace_now else planner)(numbers)
        return self.runs.keep(key, run) if run else None


def _split(key: Key) -> tuple[Key, Numbers]:
    """Return the kind of call, and its numbers. A plain array's signature ends with its shape and strides."""
    kind, numbers = [key[0]], []
    for signature in key[1:]:
        if type(signature) is tuple:
            shape = signature[-2]
            kind += signature[:-2], len(shape)
            numbers += shape
            numbers += signature[-1]
        else:
            kind.append(signature)
    return tuple(kind), numbers


_cache = PlanCache()
_known_run = _cache.runs.get
_packed_runs: table.Table[Hashable, Run] = table.forgettable(MAX_SHAPES)  # the same runs, by quicker keys
_packed_run = _packed_runs.get
_numpy_calls = itertools.count()


def _pack_later(*given: Any) -> None:
    """Stand in for `numpy_keys.packer()` until there have been calls enough to repay loading it."""
    global _pack
    if next(_numpy_calls) == _CALLS_BEFORE_PACKING:
        with forking.postponed(), contextlib.suppress(Unavailable):
            from anymul.arrays import numpy_keys

            _pack = numpy_keys.packer()


_pack: Callable[..., Any] = _pack_later


def lookup(a: Array, b: Array, out: Array, epilogue: Epilogue | None, options: tuple[Any, ...]) -> Run:
    """Return the run of this call. `options` holds the fields of `Options`."""
    key: Key | None = None
    packed = None
    try:
        if type(a) is ndarray:
            if epilogue is None:
                packed = _pack(options, a, b, out)
            elif packed := _pack(options, a, b, out, *epilogue.arrays):
                packed = epilogue.key, packed
            if run := _packed_run(packed):
                return run
        if epilogue is None:
            key = options, SIGNATURES[type(a)](a), SIGNATURES[type(b)](b)
        else:
            key = (epilogue.key, options), SIGNATURES[type(a)](a), SIGNATURES[type(b)](b)
            for extra in epilogue.arrays:
                key += (SIGNATURES[type(extra)](extra),)
        if out is not None:
            key += (SIGNATURES[type(out)](out),)
        run = _known_run(key)
    except (KeyError, TypeError, AttributeError):  # a new type, or a part to mend or refuse
        return _first_of_its_kind(a, b, out, epilogue, options, None)
    if run:
        return _packed_runs.keep(packed, run) if packed else run
    return _cache.for_new_shape(key) or _first_of_its_kind(a, b, out, epilogue, options, key)


@forking.postponed()
def _first_of_its_kind(
    a: Array, b: Array, out: Array, epilogue: Epilogue | None, options: tuple[Any, ...], key: Key | None
) -> Run:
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
        run = lookup(a, b, normal_out, epilogue, checked)
        if normal_out is out:
            return run
        if out is ...:  # NumPy's way to ask for an array where the result would be a scalar
            return lambda a, b, _, epilogue: _as_array(run(a, b, None, epilogue))
        return lambda a, b, out, epilogue: run(a, b, out[0], epilogue)

    way = resolve(a, b, out, epilogue, checked)
    if isinstance(way, Conversion):  # which may be for the sake of these very strides
        run = way.run
        return run if key is None else _cache.runs.keep(key, run)
    if key is None:
        return build(a, b, out, epilogue, checked).run
    planned = _cache.add_kind(key, way.trace if isinstance(way, Call) else lambda numbers: way.run)
    assert planned, "`resolve` converts what a kernel cannot address"
    return planned


def plain_out(out: Any) -> Array:
    """Return the array in NumPy's other spellings of `out=`, if there is one."""
    if not isinstance(out, tuple):
        return None if out is ... else out
    if len(out) != 1:
        raise ValueError("matmul: the 'out' tuple must have exactly one entry")
    return out[0]


@forking.postponed()
def build(a: Array, b: Array, out: Array, epilogue: Epilogue | None, options: Options) -> Plan:
    """Check the call and return its plan in full, without keeping it."""
    way = resolve(a, b, out, epilogue, options)
    if isinstance(way, Conversion):
        return replace(build(*way.converted(a, b, out, epilogue), options), run=way.run)
    if isinstance(way, Plan):
        return way
    return plan_of(way, (a, b, *(epilogue.arrays if epilogue else ())), out)


def plan_of(call: Call, inputs: Sequence[Array], out: Array) -> Plan:
    """Return the call's plan for these arrays."""
    given = inputs if out is None else (*inputs, out)
    numbers = _split((None, *map(call.signature, given)))[1]
    plan = call.plan(numbers)
    if plan and plan.device is None:  # `a @ a.T`, or a product with its signature
        same_address = call.library.address(inputs[0]) == call.library.address(inputs[1])
        plan = replace(call.plan(numbers, Variant(symmetric=same_address)) or plan, run=plan.run)
    assert plan, "`resolve` converts what a kernel cannot address"
    return plan


def resolve(
    a: Array, b: Array, out: Array, epilogue: Epilogue | None, options: Options
) -> Call | Plan | Conversion:
    """Check what does not depend on sizes, and return who takes the call: a kernel, or a front end's plan."""
    if resolver := RESOLVERS.get(type(a)) or RESOLVERS.get(type(b)):
        return resolver(a, b, out, epilogue, options)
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
    device = common_device(given)
    if (epilogue or options.axes) and not device.kernels and library.unfused:
        return _handed_over(library.unfused, options, f"anymul has no kernels for {device.name}")

    def readable(array: Array) -> bool:
        return library.owns(array) and library.addressable(array)

    if not all(map(readable, inputs)):
        return Conversion(lambda x: x if readable(x) else library.adopt(x), options, extras=True)
    call = Call(library, device, inputs, out, epilogue, options)
    if call.needs_cast:
        product = dtypes.parse(options.dtype)
        return Conversion(lambda x: library.cast(x, product), options, extras=False)
    if options.device is not None and (target := backends.find(options.device)) is not device:
        if device.kind != "cpu":
            raise ValueError(f"matmul: the operands are on {device}, but device= names {target}")
        call.target = target
    return call


def common_device(given: Sequence[Array]) -> Device:
    device, *others = (arrays.library_of(array).device(array) for array in given)
    for other in others:
        if other != device:
            raise ValueError(f"matmul: the arrays are on two devices, {device} and {other}")
    return device


def _handed_over(front_end: Callable[..., Array], options: Options, reason: str) -> Plan:
    keywords = options.keywords()

    def run(a: Array, b: Array, out: Array, epilogue: Epilogue | None) -> Array:
        if epilogue is None:
            return front_end(a, b, out, **keywords)
        return front_end(a, b, out, epilogue=epilogue, **keywords)

    return Plan(run, selection.LIBRARY, reason)


class Conversion:
    """Converts the inputs on every call and looks again: a list's signature says nothing of its shape."""

    def __init__(self, convert: Callable[[Array], Array], options: Options, extras: bool) -> None:
        self._convert, self._options, self._extras = convert, options, extras

    def converted(
        self, a: Array, b: Array, out: Array, epilogue: Epilogue | None
    ) -> tuple[Array, Array, Array, Epilogue | None]:
        if epilogue and self._extras:
            epilogue = epilogue.with_arrays(tuple(map(self._convert, epilogue.arrays)))
        return self._convert(a), self._convert(b), out, epilogue

    def run(self, a: Array, b: Array, out: Array, epilogue: Epilogue | None) -> Array:
        given = self.converted(a, b, out, epilogue)
        return lookup(*given, self._options)(*given)


def _as_array(result: Any) -> Array:
    """Return a scalar result as an array. A product of vectors of objects is a bare object."""
    return result[...] if hasattr(result, "dtype") else np.array(result, object)
