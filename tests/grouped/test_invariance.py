"""`batch_invariant=True` on the CPU, through each of the calls that take it."""

from dataclasses import replace

import numpy as np
import pytest
from cuda_backend.products import laid_out
from hypothesis import given, settings
from hypothesis import strategies as st

import anymul
from anymul import backends, records
from anymul.accuracy import families, operands
from anymul.backends.base import Unsupported
from anymul.core import dtypes

from .kernels import assert_meets_the_contract, bits, drawn, invariant, run

CPU = backends.find("cpu")


def multiply(a, b, **options):
    return anymul.matmul(a, b, batch_invariant=True, **options)


def assert_same_bits(x, y):
    np.testing.assert_array_equal(bits(x), bits(y))


@pytest.mark.parametrize("dtype", [name for name, dtype in dtypes.BY_NAME.items() if not dtype.is_exact])
def test_every_float_dtype(dtype):
    a, b = drawn(dtype, 90, 2101), drawn(dtype, 2101, 70)
    whole = multiply(a, b)
    assert_meets_the_contract(whole[:9], a[:9], b)
    assert_same_bits(multiply(a[77], b), whole[77])


@settings(max_examples=30)
@given(
    m=st.sampled_from([1, 2, 5, 33, 400]),
    n=st.sampled_from([1, 9, 300]),
    k=st.sampled_from([1, 70, 4500]),
    layout=st.sampled_from("nt"),
    order=st.sampled_from("CF"),
    start=st.integers(0, 99),
)
def test_any_rows_in_any_layout(m, n, k, layout, order, start):
    a, b = drawn("float32", 500, k), drawn("float32", k, n)
    rows = slice(start, start + m)
    assert_same_bits(multiply(a[rows], laid_out(b, layout), order=order), multiply(a, b)[rows])


def test_a_stack_has_the_bits_of_its_members():
    a, b = drawn("float32", 4, 3, 700), drawn("float32", 4, 700, 70)
    assert_same_bits(multiply(a, b)[2], multiply(a[2], b[2]))
    assert_same_bits(multiply(a, b[2])[2], multiply(a[2], b[2]))
    assert_same_bits(multiply(a[2, :1], b)[2], multiply(a[2, :1], b[2]))


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e-39, 1e38])
def test_neighbours_values_change_nothing(value):
    """A subnormal sends the whole product from the bfloat16 instruction to float32's."""
    a, b = drawn("bfloat16", 90, 2101), drawn("bfloat16", 2101, 70)
    expected = multiply(a, b, dtype="float32")[::2]
    a[1::2, ::5] = value
    assert_same_bits(multiply(a, b, dtype="float32")[::2], expected)


def test_a_fused_layer():
    x, weight, bias = drawn("float32", 50, 300), drawn("float32", 77, 300), drawn("float32", 77)
    whole, alone = (anymul.linear(rows, weight, bias, "gelu", batch_invariant=True) for rows in (x, x[49]))
    assert_same_bits(alone, whole[49])


def test_every_config_that_tuning_could_choose_agrees():
    product, kernel = invariant(drawn("float32", 40, 2500), drawn("float32", 2500, 70)), CPU.kernel("blocked")
    first, *others = kernel.legal_configs(product.problem)
    assert len({(x.chain, x.split) for x in (first, *others)}) == 1
    for config in others[:: len(others) // 3]:
        assert_same_bits(run(CPU, kernel, config, product), run(CPU, kernel, first, product))
    assert records.key(product.problem) != records.key(replace(product.problem, batch_invariant=False))


@pytest.mark.parametrize("family", families(dtypes.float32))
def test_one_row_meets_the_contract(family):
    a, b = operands(family, dtypes.float32, 1, 70, 9000)
    assert_meets_the_contract(multiply(a, b), a, b)


def test_a_gram_matrix_is_symmetric_and_invariant():
    a = drawn("float32", 90, 700)
    gram = multiply(a, a.T)
    assert_same_bits(gram, gram.T)
    assert_same_bits(multiply(a[3], a.T), gram[3])


def test_scratch_in_panels_changes_nothing(set_environment):
    a, b = drawn("float32", 600, 2101), drawn("float32", 2101, 70)
    expected = multiply(a, b)
    set_environment(ANYMUL_SCRATCH_LIMIT="200kB")
    assert_same_bits(multiply(a, b), expected)


@pytest.mark.parametrize(("k", "layout"), [(4500, "t"), (2500, "t"), (2500, "n")])
def test_a_grouped_row(k, layout):
    a, b = drawn("float32", 400, k), laid_out(drawn("float32", 3, k, 70), layout)
    whole = anymul.grouped_matmul(a, b, [7, 390, 400], batch_invariant=True)
    assert_same_bits(anymul.grouped_matmul(a[99:100], b, [0, 1, 1], batch_invariant=True), whole[99:100])


def test_the_library_and_other_kernels_are_never_used(set_environment):
    set_environment(ANYMUL_LIBRARY=1)
    a = drawn("float32", 64, 64)
    for kernel in ("library", "dot"):
        with pytest.raises(Unsupported):
            multiply(a, a, kernel=kernel)
    with pytest.raises(Unsupported, match="plain arrays"):
        multiply(a.astype(np.longdouble), a)
    with pytest.raises(TypeError, match="True or False"):
        anymul.matmul(a, a, batch_invariant="yes")


def test_tuning_changes_no_bit(set_environment, tmp_path):
    a, b = drawn("float32", 40, 300), drawn("float32", 300, 70)
    expected = multiply(a, b)
    set_environment(ANYMUL_CACHE_DIR=tmp_path)
    assert_same_bits(anymul.tune(a, b, budget=2, batch_invariant=True)(a, b), expected)


def test_integers_keep_their_kernels():
    a = drawn("int32", 1, 64)
    assert anymul.plan(a, a.T, batch_invariant=True).kernel == anymul.plan(a, a.T).kernel


@pytest.mark.opencl
def test_opencl_refuses():
    with pytest.raises(Unsupported, match="takes no batch invariance"):
        multiply(drawn("float32", 8, 8), drawn("float32", 8, 9), device="opencl")


@pytest.mark.parametrize(
    ("kernel", "dtype", "m", "k"),
    [
        ("ordered", "float32", 1, 4500),
        ("ordered", "bfloat16", 3, 2101),
        ("ordered", "float64", 13, 333),
        ("ordered", "float16", 2, 1),
        ("stream", "float32", 1, 4500),
        ("stream", "bfloat16", 7, 333),
    ],
)
def test_the_kernels_for_few_rows_keep_the_blocked_kernels_order(kernel, dtype, m, k):
    if dtype == "bfloat16" and CPU.isa.has("amx-tile"):
        pytest.skip("only the blocked kernel sums in the order of AMX")
    n = 37 if k > 1000 else 9001  # a task then has several blocks of columns
    a, b = drawn(dtype, m, k), laid_out(drawn(dtype, k, n), "t" if kernel == "ordered" else "n")
    if dtype == "float32":
        a[0], b[:, 5] = 1e-30, -1e-30  # every sum of these underflows to minus zero
    wide = "float64" if dtype == "float64" else "float32"
    for depth in {k, min(k, 100)}:
        results = (multiply(a[:, :depth], b[:depth], kernel=x, dtype=wide) for x in (kernel, "blocked"))
        assert_same_bits(*results)
