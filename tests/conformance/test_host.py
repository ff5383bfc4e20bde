"""NumPy's odder arrays, and anymul's manners in a process."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import anymul

A, B = np.arange(12.0).reshape(3, 4), np.arange(20.0).reshape(4, 5)


def misaligned(values):
    fields = np.zeros(values.shape, [("pad", np.uint8), ("value", values.dtype)])
    fields["value"] = values
    return fields["value"]


def read_only(values):
    return np.broadcast_to(values, values.shape)


def big_endian(values):
    return values.astype(values.dtype.newbyteorder(">"))


@pytest.mark.parametrize("convert", [misaligned, read_only, big_endian, np.ndarray.tolist, memoryview])
def test_odd_operands(convert):
    assert_array_equal(anymul.matmul(convert(A), convert(B)), A @ B, strict=True)


@pytest.mark.parametrize("convert", [misaligned, big_endian])
def test_odd_outs(convert):
    out = convert(np.zeros((3, 5)))
    assert anymul.matmul(A, B, out=(out,)) is out
    assert_array_equal(out, A @ B)


def test_lists_of_other_shapes_share_no_plan():
    assert anymul.matmul([1, 2], [3, 4]) == 11
    assert anymul.matmul([[0.5]], [[1, 2]]).tolist() == [[0.5, 1]]


def test_any_nonzero_byte_is_true():
    a = np.array([[2, 0], [0, 128]], np.uint8).view(bool)
    assert anymul.matmul(a, a).view(np.uint8).tolist() == [[1, 0], [0, 1]]


def test_a_read_only_out_is_refused_after_a_writable_one():
    out = np.zeros((3, 5))
    anymul.matmul(A, B, out=out)
    with pytest.raises(ValueError, match="read-only"):
        anymul.matmul(A, B, out=read_only(out))


@pytest.mark.parametrize("operand", [np.array(["a"]), np.zeros(1, "M8[s]"), np.zeros(1, "i4,i4")], ids=str)
def test_arrays_of_things_that_are_not_numbers(operand):
    with pytest.raises(TypeError):
        anymul.matmul(operand, operand)


@pytest.mark.parametrize("dtype", [object, np.longdouble, np.clongdouble])
def test_numpy_takes_the_dtypes_that_only_it_has(dtype):
    assert_array_equal(anymul.matmul(A.astype(dtype), B), A.astype(dtype) @ B, strict=True)
    assert_array_equal(anymul.matmul(A, B, dtype=dtype), np.matmul(A, B, dtype=dtype), strict=True)


def test_subclasses_keep_their_meaning():
    class Metres(np.ndarray):
        def __array_ufunc__(self, *arguments, **options):
            return "square metres"

    assert anymul.matmul(A.view(Metres), B) == "square metres"
    assert type(anymul.matmul(A.view(np.matrix), B)) is np.matrix


def test_a_sparse_matrix_is_refused():
    sparse = pytest.importorskip("scipy.sparse")
    with pytest.raises(ValueError, match="csr_array is not a dense array"):
        anymul.matmul(sparse.csr_array(A), B)


def test_the_array_that_an_option_cannot_take_is_named():
    with pytest.raises(ValueError, match=r"epilogue=.*not MaskedArray of float64"):
        anymul.gemm(A, B, np.ma.ones(5))


def test_an_ellipsis_for_out_asks_for_an_array():
    assert_array_equal(anymul.matmul(A[0], A[1], out=...), np.array(38.0), strict=True)
    assert type(anymul.matmul(A[0], A[1], out=...)) is np.ndarray
    objects = np.array([1, 2], object)
    assert_array_equal(anymul.matmul(objects, objects, out=...), np.array(5, object), strict=True)


def test_as_many_axes_as_numpy_allows():
    assert anymul.matmul(np.ones((2,) + (1,) * 63), np.ones((3, 1, 1))).shape == (2, *[1] * 60, 3, 1, 1)


def test_a_result_too_big_to_exist():
    with pytest.raises(ValueError, match="too big"):
        anymul.matmul(np.zeros((2**31, 0)), np.zeros((0, 2**31)))


def test_a_modulus_is_read_on_every_call():
    modulus = pytest.importorskip("torch").tensor(7)
    assert anymul.matmul([5], [5], modulus=modulus) == anymul.matmul([5], [5], modulus=np.array(7)) == 4
    assert anymul.matmul([5], [5], modulus=modulus.fill_(11)) == 3


def test_an_out_must_hold_every_residue():
    a, out = np.full((1, 1), 20), np.zeros((1, 1), np.int8)
    assert anymul.matmul(a, a, out, modulus=128) == 16
    with pytest.raises(ValueError, match="int8 cannot hold every residue modulo 1000"):
        anymul.matmul(a, a, out, modulus=1000)


def test_no_floating_point_warning_then_or_later():
    huge = np.full((784, 784), np.finfo(np.float32).max)
    with np.errstate(all="raise"), warnings.catch_warnings(action="error"):
        for a in (np.eye(784), huge):
            anymul.matmul(a, a, out=np.empty(a.shape, np.float16))
            assert_array_equal(A @ B, np.dot(A, B))


def run_python(source):
    path = f"import sys; sys.path.insert(0, {str(Path(anymul.__file__).parents[1])!r})\n"
    done = subprocess.run([sys.executable, "-c", path + source], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_loads_nothing_heavy():
    script = "import numpy; before = set(sys.modules); import anymul; print(*set(sys.modules) - before)"
    packages = {module.partition(".")[0] for module in run_python(script).split()}
    assert packages - sys.stdlib_module_names == {"anymul"}


def test_a_product_tunes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYMUL_CACHE_DIR", str(tmp_path))
    script = "import numpy, anymul; anymul.matmul(*numpy.ones((2, 99, 99))); print(*sys.modules)"
    assert "anymul.timing" not in run_python(script).split()
    assert [path.name for path in tmp_path.iterdir()] == ["binaries"]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="there is no affinity")
def test_threads_obey_the_affinity():
    script = """
