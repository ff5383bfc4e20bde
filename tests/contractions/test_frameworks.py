"""Contractions that a library must see: gradients, transforms, compilers and lazy arrays."""

from functools import partial

import numpy as np
import opt_einsum
import pytest

import anymul

from . import drawn

torch = pytest.importorskip("torch")
jax = pytest.importorskip("jax")

CASES = {
    "abcd,dbe->eca": [(2, 3, 4, 5), (5, 3, 2)],
    "iij,jk,lk->il": [(3, 3, 2), (2, 4), (5, 4)],
    "...ij,...jk": [(2, 1, 3, 4), (5, 1, 2)],
    "ij,k->": [(3, 4), (2,)],
    "iji->j": [(3, 2, 3)],
}
each_case = pytest.mark.parametrize("subscripts", CASES)


def operands_of(subscripts, dtype="float32"):
    rng = np.random.default_rng(0)
    return [drawn.values(rng, shape, dtype) for shape in CASES[subscripts]]


def followed(subscripts, dtype="float64"):
    return [torch.tensor(x, requires_grad=True) for x in operands_of(subscripts, dtype)]


@each_case
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_pytorchs_gradients_in_both_modes_and_of_second_order(subscripts, dtype):
    def function(*operands):
        return anymul.einsum(subscripts, *operands)

    operands = followed(subscripts, dtype)
    assert torch.equal(function(*operands), torch.einsum(subscripts, *operands))
    assert torch.autograd.gradcheck(function, operands, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, operands, fast_mode=True)


@each_case
def test_a_gradient_is_not_lost_after_a_call_without_one_or_through_out(subscripts):
    operands = followed(subscripts)
    with torch.no_grad():
        out = anymul.einsum(subscripts, *operands).clone()
    assert anymul.einsum(subscripts, *operands).requires_grad
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        anymul.einsum(subscripts, *operands, out=out)


def test_a_training_step_transposes_nothing():
    a, b = (torch.ones(shape, requires_grad=True) for shape in ((8, 9, 10, 11), (11, 12, 9)))
    with torch.profiler.profile() as profile:
        result = anymul.einsum("aebf,fce->abc", a, b)
        gradients = torch.autograd.grad(result, (a, b), torch.ones_like(result))
    assert "aten::copy_" not in {event.name for event in profile.events()}
    assert (gradients[0] == 12).all() and (gradients[1] == 80).all()
    result.relu_()  # a result that is a view could not be changed in place


def test_vmap_and_autocast():
    a, b = torch.randint(3, (6, 2, 3, 4)).float(), torch.randint(3, (4, 2, 5)).float()
    mapped = torch.vmap(lambda x: anymul.einsum("ijk,kil->lj", x, b))(a)
    assert torch.equal(mapped, torch.einsum("bijk,kil->blj", a, b))
    with torch.autocast("cpu", torch.bfloat16):
        lowered = anymul.einsum("bijk,kil->blj", a, b)
    assert lowered.dtype is torch.bfloat16 and torch.equal(lowered.float(), mapped)


def test_torch_compile_captures_both_functions_whole():
    def function(a, b, c):
        return anymul.tensordot(anymul.einsum("iij,jk,lk->il", a, b, c), c, axes=([1], [0]))

    operands = followed("iij,jk,lk->il")
    compiled, eager = (
        f(*operands) for f in (torch.compile(function, backend="aot_eager", fullgraph=True), function)
    )
    assert torch.equal(compiled, eager)
    assert all(map(torch.equal, *(torch.autograd.grad(x.sum(), operands) for x in (compiled, eager))))


@each_case
def test_jax_eagerly_and_under_jit_and_grad(subscripts):
    operands = [*map(jax.numpy.asarray, operands_of(subscripts))]
    expected = np.einsum(subscripts, *operands_of(subscripts))
    result = anymul.einsum(subscripts, *operands)
    assert isinstance(result, jax.Array)
    np.testing.assert_array_equal(result, expected, strict=True)

    def gradient(einsum):
        return jax.jit(jax.grad(lambda *x: (einsum(subscripts, *x) ** 2).sum()))(*operands)

    np.testing.assert_array_equal(
        gradient(anymul.einsum), gradient(partial(jax.numpy.einsum, precision="highest"))
    )


@each_case
def test_dask_stays_lazy(subscripts):
    da = pytest.importorskip("dask.array")
    first, *rest = operands = operands_of(subscripts)
    result = anymul.einsum(subscripts, da.from_array(first, chunks=2), *rest)
    assert isinstance(result, da.Array)
    np.testing.assert_array_equal(result.compute(), np.einsum(subscripts, *operands), strict=True)


@each_case
@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, jax.numpy.asarray])
def test_as_opt_einsums_back_end(subscripts, convert):
    operands = operands_of(subscripts)
    result = opt_einsum.contract(subscripts, *map(convert, operands), backend="anymul")
    assert isinstance(result, (type(convert(operands[0])), np.generic))
    np.testing.assert_array_equal(result, np.einsum(subscripts, *operands))
