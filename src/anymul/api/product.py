"""`matmul` and `plan`, and the functions that report devices and set threads."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any

import numpy as np

from anymul import arrays, backends
from anymul.api import distances, grouped
from anymul.arrays.base import Array
from anymul.backends.base import Device
from anymul.core import front_ends
from anymul.core.epilogue.tracing import Epilogue
from anymul.core.options import Options
from anymul.dispatch.plan import Plan
from anymul.dispatch.plan_cache import build, lookup, plain_out


def matmul(
    a: Array,
    b: Array,
    /,
    out: Array = None,
    *,
    dtype: Any = None,
    casting: str = "same_kind",
    order: str | None = "K",
    axes: Any = None,
    precision: str = "full",
    epilogue: Epilogue | None = None,
    modulus: int | None = None,
    semiring: str | None = None,
    device: str | Device | None = None,
    kernel: str | None = None,
    batch_invariant: bool = False,
) -> Array:
    """The matrix product of `a` and `b`, as an array of their library on their device.

    `out`, `dtype`, `casting`, `order` and `axes` mean what they mean to `numpy.matmul`.

    Args:
        precision: "full" is as accurate as the native call, "native" uses the dtype's own arithmetic,
            and "tf32" lets float32 products keep only 11 bits of each operand.
        epilogue: a function decorated with `anymul.epilogue`, applied to each sum inside the kernel.
        modulus: for integers, the exact product modulo this number, from 2 to below 2**63.
        semiring: "min_plus", "max_plus", "max_min" or "log", in the place of multiply and add.
        device: "cpu", "cuda[:i]" or "opencl[:i]"; host arrays are multiplied there.
        kernel: the name of a kernel to use, whatever the cost model says.
        batch_invariant: a row's bits depend on that row and on `b` alone, and not on the other rows.
    """
    options = (dtype, casting, order, axes, precision, modulus, device, kernel, semiring, batch_invariant)
    if "torch._dynamo" in sys.modules:
        return _beside_dynamo(a, b, out, epilogue, options)
    return lookup(a, b, out, epilogue, options)(a, b, out, epilogue)


def _beside_dynamo(
    a: Array, b: Array, out: Array, epilogue: Epilogue | None, options: tuple[Any, ...]
) -> Array:
    """Make the call in a process where `torch.compile` may be tracing this code and not running it."""
    if sys.modules["torch"].compiler.is_dynamo_compiling():
        return front_ends.load("torch.compile").matmul(a, b, out, epilogue, options)
    return lookup(a, b, out, epilogue, options)(a, b, out, epilogue)


def plan(a: Array, b: Array, *, out: Array = None, epilogue: Epilogue | None = None, **options: Any) -> Plan:
    """Prepare `matmul(a, b, **options)` for operands of these shapes, without running it.

    With `offsets=` it prepares `grouped_matmul`, and with `k=` `nearest`.
    """
    if "offsets" in options:
        return grouped.plan(a, b, options.pop("offsets"), out, epilogue, options)
    if "k" in options:
        given = {name: value for name, value in (("out", out), ("epilogue", epilogue)) if value is not None}
        return distances.plan(a, b, options | given)
    if unknown := options.keys() - set(Options._fields):
        raise TypeError(f"matmul has no option {unknown.pop()!r}")
    checked, shapes = Options(**options).checked(), (_shape(a), _shape(b))

    def run(a: Array, b: Array, out: Array, _: Epilogue | None) -> Array:
        if (_shape(a), _shape(b)) != shapes:
            raise ValueError(f"this plan is for {shapes[0]} @ {shapes[1]}, not {_shape(a)} @ {_shape(b)}")
        if "torch._dynamo" in sys.modules:
            return _beside_dynamo(a, b, out, epilogue, checked)
        return lookup(a, b, out, epilogue, checked)(a, b, out, epilogue)

    lookup(a, b, out, epilogue, checked)  # so that the first run is warm
    with arrays.library_of(a, b).describing():
        return replace(build(a, b, plain_out(out), epilogue, checked), run=run)


def _shape(array: Array) -> tuple[int, ...]:
    return tuple(array.shape) if hasattr(array, "shape") else np.shape(array)


def devices() -> list[Device]:
    """Every device that anymul can use here. `anymul devices` also says why others are missing."""
    return backends.survey()[0]


def set_num_threads(count: int) -> None:
    """Use at most `count` threads on the CPU. Results do not depend on it."""
    from anymul.backends.cpu.runtime import threads

    threads.set_num_threads(count)


def get_num_threads() -> int:
    """The most threads that a product on the CPU will use."""
    from anymul.backends.cpu.runtime import threads

    return threads.get_num_threads()