import os, anymul
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
print(anymul.get_num_threads())
"""
    assert run_python(script).strip() == "1"


@pytest.mark.skipif(sys.platform == "win32", reason="there is no fork")
def test_a_forked_child_can_multiply():
    script = """
import multiprocessing, numpy, anymul
def total(size):
    return anymul.matmul(*numpy.ones((2, size, size))).sum()
total(500)
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map(total, [500, 500]) == [500**3] * 2)
"""
    assert run_python(script).strip() == "True"


@pytest.mark.skipif(sys.platform == "win32", reason="there is no mprotect")
def test_nothing_is_read_past_either_end_of_an_operand():
    script = """
import ctypes, itertools, mmap, numpy, anymul
def fenced(shape, dtype, at_end):
    size, page = numpy.prod(shape) * numpy.dtype(dtype).itemsize, mmap.PAGESIZE
    room = -(-size // page) * page
    memory = numpy.frombuffer(mmap.mmap(-1, room + 2 * page), numpy.uint8)
    for fence in (0, page + room):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory[fence:].ctypes.data), page, 0)
    array = memory[page + (room - size) * at_end :][:size].view(dtype).reshape(shape)
    array[...] = 1
    return array
shapes = [(1, 67, 45, 131), (1, 3, 301, 77), (1, 301, 1, 77), (1, 5, 3, 3001), (33, 3, 3, 3), (1, 999, 3, 5)]
for dtype, (count, m, n, k), at_end in itertools.product(["i1", "f2", "f4", "c8"], shapes, (0, 1)):
    a, b, columns = (fenced((count, *shape), dtype, at_end) for shape in ((m, k), (k, n), (n, k)))
    for right in (b, columns.mT):
        assert (anymul.matmul(a, right) == numpy.array(k).astype(dtype)).all()
print("done")
"""
    assert run_python(script).strip() == "done"


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("wide", [np.float32, np.int32])
def test_a_16_bit_dtype_rounds_the_operands_first(dtype, wide):
    a, b = np.tile(np.array([2049, -2048], wide), (40, 20)), np.ones((40, 40), wide)
    assert not anymul.matmul(a, b, dtype=dtype).any()
