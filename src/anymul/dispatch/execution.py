"""The warm path: turns a chosen kernel into a function of arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from anymul import settings
from anymul.arrays.base import Array, Hosted, Library
from anymul.backends.base import Device, Kernel
from anymul.core import dtypes
from anymul.core.problem import Problem, View, dense
from anymul.dispatch import panels

if TYPE_CHECKING:
    from anymul.core.epilogue.tracing import Epilogue

# run(a, b, out, epilogue) returns the result. Where `out` is None, the first function below allocates it.
Run = Callable[[Array, Array, Array, "Epilogue | None"], Array]


def kernel_run(
    library: Library,
    device: Device,
    problem: Problem,
    swapped: bool,
    kernel: Kernel[Any],
    config: Any,
    fresh: View,
) -> tuple[Run, int]:
    """A run of the kernel, and the bytes of scratch that it takes."""
    if library.keeps_stream(device):
        return _hosted_run(library, problem, swapped, kernel, config, fresh)
    address, stream, allocate = library.address, library.stream(device), library.allocator(fresh, device)
    program = problem.epilogue

    @cache
    def within(limit: int) -> tuple[Any, int, Callable[[Array], Array]] | None:
        schedule = panels.schedule(problem, kernel, config, limit)
        return schedule and (*schedule, library.allocator(dense(dtypes.uint8, (schedule.scratch,)), device))

    preferred = within(settings.scratch_limit())
    assert preferred, "a config is chosen only if it fits"
    launch, scratch_bytes, _ = preferred

    def run_plain(a: Array, b: Array, out: Array, epilogue: Epilogue | None) -> Array:
        if out is None:
            out = allocate(a)
        if swapped:
            launch(stream(a), address(b), address(a), address(out), None)
        else:
            launch(stream(a), address(a), address(b), address(out), None)
        return out

    def run_with_bias(a: Array, b: Array, out: Array, epilogue: Any) -> Array:
        if out is None:
            out = allocate(a)
        left, right = (b, a) if swapped else (a, b)
        launch(stream(a), address(left), address(right), address(out), None, address(epilogue.arrays[0]))
        return out

    def run(a: Array, b: Array, out: Array, epilogue: Epilogue | None) -> Array:
        if out is None:
            out = allocate(a)
        (launch, size, allocate_scratch), scratch = preferred, None
        while size and scratch is None:
            try:
                scratch = allocate_scratch(a)
            except library.out_of_memory:
                if not (smaller := within(size // 2)):
                    raise
                launch, size, allocate_scratch = smaller
        rest = [*map(address, epilogue.arrays)] if epilogue else []
        if epilogue and program and program.scalars:
            rest += epilogue.scalars(program)
        left, right = (b, a) if swapped else (a, b)
        launch(
            stream(a), address(left), address(right), address(out), address(scratch) if size else None, *rest
        )
        return out

    if program and len(problem.extras) == 1 and not (program.scalars or scratch_bytes):
        return run_with_bias, 0
    return (run if scratch_bytes or program else run_plain), scratch_bytes


def _hosted_run(
    library: Library, problem: Problem, swapped: bool, kernel: Kernel[Any], config: Any, fresh: View
) -> tuple[Run, int]:
    @cache
    def within(limit: int) -> tuple[Hosted, int] | None:
        schedule = panels.schedule(problem, kernel, config, limit)
        return schedule and (library.host(schedule.launch, fresh, schedule.scratch), schedule.scratch)

    preferred, program = within(settings.scratch_limit()), problem.epilogue
    assert preferred, "a config is chosen only if it fits"

    def run(a: Array, b: Array, out: Array, epilogue: Epilogue | None) -> Array:
        arrays = (*((b, a) if swapped else (a, b)), *(epilogue.arrays if epilogue else ()))
        hosted, size = preferred
        while True:
            try:
                return hosted(arrays, epilogue.scalars(program) if epilogue and program else ())
            except library.out_of_memory:
                if not (size and (smaller := within(size // 2))):
                    raise
                hosted, size = smaller

    return run, preferred[1]


def through_temporary(library: Library, fresh_run: Run) -> Run:
    """For an `out` that kernels cannot write: of another type, or overlapping an input or itself."""

    def run(a: Array, b: Array, out: Array, epilogue: Epilogue | None) -> Array:
        library.assign(out, fresh_run(a, b, None, epilogue))
        return out

    return run


def into_out(library: Library, direct: Run, indirect: Run, out_view: View, inputs: Sequence[View]) -> Run:
    """Write straight to `out`, unless in this call it may overlap one of the inputs."""
    with_a, with_b, *with_extras = (library.overlap(out_view, view) for view in inputs)
    wrote = library.wrote

    def run(a: Array, b: Array, out: Array, epilogue: Epilogue | None) -> Array:
        if with_a(out, a) or with_b(out, b):
            return indirect(a, b, out, epilogue)
        if epilogue and any(
            overlaps(out, x) for overlaps, x in zip(with_extras, epilogue.arrays, strict=True)
        ):
            return indirect(a, b, out, epilogue)
        direct(a, b, out, epilogue)
        wrote(out)
        return out

    return run


def on_zeros(library: Library, device: Device, dtype: dtypes.DType, inner: Run) -> Run:
    """For K = 0: `inner` multiplies one broadcast zero by itself, so that epilogues still apply."""
    allocate = library.allocator(dense(dtype, (1,)), device)

    def run(a: Array, b: Array, out: Array, epilogue: Epilogue | None) -> Array:
        zero = allocate(a)
        library.assign(zero, 0)
        return inner(zero, zero, out, epilogue)

    return run
