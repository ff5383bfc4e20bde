"""anymul's kernels under `jit`, `grad` and `vmap`, compared with `jnp.matmul`."""

import os
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import anymul

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # other tests need the GPU's memory too
jax = pytest.importorskip("jax")
jnp = jax.numpy
by_jax = partial(jnp.matmul, precision="highest")


@pytest.fixture
def draw(device):
    """Makes arrays of small integers, whose products are exact in any order."""
    generator = np.random.default_rng(0)

    def draw(*shape, dtype="float32"):
        real, imaginary = generator.integers(-2, 3, (2, *shape))
        return jnp.asarray(real + 1j * imaginary if "complex" in dtype else real, dtype)

    with jax.default_device(jax.devices(device)[0]):
        yield draw


def check(transform, *operands, calls=None):
    """The transformed product has JAX's values and types, and is made of custom calls alone."""
    ours = jax.jit(transform(anymul.matmul)).lower(*operands)
    compiled = ours.compile()
    found, expected = (jax.tree.leaves(f(*operands)) for f in (compiled, jax.jit(transform(by_jax))))
    for x, y in zip(found, expected, strict=True):
        np.testing.assert_array_equal(x, y, strict=True)
    assert "dot_general" not in ours.as_text()
    assert calls is None or ours.as_text().count("stablehlo.custom_call") == calls
    return compiled.as_text()


def gradients(matmul):
    return jax.grad(lambda a, b: (matmul(a, b) ** 2).real.sum().astype("float32"), (0, 1))


def test_a_gradient_step_is_three_kernels_and_copies_nothing(draw):
    a, b = draw(256, 128), draw(384, 128)
    step = lambda matmul: lambda a, b: jax.grad(lambda a, b: (matmul(a, b.T) ** 2).sum())(a, b)  # noqa: E731
    assert " transpose(" not in check(step, a, b, calls=2)
    assert " transpose(" not in check(gradients, a, b.T, calls=3)


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize(
    ("a", "b", "dtype"),
    [
        ((5,), (5,), "float32"),
        ((5,), (2, 5, 3), "float32"),
        ((2, 3, 5), (5,), "float32"),
        ((2, 3, 5), (5, 4), "complex64"),
        ((3, 2), (2, 2, 3), "bfloat16"),
        ((2, 1, 3, 5), (4, 5, 2), "float32"),
        ((1, 1, 3, 5), (1, 5, 2), "float32"),
    ],
)
def test_gradients(draw, a, b, dtype):
    check(gradients, draw(*a, dtype=dtype), draw(*b, dtype=dtype), calls=3)


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.hessian(lambda a, b: (f(f(a, b), a) ** 2).sum()),
        lambda f: jax.jacfwd(f, (0, 1)),
        lambda f: jax.vmap(gradients(f), (0, None)),
        lambda f: gradients(jax.checkpoint(f)),
        lambda f: gradients(lambda a, b: jax.lax.scan(lambda x, _: (f(x, b), None), a, length=2)[0]),
        lambda f: lambda a, b: jax.lax.cond(a[0, 0] > 0, f, lambda a, b: f(b, a), a, b),
        lambda f: lambda a, b: jax.linear_transpose(lambda x: f(x, b), a)(b),
        lambda f: lambda a, b: f(a, a.T) + f(a.T, a) + f(a, b.T),
    ],
)
def test_transforms_compose(draw, transform):
    check(transform, draw(3, 3), draw(3, 3))


@pytest.mark.parametrize("device", ["cpu"])
@settings(max_examples=15)
@given(st.data())
def test_vmap_and_transposes_are_one_kernel(draw, data):
    operands, axes, orders = [], [], []
    for core in ((3, 5), (5, 4)):
        shape = [*data.draw(st.sampled_from([(), (2,), (1,), (6, 1)])), *core]
        axes.append(data.draw(st.sampled_from([*range(len(shape) + 1), *[None] * (None not in axes)])))
        shape = shape if axes[-1] is None else np.insert(shape, axes[-1], 7)
        orders.append(data.draw(st.permutations(range(len(shape)))))
        operands.append(draw(*shape).transpose(np.argsort(orders[-1])))

    def mapped(matmul):
        return lambda a, b: jax.vmap(matmul, axes)(a.transpose(orders[0]), b.transpose(orders[1]))

    check(mapped, *operands, calls=1)


