"""Every kernel in the styles of other hardware, and configs that the cost model seldom picks."""

import ctypes
import mmap
import os
from dataclasses import asdict, replace

import numpy as np
import pyopencl as cl
import pytest

import anymul
from anymul import accuracy
from anymul.accuracy import Poisoned, Reference
from anymul.backends.opencl.device import OpenCLDevice
from anymul.backends.opencl.hardware import Hardware
from anymul.backends.opencl.runtime.launcher import Location
from anymul.core import dtypes
from anymul.core.problem import Problem, View, dense

pytestmark = pytest.mark.opencl

STYLES = {
    "gpu": Hardware(False, 132, 128, 1.98e9, 16, 256, 48 * 1024, 2**32, True),
    "mobile": Hardware(False, 4, 64, 8e8, 16, 64, 16 * 1024, 2**28, False),
    "avx2": Hardware(True, 8, 16, 3e9, 32, 256, 32 * 1024, 2**32, True),
    "avx512": Hardware(True, 2, 32, 3e9, 64, 256, 2**20, 2**32, True),
}


def kernel_of(device, style, name):
    hardware = STYLES[style]
    limits = {limit: getattr(device.hardware, limit) for limit in ("local_bytes", "group_limit")}
    hardware = replace(hardware, **{limit: min(n, getattr(hardware, limit)) for limit, n in limits.items()})
    return next(k for k in OpenCLDevice(0, device.handle, hardware).kernels if k.name == name)


def fenced(queue, array):
    """A copy that ends where an unreadable page starts, so that on a CPU a read past its end faults."""
    content = array.ravel("K").view(np.uint8)
    size = -(-content.size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    if os.name == "posix":
        fence = ctypes.c_void_p(memory.ctypes.data + size)
        assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    memory[size - content.size : size] = content
    return Location(
        cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=memory[:size]), size - content.size
    )


