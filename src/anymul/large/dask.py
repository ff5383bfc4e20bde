"""`matmul` on Dask arrays: a lazy array whose blocks anymul multiplies on the workers."""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from anymul.api import composing
from anymul.api.product import get_num_threads, set_num_threads
from anymul.arrays.base import Array
from anymul.core import shapes
from anymul.core.epilogue import text
from anymul.core.epilogue.tracing import Epilogue
from anymul.large import blocks

Chunks = tuple[tuple[int, ...], ...]

# A result with fewer blocks than this has K cut into several chains, so that workers have enough to do.
# It is a constant because the order of the sums must not depend on the cluster.
LEAST_CHAINS = 32

_one_at_a_time = threading.Lock()


def matmul(
    a: Array,
    b: Array,
    out: Array = None,
    *,
    epilogue: Epilogue | None = None,
    axes: Any = None,
    order: str = "K",  # a lazy array has no layout
    **options: Any,
) -> da.Array:
    if out is not None:
        raise TypeError("matmul: a product of Dask arrays is lazy and takes no out=; use dask.array.store")
    a, b = map(as_lazy, (a, b))
    arranged = blocks.arranged(a, b, axes)
    extras = [as_lazy(x) for x in (epilogue.arrays if epilogue else ())]
    for extra in extras:
        shapes.check_broadcasts(extra.shape, arranged.result)
    kept_rows, kept_columns = arranged.kept

    def as_matrices(extra: da.Array) -> da.Array:
        extra = _with_rank(extra, len(arranged.places)).transpose(arranged.places)
        extra = extra if kept_columns else extra[..., None]
        return extra if kept_rows else extra[..., None, :]

    def multiply(a: da.Array, b: da.Array) -> da.Array:
        fitted = epilogue and epilogue.with_arrays(list(map(as_matrices, extras)))
        result = _product(a if kept_rows else a[None], b if kept_columns else b[:, None], fitted, options)
        return result[..., slice(None) if kept_rows else 0, slice(None) if kept_columns else 0]

    return composing.along_axes(da.transpose, multiply, a, b, axes)


def as_lazy(array: Array) -> da.Array:
    array = da.asanyarray(array)
    if math.isnan(array.size):
        raise ValueError(
            f"matmul: a Dask array has the unknown shape {array.shape}; call compute_chunk_sizes()"
        )
    return array


def _with_rank(array: da.Array, rank: int) -> da.Array:
    return array[(None,) * (rank - array.ndim)] if array.ndim < rank else array


