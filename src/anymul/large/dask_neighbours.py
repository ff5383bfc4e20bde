"""`nearest` on Dask arrays: a search for each pair of blocks, and a tree of merges."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from anymul import api, arrays
from anymul.arrays.base import Array
from anymul.core.semirings import Semiring
from anymul.dispatch.semirings import neighbours
from anymul.large.dask import as_lazy, own_cores
from anymul.large.neighbours import Neighbours, merged

_FAN_IN = 8  # lists in one merge


def nearest(x: Array, y: Array, k: int, metric: Semiring, dtype: Any, device: Any) -> Neighbours:
    x, y = as_lazy(x), as_lazy(y)
    neighbours.check(x.shape, y.shape, k)
    x, y = x.rechunk({1: -1}), y.rechunk({1: -1})
    like = meta_from_array(y)
    result = neighbours.distance_type(arrays.library_of(like), x, y, metric, dtype).numpy
    search, merge = partial(_search, k, metric.name, result, device), partial(_merge, k, metric)
    name = f"anymul-nearest-{tokenize(x, y, k, metric.name, result, str(device))}"
    tasks: list[Task] = []
    starts = np.cumsum((0, *y.chunks[0])).tolist()

    def append(*call: Any) -> TaskRef:
        tasks.append(Task((name, len(tasks)), *call))
        return tasks[-1].ref()

    for i in range(x.numblocks[0]):
        blocks = (j for j, rows in enumerate(y.chunks[0]) if rows)
        lists = [append(search, TaskRef((x.name, i, 0)), TaskRef((y.name, j, 0)), starts[j]) for j in blocks]
        while len(lists) > 1:
            lists = [append(merge, *lists[j : j + _FAN_IN]) for j in range(0, len(lists), _FAN_IN)]
        tasks += [Task((f"{name}-{part}", i, 0), operator.itemgetter(part), lists[0]) for part in range(2)]

    graph = {task.key: task for task in tasks}
    distances, indices = (
        da.Array(
            HighLevelGraph.from_collections(f"{name}-{part}", graph, [x, y]),
            f"{name}-{part}",
            (x.chunks[0], (k,)),
            meta=meta_from_array(like, 2, kind),
        )
        for part, kind in enumerate((result, np.int64))
    )
    return distances, indices


def _search(k: int, metric: str, dtype: Any, device: Any, x: Array, y: Array, start: int) -> Neighbours:
    with own_cores(y):
        distances, indices = api.nearest(x, y, min(k, len(y)), metric, dtype=dtype, device=device)
    return distances, indices + start


def _merge(k: int, metric: Semiring, *parts: Neighbours) -> Neighbours:
    return merged(parts, k, metric)
