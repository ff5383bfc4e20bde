"""Each path through the streaming kernel: on a GPU, or where test_interpreted.py asks, in the interpreter."""

import os
from dataclasses import replace

import numpy as np
import pytest

import anymul
from anymul import backends
from anymul.accuracy import families
from anymul.backends import cuda
from anymul.backends.base import Unsupported
from anymul.core import dtypes
from anymul.core.problem import dense
from anymul.dispatch import panels
from anymul.dispatch.selection import ranked

from .products import kernel_of, product, view_of

INTERPRETED = "TRITON_INTERPRET" in os.environ
pytestmark = [] if INTERPRETED else pytest.mark.gpu

# M, N, K and batch.
STACK, NARROW, DEEP, SKINNY = (5, 7, 3, (70,)), (300, 3, 3, ()), (9, 5, 700, ()), (2, 67, 131, ())


@pytest.fixture(scope="module")
def streaming():
    if not INTERPRETED:
        return kernel_of(backends.find("cuda"), "streaming")
    from .interpreter import InterpretedDevice

    kernel = kernel_of(InterpretedDevice(), "streaming")
    kernel.card = cuda.target("sm_90").card  # which also multiplies float64 on its tensor cores
    return kernel


def shaped(dtype, shape, layout="nn", family="normal", **options):
    *sizes, batch = shape
    return product(dtype, *sizes, layout, family, batch, **options)


def configs(kernel, case, **changes):
    """The cost model's choice, then its choice on the other kind of core if both take the type.

    The interpreter is slow, so it gets only the first.
    """
    best, *others = (config for _, config in ranked(case.problem, kernel))
    other = [config for config in others if config.tensor_cores != best.tensor_cores][:1]
    return [replace(config, **changes) for config in [best, *other * (not INTERPRETED)]]


def check(kernel, case, **changes):
    for config in configs(kernel, case, **changes):
        case.check(kernel, config)


def with_operands(case, a, b):
    case.a, case.b = a, b
    return replace(case, problem=replace(case.problem, a=view_of(a, False), b=view_of(b, False)))


@pytest.mark.parametrize(("index", "dtype"), list(enumerate(dtypes.BY_NAME)))
def test_every_dtype(streaming, index, dtype):
    check(streaming, shaped(dtype, (STACK, NARROW, SKINNY)[index % 3], "nt", aligned=index % 2 == 0))


@pytest.mark.parametrize(
    ("dtype", "into"),
    [
        ("int8", "int32"),
        ("uint8", "int64"),
        ("int64", "int16"),
        ("bool", "float32"),
        ("float32", "complex64"),
    ],
)
def test_operands_of_another_type(streaming, dtype, into):
    check(streaming, shaped(dtype, STACK, into=into))


@pytest.mark.parametrize(
    "shape",
    [
        (2, 2, 2, (600,)),
        (16, 16, 16, (5,)),
        (17, 18, 17, (5,)),
        (3, 1, 3, (2, 3, 50)),
        (1, 1, 100, (40,)),
        (70, 130, 1, ()),
        (3, 300, 3, ()),
        (1, 1, 5000, ()),
        (70, 1, 300, (2,)),
    ],
    ids=str,
)
def test_shapes(streaming, shape):
    check(streaming, shaped("float16", shape, family="integer_valued", into="float32"))


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
@pytest.mark.parametrize("splits", [1, 3])
def test_a_long_odd_k_in_every_layout(streaming, layout, splits):
    check(streaming, shaped("bfloat16", DEEP, layout, aligned=splits == 1), splits=splits)


def test_a_stage_that_is_deeper_than_k_ends_in_zeros(streaming):
    case = product("float16", 9, 66, 222, "nt")
    config = next(c for c in streaming.candidates(case.problem) if c.depth > 222)
    case.check(streaming, config)


