"""Launches from threads on which the device's own context is not current."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as cu

from anymul import backends
from anymul.backends.cuda.runtime.driver import check

from .products import config_of, kernel_of, product

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("foreign", [False, True])
def test_the_product_runs_in_its_own_context(foreign, splits):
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
