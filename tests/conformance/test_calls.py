"""The rules of the call, in each array library."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import anymul
from anymul.accuracy import Poisoned
from anymul.core import dtypes
from anymul.core.problem import dense

from . import cases
from .cases import SHAPES, counting
from .targets import LIBRARIES, on

pytestmark = on(*LIBRARIES)


def small_pair():
    m, n, k, _ = SHAPES["small"]
    return counting(m, k), counting(k, n)


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_the_result_is_of_the_operands_library(target, dtype):
    if dtype not in target.dtypes:
        pytest.skip(f"{target} has no {dtype}")
    hosts = cases.operands("normal", dtype, SHAPES["small"])
    a, b = target.put(*hosts)
    result = anymul.matmul(a, b)
    assert type(result) is type(a)
    assert dtypes.parse(result.dtype) is dtypes.promote(dtype, dtype)
    assert anymul.plan(a, b).device is target.device
    target.check(*hosts)


def test_dtype_takes_the_librarys_own_objects(target):
    a, b, like = target.put(*small_pair(), np.zeros(1))
    assert anymul.matmul(a, b, dtype=like.dtype).dtype == like.dtype


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((131,), (131,)),
        ((131,), (2, 131, 45)),
        ((2, 67, 131), (131,)),
        ((2, 1, 67, 131), (3, 131, 45)),
        ((2, 1, 2, 1, 2, 1, 9, 17), (2, 1, 2, 1, 2, 17, 7)),
        ((4, 0), (0, 4)),
        ((5, 0, 7), (5, 7, 9)),
        ((0,), (0,)),
    ],
    ids=str,
)
def test_vectors_broadcasting_and_empty_arrays(target, left, right):
    a, b = counting(*left), counting(*right)
    assert_array_equal(target.matmul(a, b), np.asarray(a @ b), strict=True)


def test_axes(target):
    a, b, axes = counting(67, 2, 131), counting(2, 45, 131), [(0, 2), (2, 1), (2, 0)]
    assert_array_equal(target.matmul(a, b, axes=axes), np.matmul(a, b, axes=axes), strict=True)


def test_fortran_order(target):
    a, b = small_pair()
    result = target.matmul(a, b, order="F")
    assert result.flags.f_contiguous
    assert_array_equal(result, a @ b)


def test_slices_of_one_array(target):
    x = counting(40, 40, 40)
    target.check(x[:, 0, :], x[:, :, 20], exactly=True)


def test_operands_whose_cells_share_memory(target):
    m, n, k, _ = SHAPES["small"]
    windows = np.lib.stride_tricks.sliding_window_view(counting(m + k - 1), k)
    target.check(windows, np.broadcast_to(counting(k, 1), (k, n)), exactly=True)


def test_a_shared_matrix_is_folded_into_one_product(target):
    hosts = counting(400, 50, 100), counting(100, 200)
    problem = anymul.plan(*target.put(*hosts)).problem
    assert (problem.batch, problem.m) == ((), 20_000)
    target.check(*hosts, exactly=True)


def test_a_broadcast_operand_is_not_expanded(target):
    hosts = counting(64, 256, 1, 100), counting(256, 100, 100)
    plan = anymul.plan(*target.put(*hosts))
    assert plan.problem.b.nbytes == hosts[1].nbytes
    assert plan.scratch < 8 * hosts[1].nbytes
    target.check(*hosts, exactly=True)


@pytest.mark.parametrize("moved", ["a", "b", "out"])
def test_alignment_is_part_of_the_key(target, moved):
    values = counting(3, 257, 256, dtype=np.float16).reshape(3, -1)
    for shift in (0, 1):
        a, b, out = (
            values[i, shift * (moved == name) :][: 256 * 256].reshape(256, 256)
            for i, name in enumerate(("a", "b", "out"))
        )
        expected = (a.astype(float) @ b.astype(float)).astype(np.float16)
        assert_array_equal(target.get(anymul.matmul(*target.put(a, b, out))), expected)


def test_out_may_be_an_operand(target):
    host = counting(2, 999, 999)
    (a,) = target.put(host)
    assert anymul.matmul(a, a, out=a) is a
    assert_array_equal(target.get(a), host @ host)


def test_overlap_is_checked_on_every_call(target):
    memory = counting(400, 96)
    a, b = memory[:96], memory[96:192]
    for out in (memory[300:396], memory[188:284], memory[4:100]):
        assert_array_equal(target.get(anymul.matmul(*target.put(a, b, out))), a @ b)


def test_out_of_a_wider_type(target):
    a, b = small_pair()
    out = Poisoned(dense(dtypes.float64, SHAPES["small"].result))
    target.into(out, *target.put(a, b))
    assert out.fault() is None
    assert_array_equal(out.array, a @ b)


def test_an_empty_sum_writes_zeros_to_out(target):
    out = Poisoned(dense(dtypes.float32, (4, 4)))
    target.into(out, *target.put(counting(4, 0), counting(0, 4)))
    assert out.fault() is None
    assert_array_equal(out.array, 0)


def test_a_plan_runs_on_other_arrays_of_its_shapes(target):
    a, b = small_pair()
    plan = anymul.plan(*target.put(a, b))
    assert_array_equal(target.get(plan(*target.put(-a, b.T.copy().T))), -a @ b)
    assert plan.kernel in str(plan)
    with pytest.raises(ValueError, match=r"\(67, 131\)"):
        plan(*target.put(a[1:], b))


def test_calls_from_many_threads(target):
    a, b = cases.operands("normal", dtypes.float32, SHAPES["aligned"])
    pairs = [target.put(a * 2**i, b) for i in range(6)]
    with ThreadPoolExecutor(6) as pool:
        runs = list(pool.map(lambda pair: [anymul.matmul(*pair) for _ in range(4)], pairs))
    expected = target.matmul(a, b)
    for i, results in enumerate(runs):
        assert all(np.array_equal(target.get(result), expected * 2**i) for result in results)


@pytest.mark.parametrize(
    ("left", "right", "options", "error", "words"),
    [
        ((4, 3), (5, 2), {}, ValueError, r"\(4, 3\) @ \(5, 2\)"),
        ((2, 4, 3), (5, 3, 2), {}, ValueError, r"\(2, 4, 3\) @ \(5, 3, 2\)"),
        ((), (3, 2), {}, ValueError, "dimensions"),
        ((5, 3), (3, 2), {}, ValueError, r"\(4, 2\)"),
        ((4, 3), (3, 2), {"dtype": "int32"}, TypeError, "float32.*int32"),
        ((4, 3), (3, 2), {"dtype": "complex64"}, TypeError, "complex64.*float32"),
        ((4, 3), (3, 2), {"dtype": "float64", "casting": "no"}, TypeError, "float32.*float64"),
        ((4, 3), (3, 2), {"dtype": "nonsense"}, TypeError, "nonsense"),
        ((4, 3), (3, 2), {"casting": "loose"}, ValueError, "casting"),
        ((4, 3), (3, 2), {"order": "Z"}, ValueError, "order"),
        ((4, 3), (3, 2), {"axes": [(0, 1), (0, 5), (0, 1)]}, np.exceptions.AxisError, "5"),
        ((4, 3), (3, 2), {"precision": "low"}, ValueError, "precision"),
        ((4, 3), (3, 2), {"modulus": 7}, TypeError, "integer operands, not float32"),
        ((4, 3), (3, 2), {"modulus": "7"}, TypeError, "modulus must be an integer"),
        ((4, 3), (3, 2), {"kernel": ["dot"]}, TypeError, "kernel must be str"),
        ((4, 3), (3, 2), {"modulus": 1}, ValueError, "at least 2"),
        ((4, 3), (3, 2), {"modulus": 2**63}, ValueError, "below 2"),
        ((4, 3), (3, 2), {"device": "tpu"}, ValueError, "tpu"),
        ((4, 3), (3, 2), {"device": "cpu:3"}, ValueError, "cpu:3"),
        ((4, 3), (3, 2), {"kernel": "magic"}, ValueError, "no kernel 'magic'"),
        ((4, 3), (3, 2), {"kernel": "library"}, ValueError, "ANYMUL_LIBRARY=0"),
        ((4, 3), (3, 2), {"epilogue": abs}, TypeError, "anymul.epilogue"),
    ],
    ids=lambda value: str(value) if isinstance(value, tuple | dict) else "",
)
def test_bad_input_is_named_and_leaves_out_untouched(target, left, right, options, error, words):
    out = Poisoned(dense(dtypes.float32, (4, 2)))
    with pytest.raises(error, match=words):
        target.into(out, *target.put(np.ones(left, np.float32), np.ones(right, np.float32)), **options)
    assert out.untouched()


def test_arrays_on_two_devices_are_an_error_that_names_both(target):
    if target.kind == "cpu":
        pytest.skip("NumPy's arrays are on this device")
    a, b = small_pair()
    with pytest.raises(ValueError, match=f"{target.device} and cpu"):
        anymul.matmul(*target.put(a), b)
    with pytest.raises(ValueError, match=f"{target.device}.*cpu"):
        anymul.matmul(*target.put(a, b), device="cpu")
