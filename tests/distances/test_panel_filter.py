"""The filter in bfloat16, which only a device with tensor cores takes of itself."""

import numpy as np
import pytest
from conformance.targets import OPENCL, on

from anymul.accuracy.distances import FAMILIES, points
from anymul.core import dtypes
from anymul.dispatch import plan_cache
from anymul.dispatch.semirings.search import Searcher

from .checks import check_nearest


@pytest.fixture(autouse=True)
def _with_fresh_plans():
    plan_cache.forget()
    yield
    plan_cache.forget()


@on(OPENCL)
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner"])
def test_a_filter_in_bfloat16_loses_no_neighbour(target, metric, monkeypatch):
    monkeypatch.setattr(Searcher, "_filter_type", lambda self: dtypes.bfloat16)
    for family in FAMILIES:
        check_nearest(target, *points(family, "float32", 21, 150, 45), 9, metric)
    # Every coordinate rounds down by almost half a unit, which is the worst case of the bound.
    x = np.full((21, 45), 1 + 2**-8 - 2**-20, np.float32)
    y = x[0] * np.linspace(1 - 2**-12, 1, 150, dtype=np.float32)[:, None]
    y[:, 0] -= np.linspace(2**-6, 0, 150, dtype=np.float32)
    assert check_nearest(target, x, y, 1, metric)[1].min() > 100
