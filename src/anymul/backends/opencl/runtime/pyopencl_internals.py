"""Every use of PyOpenCL that its documentation does not promise. The tests pin each assumption."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array


def build_uncached(program: cl.Program, device: cl.Device, options: Sequence[str]) -> cl.Program:
    """Build a program without PyOpenCL's own cache, whose key lacks the driver's settings."""
    return program.build(options, [device], cache_dir=False)  # type: ignore[arg-type]


def empty(shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...], like: Any) -> Any:
    """Return a new dense array with another's queue and allocator, without `Array`'s 30 us of checks."""
    return cl.array.Array(
        None,
        shape,
        dtype,
        allocator=like.allocator,
        strides=strides,
        _fast=True,
        _size=math.prod(shape),
        _context=like.context,
        _queue=like.queue,
    )


def replace_events(events: list[cl.Event], count: int, successor: cl.Event) -> None:
    """Replace the first `count` of an array's `events`, a list that its views share, by a later one.

    `Array.add_event` would make the host wait, once the list is long.
    """
    events[:count] = [successor]
