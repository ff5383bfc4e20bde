"""Autograd, autocast, transforms and compilers."""

import io
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import anymul
import anymul.torch
from anymul import ops
from anymul.api.affine import ACTIVATIONS
from anymul.arrays.torch import signature


@anymul.epilogue
def gated(acc, bias, scale):
    return ops.silu(acc + bias) * acc * scale


def tensors(*shapes, **options):
    torch.manual_seed(0)
    return [torch.randn(shape, **{"dtype": torch.float64, **options}) for shape in shapes]


# Each call, the same in PyTorch, and the shapes of its tensors.
CALLS = {
    "matrices": (anymul.matmul, torch.matmul, [(2, 3), (3, 2)]),
    "vectors": (anymul.matmul, torch.matmul, [(3,), (3,)]),
    "vector and stack": (anymul.matmul, torch.matmul, [(3,), (2, 3, 2)]),
    "stack and vector": (anymul.matmul, torch.matmul, [(2, 2, 3), (3,)]),
    "broadcast": (anymul.matmul, torch.matmul, [(2, 1, 2, 3), (2, 3, 1)]),
    "empty": (anymul.matmul, torch.matmul, [(0, 2, 3), (3, 2)]),
    "axes": (
        partial(anymul.matmul, axes=[(1, 0), (0, 1), (1, 0)]),
        lambda a, b: (a.T @ b).T,
        [(3, 2), (3, 4)],
    ),
    "gemm": (
        partial(anymul.gemm, alpha=2, beta=0.5),
        lambda a, b, c: 2 * a @ b + 0.5 * c,
        [(2, 3), (3, 2), (2, 1)],
    ),
    "tensor alpha": (
        lambda a, b, s: anymul.gemm(a, b, alpha=s),
        lambda a, b, s: s * a @ b,
        [(2, 3), (3, 2), ()],
    ),
    "linear": (
        partial(anymul.linear, activation="gelu"),
        lambda *inputs: functional.gelu(functional.linear(*inputs)),
        [(2, 2, 3), (4, 3), (4,)],
    ),
    "epilogue": (
        lambda a, b, bias: anymul.matmul(a, b, epilogue=gated(bias, scale=0.5)),
        lambda a, b, bias: functional.silu(a @ b + bias) * (a @ b) * 0.5,
        [(2, 3), (3, 2), (2,)],
    ),
}
every_call = pytest.mark.parametrize(("ours", "theirs", "shapes"), CALLS.values(), ids=CALLS)
main_calls = pytest.mark.parametrize(
    ("ours", "theirs", "shapes"), [CALLS[name] for name in ("broadcast", "gemm", "linear", "epilogue")]
)


def check_derivatives(function, inputs):
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


@every_call
def test_derivatives(ours, theirs, shapes, device):
    inputs = tensors(*shapes, device=device, requires_grad=True)
    assert_close(ours(*inputs), theirs(*inputs))
    check_derivatives(ours, inputs)


@pytest.mark.parametrize("real", [None, 0, 2])
def test_complex_derivatives(real):
    inputs = tensors((2, 3), (3, 2), (2,), dtype=torch.complex128)
    inputs = [(x.real if i == real else x).clone().requires_grad_() for i, x in enumerate(inputs)]
    check_derivatives(partial(anymul.gemm, alpha=1 + 2j, beta=-3j), inputs)


def test_gradients_of_a_layer_are_single_products_in_the_weights_layout(planned):
    x, weight, bias = tensors((5, 6, 3), (4, 3), (4,), requires_grad=True)
    _, gradient = torch.autograd.grad(anymul.linear(x, weight, bias), (x, weight), *tensors((5, 6, 4)))
    assert gradient.is_contiguous()
    assert [plan.problem.count for plan in planned] == [1, 1, 1]


def test_a_plan_made_without_gradients_does_not_lose_them_later():
    a, b = tensors((2, 3), (3, 2), requires_grad=True)
    with torch.no_grad():
        assert not anymul.matmul(a, b).requires_grad
    plan = anymul.plan(a, b)
    assert plan.kernel != "library"
    assert anymul.matmul(a, b).requires_grad and plan(a, b).requires_grad
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(a.detach(), a.detach())
        assert_close(forward_ad.unpack_dual(anymul.matmul(dual, b.detach())).tangent, a @ b)


