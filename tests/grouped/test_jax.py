"""Grouped and batch-invariant products of JAX's arrays."""

from functools import partial

import numpy as np
import pytest

import anymul
from anymul.backends.base import Unsupported

from .kernels import drawn, shifted

jax = pytest.importorskip("jax")
jnp = jax.numpy


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def test_eager_jitted_and_differentiated():
    shapes, offsets = ((9, 4), (4, 8, 4), (4, 1, 8)), jnp.array([2, 2, 7, 8])
    inputs, groups = (
        [jnp.asarray(drawn("float32", *shape)) for shape in shapes],
        np.array([0, 0, *[2] * 5, 3]),
    )

    def ours(a, weights, bias, offsets):
        return anymul.grouped_matmul(a, weights.mT, offsets, epilogue=shifted(bias))

    def plain(a, weights, bias, offsets):
        return jnp.pad(jnp.einsum("rk,rnk->rn", a[:8], weights[groups]) + bias[groups, 0], ((0, 1), (0, 0)))

    def gradients(function):
        return jax.jit(jax.grad(lambda *given: jnp.sin(function(*given)).sum(), (0, 1, 2)))(*inputs, offsets)

    found = ours(*inputs, offsets), jax.jit(ours)(*inputs, offsets), *gradients(ours)
    for x, y in zip(found, (*[plain(*inputs, offsets)] * 2, *gradients(plain)), strict=True):
        np.testing.assert_allclose(x, y, atol=1e-5)


def by_mask(a, b, offsets):
    groups = jnp.searchsorted(offsets, jnp.arange(len(a)), side="right")
    return jnp.einsum("rg,rk,gkn->rn", groups[:, None] == jnp.arange(len(b)), a, b)


@pytest.mark.parametrize("axes", [(1, None, None), (None, 2, None), (0, 0, 0)])
def test_vmap_of_the_product_and_its_gradients(axes):
    stacks = drawn("float32", 2, 9, 4), drawn("float32", 2, 3, 4, 8), np.int32([[2, 2, 8], [0, 5, 9]])
    given = [x[0] if axis is None else np.moveaxis(x, 0, axis) for x, axis in zip(stacks, axes, strict=True)]

    def mapped(product):
        with_gradients = jax.value_and_grad(lambda *x: jnp.sin(product(*x)).sum(), (0, 1))
        return jax.tree.leaves(jax.jit(jax.vmap(with_gradients, axes))(*given))

    for x, y in zip(mapped(anymul.grouped_matmul), mapped(by_mask), strict=True):
        np.testing.assert_allclose(x, y, atol=1e-5)


def test_forward_mode_over_reverse_mode():
    given, offsets = (drawn("float32", 9, 4), drawn("float32", 3, 4, 8)), jnp.array([2, 2, 8])

    def second(product):
        gradients = jax.grad(lambda a, b: jnp.sin(product(a, b, offsets)).sum(), (0, 1))
        return jax.jit(lambda *x: jax.jvp(gradients, x, x)[1])(*given)

    for x, y in zip(second(anymul.grouped_matmul), second(by_mask), strict=True):
        np.testing.assert_allclose(x, y, atol=1e-4)


def test_jit_never_leaves_an_invariant_product_to_xla(set_environment):
    set_environment(ANYMUL_LIBRARY=1)
    x, weight, bias = drawn("float32", 70, 900), drawn("float32", 16, 900), drawn("float32", 16)
    layer = partial(anymul.linear, batch_invariant=True)
    np.testing.assert_array_equal(jax.jit(layer)(x[5:6], weight, bias), layer(x, weight, bias)[5:6])
    with pytest.raises(Unsupported, match="inside the kernel"):
        jax.jit(partial(layer, activation="gelu"))(x, weight, bias)
