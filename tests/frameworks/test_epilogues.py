"""Tracing, types, and the formulas behind `anymul.ops`."""

import math
import multiprocessing
import pickle
import re
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn import functional

import anymul
from anymul import ops
from anymul.core import dtypes
from anymul.core.epilogue import text

SPECIAL = [0.0, -0.0, 0.5, 1.5, 2.5, -2.5, 1e-30, 30.0, -30.0, 200.0, -200.0, 1e30, math.nan]


def through_a_kernel(function, values, *arguments):
    """The function of each value: a column times 1 is that column."""
    one = np.ones((1, 1), values.dtype)
    return anymul.matmul(values[:, None], one, epilogue=anymul.epilogue(function)(*arguments))[:, 0]


# Each function, and the same in PyTorch.
REAL = {
    "arithmetic": (lambda x: (2 - x) / (x * x + 1) + x**3 / 9 - 1 / (3 + abs(x)) ** 2, None),
    "rounding": (
        lambda x: ops.round(x) + 4 * ops.floor(x) + 16 * ops.ceil(x),
        lambda x: x.round() + 4 * x.floor() + 16 * x.ceil(),
    ),
    "comparisons": (
        lambda x: (x < 0.5) + 2 * (x <= 0.5) + 4 * (x > 0) + 8 * (x >= 0) + 16 * (x == 0) + 32 * (x != 0),
        None,
    ),
    "logic": (
        lambda x: ops.where(((x > 0) & (x < 2)) | ~(x > -3), x, 7),
        lambda x: torch.where(((x > 0) & (x < 2)) | ~(x > -3), x, 7),
    ),
    "clip": (lambda x: ops.clip(x, -1, 2) + ops.clip(x, max=0), lambda x: x.clip(-1, 2) + x.clip(max=0)),
    "roots": (lambda x: ops.sqrt(x) + ops.log(x), lambda x: x.sqrt() + x.log()),
    "exp": (ops.exp, torch.exp),
    "near zero": (lambda x: ops.expm1(x) + ops.log1p(x), lambda x: x.expm1() + x.log1p()),
    "waves": (lambda x: ops.sin(x) + 2 * np.cos(x), lambda x: x.sin() + 2 * x.cos()),
    "powers": (
        lambda x: abs(x) ** 0.3 + 1.5**x + x**-2 + ops.to_bool(x),
        lambda x: abs(x) ** 0.3 + 1.5**x + x**-2 + (x != 0),
    ),
    "tanh": (ops.tanh, torch.tanh),
    "relu": (ops.relu, torch.relu),
    "sigmoid": (ops.sigmoid, torch.sigmoid),
    "silu": (ops.silu, functional.silu),
    "gelu": (ops.gelu, functional.gelu),
    "gelu_tanh": (lambda x: ops.gelu(x, "tanh"), lambda x: functional.gelu(x, approximate="tanh")),
}
COMPLEX = {
    "arithmetic": lambda z, w: (1j - z) * z.conj() / w + 2 / z - w * 0.5,
    "parts": lambda z, w: z.real * 2 + w.imag + abs(z),
    "equality": lambda z, w: (z == w) + 2 * (z != 1),
}


@pytest.mark.parametrize("name", REAL)
def test_real_operations_fused_and_unfused_agree_with_pytorch(name):
    function, reference = REAL[name]
    x = torch.tensor([*SPECIAL, *np.linspace(-6, 6, 49)], dtype=torch.float64)
    expected = (reference or function)(x).double()
    torch.testing.assert_close(
        torch.from_numpy(through_a_kernel(function, x.numpy())),
        expected,
        rtol=1e-13,
        atol=1e-14,
        equal_nan=True,
    )
    one = torch.ones(1, 1, dtype=x.dtype, requires_grad=True)
    unfused = anymul.matmul(x[:, None], one, epilogue=anymul.epilogue(function))[:, 0]
    torch.testing.assert_close(unfused, expected, equal_nan=True)


