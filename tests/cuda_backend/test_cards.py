"""What the back end makes of other drivers and cards, with a stand-in for the driver."""

from types import SimpleNamespace

import pytest

from anymul.backends import cuda
from anymul.backends.base import Unavailable
from anymul.dispatch.selection import choose

from .products import shaped


@pytest.fixture
def find(monkeypatch):
    """Returns the device of an sm_90 card with this driver, bindings and ratio of float32 to float64."""

    def device(version=13000, packages="13.0.1", ratio=2):
        replies = {
            "cuInit": None,
            "cuDriverGetVersion": version,
            "cuDeviceGetCount": 1,
            "cuDeviceGet": 0,
            "cuDeviceGetName": b"card",
            "cuDeviceTotalMem": 80 << 30,
        }
        attributes = {
            "COMPUTE_CAPABILITY_MAJOR": 9,
            "MULTIPROCESSOR_COUNT": 132,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 232448,
            "L2_CACHE_SIZE": 50 << 20,
            "SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO": ratio,
        }
        calls = {name: lambda *given, value=value: (0, value) for name, value in replies.items()}
        monkeypatch.setattr(cuda, "cu", SimpleNamespace(**calls))
        monkeypatch.setattr(cuda, "attribute", lambda handle, name: attributes.get(name, 0))
        monkeypatch.setattr(cuda.bindings, "__version__", packages)
        return cuda.devices()[0]

    return device


def test_an_older_driver_than_the_packages_need_gets_both_cures(find):
    with pytest.raises(Unavailable, match=r"driver has 12\.8: .* release 580 .*cuda-bindings==12"):
        find(12080, "13.0.1")
    assert find(12080, "12.9.1").has_kernels() and find(13000, "12.9.1").has_kernels()


def test_an_h100_keeps_its_float64_tensor_cores(find):
    assert find(ratio=2).card == cuda.target("sm_90").card


def test_a_card_with_slow_float64_avoids_it(find):
    h20, double, single = (
        find(ratio=64),
        shaped("float64", 1024, 1024, 1024),
        shaped("float32", 2048, 2048, 2048),
    )
    assert h20.card.double_rate == 2 and choose(double, h20).kernel.name == "residues"
    kernel, config, _ = choose(single, h20)
    assert "float64" not in kernel.recipe(single, config)
