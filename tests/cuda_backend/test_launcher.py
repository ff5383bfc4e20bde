"""Launches from threads with no current context, or with another than the primary one."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as cu

import anymul
from anymul import backends
from anymul.backends.cuda.runtime.driver import check

from .products import config_of, kernel_of, product

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("foreign", [False, True])
def test_the_product_runs_whatever_context_is_current(foreign, splits):
    kernel, case = kernel_of(backends.find("cuda"), "portable"), product("int8", 16, 16, 1024, "nt")
    config = config_of(kernel, case.problem, splits=splits)

    def run():
        if foreign:
            other = check(cu.cuCtxCreate(None, 0, check(cu.cuDeviceGet(0))))
        result = case.run(kernel, config)
        if foreign:
            assert int(check(cu.cuCtxGetCurrent())) == int(other)
            check(cu.cuCtxDestroy(other))
        return result

    with ThreadPoolExecutor(1) as thread:
        np.testing.assert_array_equal(thread.submit(run).result(), case.a @ case.b)


@pytest.mark.parametrize(("dtype", "size"), [("float32", 2048), ("bfloat16", 2048), ("bfloat16", 16)])
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_product_in_a_green_context_follows_a_slow_producer(dtype, size, own_stream):
    """The sizes take several launches, one with tensor maps, and one with none."""
    torch = pytest.importorskip("torch")
    ones = torch.ones(size, size, dtype=getattr(torch, dtype), device="cuda")
    a, out = torch.zeros_like(ones), torch.zeros_like(ones)
    anymul.matmul(a, ones, out=out)  # the plan is made in the primary context
    green = torch.cuda.GreenContext.create(num_sms=32, device_id=0)
    if own_stream and not hasattr(green, "Stream"):
        pytest.skip("this PyTorch gives a green context no stream")

    def produce_and_multiply():
        torch.cuda._sleep(10**8)
        a.copy_(ones)
        anymul.matmul(a, ones, out=out)
        torch.cuda.current_stream().synchronize()

    torch.cuda.synchronize()
    if own_stream:
        with torch.cuda.stream(green.Stream()):
            produce_and_multiply()
    else:
        green.set_context()
        try:
            produce_and_multiply()
        finally:
            green.pop_context()
    assert (out == size).all()


def test_the_driver_reports_the_float64_rate():
    device = backends.find("cuda")
    if "H100" not in device.name and "H200" not in device.name:
        pytest.skip("its rate is not known here")
    assert device.card.double_rate == 128
