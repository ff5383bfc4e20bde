"""pandas and xarray objects."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import anymul

pd = pytest.importorskip("pandas")

A = pd.DataFrame(np.arange(12).reshape(3, 4) - 5, index=list("zxy"), columns=list("abcd"))
B = pd.DataFrame(np.arange(8).reshape(4, 2) - 3, index=list("dbac"), columns=pd.Index(["q", "p"], name="n"))


class Table(pd.DataFrame):
    @property
    def _constructor(self):
        return Table


def assert_same(result, expected):
    assert type(result) is type(expected)
    if isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(result, expected)
    elif isinstance(expected, pd.Series):
        pd.testing.assert_series_equal(result, expected)
    else:
        assert_array_equal(result, expected, strict=True)


PAIRS = {
    "frames": (A, B),
    "gram": (A.T, A),
    "frame and series": (A, B.p),
    "series and frame": (A.loc["x"], B),
    "series": (A.loc["x"], B.p),
    "frame and matrix": (A, B.to_numpy()),
    "matrix and frame": (A.to_numpy(), B),
    "frame and vector": (A, B.p.to_numpy()),
    "vector and frame": (A.to_numpy()[0], B),
    "series and matrix": (A.loc["x"], B.to_numpy()),
    "matrix and series": (A.to_numpy(), B.p),
    "list": (A, [1, 2, 3, 4]),
    "mixed columns": (A.astype({"a": "f4", "b": "i1"}), B),
    "nan": (A.where(A != 0), B),
    "nullable": (A.astype("Int64"), B.astype("Float64")),
    "repeated labels": (A.set_axis(list("aabb"), axis=1), B.set_axis(list("aabb"))),
    "levels": (A.T.set_index([[0, 0, 1, 1]], append=True).T, B.set_index([[1, 0, 0, 1]], append=True)),
    "subclass": (Table(A), B),
}


@pytest.mark.parametrize(("a", "b"), PAIRS.values(), ids=PAIRS)
def test_a_product_is_pandas_own_from_anymuls_kernels(a, b, planned):
    assert_same(anymul.matmul(a, b), a @ b)
    assert planned


def test_what_only_pandas_can_multiply_is_left_to_it():
    for a in (A.astype("Int64").where(A != 0), A.astype(object)):
        assert_same(anymul.matmul(a, B), a @ B)
        with pytest.raises(ValueError, match="to_numpy"):
            anymul.matmul(a, B, dtype="float64")
    assert_same(anymul.matmul(A[:0], B), A[:0] @ B)


def test_columns_of_bools_and_numbers_give_numbers():
    assert_same(anymul.matmul(A.astype({"a": bool}), B), A.astype({"a": bool}).astype(int) @ B)


def test_options():
    assert_same(anymul.matmul(A, B, dtype="float32"), (A @ B).astype("f4"))
    assert_same(anymul.matmul(A, B, modulus=7), A @ B % 7)
    out = np.zeros((3, 2))
    assert anymul.matmul(A, B, out) is out
    assert_array_equal(out, A @ B)
    plan = anymul.plan(A, B)
    assert plan.kernel != "library"
    assert_same(plan(A, B), A @ B)


def test_an_epilogues_arrays_are_aligned_with_the_result():
    product, bias = A @ B, pd.Series({"p": 100, "q": 200})
    addend = (10 * product).iloc[::-1, ::-1]
    assert_same(anymul.gemm(A, B, addend, alpha=0.5), 10.5 * product)
    assert_same(anymul.linear(A, B.T, bias, "relu"), (product + [200, 100]).clip(0))  # noqa: RUF005
    assert_same(anymul.gemm(A, B, addend[["p"]]), product + 10 * product[["p"]].to_numpy())
    assert_same(anymul.gemm(A, B.p, addend.p), 11 * product.p.rename(None))
    assert_same(anymul.gemm(A, B, np.ones(2, int)), product + 1)
    ones = np.ones((3, 4), int), np.ones((4, 2), int)
    assert_same(anymul.gemm(*ones, addend), addend + 4)
    assert_same(anymul.gemm(*ones, bias), 4 + np.tile(bias, (3, 1)))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: anymul.matmul(A, B.rename({"a": "e"})), ValueError, "not aligned"),
        (lambda: anymul.matmul(A, B[1:]), ValueError, "not aligned"),
        (lambda: anymul.gemm(A, B, pd.Series([1, 2])), ValueError, "not aligned"),
        (lambda: anymul.matmul(A, np.ones((3, 3))), ValueError, "mismatch"),
        (lambda: anymul.matmul(A, np.ones((2, 4, 3))), ValueError, "stack"),
        (lambda: anymul.matmul(A, B, A @ B), TypeError, "out must be"),
        (lambda: anymul.matmul(A, A, axes=[(0, 1), (1, 0), (0, 1)]), ValueError, "transpose"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_xarray_is_told_what_to_pass():
    x = pytest.importorskip("xarray").DataArray(np.ones((2, 2)), dims=("i", "j"))
    for call in (lambda: anymul.matmul(x, x), lambda: anymul.gemm(x.data, x.data, x)):
        with pytest.raises(TypeError, match=r"transpose\(.*\)\.data"):
            call()