@pytest.mark.parametrize("name", COMPLEX)
def test_complex_operations(name):
    z = np.array([1, 3 - 4j, 1e200 + 2e200j, -1e-200j, 2 + 1j])
    w = np.array([1, 3 + 4j, 1e300 - 1e300j, 1e-250, 2 + 1j])
    with np.errstate(all="ignore"):
        expected = COMPLEX[name](z, w)
    finite = np.isfinite(expected)
    np.testing.assert_allclose(
        through_a_kernel(COMPLEX[name], z, w[:, None])[finite], expected[finite], rtol=1e-14
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_gelu_is_as_accurate_as_pytorchs(dtype, device):
    x = torch.linspace(-9, 9, 20001, device=device).to(getattr(torch, dtype))
    exact = x.double() * torch.special.ndtr(x.double())
    ours = anymul.linear(x[:, None], x.new_ones(1, 1), activation="gelu")[:, 0]
    # One rounding of the result, and one of 1 + erf in float32.
    unit = (
        torch.finfo(x.dtype).eps / 2 * (exact.abs() + torch.finfo(x.dtype).tiny) + 2**-24 * x.abs().double()
    )
    errors = [((y.double() - exact).abs() / unit).max() for y in (ours, functional.gelu(x))]
    assert errors[0] <= 1.1 * errors[1]


def test_narrow_gelu_at_the_ends_of_the_range():
    x = np.array([np.inf, 1e30, -1e30, -20, 0, np.nan], ml_dtypes.bfloat16)
    expected = np.array([np.inf, 1e30, 0, 0, 0, np.nan], ml_dtypes.bfloat16)
    np.testing.assert_array_equal(through_a_kernel(ops.gelu, x).astype("f4"), expected.astype("f4"))


@pytest.mark.parametrize(
    ("product", "argument", "arithmetic", "result"),
    [
        ("bfloat16", np.ones(1, "f4"), "float32", "bfloat16"),
        ("float32", np.ones(1, "f8"), "float64", "float32"),
        ("float32", 0.1, "float32", "float32"),
        ("float32", 1j, "float32", "complex64"),
        ("complex128", 2, "float64", "complex128"),
        ("int32", np.ones(1, "f2"), "float32", "float16"),
        ("int32", np.float32(2), "float32", "float32"),
        ("int32", 0.5, "float64", "float64"),
        ("int64", np.ones(1, "f4"), "float64", "float32"),
        ("int8", 3, "int32", "int8"),
        ("int8", np.ones(1, "i8"), "int64", "int8"),
        ("uint32", 3, "int64", "uint32"),
        ("uint64", 3, "uint64", "uint64"),
        ("bool", True, "int32", "bool"),
        ("bool", 2, "int64", "int64"),
    ],
)
def test_types(product, argument, arithmetic, result):
    scaled = anymul.epilogue(lambda acc, scale: acc * scale)(argument)
    program, dtype = scaled.lower(dtypes.named(product), [dtypes.parse(x.dtype) for x in scaled.arrays])
    assert (program.dtype.name, dtype.name) == (arithmetic, result)


def test_a_function_is_traced_once_and_new_values_need_no_plan(planned):
    calls = []

    @anymul.epilogue
    def shifted(acc, bias, *, scale, unused=None):
        calls.append(unused)
        return np.float32(2) * acc * scale + bias

    a = np.arange(6, dtype="f4").reshape(2, 3)
    for scale in (0.5, 3.0):
        bias = np.full(2, scale, "f4")
        result = anymul.matmul(a, a.T.copy(), epilogue=shifted(bias, scale=scale))
        np.testing.assert_array_equal(result, 2 * a @ a.T * scale + bias)
    assert (calls, len(planned)) == ([None], 1)


def test_one_epilogue_can_call_another():
    inner = anymul.epilogue(lambda acc, bias: acc + bias)
    assert through_a_kernel(lambda acc, bias: 2 * inner(acc, bias), np.ones(1), 3.0) == [8]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda acc: np.arctan(acc), "numpy.arctan"),
        (lambda acc: np.cumsum(acc), "numpy.cumsum"),
        (lambda acc: math.cos(acc), "math.cos"),
        (lambda acc: torch.softmax(acc, 0), "softmax"),
        (lambda acc: acc.sum(), "sum"),
        (lambda acc: acc % 2, "%"),
        (lambda acc: (acc * 1j) ** 0.3, "power"),
        (lambda acc: round(acc, 2), "digits"),
        (lambda acc: acc & 1, "&"),
        (lambda acc: acc if acc > 0 else 0, "branch"),
        (lambda acc: acc + np.ones(2), "must be an argument"),
        (lambda acc: ops.exp(acc * 1j), "exp of a complex"),
        (lambda acc: None, "NoneType"),
        (lambda acc, bias: acc + bias, "bias"),
    ],
)
def test_what_cannot_be_traced_is_named(function, words):
    with pytest.raises(TypeError, match=re.escape(words)):
        through_a_kernel(function, np.ones(2))


