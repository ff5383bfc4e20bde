"""`nearest` on arrays in one device's memory: its checks, its plan cache and its results."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, cast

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
from anymul.dispatch import execution
from anymul.dispatch.plan import Plan
from anymul.dispatch.plan_cache import MAX_KINDS, MAX_SHAPES
from anymul.dispatch.promotion import resolve_types
from anymul.dispatch.semirings.search import Searcher

MOST_COLUMNS = 2**31 - 2  # rows of y in one search, so that float32 distances can have 32-bit indices
_EXACT_BYTES = 2**21  # float32 counts the bits of so many

Neighbours = tuple[Array, Array]
Search = Callable[[Array, Array], Neighbours]


class _Kind(NamedTuple):
    """What the checks found out about one pair of arrays."""

    library: Library
    device: Device
    metric: Semiring
    result: DType
    views: tuple[View, View]


_runs: table.Table[Hashable, Search] = table.forgettable(MAX_SHAPES)
_kinds: table.Table[Hashable, _Kind] = table.forgettable(MAX_KINDS)
_searchers: table.Table[Hashable, Searcher] = table.forgettable(MAX_KINDS)


def distance_type(library: Library, x: Array, y: Array, metric: Semiring, dtype: Any) -> DType:
    """Return the dtype of these arrays' distances. Raises if the metric does not take them."""
    inputs = [dtypes.parse(array.dtype) for array in (x, y)]
    return resolve_types(library, inputs, None, None, Options(dtype, semiring=metric.name))[0]


def known(x: Array, y: Array, k: int, metric: Semiring, dtype: Any) -> Search | None:
    """Return the search for these arrays, if `search` has taken some that differ at most in their sizes."""
    try:
        key = (left := SIGNATURES[type(x)](x)), (right := SIGNATURES[type(y)](y)), k, metric, dtype
        if run := _runs.get(key):
            return run
        kind = _kinds[left[:-2], right[:-2], metric, dtype]  # type: ignore[index]
    except (
        KeyError,
        TypeError,
        AttributeError,
    ):  # a new kind, or arrays that kernels do not take as they are
        return None
    check(tuple(x.shape), tuple(y.shape), k)
    x_view, y_view = (
        kind.library.view_like(view, tuple(signature[-2]), signature[-1])  # type: ignore[index]
        for view, signature in zip(kind.views, (left, right), strict=True)
    )
    return _runs.keep(key, _plan(kind._replace(views=(x_view, y_view)), k)) if x_view and y_view else None


def search(library: Library, x: Array, y: Array, k: int, metric: Semiring, dtype: Any) -> Neighbours:
    """Return the neighbours of checked matrices, which are the library's own and addressable."""
    left, right = (cast(tuple[Any, ...], library.signature(each)) for each in (x, y))
    if not (run := _runs.get(key := (left, right, k, metric, dtype))):
        device, result = library.device(x), distance_type(library, x, y, metric, dtype)
        if library.device(y) != device:
            raise ValueError(f"nearest: the arrays are on two devices, {device} and {library.device(y)}")
        kind = _Kind(library, device, metric, result, (library.view(x), library.view(y)))
        run = _runs.keep(key, _plan(kind, k))
        _kinds.keep((left[:-2], right[:-2], metric, dtype), kind)
        register((x, y))
    return run(x, y)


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


@forking.postponed()
def _plan(kind: _Kind, k: int) -> Search:
    library, device, metric, result, views = kind
    planner = searcher(device, metric, *views, result)
    fresh = dense(index_type(planner.dtype), (2, views[0].rows, k))
    if not views[0].rows:
        empty = [library.allocator(dense(each, (0, k)), device) for each in (result, fresh.dtype)]
        return lambda x, y: (empty[0](x), library.cast(empty[1](x), dtypes.int64))

    def within(limit: int) -> execution.Run:
        schedule = planner.schedule(*views, k, limit)
        run = execution.scheduled_run(library, device, schedule, fresh)
        return execution.or_with_less_memory(run, library.out_of_memory, smaller, schedule.scratch // 2)

    def smaller(limit: int) -> execution.Run | None:
        try:
            return within(limit)
        except Unsupported:
            return None

    run = library.around(within(settings.scratch_limit()), device)
    return lambda x, y: unpacked(library, run(x, y, None, None), metric, result, planner.dtype)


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
