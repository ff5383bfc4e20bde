"""`gemm` and `linear` against NumPy, on every path: nothing is narrowed, and no sum wraps too early."""

import dask.array as da
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import anymul
from anymul import ops

A8, A16, A32 = np.full((2, 32), 100, "i1"), np.full((2, 32), 60, "f2"), np.full((2, 32), 2**30, "i4")


def tiny(acc):
    return acc * 2.0**-10


def gemm(a, c=None, **named):
    return anymul.gemm(a, a.T, c, **named)


# A function of arrays, its arguments, and every element of the result.
CASES = {
    "int8 and a wide c": (gemm, (A8, np.full((2, 2), 1000, "i4")), np.int32(321_000)),
    "float16 and a wide c": (gemm, (A16, np.full((2, 2), 1e5, "f4")), np.float32(215_200)),
    "int8 scaled": (lambda a: gemm(a, alpha=0.5), (A8,), 160_000.0),
    "int32 scaled": (lambda a: gemm(a, alpha=0.5), (A32,), 2.0**64),
    "an unread c": (lambda a, c: gemm(a, c, beta=0), (A16, np.full(2, np.nan, "f4")), np.float32(115_200)),
    "a bfloat16 sum": (
        gemm,
        (np.ones((2, 257), ml_dtypes.bfloat16), np.zeros(2, "f4")),
        np.float32(257),
    ),
    "relu of int8": (
        lambda a: anymul.linear(a[:, :2] // 10, a[:, :2] // 10, None, "relu"),
        (A8,),
        np.int8(-56),
    ),
    "a float bias": (lambda a, c: anymul.linear(a, a, c), (A8, np.full(2, 0.5, "f4")), np.float32(320_000.5)),
    "a bias that cancels": (
        lambda a, c: anymul.linear(a, a, c, tiny),
        (np.full((2, 1), 4097, "i2"), np.full(2, -(4097**2) + 1, "i4")),
        2.0**-10,
    ),
    "a float16 sum scaled back": (lambda a: anymul.linear(a, a, None, tiny), (A16,), np.float16(112.5)),
    "a bias scaled back": (
        lambda a, c: anymul.linear(a, a, c, tiny),
        (A16, np.full(2, -115_200 + 1024, "f4")),
        np.float16(1),
    ),
}


def to_torch(x, followed=False):
    tensor = torch.tensor(x.astype("f4")).bfloat16() if x.dtype == ml_dtypes.bfloat16 else torch.tensor(x)
    return tensor.requires_grad_(followed and tensor.is_floating_point())


def compiled(function, arrays):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)(*map(to_torch, arrays))


