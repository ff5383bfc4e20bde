"""`matmul` for DataFrames and Series: their values go to anymul's kernels, aligned and labelled as by `@`."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from anymul import api
from anymul.backends.base import require
from anymul.core import dtypes
from anymul.core.epilogue.tracing import Epilogue

_LABELLED = (pd.DataFrame, pd.Series)


def matmul(a: Any, b: Any, out: Any, *, epilogue: Epilogue | None = None, **options: Any) -> Any:
    """Return the product with the labels that pandas' `@` gives it, or `out` if there is one."""
    extras = list(epilogue.arrays if epilogue else ())
    if out is not None and not isinstance(out, np.ndarray):
        raise TypeError(f"matmul: out must be a NumPy array, not {type(out).__name__}")
    require("axes" not in options, "axes= needs arrays without labels; transpose a DataFrame with .T")
    labelled = [x for x in (a, b, *extras) if isinstance(x, _LABELLED)]
    if not all(map(_is_numeric, labelled)):
        require(
            out is None and epilogue is None and options.keys() <= {"precision"},
            "options and epilogues need numeric columns without pd.NA; convert with .to_numpy(dtype=..., "
            "na_value=...)",
        )
        return a @ b
    frame = next((x for x in labelled if x.ndim == 2), None)
    if frame is not None and max(np.ndim(a), np.ndim(b)) > 2:
        raise ValueError("matmul: a DataFrame cannot go with a stack of matrices; pass its .to_numpy()")

    if isinstance(a, _LABELLED) and isinstance(b, _LABELLED):
        b = _aligned(b, 0, a.axes[-1])
    # The result's last two axes, or as many as it has: the length of each, and its labels if it has any.
    outer = [(x, axis) for x, axis in ((a, -2), (b, -1)) if np.ndim(x) > 1]
    lengths = [np.shape(x)[axis] for x, axis in outer]
    labels = [x.axes[axis] if isinstance(x, pd.DataFrame) else None for x, axis in outer]
    if epilogue:
        epilogue = epilogue.with_arrays([_values(_broadcast(x, lengths, labels)) for x in extras])
    result = api.matmul(_values(a), _values(b), out, epilogue=epilogue, **options)

    if out is not None or not labels or (frame is None and (result.ndim > 1 or labels[0] is None)):
        return result
    return _labelled(result, labels, a, labelled)


def _aligned(array: Any, axis: int, labels: pd.Index) -> Any:
    """Return the array with one axis in the order of `labels`. Raises unless it has just those labels."""
    own = array.axes[axis]
    if own.equals(labels):
        return array
    if len(labels.union(own, sort=False)) > min(len(labels), len(own)):
        raise ValueError(f"matmul: matrices are not aligned: one has the labels {labels}, another {own}")
    return array.reindex(labels, axis=axis % array.ndim)


def _broadcast(extra: Any, lengths: list[int], labels: list[pd.Index | None]) -> Any:
    """Align an epilogue's array with the result's last axes. An axis without labels takes the array's."""
    for axis in range(-min(extra.ndim, len(labels)) if isinstance(extra, _LABELLED) else 0, 0):
        if extra.shape[axis] == 1 != lengths[axis]:
            continue
        if labels[axis] is None:
            labels[axis] = extra.axes[axis]
        extra = _aligned(extra, axis, labels[axis])
    return extra


def _column_types(array: Any) -> set[Any]:
    return set(array.dtypes) if array.ndim == 2 else {array.dtype}


def _storage_type(column_type: Any) -> Any:
    """Return the NumPy dtype behind a nullable or Arrow dtype, and any other dtype as it is."""
    return getattr(column_type, "numpy_dtype", column_type)


def _is_numeric(array: Any) -> bool:
    """Whether every column holds one of anymul's dtypes, with no `pd.NA`."""
    types = _column_types(array)
    if not all(isinstance(t, np.dtype) and t.name in dtypes.BY_NAME for t in map(_storage_type, types)):
        return False
    nullable = [t for t in types if not isinstance(t, np.dtype)]
    return not nullable or not array.isna().to_numpy().any()


def _values(array: Any) -> Any:
    """Return a labelled array's values in its columns' common dtype, without a copy where pandas can."""
    if not isinstance(array, _LABELLED):
        return array
    types = [*map(_storage_type, _column_types(array))]
    return array.to_numpy(np.result_type(*types) if types else np.float64)


def _labelled(values: np.ndarray, labels: list[pd.Index | None], a: Any, labelled: list[Any]) -> Any:
    """Wrap the result in the class, and the kind of dtype, of the labelled arrays that it came from."""
    # The two constructors are the hooks that pandas documents for subclasses.
    first = next((x for x in labelled if x.ndim >= values.ndim), labelled[0])
    construct = first._constructor if first.ndim == values.ndim else first._constructor_sliced
    axes = dict(zip(("index", "columns"), labels, strict=False))
    result = construct(values, **axes, copy=False)
    if isinstance(a, pd.Series):
        result = result.__finalize__(a)  # which passes its name on
    types = set().union(*map(_column_types, labelled))
    if any(isinstance(t, pd.ArrowDtype) for t in types) and values.dtype.kind != "c":
        return result.astype(f"{values.dtype.name}[pyarrow]")
    if not all(isinstance(t, np.dtype) for t in types):
        return result.astype(pd.array(np.empty(0, values.dtype)).dtype)
    return result
