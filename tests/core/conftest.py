import pytest

from anymul import backends
from anymul.dispatch import plan_cache

from .stand_ins import Interpreted


@pytest.fixture
def interpreted(monkeypatch):
    """The CPU, with the interpreted kernel in place of its own."""
    monkeypatch.setattr(backends.find("cpu"), "kernels", [Interpreted()])
    plan_cache.forget()
    yield
    plan_cache.forget()


@pytest.fixture
def empty_cache(tmp_path, set_environment):
    set_environment(ANYMUL_CACHE_DIR=tmp_path / "cache")
    return tmp_path / "cache"
