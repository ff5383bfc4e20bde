"""The rig for NumPy arrays, and the peers on the CPU."""

from __future__ import annotations

import operator
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import threadpoolctl

import anymul
from anymul.backends.base import ceil_div, require
from anymul.bench import work
from anymul.bench.cases import Case
from anymul.bench.rigs import pytorch
from anymul.bench.rigs.base import Peer, Rig
from anymul.core import dtypes
from anymul.timing import Call, Stopwatch, wait_for_idle_threads, wall_clock

LEAST_CHUNK = 256  # Dask arrays are halved along each axis, down to this length


def openblas_overrides() -> list[str]:
    """The variables that override OpenBLAS's choice of kernel and block size, and can slow it severalfold."""
    return [name for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE") if name in os.environ]


def numpy_matmul(case: Case, *operands: np.ndarray) -> Call:
    return partial(work.spelled_out(case, np, **case.own_options), *operands)


def as_jax(array: np.ndarray) -> Any:
    jax = work.start_jax()
    return jax.device_put(array, jax.devices("cpu")[0])


def jax_matmul(case: Case, *operands: np.ndarray) -> Call:
    call = partial(work.jitted(case), *map(as_jax, operands))
    return lambda: call().block_until_ready()


def as_dask(array: np.ndarray) -> Any:
    import dask.array

    return dask.array.from_array(array, [max(ceil_div(n, 2), LEAST_CHUNK) for n in array.shape], name=False)


def dask_matmul(case: Case, *operands: np.ndarray) -> Call:
    import dask.array

    multiply = work.spelled_out(case, dask.array, **case.own_options)
    return work.finished(replace(case, arrays="dask"), partial(multiply, *map(as_dask, operands)))


def numpy_cast(case: Case, a: np.ndarray, b: np.ndarray) -> Call:
    """Multiply in the narrowest float type in which BLAS gives the same answer, casts included."""
    require(not case.modulus and case.dtype.rank < 3, "there is no cast to make")
    result = case.problem.dtype
    if case.dtype.is_exact:
        largest_a, largest_b = (max(-int(x.min()), int(x.max())) for x in (a, b))
        largest_sum = case.k * largest_a * largest_b
        require(largest_sum <= 2**53, "float64 cannot hold the sums")
        through = np.float32 if largest_sum <= 2**24 else np.float64
        # A float that is out of an integer type's range does not wrap, so it passes through a wider one.
        fits = result is dtypes.bool_ or (result.kind == "i" and largest_sum < 2**result.digits)
        whole = result.numpy if fits else np.dtype(np.int32 if largest_sum < 2**31 else np.int64)
    else:
        require(case.dtype.itemsize < 4, "BLAS takes this type as it is")
        through, whole = np.float32, result.numpy
    return lambda: (a.astype(through) @ b.astype(through)).astype(whole).astype(result.numpy, copy=False)


def flint_matmul(case: Case, a: np.ndarray, b: np.ndarray) -> Call:
    require(case.modulus and not case.stack, "FLINT is the peer for one modular product")
    import flint

    flint.ctx.threads = anymul.get_num_threads()
    return partial(operator.mul, *(flint.nmod_mat(x.tolist(), case.modulus or 0) for x in (a, b)))


def on_tensors(prepare: Any, case: Case, *operands: np.ndarray) -> Call:
    import torch

    torch.set_num_threads(anymul.get_num_threads())
    return prepare(case, *map(pytorch.from_numpy, operands))


NUMPY = Peer(numpy_matmul, fuses=True, compiles=False)


class HostRig(Rig):
    """Times products of host arrays. On any device but the CPU, the transfers are part of the time."""

    budget, careful_budget = 0.3, 1.0
    peers = {  # noqa: RUF012
        "numpy": NUMPY,
        "numpy.cast": Peer(numpy_cast, compiles=False),
        "torch": Peer(partial(on_tensors, pytorch.matmul), fuses=True, compiles=False),
        "torch._int_mm": Peer(partial(on_tensors, pytorch.int_mm)),
        "flint": Peer(flint_matmul, compiles=False),
        "jax": Peer(jax_matmul, fuses=True, usual=False),
        "dask": Peer(dask_matmul, usual=False, compiles=False),
    }
    libraries = {"numpy": np.asarray, "torch": pytorch.from_numpy, "jax": as_jax, "dask": as_dask}  # noqa: RUF012

    def notes(self) -> dict[str, str]:
        pools = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
        notes = {"threads": str(anymul.get_num_threads())} | {
            pool["internal_api"]: f"{pool['version']} {pool.get('architecture', '')} on {pool['num_threads']}"
            for pool in pools
        }
        notes |= {name: sys.modules[name].__version__ for name in ("numpy", "torch") if name in sys.modules}
        return notes | dict.fromkeys(openblas_overrides(), "is set, which may slow NumPy")

    def options(self, case: Case) -> dict[str, Any]:
        return case.options | ({} if self.device.kind == "cpu" else {"device": str(self.device)})

    def stopwatch(self, case: Case, name: str, calls: Sequence[Call]) -> Stopwatch:
        return wall_clock(calls[0])

    def pause(self) -> None:
        wait_for_idle_threads()
