"""`cdist` and `nearest`."""

from __future__ import annotations

import operator
import sys
from typing import Any

import numpy as np

from anymul import api, arrays, backends
from anymul.arrays.base import Array, Library
from anymul.backends.base import Device
from anymul.core import front_ends, semirings
from anymul.core.semirings import Semiring
from anymul.dispatch.plan import Plan
from anymul.dispatch.semirings import neighbours

_FRONT_ENDS = {"PyTorch": "torch.nearest", "JAX": "jax.nearest"}
_BY_ROWS = ((-2, -1), (-1, -2), (-2, -1))  # `x @ y.mT`, with no need for the library to transpose


def cdist(
    x: Array,
    y: Array,
    metric: str = "euclidean",
    *,
    out: Array = None,
    dtype: Any = None,
    epilogue: Any = None,
    device: str | Device | None = None,
    kernel: str | None = None,
) -> Array:
    """Return the distance from each row of `x` to each row of `y`.

    (..., m, d) and (..., n, d) give (..., m, n), and the leading axes broadcast.
    `out`, `epilogue`, `device` and `kernel` mean what they mean to `matmul`.

    Args:
        metric: "euclidean", "sqeuclidean", "cosine", "cityblock", "chebyshev" or "hamming", as in SciPy;
            "inner" for inner products; or "bit_hamming", the number of bits that differ in rows of bytes.
        dtype: float32 or float64, for the arithmetic and the result.
    """
    semirings.metric(metric, "cdist")
    x, y = _as_arrays(x, y)
    if x.ndim < 2 or y.ndim < 2:
        raise ValueError(
            f"cdist: x and y must have a point in each row, unlike {tuple(x.shape)} and {tuple(y.shape)}"
        )
    neighbours.check_widths("cdist", x.shape, y.shape)
    options = {"dtype": dtype, "epilogue": epilogue, "device": device, "kernel": kernel}
    return api.matmul(x, y, out, order="C", axes=_BY_ROWS, semiring=metric, **options)


def nearest(
    x: Array,
    y: Array,
    k: int = 1,
    metric: str = "euclidean",
    *,
    dtype: Any = None,
    device: str | Device | None = None,
) -> tuple[Array, Array]:
    """Return the distances and indices of the `k` rows of `y` that are nearest to each row of `x`.

    Both are (m, k), with the nearest first. Ties go to the lower index, and NaN comes last. The metrics and
    `dtype` are those of `cdist`; with "inner" the largest product comes first.

    Args:
        device: "cpu", "cuda[:i]" or "opencl[:i]"; host arrays are searched there, in blocks.
    """
    semiring = semirings.metric(metric, "nearest")
    _check_count(k)
    if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
        return front_ends.load("torch.compile").nearest(x, y, k, metric, dtype, device)
    k = operator.index(k)
    if device is None and (run := neighbours.known(x, y, k, semiring, dtype)):
        return run(x, y)
    x, y = _as_arrays(x, y)
    library = arrays.library_of(x, y)
    if library.is_lazy:
        return front_ends.load("dask.nearest").nearest(x, y, k, semiring, dtype, device)
    neighbours.check(tuple(x.shape), tuple(y.shape), k)
    if library.name == "NumPy":
        neighbours.distance_type(library, x, y, semiring, dtype)
        if library.front_end((x, y)):
            raise TypeError(f"nearest: needs plain arrays, not {type(x).__name__} and {type(y).__name__}")
    elif library.front_end((x, y)):
        return front_ends.load(_FRONT_ENDS[library.name]).nearest(x, y, k, semiring, dtype, device)
    return search(library, x, y, k, semiring, dtype, device)


def _check_count(k: object) -> None:
    if isinstance(k, bool) or not hasattr(k, "__index__"):
        raise TypeError(f"nearest: k must be an integer, not {type(k).__name__}")


def plan(x: Array, y: Array, options: dict[str, Any]) -> Plan:
    """Prepare `nearest(x, y, **options)`. The plan's call gives the distances and the indices."""
    if unknown := options.keys() - {"k", "metric", "dtype", "device"}:
        raise TypeError(f"nearest has no option {unknown.pop()!r}")
    _check_count(options["k"])
    k, metric = operator.index(options["k"]), semirings.metric(options.get("metric", "euclidean"), "nearest")
    x, y = _as_arrays(x, y)
    neighbours.check(*(shapes := (tuple(x.shape), tuple(y.shape))), k)

    def run(x: Array, y: Array, out: Array, _: object) -> Any:
        if out is not None:
            raise TypeError("nearest has no option 'out'")
        x, y = _as_arrays(x, y)
        if (given := (tuple(x.shape), tuple(y.shape))) != shapes:
            raise ValueError(f"this plan is for points of the shapes {shapes}, not {given}")
        return nearest(x, y, **options)

    library = arrays.library_of(x, y)
    if library.is_lazy:
        return Plan(run, "blocks", "the arrays are lazy", recipe="a search of its own for each block")
    result = neighbours.distance_type(library, x, y, metric, options.get("dtype"))
    with library.describing():
        if library.front_end((x, y)):
            return Plan(run, "search", f"these arrays need {library.name} itself", recipe="as for plain ones")
        x, y = _addressable(library, x, y)
        device = backends.find(options["device"]) if options.get("device") else library.device(x)
        return neighbours.plan(run, device, metric, library.view(x), library.view(y), k, result)


def _addressable(library: Library, *points: Array) -> list[Array]:
    return [x if library.owns(x) and library.addressable(x) else library.adopt(x) for x in points]


def search(
    library: Library, x: Array, y: Array, k: int, semiring: Semiring, dtype: Any, device: str | Device | None
) -> tuple[Array, Array]:
    """Return `nearest` of checked arrays that need no front end."""
    x, y = _addressable(library, x, y)
    if device is not None and (target := backends.find(device)) is not library.device(x):
        if library.device(x).kind != "cpu" or library.device(y).kind != "cpu":
            raise ValueError(f"nearest: the points are on {library.device(x)}, but device= names {target}")
        return front_ends.load("offload.nearest").nearest(library, target, x, y, k, semiring, dtype)
    return neighbours.search(library, x, y, k, semiring, dtype)


def _as_arrays(x: Any, y: Any) -> tuple[Array, Array]:
    """Return lists and data frames as NumPy's arrays. One object stays one, so that symmetry shows."""
    first = x if hasattr(x, "dtype") else np.asarray(x)
    return first, first if y is x else y if hasattr(y, "dtype") else np.asarray(y)
