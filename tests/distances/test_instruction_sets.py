"""What this processor may not run: the code of other instruction sets, and the filter in bfloat16."""

import numpy as np
import pytest
from conformance.targets import NUMPY

import anymul
from anymul.accuracy.distances import FAMILIES, points
from anymul.arrays.numpy import LIBRARY
from anymul.backends.cpu.device import CpuDevice
from anymul.backends.cpu.runtime.jobs import Job
from anymul.core import dtypes
from anymul.dispatch import plan_cache
from anymul.dispatch.semirings.search import Searcher

from .checks import check_nearest


@pytest.fixture(autouse=True)
def _with_fresh_plans():
    plan_cache.forget()
    yield
    plan_cache.forget()


@pytest.mark.parametrize(
    ("isa", "instructions"), [("avx512_bf16", ("vdpbf16ps", "vpopcntd")), ("neon", ("fmla", "cnt"))]
)
def test_searches_compile_for_other_processors(isa, instructions, monkeypatch):
    device, texts = CpuDevice(isa), []

    def launcher(job, lazy=False):
        if not lazy:
            texts.append(job.code.assembly())
        return lambda *given: 0

    monkeypatch.setattr(LIBRARY, "device", lambda array: device)
    monkeypatch.setattr(Job, "launcher", launcher)
    anymul.nearest(*points("normal", "float32", 100, 300, 64))
    anymul.cdist(*points("normal", "uint8", 100, 300, 64), "bit_hamming")
    assert all(instruction in "".join(texts) for instruction in instructions)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner"])
def test_a_filter_in_bfloat16_loses_no_neighbour(metric, monkeypatch):
    monkeypatch.setattr(Searcher, "_filter_type", lambda self: dtypes.bfloat16)
    for family in FAMILIES:
        check_nearest(NUMPY, *points(family, "float32", 21, 150, 45), 9, metric)
    # Every coordinate rounds down by almost half a unit, which is the worst case of the bound.
    x = np.full((21, 45), 1 + 2**-8 - 2**-20, np.float32)
    y = x[0] * np.linspace(1 - 2**-12, 1, 150, dtype=np.float32)[:, None]
    y[:, 0] -= np.linspace(2**-6, 0, 150, dtype=np.float32)
    assert check_nearest(NUMPY, x, y, 1, metric)[1].min() > 100