@pytest.mark.parametrize("family", families(dtypes.float32))
def test_float32_meets_the_contract(streaming, family):
    check(streaming, shaped("float32", (3, 4, 900, ()), family=family), splits=2)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_errors_do_not_build_up_along_k(streaming, dtype):
    """Each term rounds the same way, and one block sums them all."""
    case = product(dtype, 2, 2, 2**13 if INTERPRETED else 2**22)
    case.a[...], case.b[...] = 0.1, 1
    for config in configs(streaming, case, splits=1):
        assert case.check(streaming, config).score <= 16


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_a_nan_stays_in_its_row_and_column(streaming, dtype):
    case = product(dtype, 9, 7, 17, batch=(9,))
    case.a[4, 3, 0] = case.b[5, 0, 2] = np.nan
    check(streaming, case)


@pytest.mark.parametrize("shape", [(4, 6, 6, (4, 6)), (2, 2, 150, (2, 2))], ids=str)
@pytest.mark.parametrize(
    "view",
    [
        lambda x, side: np.broadcast_to(x[:1] if side else x[:, :1], x.shape),
        lambda x, side: np.broadcast_to(x[..., :1], x.shape),
        lambda x, side: np.repeat(x, 2, -1)[..., ::2],
        lambda x, side: x[::-1, :, ::-1],
        lambda x, side: np.asfortranarray(x),
    ],
    ids=["broadcast batches", "broadcast columns", "gaps", "backward", "batch innermost"],
)
def test_views_are_read_in_place(streaming, shape, view):
    case = shaped("int32", shape)
    check(streaming, with_operands(case, view(case.a, 0), view(case.b, 1)))


def test_a_result_whose_batch_is_innermost(streaming):
    case = shaped("complex64", STACK)
    c = dense(dtypes.complex64, case.problem.c.shape, (2, 1, 0))
    check(streaming, replace(case, problem=replace(case.problem, c=c)))


@pytest.mark.parametrize("side", ["a", "b"])
def test_conjugate_views(streaming, side):
    case = product("complex128", 3, 2, 300)
    view = replace(getattr(case.problem, side), conjugate=True)
    check(streaming, replace(case, problem=replace(case.problem, **{side: view})), splits=2)


@pytest.mark.parametrize(("dtype", "layout"), [("float32", "ns"), ("float16", "ts"), ("complex64", "ts")])
def test_a_matrix_times_its_transpose_is_symmetric(streaming, dtype, layout):
    case = product(dtype, 9, 9, 500, layout)
    for config in configs(streaming, case, splits=2):
        case.check(streaming, config)
        result = case.run(streaming, config)
        np.testing.assert_array_equal(result, result.T)


def test_a_panel_gets_the_same_bits(streaming):
    case = product("float16", 1, 260, 130)
    config = configs(streaming, case, splits=2)[0]
    panel = replace(case, b=case.b[:, :256], problem=panels.resized(case.problem, (1, 256)))
    np.testing.assert_array_equal(panel.run(streaming, config), case.run(streaming, config)[:, :256])


@anymul.epilogue
def affine(acc, bias, alpha):
    return alpha * acc + bias


@pytest.mark.parametrize(("shape", "splits"), [((3, 4, 5, (37,)), 1), ((3, 4, 900, (3,)), 2)], ids=str)
@pytest.mark.parametrize(
    ("dtype", "axes", "alpha"),
    [("float32", 1, 0.5), ("int32", 3, 2), ("complex64", 2, 2 - 1j), ("float32", 0, 1j)],
)
def test_epilogues(streaming, shape, splits, dtype, axes, alpha):
    case = shaped(dtype, shape)
    bias = np.random.default_rng(0).integers(-9, 9, case.problem.c.shape[3 - axes :]).astype(dtype)
    case = case.with_epilogue(affine(bias, alpha))
    result = case.run(streaming, configs(streaming, case, splits=splits)[0])
    np.testing.assert_allclose(result, alpha * (case.a @ case.b) + bias, 1e-5, 1e-3)


def test_it_declines_a_product_with_no_short_side(streaming):
    with pytest.raises(Unsupported, match="one of M, N and K"):
        streaming.candidates(product("float32", 100, 100, 100).problem)
