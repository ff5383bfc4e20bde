"""`einsum` and `tensordot`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from anymul import arrays
from anymul.arrays import tensors
from anymul.arrays.base import Array
from anymul.backends.base import Device
from anymul.core import front_ends
from anymul.core.contractions import equations
from anymul.core.contractions.equations import Axes
from anymul.dispatch.contractions import contract


def einsum(
    *operands: Any,
    out: Array = None,
    optimize: Any = "auto",
    dtype: Any = None,
    casting: str | None = None,
    order: str | None = "K",
    precision: str = "full",
    device: str | Device | None = None,
    kernel: str | None = None,
) -> Array:
    """Return `einsum(subscripts, *operands)` by NumPy's rules, as an array of the operands' library.

    NumPy's other form, in which a list of labels follows each operand, works too. `out`, `dtype`, `casting`
    and `order` mean what they mean to `numpy.einsum`, and `precision`, `device` and `kernel` go to each
    pairwise product, as to `matmul`.

    Args:
        optimize: how to order three or more operands: one of `opt_einsum`'s strategies, or a path.
    """
    if operands and isinstance(operands[0], str):
        subscripts, operands = operands[0], operands[1:]
    elif operands and isinstance(operands[0], bytes):
        subscripts, operands = operands[0].decode(), operands[1:]
    else:
        subscripts, operands = equations.from_sublists(operands)
    if not operands:
        raise ValueError("einsum: give the subscripts and at least one operand")
    request = subscripts, optimize, dtype, casting, order, precision, device, kernel
    if "torch._dynamo" in sys.modules:
        return _beside_dynamo(request, operands, out)
    return contract(request, operands, out)


def tensordot(
    a: Array,
    b: Array,
    axes: Any = 2,
    *,
    out: Array = None,
    dtype: Any = None,
    casting: str | None = None,
    order: str | None = "C",
    precision: str = "full",
    device: str | Device | None = None,
    kernel: str | None = None,
) -> Array:
    """Return the sum of products over these axes of `a` and `b`, as `numpy.tensordot` does.

    `axes` is a count, of the last axes of `a` and the first of `b`, or a pair of axes or of lists of them.
    The options are `einsum`'s.
    """
    request = Axes.of(axes), "auto", dtype, casting, order, precision, device, kernel
    result = (_beside_dynamo if "torch._dynamo" in sys.modules else contract)(request, (a, b), out)
    return np.asarray(result) if isinstance(result, np.generic) else result


def _beside_dynamo(request: tuple[Any, ...], operands: Sequence[Array], out: Array) -> Array:
    """Make the call in a process where `torch.compile` may be tracing this code and not running it."""
    if sys.modules["torch"].compiler.is_dynamo_compiling():
        return front_ends.load("torch.compile").contract(request, operands, out)
    return contract(request, operands, out)


def transpose(a: Array, axes: Sequence[int]) -> Array:
    """Return a view with its axes permuted. `opt_einsum` asks this of a back end that has `tensordot`."""
    return tensors.of(arrays.library_of(a)).transpose(a, axes)
