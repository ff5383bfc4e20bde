"""One kind of call on one library's arrays: its checks, its `Problem`, and the `Plan` for given sizes."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any, NamedTuple, cast

from anymul import settings
from anymul.arrays.base import Array, Library
from anymul.backends.base import Device, Scope
from anymul.compile import background
from anymul.core import front_ends, semirings, shapes
from anymul.core.dtypes import HALVES, DType
from anymul.core.epilogue.tracing import Epilogue
from anymul.core.options import Options
from anymul.core.problem import Feature, Problem, View, dense
from anymul.core.symbolic import Traced, attribute, deferred
from anymul.dispatch import execution, panels, selection
from anymul.dispatch.execution import Run
from anymul.dispatch.plan import Plan
from anymul.dispatch.promotion import resolve_types
from anymul.dispatch.semirings import refined

# The shape and then the strides of each array, as its signature has them: A, B, the epilogue's, and `out`.
Numbers = Sequence[int]
Template = tuple[View, int, int]  # an array's view, and the counts of its sizes and strides among the numbers


def template_of(library: Library, array: Array) -> Template:
    *_, shape, strides = cast(tuple[Any, ...], library.signature(array))
    return library.view(array), len(shape), len(strides)


def views_of(library: Library, templates: Sequence[Template], numbers: Numbers) -> list[View | None]:
    """Return each array's view, or None for one that kernels cannot address."""
    views, start = [], 0
    for template, rank, count in templates:
        middle, end = start + rank, start + rank + count
        views.append(library.view_like(template, tuple(numbers[start:middle]), numbers[middle:end]))
        start = end
    return views


class Variant(NamedTuple):
    """What only a run finds out about a call. Each variant is planned when a run first needs it."""

    symmetric: bool | None = None  # whether B is A.T in the same memory; None if the run must look
    into_out: bool = True  # False where `out` may overlap an input, so that the result is a new array
    may_use_library: bool = True
    scratch_limit: int | None = None  # less than the setting, after the allocator has refused


class Call:
    """The checked calls that differ only in their shapes and strides. It keeps no array."""

    resolve_types: Callable[..., Any] = staticmethod(resolve_types)

    def __init__(
        self,
        library: Library,
        device: Device,
        arrays: Sequence[Array],
        out: Array,
        epilogue: Epilogue | None,
        options: Options,
        scope: Scope = Scope.KERNEL,
    ) -> None:
        """`arrays` are A, B and the epilogue's."""
        self.library, self.device, self.options = library, device, options
        self.target = device  # where the kernel runs
        self.scope = scope
        self._has_out = out is not None
        self._templates = [template_of(library, x) for x in ((*arrays, out) if self._has_out else arrays)]
        self.dtypes = [view.dtype for view, _, _ in self._templates[: len(arrays)]]
        out_dtype = self._templates[-1][0].dtype if self._has_out else None
        # types(k) gives the product's dtype, the epilogue's program and the result's dtype.
        self.types = partial(
            self.resolve_types,
            library,
            self.dtypes,
            out_dtype,
            epilogue and epilogue.without_values(),
            options,
        )
        # Kernels convert only upward, and may keep 16-bit floats in float32. So a cast that drops a fraction
        # or an imaginary part is the library's, and so is one that `dtype=` asks to round to 16 bits.
        product = self.types()[0]
        rounds = options.dtype is not None and product in HALVES
        self.needs_cast = any(
            x.rank > product.rank or (rounds and not product.holds(x)) for x in self.dtypes[:2]
        )
        if self._has_out:
            library.check_writable(out)
        self._out_is_addressable = self._has_out and library.addressable(out)
        self._traced: dict[Variant, Traced[Run | None]] = {}

    def signature(self, array: Array) -> Hashable:
        return self.library.signature(array)

    def views(self, numbers: Numbers) -> list[View | None]:
        return views_of(self.library, self._templates, numbers)

    def run_for(self, numbers: Numbers, variant: Variant = Variant()) -> Run | None:  # noqa: B008
        """Return `plan(numbers, variant).run`, by replaying its arithmetic."""
        if variant not in self._traced:
            self._traced[variant] = Traced(partial(self.trace, variant=variant))
        return self._traced[variant].run(numbers)

    def trace(self, numbers: Numbers, variant: Variant = Variant()) -> Run | None:  # noqa: B008
        plan = self.plan(numbers, variant)
        return plan.run if plan else None

    def plan(self, numbers: Numbers, variant: Variant = Variant()) -> Plan | None:  # noqa: B008
        """Return the plan for these sizes, which may be symbolic. Raises if they do not fit together.

        There is none if an input cannot be addressed, or nothing fits the variant's scratch limit.
        """
        views = self.views(numbers)
        out = views.pop() if self._has_out else None
        inputs = [view for view in views if view]
        if len(inputs) < len(views):
            return None
        can_write_out = self._out_is_addressable and out is not None
        if self._has_out and out is None:  # only its shape matters, since no kernel will write it
            template, rank, count = self._templates[-1]
            out = dense(template.dtype, tuple(numbers[len(numbers) - rank - count :][:rank]))
        return self.planner(numbers, variant, inputs, out, can_write_out).plan()

    def planner(self, *arguments: Any) -> Planner:
        return Planner(self, *arguments)


