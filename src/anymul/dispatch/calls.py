"""One call on one library's arrays: its checks, its `Problem`, and the `Plan` that runs it."""

from __future__ import annotations

import math
import sys
from dataclasses import replace
from functools import cache

from anymul.arrays.base import Array, Library
from anymul.backends.base import Device
from anymul.core import front_ends, shapes
from anymul.core.epilogue.tracing import Epilogue
from anymul.core.options import Options
from anymul.core.problem import Problem, View
from anymul.dispatch import execution, selection
from anymul.dispatch.execution import Run
from anymul.dispatch.plan import Plan
from anymul.dispatch.promotion import resolve_types


class Call:
    """A checked call on one library's addressable arrays. It keeps their views, and not the arrays."""

    def __init__(
        self,
        library: Library,
        device: Device,
        a: Array,
        b: Array,
        out: Array,
        epilogue: Epilogue | None,
        options: Options,
    ) -> None:
        self.library, self.device, self.target, self.options = library, device, device, options
        self.inputs = [library.view(x) for x in (a, b, *(epilogue.arrays if epilogue else ()))]
        self.out = None if out is None else library.view(out)
        left, right, *extras = self.inputs

        self.product, self.program, result = resolve_types(
            library,
            [view.dtype for view in self.inputs],
            self.out.dtype if self.out else None,
            epilogue,
            options,
            left.shape[-1] if left.shape and options.axes is None else max(left.shape, default=0),
        )
        self.shapes = shapes.arrange(left, right, self.out, options.axes)
        self.extras = tuple(map(self.shapes.as_matrices, extras))
        self.fresh = self.shapes.fresh(result, self._order())
        if math.prod(self.fresh.shape) * result.itemsize > sys.maxsize:
            raise ValueError(f"matmul: a result of shape {self.fresh.shape} is too big to exist")
        if self.out:
            library.check_writable(out)
        self.out_is_direct = bool(
            self.out
            and self.out.dtype is result
            and library.addressable(out)
            and _is_writable_in_place(self.out)
        )

    def _order(self) -> str:
        order = (self.options.order or "K").upper() if self.library.has_layouts else "C"
        if order == "A":
            return "F" if all(map(_is_fortran, self.inputs[:2])) else "C"
        return "C" if order == "K" and not (self.library.keeps_order or self.options.axes) else order

    def plan(self, same_address: bool) -> Plan:
        """`a @ a.T` has the signature of `a @ b.T`, so a plan for one checks for the other as it runs."""
        if self.program or self.shapes.b != self.shapes.a.T or self.shapes.a.rows == 1:
            return self._for_out(symmetric=False)
        plan, twin = self._for_out(same_address), cache(lambda: self._for_out(not same_address).run)
        # Asking JAX for an address would wait for the GPU.
        expected, address = plan.run, id if self.library.keeps_stream(self.device) else self.library.address

        def run(a: Array, b: Array, out: Array, epilogue: Epilogue | None) -> Array:
            return (expected if (address(a) == address(b)) == same_address else twin())(a, b, out, epilogue)

        return replace(plan, run=run)

    def _for_out(self, symmetric: bool) -> Plan:
        if self.out is None:
            return self._writing(self.fresh, symmetric)
        fresh = cache(lambda: self._writing(self.fresh, symmetric))
        indirect = execution.through_temporary(self.library, lambda *given: fresh().run(*given))
        if not self.out_is_direct:
            return replace(fresh(), run=indirect)
        plan = self._writing(self.out, symmetric)
        return replace(plan, run=execution.into_out(self.library, plan.run, indirect, self.out, self.inputs))

    def _writing(self, result: View, symmetric: bool) -> Plan:
        """The plan that fills an array laid out as `result`."""
        library, options, device = self.library, self.options, self.target
        if not math.prod(result.shape):
            allocate = library.allocator(self.fresh, self.device)
            return Plan(
                lambda a, b, out, _: allocate(a), "none", "the result is empty", device, recipe="none"
            )
        a, b, empty_sum = self.shapes.a, self.shapes.b, self.shapes.a.columns == 0
        if empty_sum:
            a, b = (
                View(self.product, x.resized(k, 1).shape, (0,) * len(x.shape)) for x, k in ((a, -1), (b, -2))
            )
        c = self.shapes.as_matrices(result)
        problem, swapped = shapes.fold(
            Problem(a, b, c, self.product, options.precision, self.program, self.extras, options.modulus)
        )
        problem = replace(problem, symmetric=symmetric and problem.b == problem.a.T)

        if device is not self.device:
            plan = front_ends.load("offload").plan(library, device, problem, swapped, self.fresh, options)
        else:
            plan = self._on_device(problem, swapped)
        if empty_sum and plan.kernel != selection.LIBRARY:
            return replace(plan, run=execution.on_zeros(library, self.device, self.product, plan.run))
        return plan

    def _on_device(self, problem: Problem, swapped: bool) -> Plan:
        library, options, device = self.library, self.options, self.device
        needless_copy = self._order() == "F" and device.kernels  # the library's result is in C order
        plain = not (self.program or options.modulus or options.axes or needless_copy)
        library_can = plain and library.multiplies(self.product, device)
        kernel, config, reason = selection.choose(
            problem, device, options.kernel, library.name if library_can else None
        )
        if kernel is None:
            return Plan(self._by_library_or_own(problem, swapped), selection.LIBRARY, reason, device, problem)
        run, scratch = execution.kernel_run(library, device, problem, swapped, kernel, config, self.fresh)
        recipe = kernel.recipe(problem, config)
        return Plan(run, kernel.name, reason, device, problem, config, recipe, scratch, swapped)

    def _by_library_or_own(self, problem: Problem, swapped: bool) -> Run:
        """Return the library's run, which yields to anymul's kernel while settings lower its precision."""
        library, device, product, by_library = self.library, self.device, self.product, self._by_library()
        # In 16 bits the library's way round its settings costs little, and beats an unmeasured kernel.
        if self.options.kernel or not device.kernels or (product.itemsize == 2 and not device.measured):
            return by_library

        @cache
        def own() -> Run:
            kernel, config, _ = selection.choose(problem, device)
            assert kernel, "no library was offered"
            return execution.kernel_run(library, device, problem, swapped, kernel, config, self.fresh)[0]

        return lambda *given: (own() if library.lowers_precision(product, device) else by_library)(*given)

    def _by_library(self) -> Run:
        library, product = self.library, self.product
        in_order = library.allocator(self.fresh, self.device) if self._order() == "F" else None

        def run(a: Array, b: Array, out: Array, epilogue: Epilogue | None) -> Array:
            result = library.matmul(library.cast(a, product), library.cast(b, product))
            if out is None:
                if not in_order:
                    return result
                out = in_order(a)
            library.assign(out, result)
            return out

        return run


def _is_fortran(view: View) -> bool:
    sizes = [math.prod(view.shape[:axis]) for axis in range(len(view.shape))]
    packed = all(n == 1 or stride == size for (n, stride), size in zip(view.axes(), sizes, strict=True))
    return packed or 0 in view.shape


def _is_writable_in_place(view: View) -> bool:
    """Whether each element has a place of its own, and is stored as it is."""
    reach = 0
    for stride, n in sorted((abs(stride), n) for n, stride in view.axes() if n > 1):
        if stride <= reach:
            return False
        reach += stride * (n - 1)
    return not view.conjugate
