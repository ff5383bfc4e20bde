"""The warm path: functions of arrays that allocate a result and launch a kernel."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from anymul.arrays.base import Array, Library
from anymul.backends.base import Device, Launch
from anymul.core import dtypes
from anymul.core.epilogue.program import Program
from anymul.core.operands import arguments
from anymul.core.problem import Problem, View, dense
from anymul.core.symbolic import deferred
from anymul.dispatch.panels import Schedule

if TYPE_CHECKING:
    from anymul.core.epilogue.tracing import Epilogue

# run(a, b, out, epilogue) returns the result, which it allocates where `out` is None.
Run = Callable[[Array, Array, Array, "Epilogue | None"], Array]
Allocate = Callable[[Array], Array]
Function = TypeVar("Function", bound=Callable[..., Any])


def kernel_run(
    library: Library, device: Device, problem: Problem, swapped: bool, schedule: Schedule, fresh: View
) -> Run:
    """Return the run of a launch. `fresh` is the layout of a new result."""
    return scheduled_run(library, device, schedule, fresh, swapped, problem.epilogue, len(problem.extras))


def scheduled_run(
    library: Library,
    device: Device,
    schedule: Schedule,
    fresh: View,
    swapped: bool = False,
    program: Program | None = None,
    extras: int = 0,
) -> Run:
    """Return the same for a launch that need not be a `Problem`'s."""
    launch, scratch = schedule
    if library.keeps_stream(device):
        return _hosted(deferred(library.host)(launch, fresh, scratch), swapped, program)
    allocate_scratch = library.allocator(dense(dtypes.uint8, (scratch,)), device) if scratch else None
    common = (
        library.stream(device),
        library.address,
        library.allocator(fresh, device),
        swapped,
        allocate_scratch,
    )
    if extras > 1 or (program and program.scalars):
        return _general(launch, *common, program)
    return (_with_bias if extras else _plain)(launch, *common)


# The first two are the third without its loops, for the products that take less time than the host.


@deferred
def _plain(
    launch: Launch,
    stream: Any,
    address: Any,
    allocate: Allocate,
    swapped: bool,
    allocate_scratch: Allocate | None,
) -> Run:
    def run(a: Array, b: Array, out: Array, epilogue: Epilogue | None) -> Array:
        if out is None:
            out = allocate(a)
        scratch = allocate_scratch and allocate_scratch(a)
        if swapped:
            launch(stream(a), address(b), address(a), address(out), allocate_scratch and address(scratch))
        else:
            launch(stream(a), address(a), address(b), address(out), allocate_scratch and address(scratch))
        return out

    return run


@deferred
def _with_bias(
    launch: Launch,
    stream: Any,
    address: Any,
    allocate: Allocate,
    swapped: bool,
    allocate_scratch: Allocate | None,
) -> Run:
    def run(a: Array, b: Array, out: Array, epilogue: Any) -> Array:
        if out is None:
            out = allocate(a)
        left, right = (b, a) if swapped else (a, b)
        scratch, bias = allocate_scratch and allocate_scratch(a), address(epilogue.arrays[0])
        launch(
            stream(a),
            address(left),
            address(right),
            address(out),
            allocate_scratch and address(scratch),
            bias,
        )
        return out

    return run


@deferred
def _general(
    launch: Launch,
    stream: Any,
    address: Any,
    allocate: Allocate,
    swapped: bool,
    allocate_scratch: Allocate | None,
    program: Program | None,
) -> Run:
    def run(a: Array, b: Array, out: Array, epilogue: Any) -> Array:
        if out is None:
            out = allocate(a)
        left, right = (b, a) if swapped else (a, b)
        scratch = allocate_scratch and allocate_scratch(a)
        addresses = [address(left), address(right), address(out)]
        if epilogue:
            addresses += map(address, epilogue.arrays)
        scalars = epilogue.scalars(program) if program and program.scalars else ()
        launch(stream(a), *arguments(addresses, allocate_scratch and address(scratch), scalars))
        return out

    return run


