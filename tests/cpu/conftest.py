import pytest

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
