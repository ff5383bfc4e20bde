"""Searches host arrays on another device, one block of each at a time."""

from __future__ import annotations

from typing import Any

import numpy as np

from anymul import arrays, settings
from anymul.arrays.base import Array, Library
from anymul.backends.base import Device
from anymul.backends.refinement import index_type
from anymul.core import dtypes
from anymul.core.problem import dense
from anymul.core.semirings import Semiring
from anymul.dispatch.semirings import neighbours
from anymul.large.neighbours import Neighbours, merged
from anymul.large.offload import bits_at
from anymul.large.offload.staging import PANEL_BYTES

_RESULT_BYTES = 16  # of a neighbour, at most


def nearest(
    library: Library, device: Device, x: Array, y: Array, k: int, metric: Semiring, dtype: Any
) -> Neighbours:
    """A quarter of the device's allowance each goes to x, y, the results and the search's scratch."""
    if not x.shape[0]:
        return neighbours.search(library, x, y, k, metric, dtype)
    result = neighbours.distance_type(library, x, y, metric, dtype)
    (x_view, y_view), width = map(library.view, (x, y)), x.shape[1]
    queries, points = bits_at(library.address(x), x_view), bits_at(library.address(y), y_view)
    share = (settings.device_memory() or device.memory * 3 // 4) // 4
    block = min(share, PANEL_BYTES)
    columns = min(len(points), block // points[0].nbytes, block // _RESULT_BYTES)
    rows = min(len(queries), block // queries[0].nbytes, block // (_RESULT_BYTES * min(k, columns or 1)))
    if not (rows and columns):
        raise MemoryError(f"{device} has too little memory allowed for points of {width} coordinates")
    sizes = rows * queries[0].nbytes, columns * points[0].nbytes, rows * min(k, columns) * _RESULT_BYTES
    x_buffer, y_buffer, found_buffer = map(device.allocate, sizes)

    def search(count: int, length: int) -> Neighbours:
        views = dense(x_view.dtype, (count, width)), dense(y_view.dtype, (length, width))
        planner = neighbours.searcher(device, metric, *views, result)
        launch, nbytes = planner.schedule(*views, min(k, length), min(share, settings.scratch_limit()))
        scratch, found = (
            device.allocate(nbytes),
            np.empty((2, count, min(k, length)), index_type(planner.dtype).numpy),
        )
        try:
            launch(device.stream, x_buffer.address, y_buffer.address, found_buffer.address, scratch.address)
        finally:  # even after Ctrl-C, the scratch must outlive the kernels
            device.download(found, found_buffer.address)
        return neighbours.unpacked(arrays.library_of(found), found, metric, result, planner.dtype)

    best: dict[int, Neighbours] = {}
    for left in range(0, len(points), columns):
        device.upload(y_buffer.address, np.ascontiguousarray(points[left : left + columns]))
        for top in range(0, len(queries), rows):
            if rows < len(queries) or not left:
                device.upload(x_buffer.address, np.ascontiguousarray(queries[top : top + rows]))
            distances, indices = search(min(rows, len(queries) - top), min(columns, len(points) - left))
            best[top] = (
                merged([best[top], (distances, indices + left)], k, metric) if left else (distances, indices)
            )
    distances, indices = (np.concatenate(each) for each in zip(*best.values(), strict=True))
    return library.adopt(distances), library.cast(library.adopt(indices), dtypes.int64)
