"""Vectors are moved whole where they can be, which must neither change a value nor touch a foreign page."""

import ctypes
import itertools
import mmap
import sys

import numpy as np
import pytest

import anymul

from .conftest import on

KERNELS = ("blocked", "dot", "stream")


def fenced(count, dtype, at_end):
    """Small whole numbers that begin just after an unreadable page, or end just before one."""
    room = -(-count * np.dtype(dtype).itemsize // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for fence in (pages, pages[-mmap.PAGESIZE :]):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), mmap.PAGESIZE, 0)
    values = pages[mmap.PAGESIZE : -mmap.PAGESIZE].view(dtype)
    values[:] = np.random.default_rng(0).integers(-3, 4, len(values))
    return values[-count:] if at_end else values[:count]


@pytest.mark.skipif(sys.platform == "win32", reason="the fences need mprotect")
@on(None, "avx2", "baseline")
@pytest.mark.parametrize(("dtype", "step"), [("i1", 1), ("f2", 1), ("i2", 2), ("f8", 3), ("c8", -1)])
def test_an_operand_between_unreadable_pages(device, dtype, step):
    for at_end in (False, True):
        for rows, columns in ((35, 37), (32, 64)):
            spread = fenced((rows * columns - 1) * abs(step) + 1, dtype, at_end)
            x = spread[::step].reshape(rows, columns)
            for kernel in KERNELS:
                a, b = (x[-2:], x.T) if kernel == "dot" else (x[-2:, -rows:], x)
                assert np.array_equal(anymul.matmul(a, b, device=device, kernel=kernel), a @ b), kernel


@pytest.mark.skipif(sys.platform == "win32", reason="the fences need mprotect")
@on(None, "baseline")
@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_a_small_stack_between_unreadable_pages(device, dtype):
    for at_end, (k, n) in itertools.product((False, True), ((3, 7), (10, 3), (5, 11))):
        x = fenced(9 * k * n, dtype, at_end)
        a = x[-9 * 2 * k :].reshape(9, 2, k)
        for b in (x.reshape(9, k, n), x.reshape(9, n, k).mT):
            assert np.array_equal(anymul.matmul(a, b, device=device, kernel="small"), a @ b), (k, n)


@on(None, "avx2")
@pytest.mark.parametrize(("dtype", "step"), [("i1", 2), ("f2", 5), ("f4", -1), ("c8", 3)])
def test_a_spaced_result_leaves_its_gaps_alone(device, dtype, step):
    a, b = (np.random.default_rng(0).integers(3, size=shape).astype(dtype) for shape in ((9, 4), (4, 150)))
    for kernel in ("blocked", "outer"):
        memory = np.full((9, 150 * abs(step)), 77, dtype)
        expected = memory.copy()
        expected[:, ::step] = a @ b
        anymul.matmul(a, b, out=memory[:, ::step], device=device, kernel=kernel)
        assert np.array_equal(memory, expected), kernel