def test_an_integer_that_does_not_fit_is_refused():
    with pytest.raises(OverflowError, match="int64"):
        through_a_kernel(lambda acc, limit: ops.minimum(acc, limit), np.ones(2, "i4"), 2**63)


def test_text_keeps_the_program():
    def function(acc, scale, bias):
        return ops.where(acc.real > -math.inf, acc * scale * 2j, bias)

    bias = np.ones(1, "f4")
    given = anymul.epilogue(function)(np.complex64(0.5j), bias)
    restored = text.loads(text.dumps(text.nodes_of(given.key.expression), given.numbers), [bias])
    assert [(type(number), number) for number in restored.numbers] == [(np.complex64, 0.5j)]
    assert restored.lower(dtypes.complex64, [dtypes.float32]) == given.lower(
        dtypes.complex64, [dtypes.float32]
    )


@anymul.epilogue
def scaled_and_shifted(acc, scale=2, bias=None):
    return acc * scale if bias is None else acc * scale + bias


def test_epilogues_travel_to_a_spawned_process():
    a, bias, third = np.full((2, 2), 3, "i4"), np.arange(2, dtype="i4"), np.float32(0.25)
    epilogues = [
        scaled_and_shifted(3, bias=bias),
        anymul.epilogue(lambda acc: acc * third),
        anymul.epilogue(lambda acc, unused, x: acc - x)(None, 1j),
        anymul.epilogue(lambda acc, shift=4: acc + shift),
        anymul.epilogue(ops.maximum)(20),
    ]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for epilogue in epilogues:
            call = partial(anymul.matmul, a, a, epilogue=epilogue)
            np.testing.assert_array_equal(pool.apply(call), call(), strict=True)


def test_every_function_of_ops_can_be_pickled():
    functions = [f for name, f in vars(ops).items() if getattr(f, "__module__", "") == ops.__name__]
    assert ops.abs in functions and pickle.loads(pickle.dumps(functions)) == functions


def test_a_pickled_epilogue_can_still_be_given_arguments():
    restored = pickle.loads(pickle.dumps(scaled_and_shifted))
    one = np.ones((1, 1))
    assert [anymul.matmul(one, one, epilogue=e) for e in (restored, restored(5, bias=1))] == [2, 6]
    bound = pickle.loads(pickle.dumps(restored(5, bias=1)))
    assert anymul.matmul(one, one, epilogue=bound(7, bias=2)) == 9
    with pytest.raises(TypeError, match="pickled with arguments"):
        anymul.matmul(one, one, epilogue=bound(7))


def long_chain(acc):
    for step in range(1500):
        acc = step % 7 - acc
        acc = -acc
    return acc


def test_thousands_of_operations():
    x, epilogue = np.array([[1.0], [5.0]]), anymul.epilogue(long_chain)
    expected, one = long_chain(x), np.ones((1, 1))
    recorded = text.loads(text.dumps(text.nodes_of(epilogue.key.expression), []), [])
    for each in (epilogue, pickle.loads(pickle.dumps(epilogue)), recorded):
        np.testing.assert_array_equal(anymul.matmul(x, one, epilogue=each), expected)
    problem = anymul.plan(x, one, epilogue=epilogue).problem
    assert pickle.loads(pickle.dumps(problem)) in {problem} and "negative" in repr(problem)
    followed = anymul.matmul(torch.tensor(x, requires_grad=True), torch.tensor(one), epilogue=epilogue)
    np.testing.assert_array_equal(followed.detach(), expected)


def test_programs_that_differ_in_the_sign_of_a_zero_do_not_share_a_kernel():
    results = [through_a_kernel(lambda acc, zero=zero: 1 / (acc * zero), np.ones(1)) for zero in (0.0, -0.0)]
    assert results == [math.inf, -math.inf]
