"""`grouped_matmul` on NumPy arrays, and the CPU's grouped kernel."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import anymul
from anymul import backends
from anymul.backends.base import Unsupported
from anymul.core import dtypes

from .kernels import SIZES, SPARE, Grouped, assert_is_grouped_product, drawn, runs, shifted

CPU = backends.find("cpu")


@pytest.mark.parametrize("dtype", dtypes.BY_NAME)
def test_every_dtype(dtype):
    Grouped("m", dtype, 45, 70).check(CPU)


@pytest.mark.parametrize(
    ("dtype", "layout"), [("float32", "tn"), ("bfloat16", "tn"), ("complex64", "nt"), ("int32", "tn")]
)
def test_runs_of_k(dtype, layout):
    Grouped("k", dtype, 45, 70, layout, index=np.int64).check(CPU)


@settings(max_examples=40)
@given(
    sizes=st.lists(st.sampled_from([0, 0, 1, 2, 7, 30, 300]), min_size=1, max_size=12),
    k=st.sampled_from([2, 17, 600]),
    n=st.sampled_from([3, 65, 530]),
    kind=st.sampled_from([("m", "nn"), ("m", "nt"), ("k", "tn")]),
)
def test_any_sizes(sizes, k, n, kind):
    Grouped(kind[0], "float32", k, n, kind[1], sizes).check(CPU)


@pytest.mark.parametrize(("dtype", "k", "bias"), [("float32", 4200, False), ("bfloat16", 45, True)])
def test_short_groups_read_their_weights_in_place(dtype, k, bias):
    Grouped("m", dtype, k, 70, "nt", (1, 0, 3) * 30 + (75,), bias).check(CPU, CPU.kernel("ordered"))


def test_thousands_of_groups_with_strided_offsets():
    offsets = np.repeat(np.cumsum(np.random.default_rng(0).integers(0, 4, 3000)), 2)[::2]
    a, b = drawn("int32", offsets[-1] + 5, 9), drawn("int32", 3000, 9, 70)
    expected = np.concatenate([*(a[run] @ x for run, x in zip(runs(offsets), b, strict=True)), 0 * b[0, :5]])
    np.testing.assert_array_equal(anymul.grouped_matmul(a, b, offsets), expected)


def test_a_bias_for_each_group():
    Grouped("m", "float32", 45, 70, bias=True).check(CPU)


def test_an_epilogue_takes_arrays_by_row_and_numbers():
    @anymul.epilogue
    def weighted(acc, weights, bias, scale):
        return (acc + bias) * weights * scale

    a, b = np.ones((5, 2)), np.arange(12.0).reshape(2, 2, 3)
    weights, bias = np.arange(1.0, 6)[:, None], np.array([[[10.0]], [[20.0]]])
    result = anymul.grouped_matmul(a, b, [1, 4], epilogue=weighted(weights, bias, 2))
    sums = b.sum(1) + bias[:, 0]
    np.testing.assert_array_equal(result, 2 * weights * [sums[0], sums[1], sums[1], sums[1], [0, 0, 0]])


def test_empty_axes():
    assert anymul.grouped_matmul(np.ones((0, 4)), np.ones((2, 4, 3)), [0, 0]).shape == (0, 3)
    assert anymul.grouped_matmul(np.ones((5, 4)), np.ones((2, 4, 0)), [1, 5]).shape == (5, 0)
    bias = shifted(np.array([[[1.0]], [[2.0]]]))
    result = anymul.grouped_matmul(np.ones((4, 0)), np.ones((2, 0, 1)), [1, 3], epilogue=bias)
    assert result.tolist() == [[1], [2], [2], [0]]


def test_out_may_be_an_operand_or_of_another_layout():
    a, b = drawn("float32", 40, 70), drawn("float32", 2, 70, 70)
    expected = anymul.grouped_matmul(a, b, [9, 33])
    for out in (np.empty((40, 70), np.float32, order="F"), np.empty((40, 70)), a):
        assert anymul.grouped_matmul(a, b, [9, 33], out) is out
        np.testing.assert_array_equal(out, expected)


def test_dtype_and_plan():
    a, b, offsets = drawn("int8", 9, 40), drawn("int8", 2, 40, 70), np.array([4, 9])
    plan = anymul.plan(a, b, offsets=offsets, dtype="int32")
    assert plan.kernel == "blocked" and plan.problem.operations == 2 * 9 * 40 * 70
    offsets[0] = 2
    assert_is_grouped_product("m", plan(a, b), a, b, offsets)
    assert plan(a, b).dtype == np.int32


@pytest.mark.parametrize(
    ("offsets", "error", "message"),
    [
        ([3, 2, 6], ValueError, "fall to 2 at 1"),
        ([-1, 2, 6], ValueError, "fall to -1 at 0"),
        ([1, 2, 7], ValueError, "past the 6 rows"),
        ([0, 1, 2, 6], ValueError, "4 offsets for 3 groups"),
        ([[1, 2, 6]], ValueError, r"offsets \(groups,\)"),
        ([1.0, 2.0, 6.0], TypeError, "int32 or int64"),
    ],
)
def test_bad_offsets_leave_out_untouched(offsets, error, message):
    out = np.full((6, 70), 7, np.float32)
    with pytest.raises(error, match=message):
        anymul.grouped_matmul(drawn("float32", 6, 4), drawn("float32", 3, 4, 70), offsets, out)
    assert (out == 7).all()


def test_other_bad_calls():
    a, b = np.ones((6, 4)), np.ones((2, 4, 3))
    with pytest.raises(ValueError, match="core dimension"):
        anymul.grouped_matmul(a, b.mT, [1, 6])
    with pytest.raises(ValueError, match="out has shape"):
        anymul.grouped_matmul(a, b, [1, 6], np.ones((1, 6, 3)))
    with pytest.raises(ValueError, match="at least one group"):
        anymul.grouped_matmul(a, b[:0], np.zeros(0, int))
    with pytest.raises(TypeError, match="no option 'modulus'"):
        anymul.grouped_matmul(a, b, [1, 6], modulus=7)
    with pytest.raises(Unsupported, match="takes no groups"):
        anymul.grouped_matmul(a, b, [1, 6], kernel="dot")
    with pytest.raises(Unsupported, match="plain arrays"):
        anymul.grouped_matmul(a.astype(object), b, [1, 6])


@pytest.mark.parametrize("ragged", "mk")
def test_the_kernel_stays_within_its_arrays_whatever_the_offsets(ragged):
    case, kernel = (
        Grouped(ragged, "int32", 45, 70, "nn" if ragged == "m" else "tn", index=np.int64),
        CPU.kernel("blocked"),
    )
    result = case.run(
        CPU, kernel, kernel.legal_configs(case.problem)[0], [-5, 90, 40, 200, 2**40, 7, -(2**40), 9]
    )
    assert result.shape[-2] == (sum(SIZES) + SPARE if ragged == "m" else 45)  # `run` checks the memory around


def test_tuning_keeps_a_record_of_its_own(set_environment, tmp_path):
    set_environment(ANYMUL_CACHE_DIR=tmp_path)
    a, b, offsets = drawn("float32", 300, 45), drawn("float32", len(SIZES), 45, 70), np.cumsum(SIZES)
    plan = anymul.tune(a, b, offsets=offsets, budget=4)
    assert "your tuning record" in plan.reason and "ragged_m" in plan.reason
    assert_is_grouped_product("m", plan(a, b), a, b, offsets)


@pytest.mark.parametrize("has_bias", [False, True])
def test_dask_arrays(has_bias):
    da = pytest.importorskip("dask.array")
    offsets = np.cumsum(SIZES)
    a, b = drawn("int32", offsets[-1] + 90, 9), drawn("int32", len(SIZES), 9, 70)
    epilogue = shifted(drawn("int32", len(SIZES), 1, 70)) if has_bias else None
    lazy = anymul.grouped_matmul(
        da.from_array(a, (70, 5)), da.from_array(b, (3, 9, 40)), offsets, epilogue=epilogue
    )
    assert isinstance(lazy, da.Array) and lazy.dtype == np.int32
    np.testing.assert_array_equal(lazy.compute(), anymul.grouped_matmul(a, b, offsets, epilogue=epilogue))
