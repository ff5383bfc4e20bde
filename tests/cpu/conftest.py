import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import anymul
from anymul.backends.cpu import CpuDevice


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


def run_python(script, *arguments, **variables):
    """Return what a script prints in a process of its own, which imports this very anymul."""
    environment = os.environ | {"PYTHONPATH": str(Path(anymul.__file__).parents[1]), **variables}
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(script), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout
