"""`nearest` on arrays in one device's memory: its checks, its plan cache and its results."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, cast

from anymul import settings
from anymul.arrays import SIGNATURES, register
from anymul.arrays.base import Array, Library
from anymul.backends.base import Device, Unsupported, require
from anymul.backends.refinement import index_type
from anymul.core import dtypes, forking, table
from anymul.core.dtypes import DType
from anymul.core.options import Options
from anymul.core.problem import View, dense
from anymul.core.semirings import BIT_HAMMING, INNER, Semiring
from anymul.core.symbolic import deferred
from anymul.dispatch import execution
from anymul.dispatch.calls import Numbers, template_of, views_of
from anymul.dispatch.plan import Plan
from anymul.dispatch.plan_cache import MAX_KINDS, PlanCache
from anymul.dispatch.promotion import resolve_types
from anymul.dispatch.semirings.search import Searcher

MOST_COLUMNS = 2**31 - 2  # rows of y in one search, so that float32 distances can have 32-bit indices
_EXACT_BYTES = 2**21  # float32 counts the bits of so many

Neighbours = tuple[Array, Array]
Search = Callable[[Array, Array], Neighbours]


_cache = PlanCache()
_searchers: table.Table[Hashable, Searcher] = table.forgettable(MAX_KINDS)


def distance_type(library: Library, x: Array, y: Array, metric: Semiring, dtype: Any) -> DType:
    """Return the dtype of these arrays' distances. Raises if the metric does not take them."""
    inputs = [dtypes.parse(array.dtype) for array in (x, y)]
    return resolve_types(library, inputs, None, None, Options(dtype, semiring=metric.name))[0]


def known(x: Array, y: Array, k: int, metric: Semiring, dtype: Any) -> Search | None:
    """Return the search for these arrays, if `search` has taken some that differ at most in their sizes."""
    try:
        key = (k, metric, dtype), SIGNATURES[type(x)](x), SIGNATURES[type(y)](y)
        run = _cache.runs.get(key)
    except (KeyError, TypeError, AttributeError):  # a new type, or a `dtype` that cannot be hashed
        return None
    return cast("Search | None", run or _cache.for_new_shape(key))


def search(library: Library, x: Array, y: Array, k: int, metric: Semiring, dtype: Any) -> Neighbours:
    """Return the neighbours of checked matrices, which are the library's own and addressable."""
    # Not by `known`: under autocast, only this library's signatures show the tensors' memory.
    key = (k, metric, dtype), library.signature(x), library.signature(y)
    run: Any = _cache.runs.get(key) or _cache.for_new_shape(key)
    return (run or _first_of_its_kind(key, library, x, y))(x, y)


@forking.postponed()
def _first_of_its_kind(key: Any, library: Library, x: Array, y: Array) -> Search:
    register((x, y))
    k, metric, dtype = key[0]
    device, result = library.device(x), distance_type(library, x, y, metric, dtype)
    if library.device(y) != device:
        raise ValueError(f"nearest: the arrays are on two devices, {device} and {library.device(y)}")
    templates = [template_of(library, each) for each in (x, y)]

    def trace(numbers: Numbers) -> Any:
        left, right = views_of(library, templates, numbers)
        if not (left and right):
            return None
        check(left.shape, right.shape, k)
        return _planned(library, searcher(device, metric, left, right, result), left, right, k, result)

    return cast(Search, _cache.add_kind(key, trace))


def searcher(device: Device, metric: Semiring, x: View, y: View, result: DType) -> Searcher:
    """Return the planner for such points. Its `dtype` is a float, even where the result's is not."""
    require(device.kernels, f"nearest: anymul has no kernels for {device.name}")
    require(y.rows <= MOST_COLUMNS, f"nearest: y has over {MOST_COLUMNS} rows; pass it as a Dask array")
    counts = dtypes.float32 if x.columns <= _EXACT_BYTES else dtypes.float64
    key = device, metric, x.dtype, x.aligned, y.dtype, y.aligned, counts if metric is BIT_HAMMING else result
    return _searchers.get(key) or _searchers.keep(key, Searcher(device, metric, x, y, key[-1]))


def plan(
    run: execution.Run, device: Device, metric: Semiring, x: View, y: View, k: int, result: DType
) -> Plan:
    """Return the description of a search, which has this `run`."""
    if not x.rows:
        return Plan(run, "none", "the result is empty", device, recipe="none")
    planner, limit = searcher(device, metric, x, y, result), settings.scratch_limit()
    reason = f"the sizes and types: the {k} nearest of {y.shape} {y.dtype} to each row of {x.shape} {x.dtype}"
    recipe = device.refiner.recipe(planner.query(x, y, k, limit))
    return Plan(
        run, "search", reason, device, recipe=recipe, scratch=planner.schedule(x, y, k, limit).scratch
    )


def unpacked(library: Library, found: Array, metric: Semiring, result: DType, searched: DType) -> Neighbours:
    """Return the distances and indices in a search's (2, m, k) array."""
    distances, indices = library.reinterpret(found[0], searched), library.cast(found[1], dtypes.int64)
    if result is not searched:
        return library.cast(distances, result), indices
    return -distances if metric is INNER else distances, indices


def _planned(library: Library, planner: Searcher, x: View, y: View, k: int, result: DType) -> Search:
    """Return the search for these sizes, which may be symbolic."""
    if not x.rows:
        types = result, index_type(planner.dtype)
        distances, indices = (library.allocator(dense(each, (0, k)), planner.device) for each in types)
        return lambda x, y: (distances(x), library.cast(indices(x), dtypes.int64))
    run = _within(library, planner, x, y, k, settings.scratch_limit())
    return _unpacking(library, deferred(library.around)(run, planner.device), planner, result)


def _within(library: Library, planner: Searcher, x: View, y: View, k: int, limit: int) -> execution.Run:
    """Return the run that takes at most so much scratch, and less if the allocator refuses."""
    schedule, fresh = planner.schedule(x, y, k, limit), dense(index_type(planner.dtype), (2, x.rows, k))
    run = execution.scheduled_run(library, planner.device, schedule, fresh)
    smaller = library, planner, x, y, k, schedule.scratch // 2
    return execution.or_with_less_memory(run, library.out_of_memory, _if_it_fits, *smaller)


def _if_it_fits(*arguments: Any) -> execution.Run | None:
    try:
        return _within(*arguments)
    except Unsupported:
        return None


@deferred
def _unpacking(library: Library, run: execution.Run, planner: Searcher, result: DType) -> Search:
    return lambda x, y: unpacked(library, run(x, y, None, None), planner.metric, result, planner.dtype)


def check(x_shape: tuple[int, ...], y_shape: tuple[int, ...], k: int) -> None:
    """Raise unless `nearest` takes these sizes."""
    if len(x_shape) != 2 or len(y_shape) != 2:
        raise ValueError(
            f"nearest: x and y must be matrices with a point in each row, not {x_shape} and {y_shape}"
        )
    check_widths("nearest", x_shape, y_shape)
    if not x_shape[1]:
        raise ValueError("nearest: the points have no coordinates")
    if not 1 <= k <= y_shape[0]:
        raise ValueError(f"nearest: k must be from 1 to the {y_shape[0]} rows of y, not {k}")


def check_widths(caller: str, x_shape: tuple[int, ...], y_shape: tuple[int, ...]) -> None:
    if x_shape[-1] != y_shape[-1]:
        raise ValueError(f"{caller}: the rows of x have {x_shape[-1]} elements, and those of y {y_shape[-1]}")
