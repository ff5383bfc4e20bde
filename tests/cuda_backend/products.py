"""Runs one config of one kernel on host arrays, into a poisoned result."""

import ctypes
from dataclasses import dataclass, replace

import numpy as np

from anymul.accuracy import Poisoned, Reference, is_exact, operands
from anymul.accuracy.poison import GUARD_BYTES
from anymul.core import dtypes
from anymul.core.problem import Problem, View, dense


def view_of(array, aligned=True):
    strides = tuple(stride // array.itemsize for stride in array.strides)
    view = View(dtypes.parse(array.dtype), array.shape, strides, aligned)
    return view.with_axes(view.axes())


def laid_out(array, letter):
    """The array in row-major order for "n", or in column-major order for "t"."""
    return array if letter == "n" else np.ascontiguousarray(array.mT).mT


@dataclass
class Product:
    a: np.ndarray
    b: np.ndarray
    problem: Problem
    arrays: tuple = ()
    scalars: tuple = ()
    exactly: bool = False

    def run(self, kernel, config):
        device, out = kernel.device, Poisoned(self.problem.c)
        kept = []

        def upload(array, view):
            """All ones around an operand are NaNs, which show if a kernel reads past its end."""
            start, end = view.span
            shift = GUARD_BYTES + (0 if view.aligned else view.dtype.itemsize)
            span = ctypes.string_at(array.ctypes.data + start, end - start)
            guarded = np.frombuffer(b"\xff" * shift + span + b"\xff" * GUARD_BYTES, np.uint8)
            kept.append(buffer := device.allocate(guarded.nbytes))
            device.upload(buffer.address, guarded)
            return buffer.address + (shift - start)

        a = upload(self.a, self.problem.a)
        b = a if self.problem.symmetric else upload(self.b, self.problem.b)
        extras = list(map(upload, self.arrays, self.problem.extras))
        c, size = device.allocate(out.memory.nbytes), kernel.scratch(self.problem, config)
        scratch = device.allocate(size or 1)
        device.upload(c.address, out.memory)
        device.upload(scratch.address, np.full(size or 1, 255, np.uint8))
        launch = kernel.build(self.problem, config)
        launch(
            device.stream,
            a,
            b,
            c.address + out.offset,
            scratch.address if size else None,
            *extras,
            *self.scalars,
        )
        device.download(out.memory, c.address)
        assert out.fault() is None, out.fault()
        return out.array

    def check(self, kernel, config):
        result = self.run(kernel, config)
        a, b = (
            x.conj() if view.conjugate else x
            for x, view in zip((self.a, self.b), self.problem.views, strict=False)
        )
        verdict = Reference(a, b, self.problem.dtype, lines=None).judge(result, exactly=self.exactly)
        assert verdict.passed or verdict.score <= self.tensor_core_bound, f"{config}: {verdict}"
        if self.problem.symmetric:
            assert np.array_equal(result, result.mT, equal_nan=True)
        return verdict

    @property
    def tensor_core_bound(self):
        """Narrow floats may be summed as tensor cores sum: truncated every 16 of K, to 13 bits for fp8."""
        dtype = self.problem.a.dtype
        if dtype in dtypes.FP8:
            return 2**13
        return self.problem.k / 8 if dtype in dtypes.HALVES and not self.exactly else 0

    def with_epilogue(self, epilogue):
        program, stored = epilogue.lower(self.problem.dtype, [dtypes.parse(x.dtype) for x in epilogue.arrays])
        arrays = tuple(np.broadcast_to(x, self.problem.c.shape) for x in epilogue.arrays)
        problem = replace(
            self.problem,
            c=replace(self.problem.c, dtype=stored),
            epilogue=program,
            extras=tuple(map(view_of, arrays)),
        )
        return replace(self, problem=problem, arrays=arrays, scalars=epilogue.scalars(program))


def product(
    dtype, m, n, k, layout="nn", family="normal", batch=(), into=None, aligned=True, mirrored=False, **options
):
    """`layout` has a letter for each operand; with "s" for the second it is the first one's transpose."""
    dtype = dtypes.named(dtype)
    into = dtypes.named(into) if into else dtypes.promote(dtype, dtype)
    a, b = operands(family, dtype, m, n, k, batch, mirrored=mirrored)
    a = laid_out(a, layout[0])
    b = a.mT if layout[1] == "s" else laid_out(b, layout[1])
    c = replace(dense(into, (*batch, m, n)), aligned=aligned)
    problem = Problem(
        view_of(a, aligned),
        view_of(b, aligned),
        c.with_axes(c.axes()),
        into,
        symmetric=layout[1] == "s",
        **options,
    )
    return Product(a, b, problem, exactly=is_exact(family, dtype))


def kernel_of(device, name):
    return next(kernel for kernel in device.kernels if kernel.name == name)


def config_of(kernel, problem, recipe=None, **changes):
    """The cost model's choice among a recipe's configs, with changes."""
    configs = [c for c in kernel.legal_configs(problem) if recipe is None or c.recipe == recipe]
    return replace(min(configs, key=lambda config: kernel.estimate(problem, config)), **changes)


def shaped(dtype, m, n, k, layout="nn", into=None, **options):
    """A problem with no data behind it."""
    dtype = dtypes.named(dtype)
    into = dtypes.named(into) if into else dtypes.promote(dtype, dtype)
    a, b = (
        dense(dtype, shape) if letter == "n" else dense(dtype, shape[::-1]).T
        for letter, shape in zip(layout, ((m, k), (k, n)), strict=True)
    )
    a, b, c = (view.with_axes(view.axes()) for view in (a, b, dense(into, (m, n))))
    return Problem(a, b, c, into, **options)
