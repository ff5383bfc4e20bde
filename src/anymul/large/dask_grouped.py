"""`grouped_matmul` on Dask arrays: each block of rows is a grouped product of its own."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array

from anymul.arrays.base import Array
from anymul.core import dtypes, shapes
from anymul.core.epilogue import text
from anymul.core.epilogue.tracing import Epilogue
from anymul.core.options import Options
from anymul.dispatch import grouped
from anymul.large.dask import as_lazy, own_cores


def multiply(
    ragged: str, a: Any, b: Any, offsets: Any, out: Any, epilogue: Epilogue | None, options: Options
) -> da.Array:
    """Return the lazy product. The offsets shape the graph, so lazy ones are computed now."""
    if out is not None:
        raise TypeError("grouped_matmul: a product of Dask arrays is lazy and takes no out=")
    a, b, offsets = as_lazy(a), as_lazy(b), np.asarray(offsets)
    grouped.check_offsets_type(dtypes.parse(offsets.dtype))
    rows, columns = grouped.result_shape(ragged, a.shape, b.shape, offsets.shape)
    grouped.check_offsets(offsets, rows)
    extras = [as_lazy(x) for x in (epilogue.arrays if epilogue else ())]
    for extra in extras:
        shapes.check_broadcasts(extra.shape, (len(b), rows, columns))
    extras = [extra[(None,) * (3 - extra.ndim)] for extra in extras]
    source = text.dumps(text.nodes_of(epilogue.key.expression), epilogue.numbers) if epilogue else ""
    like = [meta_from_array(x) for x in (a, b, *extras)]
    meta = _block(source, options, np.zeros(1, int), like[0], *(x.reshape(1, 0, 0) for x in like[1:]))

    def part(start: int, end: int) -> da.Array:
        first, last = np.minimum(np.searchsorted(offsets, [start, max(start, end - 1)], "right"), len(b) - 1)
        groups, run = slice(first, last + 1), slice(start, end)
        operands = [a[run], "mk", b[groups], "gkn"]
        for x in extras:
            operands += (
                x[groups if len(x) > 1 else slice(None), run if x.shape[1] > 1 else slice(None)],
                "gmn",
            )
        product = partial(_block, source, options, np.clip(offsets[groups], start, end) - start)
        return da.blockwise(product, "mn", *operands, concatenate=True, meta=meta)

    return da.concatenate([part(*run) for run in itertools.pairwise(np.cumsum((0, *a.chunks[0])))])


def _block(source: str, options: Options, offsets: np.ndarray, a: Array, b: Array, *extras: Array) -> Array:
    epilogue = text.loads(source, extras) if source else None
    with own_cores(a):
        return grouped.multiply("m", a, b, np.asarray(offsets, like=a), None, epilogue, options)
