import pytest

import anymul
from anymul.hooks import routing


@pytest.fixture
def taken(monkeypatch):
    """The dtypes of the products that anymul computes for NumPy or CuPy from now on."""
    found, run = [], routing.Router._taken

    def recording(router, compute, operands, dtype):
        result = run(router, compute, operands, dtype)
        if result is not NotImplemented:
            found.append(dtype)
        return result

    monkeypatch.setattr(routing.Router, "_taken", recording)
    return found


@pytest.fixture
def everything():
    """NumPy is accelerated with no thresholds, since the tests run with ANYMUL_LIBRARY=0."""
    with anymul.accelerate("numpy"):
        yield


@pytest.fixture
def thresholds(set_environment):
    set_environment(ANYMUL_LIBRARY=1)