def test_later_calls_of_a_kind_take_their_own_values_and_gradients():
    for alpha, followed in [(2.0, 0), (3.0, 0), (2.0, 1), (np.float64(0), 2), (5.0, 2)]:
        inputs = [x * alpha + 1 for x in tensors((2, 3), (3, 2), (2,))]
        leaf = inputs[followed].requires_grad_()
        result, expected = anymul.gemm(*inputs, alpha=alpha), alpha * inputs[0] @ inputs[1] + inputs[2]
        assert_close(result, expected)
        assert_close(torch.autograd.grad(result.sum(), leaf), torch.autograd.grad(expected.sum(), leaf))


@pytest.mark.parametrize("activation", [*ACTIVATIONS, lambda x: x * x])
def test_an_activation_is_the_same_with_gradients(activation):
    x, weight = tensors((2, 3), (4, 3))
    fused = anymul.linear(x, weight, activation=activation)
    assert_close(anymul.linear(x.requires_grad_(), weight, activation=activation), fused)


def test_gradients_reach_an_epilogues_arrays_and_pass_other_libraries_arrays():
    a, scales = torch.ones(2, 3, dtype=torch.int8), torch.ones(2, requires_grad=True)
    anymul.gemm(a, a.T, alpha=scales, dtype=torch.int32).sum().backward()
    assert scales.grad.tolist() == [6, 6]
    assert anymul.matmul(np.ones((2, 2), "f4"), scales).requires_grad


def test_an_unfused_epilogue_sees_sums_beyond_float16():
    a = torch.full((1, 4), 200.0, dtype=torch.float16, requires_grad=True)
    assert anymul.matmul(a, a.T, epilogue=anymul.epilogue(lambda acc: acc / 1000)).item() == 160


def test_out_takes_no_gradient_and_counts_as_a_change():
    a, b, out = tensors((2, 2), (2, 2), (2, 2))
    with pytest.raises(RuntimeError, match="out="):
        anymul.matmul(a.clone().requires_grad_(), b, out)
    loss = (out * a.clone().requires_grad_()).sum()
    anymul.matmul(a, b, out)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.parametrize("requires_grad", [False, True])
def test_autocast(device, requires_grad):
    x, weight, bias = tensors(
        (4, 8), (2, 8), (2,), dtype=torch.float32, device=device, requires_grad=requires_grad
    )
    assert anymul.linear(x, weight, bias).dtype == torch.float32
    with torch.autocast(device, torch.bfloat16):
        result = anymul.linear(x, weight, bias)
        assert_close(result, functional.linear(x, weight, bias), atol=0.03, rtol=0.01)
        assert anymul.linear(x, weight, dtype=torch.float32).dtype == torch.float32
        assert anymul.linear(x.double(), weight.double()).dtype == torch.float64
    if requires_grad:
        assert [g.dtype for g in torch.autograd.grad(result.sum(), (x, weight, bias))] == [torch.float32] * 3


@every_call
def test_vmap(ours, theirs, shapes):
    for mapped in range(len(shapes)):
        inputs = tensors(*[(*shape, 2) if i == mapped else shape for i, shape in enumerate(shapes)])
        axes = tuple(-1 if i == mapped else None for i in range(len(shapes)))
        assert_close(torch.vmap(ours, axes)(*inputs), torch.vmap(theirs, axes)(*inputs))


@main_calls
def test_nested_transforms(ours, theirs, shapes):
    def hessian(function):
        return torch.func.hessian(lambda *inputs: function(*inputs).sin().sum(), argnums=(0, 1))

    assert_close(hessian(ours)(*tensors(*shapes)), hessian(theirs)(*tensors(*shapes)))


def test_vmap_of_an_exact_product():
    a = torch.arange(12).reshape(3, 2, 2)
    assert_close(torch.vmap(partial(anymul.matmul, modulus=7))(a, a), a @ a % 7)


