"""Every test runs anymul's own kernels, from a cache that holds none of the user's tuning records."""

import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from anymul import backends
from anymul.backends.base import Unavailable
from anymul.dispatch import plan_cache

os.environ["ANYMUL_LIBRARY"] = "0"
os.environ["ANYMUL_COMPILE_WORKERS"] = "0"
os.environ.setdefault("ANYMUL_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache" / "anymul"))
# A shell's background job inherits an ignored SIGINT, under which the tests of Ctrl-C would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="cross every dtype, shape and layout")
    parser.addoption("--cases", type=int, help="the number of random products on each back end")
    parser.addoption("--first-case", type=int, default=0, help="the first of the cases in tests/faults")
    parser.addoption("--as-card", type=int, help="run an older GPU's kernels and choices, such as 86's")


def pytest_configure(config):
    if capability := config.getoption("as_card"):
        pose_as(capability)


def pose_as(capability):
    """Plan and compile as for an older GPU, and have the driver assemble that PTX for this one."""
    from anymul.backends import cuda
    from anymul.backends.cuda.runtime import cards
    from anymul.backends.cuda.toolchain import cache

    card, attribute, binaries = cards.representative(capability), cuda.attribute, cache.binaries
    posed = {
        "COMPUTE_CAPABILITY_MAJOR": capability // 10,
        "COMPUTE_CAPABILITY_MINOR": capability % 10,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": card.shared,
    }
    cuda.attribute = lambda handle, name: posed.get(name) or attribute(handle, name)
    cache.binaries = lambda *given: [x._replace(cubin=x.ptx.encode() + b"\0") for x in binaries(*given)]


def pytest_runtest_setup(item):
    for marker, kind in (("gpu", "cuda"), ("opencl", "opencl")):
        if item.get_closest_marker(marker):
            try:
                backends.devices_of(kind)
            except Unavailable as reason:
                # CI installs an OpenCL driver, so a skip there would hide a fault.
                (pytest.fail if kind == "opencl" and os.environ.get("CI") == "true" else pytest.skip)(
                    str(reason)
                )


@pytest.fixture
def set_environment(monkeypatch):
    """Sets variables for one test. Settings are read when a plan is built, so plans are dropped."""

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        plan_cache.forget()

    yield set_variables
    plan_cache.forget()
