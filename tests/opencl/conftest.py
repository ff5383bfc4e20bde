import pytest

from anymul import backends

pytest.importorskip("pyopencl")


@pytest.fixture
def device():
    return backends.find("opencl")


@pytest.fixture
def queue(device):
    return device.stream