@pytest.mark.parametrize("device", ["cpu"])
def test_kernels_run_without_jit_too(draw, planned):
    a, b = draw(7, 3, 11), draw(11, 2)
    with jax.disable_jit():
        np.testing.assert_array_equal(gradients(anymul.matmul)(a, b)[1], gradients(by_jax)(a, b)[1])
    np.testing.assert_array_equal(jax.vmap(anymul.matmul, (0, None))(a, b), by_jax(a, b))
    assert len(planned) >= 3


def test_scratch_and_order_on_the_stream(draw):
    """Each product reads what XLA has only just computed, and XLA then reads its result."""

    def chain(matmul):
        return lambda a, b: jax.lax.fori_loop(0, 20, lambda _, x: matmul(x + 1, b) % 3, a)

    check(chain, draw(1024, 1024), draw(1024, 1024), calls=1)
    check(lambda matmul: matmul, draw(9, 60_000), draw(60_000, 9), calls=1)


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("dtype", ["int16", "int32", "uint32"])
@pytest.mark.parametrize("grouped", [False, True])
def test_an_epilogues_wide_sums_survive_every_rule(draw, dtype, grouped):
    value, scaled = (2**14 if dtype == "int16" else 2**20), anymul.epilogue(lambda acc, by: acc * by)
    a = jnp.full((2, 3, 4), value, dtype)

    def one(x, by=0.5):
        if grouped:
            return anymul.grouped_matmul(x, x.T[None], jnp.array([3]), epilogue=scaled(jnp.float32(by)))
        return anymul.gemm(x, x.T, alpha=by)

    for function in (jax.vmap(one), jax.jit(jax.vmap(one)), jax.vmap(jax.jit(one))):
        np.testing.assert_array_equal(result := function(a), np.full((2, 3, 3), 2.0 * value**2))
        assert result.dtype == "float32"
    assert jax.grad(jax.jit(lambda by: one(a[0], by).sum()))(jnp.float32(1)) == 36.0 * value**2


@pytest.mark.parametrize("device", ["cpu"])
def test_options_reach_the_kernel(draw, planned):
    a = draw(6, 13, dtype="int32")
    result = jax.jit(jax.vmap(partial(anymul.matmul, modulus=2**31 - 1), (0, None)))(a * 2**29, a.T)
    np.testing.assert_array_equal(result, np.asarray(a, "i8") * 2**29 @ np.asarray(a.T) % (2**31 - 1))
    jax.jit(partial(anymul.matmul, kernel="blocked", precision="native"))(a, a.T)
    assert [(x.problem.modulus, x.problem.precision) for x in planned] == [
        (2**31 - 1, "full"),
        (None, "native"),
    ]
    assert planned[1].kernel == "blocked"
    with pytest.raises(ValueError, match="no kernel 'absent'"):
        jax.jit(partial(anymul.matmul, kernel="absent"))(a, a.T)


def test_xla_keeps_the_products_that_it_does_as_fast(draw, set_environment):
    set_environment(ANYMUL_LIBRARY=1)

    def is_ours(side, **options):
        a = jax.ShapeDtypeStruct((side, side), "float32")
        return "dot_general" not in jax.jit(partial(anymul.matmul, **options)).lower(a, a).as_text()

    assert [is_ours(0), is_ours(16), is_ours(1024), is_ours(1024, kernel="library")] == [0, 0, 1, 0]


@pytest.mark.parametrize("device", ["cpu"])
def test_an_exported_program_needs_no_anymul(draw):
    a = draw(4, 4)
    exported = jax.export.export(jax.jit(gradients(anymul.matmul)))(a, a)
    assert "custom_call" not in exported.mlir_module()
    np.testing.assert_array_equal(exported.call(a, a)[0], gradients(by_jax)(a, a)[0])