PATHS = {
    "numpy": lambda f, arrays: f(*arrays),
    "dask": lambda f, arrays: f(*map(da.from_array, arrays)).compute(),
    "dask with K cut": lambda f, arrays: f(
        *(da.from_array(x, -(-x.shape[-1] // 2)) for x in arrays)
    ).compute(),
    "torch": lambda f, arrays: f(*map(to_torch, arrays)),
    "autograd": lambda f, arrays: f(*(to_torch(x, followed=True) for x in arrays)).detach(),
    "torch.vmap": lambda f, arrays: torch.vmap(f)(*(to_torch(x[None]) for x in arrays))[0],
    "torch.compile": compiled,
    "jax": lambda f, arrays: f(*map(jnp.asarray, arrays)),
    "jax.jit": lambda f, arrays: jax.jit(f)(*arrays),
}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("case", CASES)
def test_every_path_gives_the_whole_value(case, path):
    function, arrays, element = CASES[case]
    usual_float = "f8" if path.startswith(("numpy", "dask")) else "f4"
    expected = np.full((2, 2), element, usual_float if type(element) is float else None)
    assert_array_equal(np.asarray(PATHS[path](function, arrays)), expected, strict=True)


def test_gradients_of_a_gemm_with_a_wider_c():
    a, c = to_torch(A16, followed=True), torch.zeros(2, 2, requires_grad=True)
    anymul.gemm(a, a.detach().T, c, alpha=0.5, beta=3).sum().backward()
    torch.testing.assert_close(a.grad, torch.full_like(a, 60))
    torch.testing.assert_close(c.grad, torch.full_like(c, 3))


def test_autocast_keeps_its_dtype():
    x = torch.ones(2, 2)
    with torch.autocast("cpu", torch.bfloat16):
        assert anymul.gemm(x, x, x).dtype is torch.addmm(x, x, x).dtype


def test_a_wider_out_under_torch_compile():
    def into(a, out):
        return anymul.linear(a, a, out=out)

    assert_array_equal(compiled(into, (A16, np.zeros((2, 2), "f4"))), np.full((2, 2), 115_200))


@pytest.mark.filterwarnings("error")
def test_jax_differentiates_the_bias_of_an_integer_product():
    gradient = jax.jit(jax.grad(lambda bias: anymul.linear(jnp.asarray(A8), jnp.asarray(A8), bias).sum()))
    assert_array_equal(gradient(jnp.zeros(2)), np.float32([2, 2]), strict=True)


TYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8"]
FACTORS = [1, 3, 0, 0.5, 0.0, 2j, True, np.int16(3), np.float32(0.5), np.float64(0.25), np.uint8(2)]


def drawn(random, dtype, shape):
    if np.dtype(dtype).kind in "iu":
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return random.integers(0, 2, shape, bool) if dtype == "?" else random.integers(-9, 9, shape).astype(dtype)


@pytest.mark.parametrize("seed", range(40))
def test_gemm_has_numpys_dtype_and_the_value_of_unbounded_arithmetic(seed):
    random = np.random.default_rng(seed)
    types = random.choice(TYPES, 3)[[0, seed % 2, 2]]
    a, b, c = map(drawn, [random] * 3, types, ((3, 9), (9, 4), (3, 4)))
    alpha, beta = (FACTORS[i] for i in random.integers(len(FACTORS), size=2))
    with np.errstate(all="ignore"):
        dtype = (alpha * a @ b + beta * c).dtype
    result = anymul.gemm(a, b, c, alpha=alpha, beta=beta)
    assert result.dtype == dtype
    sums = (a @ b).astype(object) if (alpha * a @ b).dtype == bool else a.astype(object) @ b.astype(object)
    exact = np.array(alpha).item() * sums + np.array(beta).item() * c.astype(object)
    if dtype.kind in "iu":
        assert_array_equal(result, (exact % 2**64).astype("u8").astype(dtype))
    elif dtype.kind == "b":
        assert_array_equal(result, exact != 0)
    else:
        with np.errstate(over="ignore"):
            expected = exact.astype(complex if dtype.kind == "c" else float).astype(dtype)
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        assert_allclose(result, expected, rtol=0, atol=4 * np.finfo(dtype).eps * largest)


@pytest.mark.parametrize(
    ("a", "out", "element"),
    [
        (A8, "i4", 320_000),
        (A8, "f4", 320_000),
        (A8, "c8", 320_000),
        (A16, "f4", 115_200),
        (A32, "f8", 2.0**65),
    ],
)
def test_a_wider_out_gets_the_value_rounded_once(a, out, element):
    for call, expected in (
        (lambda out: anymul.gemm(a, a.T, out=out), element),
        (lambda out: anymul.linear(a, a, out=out), element),
        (lambda out: anymul.linear(a, a, a.dtype.type(1), out=out), element + 1),
        (lambda out: anymul.gemm(a, a.T, out, out=out), element + 7),
    ):
        assert_array_equal(call(np.full((2, 2), 7, out)), np.full((2, 2), expected, out), strict=True)
    tensor = to_torch(np.zeros((2, 2), out))
    assert_array_equal(anymul.linear(to_torch(a), to_torch(a), out=tensor), np.full((2, 2), element, out))


def test_int8_sums_are_widened_as_far_as_k_needs():
    def sums(k, activation):
        a = np.full((1, k), -128, "i1")
        return anymul.plan(a, a.T, epilogue=anymul.epilogue(activation)).problem.dtype.name

    assert [sums(131_071, tiny), sums(131_072, tiny), sums(131_072, ops.negative)] == [
        "int32",
        "int64",
        "int8",
    ]
    for k in (131_071, 131_072, 200_000):
        a = np.full((1, k), -128, "i1")
        assert anymul.gemm(a, a.T, alpha=0.5) == k * 2**13


def test_an_epilogue_that_changes_nothing_is_the_plain_product():
    a = np.ones((3, 3), "f4")
    assert anymul.plan(a, a, out=a.copy(), epilogue=anymul.epilogue(lambda acc: acc)).problem.epilogue is None
    assert anymul.gemm(A8, A8.T, out=np.zeros((2, 2), "i8"), modulus=7)[0, 0] == 320_000 % 7


def test_dtype_fixes_the_sums_and_the_result():
    a, c = np.ones((2, 2), "f8"), np.ones((2, 2), "f8")
    assert anymul.gemm(a, a, c, dtype="f4").dtype == "f4"
    assert gemm(A8, alpha=0.5, dtype="i1")[0, 0] == 0


def test_pytorch_takes_numpys_numbers_as_its_own():
    a = torch.ones(2, 2, dtype=torch.bfloat16)
    assert anymul.gemm(a, a, a, alpha=1 / np.sqrt(4)).dtype is torch.bfloat16
