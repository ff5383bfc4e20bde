import pytest

pytest.register_assert_rewrite("conformance.targets")


@pytest.fixture
def target(request):
    with request.param.active():
        yield request.param
