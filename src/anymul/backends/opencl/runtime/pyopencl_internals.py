"""Every use of PyOpenCL that its documentation does not promise. The tests pin each assumption."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array

_NO_MEMORY: Any = object()


def build_uncached(program: cl.Program, device: cl.Device, options: Sequence[str]) -> cl.Program:
    """Build a program without PyOpenCL's own cache, whose key lacks the driver's settings."""
    return program.build(options, [device], cache_dir=False)  # type: ignore[arg-type]


def template(context: cl.Context, shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...]) -> Any:
    """Return an array with no memory, for `empty_like`. That skips the checks that make `Array` slow."""
    return cl.array.Array(context, shape, dtype, strides=strides, data=_NO_MEMORY)


def replace_events(events: list[cl.Event], count: int, successor: cl.Event) -> None:
    """Replace the first `count` of an array's `events`, a list that its views share, by a later one.

    `Array.add_event` would make the host wait, once the list is long.
    """
    events[:count] = [successor]
