"""`numpy.matmul` is the oracle for shapes, strides, dtypes, options and errors."""

import itertools
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from numpy.testing import assert_array_equal

import anymul
from anymul.core import dtypes
from anymul.dispatch import plan_cache

pytestmark = pytest.mark.usefixtures("interpreted")

NUMPY_DTYPES = [dtype.numpy for dtype in dtypes.ALL if dtype not in dtypes.EXTENDED]
SHAPES = mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=0, max_side=3, max_dims=3)


@st.composite
def arrays(draw, shape, dtype):
    """Small whole numbers, with the axes in any order in memory and any step along each."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 2, -1])) for _ in shape]
    room = np.random.default_rng(shape).integers(4, size=[shape[i] * abs(steps[i]) for i in order])
    return room.astype(dtype).transpose(np.argsort(order))[
        (*(slice(None, None, step) for step in steps), ...)
    ]


def outcome(matmul, *arguments, **options):
    """The result, or the built-in type of the error."""
    try:
        with warnings.catch_warnings(action="ignore", category=np.exceptions.ComplexWarning):
            return matmul(*arguments, **options)
    except (TypeError, ValueError) as error:
        return TypeError if isinstance(error, TypeError) else ValueError


def assert_same_outcome(a, b, out=None, **options):
    expected = outcome(np.matmul, a, b, out=None if out is None else out.copy(), **options)
    result = outcome(anymul.matmul, a, b, out=out, **options)
    assert type(result) is type(expected), (result, expected)
    assert_array_equal(result, expected, strict=True)
    return result, expected


@settings(max_examples=500)
@given(st.data(), SHAPES, st.sampled_from("KCFA"))
def test_shapes_strides_and_order(data, shapes, order):
    a, b = (data.draw(arrays(shape, np.int32)) for shape in shapes.input_shapes)
    result, expected = assert_same_outcome(a, b, order=order)
    if order != "K" and result.size > 1:
        assert (result.flags.c_contiguous, result.flags.f_contiguous) == (
            expected.flags.c_contiguous,
            expected.flags.f_contiguous,
        )
    wider = data.draw(st.sampled_from([(), (), (1,), (2,)]))
    assert_same_outcome(a, b, data.draw(arrays(wider + shapes.result_shape, np.int32)))


@settings(max_examples=400)
@given(st.data(), *[st.lists(st.integers(1, 2), max_size=4).map(tuple)] * 3, st.booleans())
def test_any_shapes_and_axes(data, left, right, result, with_out):
    entry = st.one_of(
        st.integers(-2, 2), st.tuples(), st.permutations([0, 1, -1]).map(lambda p: tuple(p[:2]))
    )
    options = data.draw(st.fixed_dictionaries({}, optional={"axes": st.lists(entry, min_size=3, max_size=3)}))
    a, b, out = (data.draw(arrays(shape, np.int32)) for shape in (left, right, result))
    assert_same_outcome(a, b, out if with_out else None, **options)


@settings(max_examples=600)
@given(
    st.lists(st.sampled_from(NUMPY_DTYPES), min_size=2, max_size=2),
    *[st.none() | st.sampled_from(NUMPY_DTYPES)] * 2,
    st.sampled_from(["no", "equiv", "safe", "same_kind", "unsafe"]),
)
def test_promotion_and_casting(operands, dtype, out, casting):
    a, b = (np.arange(4).reshape(2, 2).astype(operand) for operand in operands)
    assert_same_outcome(a, b, None if out is None else np.zeros((2, 2), out), dtype=dtype, casting=casting)


def test_bfloat16_and_fp8_promotion():
    for left, right in itertools.product(dtypes.EXTENDED, repeat=2):
        assert anymul.matmul(np.ones(2, left.numpy), np.ones(2, right.numpy)).dtype == dtypes.bfloat16.numpy
    assert anymul.matmul(np.ones(2, dtypes.bfloat16.numpy), np.ones(2, np.float16)).dtype == np.float32


@pytest.mark.parametrize("shape", [(700, 600), (5, 3, 300, 280), (1000, 20, 20)], ids=str)
def test_panels_cover_the_result(shape, set_environment):
    set_environment(ANYMUL_SCRATCH_LIMIT="150kB")
    random = np.random.default_rng(0)
    a, b = random.integers(99, size=(*shape[:-1], 3)), random.integers(99, size=(*shape[:-2], 3, shape[-1]))
    for right in (b, a.mT):
        assert anymul.plan(a, right).scratch <= 150_000
        assert_array_equal(anymul.matmul(a, right), a @ right)


def test_a_scratch_limit_that_nothing_fits_is_named(set_environment):
    set_environment(ANYMUL_SCRATCH_LIMIT=10)
    with pytest.raises(ValueError, match="10 bytes of scratch"):
        anymul.matmul(np.ones((9, 9)), np.ones((9, 9)))


def test_plans_in_memory_are_bounded(monkeypatch):
    plan_cache.forget()
    monkeypatch.setattr(plan_cache._cache.runs, "capacity", 10)
    for m in sorted([*range(1, 30)] * 2):  # a run is kept once its shape repeats
        anymul.matmul(np.ones((m, 2)), np.ones(2))
    assert len(plan_cache._cache.runs) == 10


def test_a_bad_size_names_its_variable(set_environment):
    set_environment(ANYMUL_SCRATCH_LIMIT="plenty")
    with pytest.raises(ValueError, match="ANYMUL_SCRATCH_LIMIT='plenty' is not a size"):
        anymul.matmul(np.ones(3), np.ones(3))
