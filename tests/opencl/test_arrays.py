"""PyOpenCL's queues, events and allocators, conversions between dtypes, and what a device cannot do."""

import math
import os
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pyopencl as cl
import pyopencl.tools
import pytest
from pyopencl.array import Array, to_device

import anymul
from anymul.arrays.pyopencl import LIBRARY
from anymul.backends.base import Unsupported
from anymul.backends.opencl.device import OpenCLDevice
from anymul.backends.opencl.runtime import compiler
from anymul.core import dtypes
from anymul.core.problem import Problem, dense
from anymul.dispatch import selection

pytestmark = pytest.mark.opencl

SQUARE = np.arange(40 * 40, dtype=np.float32).reshape(40, 40) % 7


def test_a_known_int16_product(queue):
    a, b = np.int16([[15, 30, 21], [5, 8, 5]]), np.int16([[3, 2], [7, 1], [9, 20]])
    expected = [[444, 480], [116, 118]]
    assert anymul.matmul(to_device(queue, a), to_device(queue, b)).get().tolist() == expected


def test_it_follows_events_on_other_queues_and_never_waits(device):
    context = cl.Context([device.handle])
    producer, consumer = cl.CommandQueue(context), cl.CommandQueue(context)
    source, a, out = (to_device(consumer, x) for x in (SQUARE, 0 * SQUARE, 0 * SQUARE))
    gate = cl.UserEvent(context)
    try:
        a.add_event(cl.enqueue_copy(producer, a.data, source.data, wait_for=[gate]))
        producer.flush()
        for _ in range(20):  # more than PyOpenCL lets an array's events grow to before it waits
            anymul.matmul(a, source, out=out)
        consumer.flush()
        assert out.events[-1].command_execution_status > cl.command_execution_status.RUNNING
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    assert np.array_equal(out.get(producer), SQUARE @ SQUARE)


def test_both_passes_of_a_split_keep_their_order_on_an_out_of_order_queue(queue):
    unordered = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    ones = to_device(cl.CommandQueue(queue.context, properties=unordered), np.ones(2**22, np.float32))
    assert anymul.plan(ones, ones).config.splits > 1
    assert [anymul.matmul(ones, ones).get() for _ in range(5)] == [2**22] * 5


def test_a_pool_does_not_reuse_memory_that_an_out_of_order_queue_still_needs(device):
    unordered = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    queue = cl.CommandQueue(cl.Context([device.handle]), properties=unordered)
    pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))
    a, late = (to_device(queue, SQUARE, allocator=pool) for _ in range(2))
    gate = cl.UserEvent(queue.context)
    late.add_event(gate)
    try:
        result = anymul.matmul(anymul.matmul(a, a), late)
        assert pool.active_blocks == 4  # the inner product is still to be read
        newcomer = anymul.matmul(a.T, a.T)
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    assert np.array_equal(newcomer.get(), SQUARE.T @ SQUARE.T)
    assert np.array_equal(result.get(), SQUARE @ SQUARE @ SQUARE)


def test_the_result_has_the_operands_queue_and_allocator(queue):
    pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))
    a = to_device(queue, SQUARE, allocator=pool)
    result = anymul.matmul(a, a)
    assert (result.queue, result.allocator, pool.active_blocks) == (queue, pool, 2)
    assert np.array_equal((result + 1).get(), SQUARE @ SQUARE + 1)


def test_buffers_and_shared_virtual_memory_take_turns(queue, monkeypatch):
    if not cl.characterize.has_coarse_grain_buffer_svm(queue.device):
        pytest.skip("the device has no shared virtual memory")
    served, enqueue = defaultdict(set), cl.Kernel.__call__

    def recording(kernel, *arguments, **options):
        served[kernel].add(tuple(isinstance(argument, cl.SVMPointer) for argument in arguments))
        return enqueue(kernel, *arguments, **options)

    monkeypatch.setattr(cl.Kernel, "__call__", recording)
    shared = cl.tools.SVMAllocator(queue.context, queue=queue)
    for allocators in ((shared, shared), (None, None), (None, shared), (shared, None)):
        a, b = (to_device(queue, SQUARE, allocator=allocator) for allocator in allocators)
        assert np.array_equal(anymul.matmul(a, b, out=a).get(), SQUARE @ SQUARE)
        assert not anymul.matmul(a[:, :0], b[:0]).get().any()
    # NVIDIA's driver refuses a buffer in an argument that once held shared memory. PoCL takes it.
    assert {len(mixes) for mixes in served.values()} == {1}


def test_a_scalar_beyond_float32_becomes_infinite(queue):
    a = to_device(queue, SQUARE + 1)
    assert np.isposinf(anymul.gemm(a, a, alpha=1e300).get()).all()


