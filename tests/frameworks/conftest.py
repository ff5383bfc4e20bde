import pytest

from anymul.core import symbolic
from anymul.dispatch import plan_cache
from anymul.dispatch.calls import Call


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def planned(monkeypatch):
    """The plans that are made for anymul's own kernels from now on."""
    plans, make = [], Call.plan

    def recording(*arguments, **named):
        plan = make(*arguments, **named)
        if plan and plan.config is not None:
            plans.append(getattr(symbolic._gathered(plan), "value", plan))  # with its sizes' present values
        return plan

    monkeypatch.setattr(Call, "plan", recording)
    plan_cache.forget()
    return plans