@deferred
def _hosted(hosted: Callable[..., Array], swapped: bool, program: Program | None) -> Run:
    def run(a: Array, b: Array, out: Array, epilogue: Epilogue | None) -> Array:
        arrays = (*((b, a) if swapped else (a, b)), *(epilogue.arrays if epilogue else ()))
        return hosted(arrays, epilogue.scalars(program) if epilogue and program else ())

    return run


@deferred
def or_with_less_memory(
    attempt: Function, error: type[BaseException], smaller: Callable[..., Any], *of: Any
) -> Function:
    """Return `attempt`, followed if it raises `error` by `smaller(*of)`, which is None if nothing takes less.

    Each element gets the same bits from panels of any size, so the result does not depend on free memory.
    """

    def run(*given: Any) -> Any:
        try:
            return attempt(*given)
        except error:
            if not (retry := smaller(*of)):
                raise
        return retry(*given)  # outside the handler, whose traceback holds what the attempt allocated

    return run  # type: ignore[return-value]


@deferred
def on_first_use(prepare: Callable[..., Any], *of: Any) -> Run:
    """Return a run that calls `prepare(*of)` when it is first needed."""
    prepared = None

    def run(*given: Any) -> Array:
        nonlocal prepared
        prepared = prepared or prepare(*of)
        return prepared(*given)

    return run


@deferred
def by_address(address: Callable[[Array], Any], same: Run, different: Run) -> Run:
    """Return a run that tells `a @ a.T` from `a @ b.T`, which has the same signature."""

    def run(a: Array, b: Array, out: Array, epilogue: Epilogue | None) -> Array:
        return (same if address(a) == address(b) else different)(a, b, out, epilogue)

    return run


@deferred
def unless(condition: Callable[[], bool], exception: Run, usual: Run) -> Run:
    """Return a run that is `usual` unless the condition holds at the time."""
    return lambda *given: (exception if condition() else usual)(*given)


@deferred
def through_temporary(library: Library, fresh_run: Run) -> Run:
    """Return a run for an `out` that kernels cannot write: of another type, or overlapping something."""

    def run(a: Array, b: Array, out: Array, epilogue: Epilogue | None) -> Array:
        library.assign(out, fresh_run(a, b, None, epilogue))
        return out

    return run


@deferred
def into_out(library: Library, direct: Run, indirect: Run, overlaps: Sequence[Callable[..., bool]]) -> Run:
    """Return a run that writes straight to `out`, unless in this call it may overlap one of the inputs."""
    with_a, with_b, *with_extras = overlaps
    wrote = library.wrote

    def run(a: Array, b: Array, out: Array, epilogue: Epilogue | None) -> Array:
        if with_a(out, a) or with_b(out, b):
            return indirect(a, b, out, epilogue)
        if epilogue and any(map(operator.call, with_extras, itertools.repeat(out), epilogue.arrays)):
            return indirect(a, b, out, epilogue)
        direct(a, b, out, epilogue)
        wrote(out)
        return out

    return run


@deferred
def on_zeros(library: Library, allocate: Allocate, inner: Run) -> Run:
    """Return the run for K = 0: `inner` multiplies one broadcast zero by itself, so epilogues still apply."""

    def run(a: Array, b: Array, out: Array, epilogue: Epilogue | None) -> Array:
        zero = allocate(a)
        library.assign(zero, 0)
        return inner(zero, zero, out, epilogue)

    return run


@deferred
def allocating(allocate: Allocate) -> Run:
    """Return the run for a result with no elements."""
    return lambda a, b, out, epilogue: allocate(a)


@deferred
def by_library(library: Library, product: dtypes.DType, in_order: Allocate | None) -> Run:
    """Return the run of the library's own product. `in_order` makes a result that is not to be in C order."""

    def run(a: Array, b: Array, out: Array, epilogue: Epilogue | None) -> Array:
        result = library.matmul(library.cast(a, product), library.cast(b, product))
        if out is None:
            if not in_order:
                return result
            out = in_order(a)
        library.assign(out, result)
        return out

    return run


@deferred
def as_scalar(library: Library, inner: Run) -> Run:
    """Return the run for two vectors, whose product the library may give as a scalar."""
    return lambda a, *rest: library.scalar(inner(a, *rest), a)
