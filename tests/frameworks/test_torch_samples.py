"""PyTorch's sample inputs under `accelerate()`, whose thresholds the tests' `ANYMUL_LIBRARY=0` turns off."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode

import anymul

SAMPLED = (
    "matmul",
    "__rmatmul__",
    "mm",
    "bmm",
    "mv",
    "dot",
    "addmm",
    "addmv",
    "baddbmm",
    "einsum",
    "nn.functional.linear",
)
TOLERANCES = {torch.float32: {"atol": 2e-4, "rtol": 1e-5}}


@pytest.fixture(scope="module")
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.name: info for info in op_db if info.name in SAMPLED and not info.variant_test_name}


def plain(function, tensors):
    """The result and its gradients."""
    leaves = [x.detach().requires_grad_(x.dtype != torch.int64) for x in tensors]
    result = function(*leaves)
    return result, result.requires_grad and torch.autograd.grad(result, leaves, torch.ones_like(result))


def in_a_dispatch_mode(function, tensors):
    with FlopCounterMode(display=False):
        return plain(function, tensors)


def in_forward_mode(function, tensors):
    """Only the first tensor has a tangent, so that PyTorch makes zero tensors for the others."""
    first, *others = tensors
    with forward_ad.dual_level():
        dual = tuple(forward_ad.unpack_dual(function(forward_ad.make_dual(first, first), *others)))
    return dual, torch.func.jvp(lambda x: function(x, *others), (first,), (first,))


def in_inference_mode(function, tensors):
    with torch.inference_mode():
        return function(*tensors), function(*(x.clone() for x in tensors))


def compiled(function, tensors):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)(*tensors)


def as_function(info, sample):
    """A function of the sample's tensors, and those tensors."""
    leaves, structure = pytree.tree_flatten((sample.input, *sample.args))
    operator = info.op

    def function(*tensors):
        given = list(tensors)
        filled = [given.pop(0) if isinstance(x, torch.Tensor) else x for x in leaves]
        return operator(*pytree.tree_unflatten(filled, structure), **sample.kwargs)

    return function, [x for x in leaves if isinstance(x, torch.Tensor)]


@pytest.mark.parametrize(
    ("way", "dtype"),
    [
        (plain, torch.float32),
        (plain, torch.complex128),
        (plain, torch.int64),
        (in_a_dispatch_mode, torch.complex128),
        (in_forward_mode, torch.complex128),
        (in_inference_mode, torch.complex128),
        (compiled, torch.complex128),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
@pytest.mark.parametrize("name", SAMPLED)
def test_pytorchs_own_samples(operators, name, way, dtype, device, planned):
    info = operators[name]
    torch.manual_seed(0)
    samples = list(info.sample_inputs("cpu", dtype))
    if way is compiled:  # which takes a tenth of a second for each
        samples = samples[:: max(1, len(samples) // 3)]
    check = partial(assert_close, check_device=False, **TOLERANCES.get(dtype, {}))
    for sample in samples:
        function, tensors = as_function(info, sample)
        for conjugate in (False, True)[: 1 + dtype.is_complex]:
            given, moved = (
                [x.to(place).conj() if conjugate and not i else x.to(place) for i, x in enumerate(tensors)]
                for place in ("cpu", device)
            )
            expected = function(*given) if way is compiled else way(function, given)
            with anymul.torch.accelerate():
                check(way(function, moved), expected)
            if name == "matmul" and way is plain:
                check(anymul.matmul(*moved), expected[0])
    assert planned