@main_calls
@pytest.mark.parametrize("requires_grad", [False, True])
def test_compile(ours, theirs, shapes, requires_grad, device):
    torch.compiler.reset()
    inputs = tensors(*shapes, device=device, requires_grad=requires_grad)
    result = torch.compile(lambda *given: ours(*given) + 1, fullgraph=True, backend="aot_eager")(*inputs)
    expected = theirs(*inputs) + 1
    assert_close(result, expected)
    if requires_grad:
        assert_close(torch.autograd.grad(result.sum(), inputs), torch.autograd.grad(expected.sum(), inputs))


def test_one_compiled_graph_takes_every_batch_size():
    compiled = torch.compile(anymul.linear, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (5, 6):
            inputs = tensors((rows, 3), (4, 3), (4,), requires_grad=True)
            assert_close(compiled(*inputs, "relu"), functional.linear(*inputs).relu())


def test_compiled_code_notices_another_epilogue():
    a, b = tensors((2, 3), (3, 2))
    compiled = torch.compile(
        lambda given: anymul.matmul(a, b, epilogue=given), fullgraph=True, backend="aot_eager"
    )

    def times(factor):
        return anymul.epilogue(lambda acc: acc * factor)

    for factor in (2, 3):
        assert_close(compiled(times(factor)), a @ b * factor)


def test_inductor_takes_a_plan():
    a, b = tensors((2, 3), (3, 2))
    plan = anymul.plan(a, b, precision="native", device="cpu")
    assert_close(torch.compile(lambda a, b: plan(a, b), fullgraph=True)(a, b), a @ b)


def test_an_exported_layer_survives_saving_and_still_trains():
    class Layer(torch.nn.Linear):
        def forward(self, x):
            return anymul.linear(x, self.weight, self.bias, "silu")

    layer, x, file = Layer(3, 2), torch.ones(4, 3), io.BytesIO()
    torch.export.save(torch.export.export(layer, (x,)), file)
    result = torch.export.load(file).module()(x)
    assert_close(result, layer(x))
    assert result.requires_grad


def test_tracers_record_one_fused_operator():
    ours, theirs, shapes = CALLS["epilogue"]
    ours(*tensors(*shapes))  # so that there is a plan to be misled by
    graph = make_fx(ours)(*tensors(*shapes))
    called = [node.target for node in graph.graph.nodes if node.op == "call_function"]
    assert called == [torch.ops.anymul.fused_matmul.default]
    inputs = [x + 1 for x in tensors(*shapes)]
    assert_close(graph(*inputs), theirs(*inputs))


@pytest.mark.parametrize(
    ("name", "shapes", "rest"),
    [
        ("matmul", [(2, 3), (3, 4)], ()),
        ("gemm", [(2, 3), (3, 4), (4,)], ()),
        ("linear", [(2, 3), (4, 3), (4,)], ("gelu",)),
        ("fused_matmul", [(2, 3), (3, 4)], ('[["sum",null],["scalar",0],["multiply",0,1]]\n[2.0]', [])),
    ],
)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_opcheck(name, shapes, rest, requires_grad):
    inputs = (*tensors(*shapes, requires_grad=requires_grad), *rest)
    assert set(torch.library.opcheck(getattr(torch.ops.anymul, name).default, inputs).values()) == {"SUCCESS"}


def test_tensors_with_a_meaning_of_their_own_keep_it():
    class Tagged(torch.Tensor):
        pass

    a, b = tensors((2, 3), (3, 2))
    assert type(anymul.matmul(a.as_subclass(Tagged), b)) is Tagged
    assert_close(anymul.gemm(a.to_sparse(), b, alpha=2), 2 * a @ b)
    assert_close(anymul.matmul(torch._efficientzerotensor((2, 3), dtype=b.dtype), b), a @ b * 0)
    on_meta = anymul.linear(a.to("meta"), a.to("meta"), activation="relu")
    assert (on_meta.shape, on_meta.device.type) == ((2, 2), "meta")


def test_errors_are_the_same_with_gradients():
    a, b = tensors((2, 3), (3, 2), requires_grad=True)
    for call in (
        lambda: anymul.matmul(a, a),
        lambda: anymul.matmul(a, b[0, 0]),
        lambda: anymul.gemm(a, b, torch.ones(4, 2, 2)),
        lambda: anymul.matmul(a, b.to("meta")),
    ):
        with pytest.raises(ValueError, match="matmul"):
            call()
    with pytest.raises(TypeError, match="cast"):
        anymul.matmul(a, b, dtype=torch.int32)


def test_an_epilogue_on_integers_follows_the_default_dtype():
    a = torch.full((2, 2), 4097, dtype=torch.int32)
    halved = anymul.epilogue(lambda acc: acc * 0.5 + 0.25)
    try:
        for default in (torch.float32, torch.float64, torch.float32):
            torch.set_default_dtype(default)
            rounded_once = ((a @ a).double() * 0.5 + 0.25).to(default)
            assert_close(anymul.matmul(a, a, epilogue=halved), rounded_once, atol=0, rtol=0)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_new_shape_with_gradients_keeps_its_signature():
    a, b, vector = tensors((2, 3), (5, 7), (3,), requires_grad=True)
    assert signature(a) == signature(b) != signature(vector)
    assert not isinstance(signature(a), tuple)
    with torch.no_grad():
        assert signature(a)[:-2] == signature(b.T)[:-2]
        assert signature(b.T)[-2:] == ((7, 5), (1, 7))


STORAGE_CALLS = {
    "anymul": lambda a, b, c, out: anymul.gemm(a, b, c, out=out),
    "accelerated": lambda a, b, c, out: (torch.addmm if a.ndim == 2 else torch.baddbmm)(c, a, b, out=out),
}


@pytest.mark.parametrize("way", ["anymul", "anymul in a mode", "accelerated", "handed back"])
@pytest.mark.parametrize("shrunk", range(4), ids=["a", "b", "bias", "out"])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_shrunken_storage_raises(way, shrunk, batch, device, set_environment):
    set_environment(ANYMUL_LIBRARY=int(way == "handed back"))
    call = STORAGE_CALLS["anymul" if "anymul" in way else "accelerated"]
    given = [torch.ones(2, *batch, 8, 16, device=device)[1, ..., ::2] for _ in range(4)]
    storage = given[shrunk].untyped_storage()
    needed = storage.nbytes() - 4
    contexts = {"anymul": nullcontext, "anymul in a mode": partial(FlopCounterMode, display=False)}
    with contexts.get(way, anymul.torch.accelerate)():
        storage.resize_(needed)
        for _ in range(2):
            assert (call(*given) == 9).all()
        for size in (needed - 1, given[shrunk].nbytes, 4, 0):
            storage.resize_(size)
            with pytest.raises(RuntimeError, match="storage"):
                call(*given)
        storage.resize_(needed)
        given[shrunk].fill_(1)
        assert (call(*given) == 9).all()


def test_a_storage_freed_before_the_backward_pass_raises():
    x, weight = tensors((4, 8), (8, 8), requires_grad=True)
    loss = anymul.matmul(x, weight).sum()
    weight.untyped_storage().resize_(0)
    for call in (loss.backward, lambda: anymul.matmul(x, weight)):
        with pytest.raises(RuntimeError, match="storage"):
            call()


def test_a_meta_operand_beside_a_real_one_is_refused():
    x, offsets = torch.ones(4, 4), torch.tensor([4])
    meta, weight = x.to("meta"), anymul.quantize(x, "int8")
    for call in (
        lambda: anymul.grouped_matmul(x, meta[None], offsets),
        lambda: anymul.grouped_matmul(x, x[None], offsets.to("meta")),
        lambda: anymul.nearest(x, meta),
        lambda: anymul.linear(x, weight.to(meta)),
        lambda: anymul.linear(x, weight, meta[0]),
        lambda: torch.ops.anymul.matmul(x, meta),
    ):
        with pytest.raises(ValueError, match="two devices"):
            call()


@pytest.mark.filterwarnings("ignore")
def test_a_chain_of_contractions_can_be_traced():
    traced = torch.jit.trace(lambda x: anymul.einsum("ij,jk,kl", x, x, x), torch.ones(3, 3))
    assert torch.equal(traced(2 * torch.ones(3, 3)), torch.full((3, 3), 72.0))
