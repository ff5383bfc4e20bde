"""The programs for semirings and searches compile with no GPU, and keep their work in registers."""

import numpy as np
import pytest

import anymul
from anymul.arrays.numpy import LIBRARY
from anymul.backends import cuda
from anymul.backends.cuda.device import CudaDevice
from anymul.core.symbolic import deferred
from anymul.dispatch import plan_cache

from .binaries import MOST_SPILLED, machine_code, spilled_bytes


@pytest.fixture
def binaries(monkeypatch):
    """Collects what calls on NumPy's arrays would launch on an H100."""
    collected, device = [], cuda.target("sm_90")

    def launcher(context, steps, compiled, pdl):
        collected.extend(compiled)
        return deferred(lambda: lambda *given: None)()

    monkeypatch.setattr(LIBRARY, "device", lambda array: device)
    monkeypatch.setattr(CudaDevice, "context", None)
    monkeypatch.setattr("anymul.backends.cuda.device.launcher", launcher)
    plan_cache.forget()
    yield collected
    plan_cache.forget()


@pytest.mark.parametrize(("semiring", "operation"), [("min_plus", "FMNMX"), ("cityblock", "FADD")])
def test_a_semirings_tile_stays_in_registers(binaries, semiring, operation):
    a = np.empty((512, 512), np.float32)
    anymul.matmul(a, a.copy(), semiring=semiring)
    (binary,) = binaries
    code = machine_code(binary)
    assert spilled_bytes(binary) <= MOST_SPILLED
    assert code.count(operation) >= 256 > 2 * code.count("LDS")


def test_a_search_filters_on_the_tensor_cores(binaries):
    anymul.nearest(np.empty((256, 128), np.float32), np.empty((20000, 128), np.float32), 10)
    assert any("wgmma" in binary.ptx for binary in binaries)
    assert max(map(spilled_bytes, binaries)) <= MOST_SPILLED
