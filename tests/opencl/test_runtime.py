"""The cache's key, first calls, the host's rounding mode, and what is assumed of PyOpenCL."""

import os
import platform
import subprocess
import sys

import numpy as np
import pyopencl as cl
import pyopencl.array
import pyopencl.tools
import pytest

from anymul.backends.opencl.runtime import compiler, pyopencl_internals
from anymul.compile import cache

pytestmark = pytest.mark.opencl


def run_script(script):
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "ANYMUL_COMPILE_WORKERS": "0"}
    subprocess.run([sys.executable, "-c", script], env=variables, check=True, timeout=300)


def test_the_key_holds_each_variable_that_shapes_a_binary(device, monkeypatch):
    monkeypatch.setattr(cache, "fetch", lambda key, compile_binary: repr(key))
    keys = [compiler.cached_binary(device.handle, "source")]
    for name in (
        "PYOPENCL_BUILD_OPTIONS",
        "POCL_EXTRA_BUILD_FLAGS",
        "POCL_KERNELLIB_NAME",
        "AMD_OCL_BUILD_OPTIONS",
    ):
        monkeypatch.setenv(name, "-cl-fast-relaxed-math")
        keys.append(compiler.cached_binary(device.handle, "source"))
    monkeypatch.setattr(compiler, "_VARIABLES_AT_START", [("POCL_EXTRA_BUILD_FLAGS", "-cl-mad-enable")])
    keys.append(compiler.cached_binary(device.handle, "source"))
    assert len(set(keys)) == len(keys)
    monkeypatch.setenv("POCL_CACHE_DIR", "elsewhere")
    assert compiler.cached_binary(device.handle, "source") == keys[-1]
    assert all(x in keys[0] for x in (device.handle.driver_version, device.handle.version, cl.VERSION_TEXT))


def test_first_calls_from_many_threads():
    run_script("""
import sys, threading, warnings
from concurrent.futures import ThreadPoolExecutor
import numpy as np, anymul, pyopencl.array
sys.setswitchinterval(1e-5)
start, filters = threading.Barrier(32), list(warnings.filters)
def product(i):
    a = np.full((40 + i % 4, 50), i, np.int32)
    start.wait()
    return (anymul.matmul(a, np.ones((50, 60), np.int32), device="opencl") == 50 * i).all()
with ThreadPoolExecutor(32) as threads:
    assert all(threads.map(product, range(32)))
assert not any(x[2] is pyopencl.CompilerWarning for x in warnings.filters if x not in filters)
""")


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="it uses x86's codes")
def test_exact_products_are_exact_under_each_rounding_mode():
    run_script("""
import ctypes, numpy as np
set_rounding = ctypes.CDLL("libm.so.6").fesetround
random, modulus = np.random.default_rng(0), 2**61 - 1
a, b = random.integers(-2**63, 2**63, (2, 9, 9))
residues = (a.astype(object) @ b.astype(object) % modulus).tolist()
import anymul
for mode in (0x800, 0x400, 0xC00):  # up, down and toward zero; the driver's threads start under the first
    assert set_rounding(mode) == 0
    assert (anymul.matmul(a, b, device="opencl") == a @ b).all()
    assert anymul.matmul(a, b, device="opencl", modulus=modulus).tolist() == residues
""")


def test_pyopencl_keeps_no_copy_of_a_binary(queue, monkeypatch):

    monkeypatch.setattr(cl.characterize, "has_src_build_cache", lambda device: False)
    monkeypatch.setattr(cl, "_PYOPENCL_NO_CACHE", False)
    consulted = []
    monkeypatch.setattr(
        "pyopencl.cache._create_built_program_from_source_cached", lambda *x, **y: consulted.append(x)
    )
    program = cl.Program(queue.context, "kernel void nothing(global int *x) {}")
    assert pyopencl_internals.build_uncached(program, queue.device, []).kernel_names == "nothing"
    assert not consulted


@pytest.mark.parametrize(("shape", "strides"), [((3, 5), (2, 6)), ((), ()), ((0, 4), (8, 2))])
def test_a_quickly_made_array_equals_the_constructors(queue, shape, strides):
    like = cl.array.empty(queue, 1, np.int8, allocator=cl.tools.ImmediateAllocator(queue))
    ours = pyopencl_internals.empty(shape, np.dtype(np.int16), strides, like)
    theirs = cl.array.Array(queue, shape, np.int16, strides=strides, allocator=like.allocator)
    assert vars(ours) | {"base_data": None} == vars(theirs) | {"base_data": None}
    assert (ours.base_data.size if ours.size else 0) == theirs.nbytes


def test_an_array_and_its_views_see_a_replaced_event(queue):
    array = cl.array.zeros(queue, (4, 4), np.float32)
    view, event = array.T[1:], cl.enqueue_marker(queue)
    pyopencl_internals.replace_events(view.events, len(view.events), event)
    assert array.events == [event]
