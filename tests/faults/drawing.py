"""The random choices of one case, and its call on a target."""

import math
from functools import partial

import numpy as np
from conformance import cases
from conformance.targets import Target

from anymul.accuracy import Poisoned
from anymul.core import dtypes
from anymul.core.problem import dense

# Cases in a row share all but their sizes and data. So they share kernels, and replay each other's planning.
CASES_OF_A_KIND = {"cpu": 25, "opencl": 25, "cuda": 100}
_LARGE_ONE_IN = 12  # cases is so large that threads, panels and the fast recipes engage
_MATRIX_LAYOUTS = (cases.row_major,) * 3 + (cases.column_major,) * 2 + (cases.shifted, cases.stepped)


class Immutable(Target):
    """A library whose arrays have neither strides nor an `out`."""

    negative_strides = False

    def get(self, array):
        return np.asarray(array)


class JAX(Immutable):
    dtypes = tuple(dtype for dtype in dtypes.ALL if dtype not in dtypes.FP8)

    def __init__(self, name, kind="cpu", marks=(), jitted=False):
        self.name, self.kind, self.marks, self.jitted = name, kind, marks, jitted

    def active(self):
        import jax

        return jax.enable_x64()

    def put(self, *hosts):
        import jax

        return [jax.device_put(host.copy(), jax.devices(self.kind)[0]) for host in hosts]


class Dask(Immutable):
    def put(self, *hosts):
        import dask.array

        return [dask.array.from_array(x, [max(1, -(-2 * n // 3)) for n in x.shape]) for x in hosts]


class Case:
    """Draws what makes the kind of a call from `kind`, and its sizes and data from `rng`."""

    def __init__(self, target, number):
        self.target, self.notes = target, [f"case {number}"]
        self.kind = np.random.default_rng([0, number // CASES_OF_A_KIND[target.kind]])
        self.rng = np.random.default_rng([1, number])
        self.seed, self.is_large = number, number % _LARGE_ONE_IN == _LARGE_ONE_IN - 1

    def __str__(self):
        return ", ".join(self.notes)

    def note(self, value):
        self.notes.append(str(getattr(value, "__name__", value)))
        return value

    def one_of(self, choices):
        return self.note(choices[self.kind.integers(len(choices))])

    def family(self, choices):
        """Draw a family of data, which changes within a kind."""
        return self.note(choices[self.rng.integers(len(choices))])

    def sometimes(self, what, chance=0.2):
        return self.kind.random() < chance and bool(self.note(what))

    def dtype(self, kinds="biufc"):
        """Draw a dtype, and the commonest floats half of the time."""
        taken = [x for x in self.target.dtypes if x.kind in kinds]
        common = [x for x in taken if x in (dtypes.float32, dtypes.float64, dtypes.bfloat16)]
        return self.one_of(common if self.kind.random() < 0.5 and common else taken)

    def sizes(self, count, work=2**22, longest=5000, scales=True):
        """Draw sizes whose product is at most `work`. Those around a multiple of a tile find most faults."""
        while self.is_large and scales:
            sizes = np.exp(self.rng.uniform(0, 10, count)).astype(int).tolist()
            if 2**24 < math.prod(sizes) < 2**32 and math.prod(sizes) // min(sizes[-3:]) < 2**21:
                return self.note(sizes)
        while True:
            near_tile = self.rng.choice([16, 32, 64, 128, 256], count) + self.rng.integers(-1, 2, count)
            choices = [self.rng.integers(1, 1 + most, count) for most in (4, 20, 300, longest)]
            sizes = np.choose(self.rng.integers(5, size=count), [*choices, near_tile]).tolist()
            if math.prod(sizes) <= work:
                return self.note(sizes)

    def batch(self):
        rank = self.kind.choice([0, 0, 0, 1, 2])
        return self.note(tuple(self.rng.integers(1, 3 if self.is_large else 4, rank).tolist()))

    def broadcast(self, values):
        """Cut some of a stack's axes to length 1."""
        return values[tuple(slice(1 if self.kind.random() < 0.25 else None) for _ in values.shape[:-2])]

    def layout(self, rank):
        layout = self.one_of(_MATRIX_LAYOUTS + (cases.backward,) * self.target.negative_strides)
        return layout if rank > 1 else cases.row_major

    def laid_out(self, values):
        """Return a copy amid poison, and beyond two axes at times with all of them in another order."""
        order = np.arange(values.ndim)
        if self.kind.random() < 0.3 and values.ndim > 2:
            order = self.note(np.random.default_rng(self.kind.integers(2**32)).permutation(order))
        return cases.laid_out(values.transpose(order), self.layout(values.ndim)).transpose(np.argsort(order))

    def call(self, function, *hosts):
        """Return the function's results for copies of these arrays on the target, which must not change."""
        target = self.target
        given = target.put(*hosts)
        given = [given[[x is host for x in hosts].index(True)] for host in hosts]
        if getattr(target, "jitted", False):
            import jax

            function = jax.jit(function)
        results = function(*given)
        results = tuple(map(target.get, results)) if type(results) is tuple else target.get(results)
        for host, array in zip(hosts, given, strict=True):
            assert target.get(array).tobytes() == host.tobytes(), "an operand changed"
        return results

    def result(self, function, hosts, shape, dtype):
        """Return the call's result, which for half of the kinds is written to an `out` amid guard bytes."""
        if not self.sometimes("out", 0.5) or isinstance(self.target, Immutable):
            result = self.call(function, *hosts)
            assert (result.shape, result.dtype) == (shape, dtype.numpy), f"{result.shape} {result.dtype}"
            return result
        poisoned = Poisoned(self.layout(len(shape))(dense(dtype, shape)))
        memory = self.target.upload(poisoned.memory)
        out = self.target.overlay(memory, poisoned.offset, poisoned.array)
        self.call(partial(function, out=out), *hosts)
        poisoned.memory[:] = self.target.get(memory)
        assert not poisoned.fault(), poisoned.fault()
        return poisoned.array