def _product(a: da.Array, b: da.Array, epilogue: Epilogue | None, options: dict[str, Any]) -> da.Array:
    """The product of two stacks of matrices."""
    extras = epilogue.arrays if epilogue else ()
    like_a, like_b, *like_extras = map(meta_from_array, (a, b, *extras))
    bare = epilogue and epilogue.with_arrays(like_extras)
    series = blocks.Series.of(like_a, like_b, options, bare, a.shape[-1])

    # The lower triangle of `a @ a.T` is a copy of the upper, and every block comes from `a`.
    symmetric = not epilogue and (_is_transpose(a, b) or _is_transpose(b, a))
    if options.get("semiring"):  # a distance is no sum of its parts, so each block gets the whole of K
        a, b = a.rechunk({a.ndim - 1: -1}), b.rechunk({b.ndim - 2: -1})
    a, b, chunks = _lined_up(a, b)
    extras = tuple(_fitted(extra, chunks) for extra in extras)
    work = _Work(series, bare, symmetric)
    fused = epilogue and text.dumps(text.nodes_of(epilogue.key.expression), epilogue.numbers)
    name = f"anymul-{tokenize(a, b, extras, fused, str(series))}"

    counts, tasks = tuple(map(len, chunks)), []
    for index in np.ndindex(*counts):
        *batch, i, j = index
        if symmetric and i > j:
            tasks.append(Task((name, *index), np.swapaxes, TaskRef((name, *batch, j, i)), -1, -2))
            continue
        pairs = [
            (_block(a, *batch, i, k), _block(a, *batch, j, k) if symmetric else _block(b, *batch, k, j))
            for k in range(a.numblocks[-1])
        ]
        chains = -(-LEAST_CHAINS // math.prod(counts))
        tasks += work.tasks((name, *index), pairs, [_block(extra, *index) for extra in extras], chains)
    inputs: list[Any] = [a, *extras] if symmetric else [a, b, *extras]
    graph = HighLevelGraph.from_collections(name, {task.key: task for task in tasks}, inputs)
    return da.Array(graph, name, chunks, meta=meta_from_array(like_a, len(chunks), series.result))


def _is_transpose(a: da.Array, b: da.Array) -> bool:
    """Whether `b` is `a` transposed, which shows in its name: Dask names an array by how it was made."""
    if b.name.startswith("swapaxes"):
        return b.name == a.swapaxes(-1, -2).name
    exchanged = (*range(a.ndim - 2), a.ndim - 1, a.ndim - 2)
    return b.name.startswith("transpose") and b.name == a.transpose(exchanged).name


def _lined_up(a: da.Array, b: da.Array) -> tuple[da.Array, da.Array, Chunks]:
    """The operands with the larger one's chunks on the axes that they share, and the result's chunks."""
    a, b = (_with_rank(x, max(a.ndim, b.ndim)) for x in (a, b))
    larger, smaller = (a, b) if a.nbytes >= b.nbytes else (b, a)
    batch = [(smaller if n == 1 else larger).chunks[axis] for axis, n in enumerate(larger.shape[:-2])]
    rows, depth, columns = a.chunks[-2], a.chunks[-1] if larger is a else b.chunks[-2], b.chunks[-1]
    return _fitted(a, (*batch, rows, depth)), _fitted(b, (*batch, depth, columns)), (*batch, rows, columns)


def _fitted(array: da.Array, chunks: Chunks) -> da.Array:
    """The array in these chunks, except along axes on which it is broadcast."""
    array = _with_rank(array, len(chunks))
    return array.rechunk(tuple(c if sum(c) == n else (1,) for c, n in zip(chunks, array.shape, strict=True)))


def _block(array: da.Array, *index: int) -> TaskRef:
    return TaskRef((array.name, *(i % count for i, count in zip(index, array.numblocks, strict=True))))


@dataclass(frozen=True)
class _Work:
    """The tasks that make one block of the result."""

    series: blocks.Series
    epilogue: Epilogue | None  # its arrays are empty stand-ins
    symmetric: bool  # the right operand's blocks come transposed

    def tasks(
        self,
        key: tuple[Any, ...],
        pairs: Sequence[tuple[TaskRef, TaskRef]],
        extras: list[TaskRef],
        chains: int,
    ) -> list[Task]:
        """Each chain adds its products to one running sum, and the chains' sums are added in pairs."""
        if len(pairs) == 1:
            return [Task(key, self.whole, *pairs[0], *extras)]
        tasks: list[Task] = []

        def append(function: Callable[..., Array], *arguments: Any) -> TaskRef:
            tasks.append(Task((f"sum-{key[0]}", *key[1:], len(tasks)), function, *arguments))
            return tasks[-1].ref()

        def summed(pairs: Sequence[tuple[TaskRef, TaskRef]], chains: int) -> TaskRef | None:
            if chains == 1 or len(pairs) == 1:
                return reduce(lambda total, pair: append(self.extend, total, *pair), pairs, None)
            halves = pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :]
            return append(self.series.add, *(summed(half, -(-chains // 2)) for half in halves))

        last = Task(key, self.finish, summed(pairs, chains), *extras)
        return [*tasks, last]

    def whole(self, a: Array, b: Array, *extras: Array) -> Array:
        with own_cores(a):
            return self.series.whole(a, self._right(b), self._with(extras))

    def extend(self, total: Array | None, a: Array, b: Array) -> Array:
        with own_cores(a):
            return self.series.extend(total, a, self._right(b))

    def finish(self, total: Array, *extras: Array) -> Array:
        with own_cores(total) if self.epilogue else contextlib.nullcontext():
            return self.series.finish(total, self._with(extras))

    def _right(self, b: Array) -> Array:
        return b.swapaxes(-1, -2) if self.symmetric else b

    def _with(self, extras: Sequence[Array]) -> Epilogue | None:
        return self.epilogue and self.epilogue.with_arrays(extras)


@contextlib.contextmanager
def own_cores(block: Array) -> Iterator[None]:
    """Keeps a task's product within its worker's cores.

    Where anymul has one thread, as under Dask's nanny, tasks run side by side. Otherwise they take turns
    with all of the worker's threads, which is as fast and serves a result of few blocks too.
    """
    if not isinstance(block, np.ndarray) or (get_num_threads() == 1 and not _one_at_a_time.locked()):
        yield
        return
    with _one_at_a_time:
        threads = get_num_threads()
        set_num_threads(min(threads, _allowance() or threads))
        try:
            yield
        finally:
            set_num_threads(threads)


def _allowance() -> int | None:
    """The threads of the worker process that this is, if it is one."""
    if distributed := sys.modules.get("distributed"):
        with contextlib.suppress(ValueError):  # outside a worker
            worker = distributed.get_worker()
            return None if worker.address.startswith("inproc:") else worker.state.nthreads
    return (
        1
        if multiprocessing.parent_process() and threading.current_thread() is threading.main_thread()
        else None
    )