def view_of(array):
    strides = tuple(stride // array.itemsize for stride in array.strides)
    view = View(dtypes.parse(array.dtype), array.shape, strides, aligned=array.nbytes % 16 == 0)
    return view.with_axes(view.axes())


def problem_of(a, b, result, extras=(), **fields):
    c = dense(result, (*a.shape[:-1], b.shape[-1]))
    views = tuple(replace(view_of(np.broadcast_to(extra, c.shape)), aligned=False) for extra in extras)
    return Problem(view_of(a), view_of(b), c.with_axes(c.axes()), result, extras=views, **fields)


def best_config(kernel, problem, wanted):
    configs = [config for config in kernel.candidates(problem) if replace(config, **wanted) == config]
    return min(configs, key=lambda config: kernel.estimate(problem, config))


def multiply(device, kernel, wanted, a, b, result, extras=(), scalars=(), **fields):
    """Runs the best config that has the `wanted` fields, and checks where it wrote."""
    problem = problem_of(a, b, result, extras, **fields)
    config = best_config(kernel, problem, wanted)
    out, queue = Poisoned(dense(result, problem.c.shape)), device.stream
    memory, size = device.allocate(out.memory.nbytes).address, kernel.scratch(problem, config)
    device.upload(memory, out.memory)
    scratch = fenced(queue, np.full(size, 255, np.uint8)) if size else None
    left, right, *rest = (fenced(queue, array) for array in (a, b, *extras))
    kernel.build(problem, config)(queue, left, right, memory + out.offset, scratch, *rest, *scalars)
    device.download(out.memory, memory)
    assert out.fault() is None
    return out.array


def laid_out(arrays, layout):
    return [x.mT.copy().mT if letter == "t" else x for x, letter in zip(arrays, layout, strict=True)]


@pytest.mark.parametrize(
    ("style", "name", "dtype", "sizes", "layout", "wanted"),
    [
        ("gpu", "tiled", "float32", (140, 264, 600), "nn", {"block_rows": 128, "rows": 8, "columns": 8}),
        ("gpu", "tiled", "float32", (301, 67, 523), "tt", {"splits": 4}),
        ("gpu", "tiled", "float16", (72, 40, 40, (3,)), "tn", {}),
        ("gpu", "tiled", "complex128", (33, 35, 300), "nt", {}),
        ("gpu", "tiled", "int8", (200, 9, 2100), "nn", {"transposed": True, "splits": 32}),
        ("mobile", "tiled", "float32", (600, 70, 50), "nn", {"block_rows": 32}),
        ("gpu", "direct", "float32", (3, 1001, 5000), "nn", {"width": 4, "splits": 128}),
        ("gpu", "direct", "bool", (13, 11, 9, (2, 3)), "tt", {}),
        ("gpu", "dots", "float32", (3, 101, 1030), "nt", {"width": 4, "team": 32, "rows": 4, "splits": 1}),
        ("gpu", "dots", "float64", (7, 7, 20011), "nn", {"team": 128, "rows": 8, "splits": 4}),
        ("mobile", "dots", "complex64", (50, 1, 777, (2,)), "nn", {}),
        ("gpu", "tiny", "float32", (9, 7, 17, (101,)), "nn", {"staged": True}),
        ("gpu", "tiny", "bfloat16", (8, 8, 8, (77,)), "tn", {"staged": True, "width": 4}),
        ("gpu", "tiny", "complex64", (3, 3, 3, (301,)), "nt", {"staged": True}),
        ("gpu", "tiny", "float32", (33, 35, 41, (5,)), "nn", {"staged": True}),
        ("gpu", "dots", "float32", (1, 9, 70, (33,)), "nt", {"team": 8, "columns": 4}),
        ("gpu", "tiny", "int64", (1001, 3, 5), "nn", {}),
        ("avx2", "packed", "float32", (101, 77, 300), "tt", {}),
        ("avx2", "packed", "complex64", (31, 45, 200), "nn", {"splits": 2}),
        ("avx512", "packed", "int16", (5, 301, 70), "nn", {"rows": 4}),
        ("avx512", "direct", "float32", (9, 23, 100), "nn", {"width": 16, "vectors": 2}),
        ("avx2", "direct", "complex64", (7, 37, 90), "nn", {"vectors": 3, "splits": 2}),
        ("avx2", "dots", "float16", (5, 9, 1003), "nt", {"width": 8}),
        ("avx512", "tiny", "float32", (5, 5, 5, (300,)), "nn", {"width": 8}),
    ],
    ids=str,
)
def test_the_contract_holds(device, style, name, dtype, sizes, layout, wanted):
    kernel, dtype = kernel_of(device, style, name), dtypes.named(dtype)
    telling = ("normal", "positive", "lognormal_4", "one_hot", "infinity", "extremes")
    for family in [family for family in accuracy.families(dtype) if family in telling]:
        a, b = laid_out(accuracy.operands(family, dtype, *sizes), layout)
        result = multiply(device, kernel, wanted, a, b, dtype)
        verdict = Reference(a, b).judge(result, exactly=accuracy.is_exact(family, dtype))
        assert verdict.passed, f"{family}: {verdict}"


@pytest.mark.parametrize(
    ("style", "name", "dtype", "sizes", "wanted"),
    [
        ("avx2", "packed", "float32", (203, 1, 1500), {"block_rows": 66, "splits": 1}),
        ("avx512", "packed", "complex64", (101, 1, 700, (2,)), {"splits": 2}),
        ("mobile", "tiled", "float32", (203, 1, 1500), {"block_rows": 32, "block_columns": 32, "splits": 1}),
        ("mobile", "tiled", "float32", (250, 1, 1500), {"block_rows": 32, "block_columns": 32, "splits": 1}),
    ],
    ids=str,
)
def test_a_mirrored_triangle_has_the_bits_of_the_whole(device, style, name, dtype, sizes, wanted):
    kernel, dtype = kernel_of(device, style, name), dtypes.named(dtype)
    a, _ = accuracy.operands("normal", dtype, *sizes)
    problem = problem_of(a, a.mT, dtype, symmetric=True)
    config = best_config(kernel, problem, wanted)
    assert "mirror(PARAMETERS)" in kernel.source(problem, config)
    whole = multiply(device, kernel, asdict(config), a, a.mT, dtype)
    assert np.array_equal(multiply(device, kernel, asdict(config), a, a.mT, dtype, symmetric=True), whole)


@pytest.mark.parametrize(
    ("style", "name", "modulus", "wanted"),
    [
        ("gpu", "tiled", 2**63 - 25, {"splits": 2}),
        ("gpu", "dots", 2, {}),
        ("avx512", "packed", 2**54, {"run": 256}),
        ("avx2", "direct", 2**27 - 39, {}),
    ],
)
def test_residues_equal_pythons(device, style, name, modulus, wanted):
    random = np.random.default_rng(0)
    a = random.integers(-(2**63), 2**63, (17, 4000), np.int64)
    b = random.integers(0, 2**64, (4000, 19), np.uint64)
    a[0], a[1], b[:, 0] = -1, -(2**63), modulus - 1  # the largest residues, in every product of a sum
    result = multiply(device, kernel_of(device, style, name), wanted, a, b, dtypes.int64, modulus=modulus)
    assert result.tolist() == (a.astype(object) @ b.astype(object) % modulus).tolist()


@pytest.mark.parametrize(
    ("name", "sizes", "wanted"),
    [
        ("tiled", (50, 70, 300), {"splits": 1}),
        ("dots", (50, 3, 300), {"splits": 1}),
        ("direct", (2, 70, 3000), {"splits": 32}),
        ("tiny", (3, 5, 4, (40,)), {"staged": True}),
    ],
)
def test_gpu_kernels_run_epilogues(device, name, sizes, wanted):
    @anymul.epilogue
    def scaled(acc, scale, bias, shift):
        return anymul.ops.relu(acc * scale + bias) - shift

    a, b = accuracy.operands("small", dtypes.int8, *sizes)
    scale, bias = np.arange(sizes[0], dtype=np.int32)[:, None] % 5, np.arange(sizes[1], dtype=np.int16)
    program, result = scaled(scale, bias, 7).lower(dtypes.int32, [dtypes.int32, dtypes.int16])
    kernel = kernel_of(device, "gpu", name)
    got = multiply(device, kernel, wanted, a, b, result, (scale, bias), (7,), epilogue=program)
    assert np.array_equal(got, np.maximum(np.matmul(a, b, dtype=np.int32) * scale + bias, 0) - 7)


@pytest.mark.parametrize("style", STYLES)
def test_every_product_has_a_kernel_within_the_limits(device, style):
    hardware = STYLES[style]
    kernels = OpenCLDevice(0, device.handle, hardware).kernels
    for dtype in (dtypes.bool_, dtypes.int64, dtypes.float16, dtypes.complex64):
        for m, n, k in ((1, 1, 1), (3, 3, 3), (1, 5000, 9), (700, 700, 700), (2, 2, 2**31)):
            problem = Problem(*(dense(dtype, shape) for shape in ((m, k), (k, n), (m, n))), dtype)
            for kernel in kernels[:2]:
                for config in kernel.candidates(problem):
                    assert 0 < kernel.estimate(problem, config) < np.inf
                    oriented = problem.transposed() if config.transposed else problem
                    assert kernel.spec(oriented, config).group_size <= hardware.group_limit
