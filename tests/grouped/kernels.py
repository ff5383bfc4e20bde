"""Runs one kernel on a grouped or batch-invariant product of host arrays, on any device."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
from cuda_backend.products import Product, laid_out, view_of

import anymul
from anymul.accuracy import Reference
from anymul.accuracy.grouped import GroupedReference
from anymul.core import dtypes
from anymul.core.options import Options
from anymul.core.problem import Problem, dense
from anymul.dispatch import grouped, selection

SIZES = (70, 0, 1, 129, 0, 0, 33, 64)  # of groups, which 11 rows follow
SPARE = 11


@anymul.epilogue
def shifted(acc, bias):
    return acc + bias


def drawn(dtype, *shape, seed=0):
    dtype, rng = dtypes.named(dtype), np.random.default_rng([seed, *shape])
    if dtype.is_exact:
        values = rng.integers(-(2**62), 2**62, shape)
        return values % 16 == 0 if dtype is dtypes.bool_ else values.astype(dtype.numpy)
    values = rng.standard_normal(shape)
    return (values + 1j * rng.standard_normal(shape) if dtype.is_complex else values).astype(dtype.numpy)


def runs(offsets):
    return [slice(start, end) for start, end in zip([0, *offsets[:-1]], offsets, strict=True)]


def _assert_passed(verdict, a):
    """The native product of e4m3 is that of the fp8 units, which keep 13 bits of a sum."""
    assert verdict.passed or (a.dtype == dtypes.float8_e4m3fn.numpy and verdict.score <= 2**13), str(verdict)


def assert_meets_the_contract(result, a, b):
    if a.size and b.size:
        _assert_passed(Reference(a, b, dtypes.parse(result.dtype), lines=None).judge(result), a)
    else:
        assert not result.any()


def assert_is_grouped_product(ragged, result, a, b, offsets):
    reference = GroupedReference(ragged, a, b, np.asarray(offsets), dtypes.parse(result.dtype), None)
    _assert_passed(reference.judge(result), a)


class Grouped:
    """`m` is the length of A's side that the offsets do not cut."""

    def __init__(self, ragged, dtype, m, n, layout="nn", sizes=SIZES, bias=False, index=np.int32, into=None):
        self.ragged, self.offsets, rows = ragged, np.cumsum(sizes).astype(index), sum(sizes) + SPARE
        a, b = ((rows, m), (len(sizes), m, n)) if ragged == "m" else ((m, rows), (rows, n))
        self.a, self.b = laid_out(drawn(dtype, *a), layout[0]), laid_out(drawn(dtype, *b, seed=1), layout[1])
        if not dtypes.named(dtype).is_exact:  # the spare rows must reach no sum
            for array in (self.a,) if ragged == "m" else (self.a.T, self.b):
                array[-SPARE:] = np.nan
        self.extras = (drawn(dtype, len(sizes), 1, n, seed=2),) if bias else ()
        epilogue = shifted(*self.extras) if bias else None
        self.problem = grouped.plan(
            ragged, self.a, self.b, self.offsets, None, epilogue, Options(dtype=into)
        ).problem

    def run(self, device, kernel, config, offsets=None):
        arrays = *self.extras, self.offsets if offsets is None else np.asarray(offsets, self.offsets.dtype)
        result = run(device, kernel, config, Product(self.a, self.b, self.problem, arrays))
        return result[0] if self.ragged == "m" else result

    def check(self, device, kernel=None, config=None):
        if config is None:
            kernel, config, _ = selection.choose(self.problem, device, kernel and kernel.name)
        result, a, b = self.run(device, kernel, config), self.a, self.b
        if self.extras:  # the bias is one more term
            a, b = np.hstack([a, np.ones_like(a[:, :1])]), np.concatenate([b, *self.extras], 1)
        assert_is_grouped_product(self.ragged, result, a, b, self.offsets)
        return result


def run(device, kernel, config, product):
    return product.run(SimpleNamespace(device=device, scratch=kernel.scratch, build=kernel.build), config)


def check_quantised_experts(device, dtype):
    offsets = np.cumsum(SIZES)
    x = drawn(dtype, offsets[-1] + SPARE, 256)
    weights = anymul.quantize(drawn(dtype, len(SIZES), 24, 256), "int8")
    problem = anymul.plan(x, weights.T, offsets=offsets).problem
    # The weights' bytes are uploaded whole, under a view of their own.
    data = device.allocate(weights.data.nbytes)
    device.upload(data.address, weights.data)
    kernel, config, _ = selection.choose(problem, device)
    launch, scratch = kernel.build(problem, config), kernel.scratch(problem, config)
    with_weights = SimpleNamespace(
        scratch=lambda *_: scratch,
        build=lambda *_: lambda stream, a, _, *rest: launch(stream, a, data.address, *rest),
    )
    product = Product(x, x, replace(problem, b=problem.a), (offsets,))
    result = run(device, with_weights, config, product)[0]
    assert_is_grouped_product("m", result, x, weights.dequantize().astype(x.dtype).mT, offsets)


def invariant(a, b):
    """Return the batch-invariant product of two matrices."""
    dtype = dtypes.promote(*(dtypes.parse(a.dtype),) * 2)
    c = dense(dtype, (len(a), b.shape[1]))
    problem = Problem(view_of(a), view_of(b), c.with_axes(c.axes()), dtype)
    return Product(a, b, replace(problem, batch_invariant=True))


def bits(array):
    return np.ascontiguousarray(array).view(np.uint8)
