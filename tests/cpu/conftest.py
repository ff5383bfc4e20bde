import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import anymul
from anymul.accuracy import Poisoned
from anymul.backends.cpu import CpuDevice
from anymul.core.dtypes import bool_
from anymul.core.problem import dense


def device_for(name):
    device = CpuDevice(name)
    if not device.isa.runs_here:
        pytest.skip(f"this processor does not run {name}")
    return device


@pytest.fixture(scope="session")
def device(request):
    """Parametrised with the name of an instruction set, or None for the best."""
    return device_for(request.param)


def on(*names):
    return pytest.mark.parametrize("device", names, indirect=True, ids=lambda name: name or "best")


def assert_exact(device, kernel, dtype, shape, layout):
    m, n, k, *batch = shape
    rng = np.random.default_rng(shape)
    a, b = (rng.integers(0 if dtype is bool_ else -2, 3, (*batch, *sizes)) for sizes in ((m, k), (k, n)))
    expected, out = (a @ b).astype(dtype.numpy), Poisoned(dense(dtype, (*batch, m, n)))
    a, b = (
        x.astype(dtype.numpy) if y == "n" else x.mT.astype(dtype.numpy, "C").mT
        for x, y in zip((a, b), layout, strict=True)
    )
    anymul.matmul(a, b, out=out.array, device=device, kernel=kernel)
    assert out.fault() is None and np.array_equal(out.array, expected), shape


def run_python(script, *arguments, **variables):
    """Return what a script prints in a process of its own, which imports this very anymul."""
    environment = os.environ | {"PYTHONPATH": str(Path(anymul.__file__).parents[1]), **variables}
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(script), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout
