"""A case's work: through anymul's public calls, and spelled out in another library's operations."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

import anymul
from anymul import accuracy
from anymul.backends.base import require
from anymul.bench.cases import ALPHA, BETA, Case
from anymul.timing import Call

Work = Callable[..., Any]  # a function of the case's operands


def in_anymul(case: Case, options: dict[str, Any], a: Any, b: Any, *addend: Any) -> Call:
    """The public call that the case names. That of `accelerate` is PyTorch's own, to be made under it."""
    if case.call == "plan":
        return partial(anymul.plan(a, b, **options), a, b)
    if case.call == "gemm":
        return partial(anymul.gemm, a, b, *addend, alpha=ALPHA, beta=BETA, **options)
    if case.call == "linear":
        return partial(anymul.linear, a, b.T, addend[0], "relu", **options)
    if case.call == "accelerate":
        return partial(a.matmul, b)
    return finished(case, partial(anymul.matmul, a, b, **options))


def spelled_out(case: Case, library: Any, **options: Any) -> Work:
    """The work in a library that has NumPy's functions. `options` are for its `matmul`."""
    require(not case.modulus, f"{library.__name__} has no modular product")
    product = partial(library.matmul, **options) if options else library.matmul
    if case.call == "gemm":
        return lambda a, b, c: ALPHA * product(a, b) + BETA * c
    if case.call == "linear":
        return lambda a, b, bias: library.maximum(product(a, b) + bias, 0)
    return product


def finished(case: Case, call: Call) -> Call:
    """Return a call that also computes the result, if it is one of Dask's lazy arrays."""
    return (lambda: call().compute()) if case.arrays == "dask" else call  # type: ignore[attr-defined]


@cache
def start_jax() -> Any:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    jax.config.update("jax_enable_x64", True)
    return jax


@cache
def jitted(case: Case) -> Work:
    jax, precision = start_jax(), "high" if case.precision == "tf32" else "highest"
    dtype = case.problem.dtype.numpy
    return jax.jit(spelled_out(case, jax.numpy, precision=precision, preferred_element_type=dtype))


def fused_fault(case: Case, result: Any, a: Any, b: Any, addend: Any) -> str | None:
    """Check the corners and the middle of a result with an epilogue, and return what is wrong, if any."""
    last = [[count - 1] for count in case.stack]
    rows, columns = ([0, size // 2, size - 1] for size in (case.m, case.n))
    sample, depth = np.ix_(*last, rows, columns), range(case.k)
    sampled = (
        a[np.ix_(*last, rows, depth)],
        b[np.ix_(*last, depth, columns)],
        addend[sample[-len(addend.shape) :]],
    )
    wide = np.complex128 if case.dtype.is_complex else np.float64
    left, right, added = (x.astype(wide) for x in sampled)
    found, expected = result[sample].astype(wide), spelled_out(case, np)(left, right, added)
    summing = accuracy.ALWAYS_ALLOWED * float(case.dtype.accumulator.limits.eps)
    allowed = summing * (abs(left) @ abs(right) + abs(added)) + float(case.dtype.limits.eps) * abs(expected)
    if (abs(found - expected) <= 2 * allowed).all():
        return None
    return f"it gave {found.ravel()} in place of {expected.ravel()}"
