"""Multiplies host arrays on another device, in panels that stream through its memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from anymul import settings
from anymul.arrays.base import Array, Library
from anymul.backends import find
from anymul.backends.base import Device, Kernel
from anymul.core.dtypes import uint8
from anymul.core.operands import Slot, arguments
from anymul.core.options import Options
from anymul.core.problem import Problem, View, dense
from anymul.dispatch import panels
from anymul.dispatch.execution import or_with_less_memory
from anymul.dispatch.plan import Plan
from anymul.dispatch.semirings import refined
from anymul.large.blocks import Series
from anymul.large.offload.pipeline import Pipeline
from anymul.large.offload.staging import PANEL_BYTES, Layout, staged

if TYPE_CHECKING:
    from anymul.core.epilogue.tracing import Epilogue

# multiply(arrays, epilogue) fills the third of the problem's arrays, which come as raw bits.
Multiply = Callable[[Sequence[np.ndarray], "Epilogue | None"], None]


def plan(
    library: Library, device: Device, problem: Problem, swapped: bool, fresh: View, options: Options
) -> Plan:
    """Return the plan that multiplies host arrays on `device`. `problem` has their layouts on the host."""
    on_device = staged(problem)
    kernel, config, reason = refined.choose(on_device, device, options.kernel, copied=True)
    assert kernel, "only the library's product has no kernel"
    limit = settings.device_memory() or device.memory * 3 // 4
    layouts = [Layout(on_device, shape, kernel, config) for shape in panels.shrinking(on_device)]

    least = layouts[-1]
    excess = max(least.nbytes / limit, max(least.slot_bytes[:2]) / PANEL_BYTES)
    if excess > 1 and problem.k > panels.GRAIN and not (problem.semiring or problem.ragged):
        depth = max(1, int(problem.k / excess / 2) // panels.GRAIN) * panels.GRAIN
        multiply, scratch = _in_slices(problem, device, depth, options), 0
        route = f"sent as K in slices of {depth}"
    else:
        multiply, layout = _in_panels(device, layouts, limit)
        scratch, route = layout.nbytes, f"sent as panels of {layout.shape}"
    if _can_stay(device, problem):
        multiply, scratch = _in_place(device, problem, kernel, config, otherwise=multiply)
        route = "read in place"
    allocate = library.allocator(fresh, find("cpu"))

    def run(a: Array, b: Array, out: Array, epilogue: Epilogue | None) -> Array:
        if out is None:
            out = allocate(a)
        arrays = (*((b, a) if swapped else (a, b)), out, *(epilogue.arrays if epilogue else ()))
        multiply(list(map(bits_at, map(library.address, arrays), problem.views)), epilogue)
        return out

    recipe = kernel.recipe(on_device, config)
    return Plan(run, kernel.name, f"{reason}; {route}", device, on_device, config, recipe, scratch)


def _can_stay(device: Device, problem: Problem) -> bool:
    """Whether the device can borrow the arrays. It may write all of c's span back, so c must be dense."""
    spans = [end - start for start, end in (view.span for view in problem.views)]
    return (
        max(spans) <= device.borrow_limit
        and not settings.device_memory()
        and spans[2] == problem.c.nbytes
        and all(view.row_major or view.column_major for view in problem.views[:3])
    )


def _in_place(
    device: Device, problem: Problem, kernel: Kernel[Any], config: Any, otherwise: Multiply
) -> tuple[Multiply, int]:
    """Return the product on a device that borrows the host's memory, and its bytes of scratch."""
    schedule = panels.schedule(problem, kernel, config, settings.scratch_limit())
    assert schedule, "a config is chosen only if it fits"
    spans = [(start, dense(uint8, (end - start,))) for start, end in (view.span for view in problem.views)]

    def multiply(arrays: Sequence[np.ndarray], epilogue: Epilogue | None) -> None:
        scratch = device.allocate(schedule.scratch) if schedule.scratch else None
        scalars = epilogue.scalars(problem.epilogue) if epilogue and problem.epilogue else ()
        memory = [
            bits_at(x.ctypes.data + start, span) for x, (start, span) in zip(arrays, spans, strict=True)
        ]
        starts = [device.borrow(x, writable=x is memory[Slot.C]) for x in memory]
        addresses = [at + -start for at, (start, _) in zip(starts, spans, strict=True)]
        try:
            schedule.launch(device.stream, *arguments(addresses, scratch and scratch.address, scalars))
        finally:  # even after Ctrl-C, the arrays must outlive the kernel
            device.download(memory[Slot.C], starts[Slot.C])

    return or_with_less_memory(multiply, MemoryError, lambda: otherwise), schedule.scratch


def _in_panels(device: Device, layouts: Sequence[Layout], limit: int) -> tuple[Multiply, Layout]:
    """Return the product by way of the largest panels that fit the limit, and their layout."""
    least = layouts[-1].nbytes

    @cache
    def within(nbytes: int) -> tuple[Multiply, Layout]:
        usable = (x for x in layouts if max(x.slot_bytes) <= PANEL_BYTES or x is layouts[-1])
        if not (layout := next((x.widened(nbytes) for x in usable if x.nbytes <= nbytes), None)):
            raise MemoryError(
                f"{device} has too little memory free or allowed for {layouts[0].problem}: "
                f"its smallest panels need {least:,} bytes"
            )
        pipeline, program = Pipeline(device, layout), layout.problem.epilogue

        def multiply(arrays: Sequence[np.ndarray], epilogue: Epilogue | None) -> None:
            pipeline.run(
                pipeline.allocate(), arrays, epilogue.scalars(program) if epilogue and program else ()
            )

        less = max(layout.nbytes // 2, least) if layout.nbytes > least else 0
        return or_with_less_memory(multiply, MemoryError, lambda: within(less)[0]), layout

    return within(limit)


def _in_slices(problem: Problem, device: Device, depth: int, options: Options) -> Multiply:
    """Return the product as a sum over slices of K, where even a few whole rows are too large."""
    passed_on = options._replace(dtype=None, order="K", axes=None, device=device).keywords()
    series = Series(problem.dtype.numpy, problem.c.dtype.numpy, passed_on)

    def values(bits: np.ndarray, view: View) -> np.ndarray:
        return bits.view(view.dtype.numpy).conj() if view.conjugate else bits.view(view.dtype.numpy)

    def multiply(arrays: Sequence[np.ndarray], epilogue: Epilogue | None) -> None:
        a, b, c, *extras = arrays
        total = None
        for start in range(0, problem.k, depth):
            cut = slice(start, start + depth)
            total = series.extend(total, values(a[..., cut], problem.a), values(b[..., cut, :], problem.b))
        epilogue = epilogue and epilogue.with_arrays(list(map(values, extras, problem.extras)))
        with np.errstate(all="ignore"):
            values(c, problem.c)[...] = series.finish(total, epilogue)

    return multiply


def bits_at(address: int, view: View) -> np.ndarray:
    """Any library's host memory as a NumPy array, of a type that copies fast and unchanged."""
    size = view.dtype.itemsize
    interface = {
        "version": 3,
        "data": (address, False),
        "typestr": np.dtype("c16" if size == 16 else f"u{size}").str,
        "shape": view.shape,
        "strides": tuple(stride * size for stride in view.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