class Planner:
    """Works out one plan of a call. The methods down to `_folded` hold `matmul`'s rules for shapes."""

    def __init__(
        self,
        call: Call,
        numbers: Numbers,
        variant: Variant,
        inputs: Sequence[View],
        out: View | None,
        can_write_out: bool,
    ) -> None:
        self.call, self.numbers, self.variant = call, numbers, variant
        self.library, self.device, self.options = call.library, call.device, call.options
        self.inputs, self.out = inputs, out
        self.product, self.program, result = call.types(self._arrange())
        self.can_write_out = out and can_write_out and out.dtype is result
        self.extras = tuple(self.shapes.as_matrices(view) for view in inputs[2:])
        self.fresh = self._fresh(result)
        if math.prod(self.fresh.shape) > sys.maxsize // result.itemsize:
            raise ValueError(f"matmul: a result of shape {self.fresh.shape} is too big to exist")
        if out:
            self.library.check_out_layout(out)

    def _arrange(self) -> int:
        """Check the arrays' shapes, and return K."""
        self.shapes = shapes.arrange(self.inputs[0], self.inputs[1], self.out, self.options.axes)
        return self.shapes.a.columns

    def _fresh(self, dtype: DType) -> View:
        """Return the layout of a new result."""
        return self.shapes.fresh(dtype, self._order())

    def _may_be_symmetric(self) -> bool:
        return self.shapes.a.rows != 1 and self.shapes.b == self.shapes.a.T

    def _stacks(self, result: View) -> Sequence[View]:
        """Return the operands and this result as stacks of matrices."""
        return self.shapes.a, self.shapes.b, self.shapes.as_matrices(result)

    def _folded(self, problem: Problem) -> tuple[Problem, bool]:
        return shapes.fold(problem)

    @property
    def _fixes_order(self) -> bool:
        """Whether the kernel must be batch-invariant. Exact sums are so in any order."""
        return bool(self.options.batch_invariant and (self.program or not self.product.is_exact))

    def plan(self) -> Plan | None:
        library, variant = self.library, self.variant
        may_mirror = variant.symmetric is None and not self._fixes_order
        if may_mirror and self._epilogue_keeps_symmetry() and self._may_be_symmetric():
            # Asking JAX for an address would wait for the GPU.
            address = id if library.keeps_stream(self.device) else library.address
            run = execution.by_address(address, self._later(symmetric=True), self._later(symmetric=False))
            return Plan(run, "undecided", "it depends on the operands' addresses")
        if not (self.out and variant.into_out):
            plan = self._writing(self.fresh)
        elif self.can_write_out and _is_writable_in_place(self.out):
            plan = self._writing(self.out)
            if plan and variant.scratch_limit is None:
                indirect = execution.through_temporary(library, self._later(into_out=False))
                overlaps = [library.overlap(self.out, view) for view in self.inputs]
                plan = replace(plan, run=execution.into_out(library, plan.run, indirect, overlaps))
        else:
            self.variant = variant._replace(into_out=False)
            plan = self._writing(self.fresh)
            plan = plan and replace(plan, run=execution.through_temporary(library, plan.run))
        if plan is None or variant.scratch_limit is not None:
            return plan
        run = deferred(library.around)(plan.run, self.device)
        return replace(plan, run=run if self.out or self.fresh.shape else execution.as_scalar(library, run))

    def _epilogue_keeps_symmetry(self) -> bool:
        """Return whether the epilogue, if any, treats (i, j) as it does (j, i), and a kernel can use that."""
        return not self.program or (
            any(Feature.SYMMETRIC_EPILOGUE in kernel.features for kernel in self.call.target.kernels)
            and all(view.row_stride == 0 and view.column_stride == 0 for view in self.extras)
        )

    def _later(self, **changes: bool) -> Run:
        """Return the run of another variant, which is planned on first use."""
        return execution.on_first_use(self.call.run_for, self.numbers, self.variant._replace(**changes))

    def _order(self) -> str:
        order = (self.options.order or "K").upper() if self.library.has_layouts else "C"
        if order == "A":
            return "F" if all(map(_is_fortran, self.inputs[:2])) else "C"
        return "C" if order == "K" and not (self.library.keeps_order or self.options.axes) else order

    def _writing(self, result: View) -> Plan | None:
        """Return the plan that fills an array laid out as `result`."""
        call, library, options = self.call, self.library, self.options
        if 0 in result.shape:
            run = execution.allocating(library.allocator(self.fresh, self.device))
            return Plan(run, "none", "the result is empty", call.target, recipe="none")
        a, b, c = self._stacks(result)
        semiring = semirings.of_product(options.semiring, self.product)
        if empty_sum := a.columns == 0:
            if options.semiring in semirings.SEMIRINGS:
                raise ValueError(f"matmul: {options.semiring} needs a core dimension of at least 1")
            if semiring is semirings.HAMMING:  # a share of nothing is 0 / 0, and so is the cosine of zeros
                semiring = semirings.COSINE
            a, b = (
                View(self.product, x.resized(k, 1).shape, (0,) * len(x.shape)) for x, k in ((a, -1), (b, -2))
            )
        problem = Problem(
            a, b, c, self.product, options.precision, self.program, self.extras, options.modulus
        )
        problem, swapped = self._folded(replace(problem, batch_invariant=self._fixes_order))
        symmetric = bool(self.variant.symmetric) and problem.b == problem.a.T
        problem = replace(problem, symmetric=symmetric, semiring=semiring)

        if call.target is self.device:
            plan = self._on_device(problem, swapped)
        else:
            offload = deferred(front_ends.load("offload").plan)
            whole = offload(library, call.target, problem, swapped, self.fresh, options)
            plan = Plan(*(attribute(whole, field.name) for field in fields(Plan)))
        if plan and empty_sum and plan.kernel != selection.LIBRARY:
            allocate = library.allocator(dense(self.product, (1,)), self.device)
            return replace(plan, run=execution.on_zeros(library, allocate, plan.run))
        return plan

    def _on_device(self, problem: Problem, swapped: bool) -> Plan | None:
        call, library, options, device = self.call, self.library, self.options, self.device
        needless_copy = self._order() == "F" and device.kernels  # the library's result is in C order
        plain = not (self.program or options.modulus or problem.semiring or options.axes or needless_copy)
        plain &= not problem.features & (Feature.BATCH_INVARIANCE | Feature.GROUPS)
        library_can = plain and self.variant.may_use_library and library.multiplies(self.product, device)
        kernel, config, reason = refined.choose(
            problem,
            device,
            options.kernel,
            library.name if library_can else None,
            scope=call.scope,
        )
        if kernel is None:
            return Plan(self._by_library(), selection.LIBRARY, reason, device, problem)

        limit = self.variant.scratch_limit
        with background.after_a_miss(device, problem, partial(self._expected, problem)):
            schedule = panels.schedule(
                problem, kernel, config, settings.scratch_limit() if limit is None else limit
            )
        if schedule is None:
            return None
        run = execution.kernel_run(library, device, problem, swapped, schedule, self.fresh)
        if schedule.scratch:
            run = execution.or_with_less_memory(
                run,
                library.out_of_memory,
                _with_less_scratch,
                call,
                self.numbers,
                self.variant,
                schedule.scratch,
            )
        recipe = deferred(kernel.recipe)(problem, config)
        return Plan(
            run,
            kernel.name,
            reason,
            device,
            problem,
            config,
            recipe,
            schedule.scratch,
            swapped,
            schedule.launch,
        )

    def _expected(self, problem: Problem) -> background.Jobs:
        """Return what is worth compiling ahead, if this problem had to compile and has no default set."""
        return ()

    def _by_library(self) -> Run:
        """Return the library's run, which yields to anymul's kernel while settings lower its precision."""
        library, device, product = self.library, self.device, self.product
        in_order = library.allocator(self.fresh, device) if self._order() == "F" else None
        run = execution.by_library(library, product, in_order)
        # In 16 bits the library's way round its settings costs little, and beats an unmeasured kernel.
        if self.options.kernel or not device.kernels or (product.itemsize == 2 and not device.measured):
            return run
        is_lowered = partial(library.lowers_precision, product, device)
        return execution.unless(is_lowered, self._later(may_use_library=False), run)


def _with_less_scratch(call: Call, numbers: Numbers, variant: Variant, refused: int) -> Run | None:
    """Return the run within the power of two below `refused` bytes. There are few of those to trace."""
    return call.run_for(numbers, variant._replace(scratch_limit=1 << (refused - 1).bit_length() >> 1))


def _is_fortran(view: View) -> bool:
    sizes = [math.prod(view.shape[:axis]) for axis in range(len(view.shape))]
    packed = all(n == 1 or stride == size for (n, stride), size in zip(view.axes(), sizes, strict=True))
    return packed or 0 in view.shape


def _is_writable_in_place(view: View) -> bool:
    """Return whether each element has a place of its own, and is stored as it is."""
    reach = 0
    for stride, n in sorted((abs(stride), n) for n, stride in view.axes() if n > 1):
        if stride <= reach:
            return False
        reach += stride * (n - 1)
    return not view.conjugate