def test_erf_is_within_two_roundings(queue):
    x = np.float32([*np.linspace(-5, 5, 20001), 1e-30, 1e30, np.inf, -np.inf, np.nan])
    one, erf = to_device(queue, np.ones((1, 1), np.float32)), anymul.epilogue(lambda acc: anymul.ops.erf(acc))
    got = anymul.matmul(one, to_device(queue, x[None]), epilogue=erf).get()[0]
    roundings = 2 if queue.device.type & cl.device_type.CPU else 32  # a GPU's own, which OpenCL bounds
    np.testing.assert_allclose(got, np.vectorize(math.erf)(x.astype(float)), rtol=roundings * 2**-24)


def test_a_cpu_multiplies_host_arrays_where_they_lie(device):
    if not device.hardware.is_cpu:
        pytest.skip("the device has memory of its own")
    a, out = SQUARE.copy()[::-1, 1:], np.full((42, 40), np.nan, np.float32)
    a.flags.writeable = False
    assert "in place" in anymul.plan(a, a.T, out=out[1:-1], device=device).reason
    anymul.gemm(a, a.T, a[:, 0], beta=2, out=out[1:-1], device=device)
    assert np.array_equal(out[1:-1], a @ a.T + 2 * a[:, 0])
    assert np.isnan(out[[0, -1]]).all()


def test_a_sub_buffer_overlaps_its_parent(queue):
    whole = to_device(queue, np.vstack([np.zeros((64, 40), np.float32), SQUARE]))
    out = Array(queue, SQUARE.shape, np.float32, data=whole.data.get_sub_region(64 * 160, SQUARE.nbytes))
    assert np.array_equal(anymul.matmul(whole[64:], whole[64:], out=out).get(), SQUARE @ SQUARE)


def test_arrays_that_cannot_meet_say_why(device, queue):
    a = to_device(queue, SQUARE)
    with pytest.raises(ValueError, match="two OpenCL contexts"):
        anymul.matmul(a, to_device(cl.CommandQueue(cl.Context([device.handle])), SQUARE))
    with pytest.raises(ValueError, match="no queue"):
        anymul.matmul(a.with_queue(None), a)
    with pytest.raises(TypeError, match="native byte order"):
        anymul.matmul(a, to_device(queue, SQUARE.astype(SQUARE.dtype.newbyteorder())))


def cast(queue, values, dtype):
    memory = to_device(queue, values.view(np.uint8))
    result = LIBRARY.cast(Array(queue, values.shape, values.dtype, data=memory.data), dtype)
    return result.view(np.uint8).get().view(dtype.numpy)


@pytest.mark.parametrize("dtype", [*dtypes.HALVES, *dtypes.FP8], ids=str)
def test_narrow_floats_widen_and_round_as_numpy_does(queue, dtype):
    every = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype.numpy)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        np.testing.assert_array_equal(cast(queue, every, dtypes.float32), wide)
        ties = wide[:-1] / 2 + wide[1:] / 2
        near = [np.nextafter(ties, np.float32(limit)) for limit in (-np.inf, np.inf)]
        values = np.concatenate([wide, ties, *near, 1.04 * wide, np.float32([1e38, np.inf, 1e-40])])
        expected = values.astype(dtype.numpy).astype(np.float32)
        np.testing.assert_array_equal(cast(queue, values, dtype).astype(np.float32), expected)


def test_float64_on_a_device_without_it(device):
    single = OpenCLDevice(0, device.handle, replace(device.hardware, has_float64=False))
    problem = Problem(*[dense(dtypes.complex128, (4, 4))] * 3, dtypes.complex128)
    with pytest.raises(Unsupported, match=r"has no float64 \(cl_khr_fp64\)"):
        selection.ranked(problem, single.kernels[0])


def test_a_result_above_the_allocation_limit(queue):
    column = Array(queue, (2**22, 1), np.float32)
    with pytest.raises(MemoryError, match=r"allows [\d,]+ bytes in one buffer"):
        anymul.matmul(column, column.T)


def test_scratch_above_the_allocation_limit_runs_in_panels(device, queue, monkeypatch):
    a, b = (to_device(queue, np.ones(shape, np.float32)) for shape in ((4, 2, 2**16), (4, 2**16, 2)))
    limit = anymul.plan(a, b, kernel="direct").scratch - 1
    monkeypatch.setattr(device, "hardware", replace(device.hardware, allocation_limit=limit))
    assert (anymul.matmul(a, b, kernel="direct").get() == 2**16).all()


def test_a_failed_build_shows_the_log(device):
    with pytest.raises(compiler.BuildError, match="missing_name"):
        compiler.build_source(device.handle, "kernel void broken(global int *x) { *x = missing_name; }")


@pytest.mark.skipif(sys.platform != "linux", reason="only there does a folder list the drivers")
def test_a_missing_driver_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.delenv("OCL_ICD_FILENAMES", raising=False)  # it names drivers beside the folder's
    script = "from anymul import backends; print(backends.survey()[1]['opencl'])"
    variables = {**os.environ, "OCL_ICD_VENDORS": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    assert "pocl-opencl-icd" in subprocess.check_output(
        [sys.executable, "-c", script], env=variables, text=True
    )
