"""Grouped and batch-invariant products of PyTorch's tensors."""

from types import SimpleNamespace

import pytest

import anymul
from anymul.backends.base import Unsupported
from anymul.dispatch import grouped

from .kernels import runs, shifted

torch = pytest.importorskip("torch")
OFFSETS = torch.tensor([2, 2, 7, 8], dtype=torch.int32)


def tensors(*shapes, **options):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, **options) for shape in shapes]


def by_loop(a, b, offsets, bias=None):
    parts = [a[run] @ b[i] + (0 if bias is None else bias[i]) for i, run in enumerate(runs(offsets.tolist()))]
    return torch.cat([*parts, a.new_zeros(len(a) - offsets[-1], b.shape[2])])


def with_gradients(function, *inputs):
    result = function(*inputs)
    (cotangent,) = tensors(result.shape, dtype=result.dtype)
    return result, *torch.autograd.grad(result, inputs, cotangent.to(result.device))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_derivatives_of_both_orders_and_modes(dtype):
    a, weights = tensors((9, 3), (4, 2, 3), dtype=dtype, requires_grad=True)

    def function(a, weights):
        return anymul.grouped_matmul(a, weights.mT, OFFSETS)

    assert torch.autograd.gradcheck(function, (a, weights), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, (a, weights), fast_mode=True)
    assert with_gradients(function, a, weights)[2].is_contiguous()


@pytest.mark.parametrize("shape", [(4, 1, 8), (4, 9, 1)])
def test_an_epilogue_is_differentiated(shape):
    inputs = tensors((9, 4), (4, 4, 8), shape, requires_grad=True)

    def expected(a, b, c):
        return by_loop(
            a, b, OFFSETS, [x[run] if len(x) > 1 else x for x, run in zip(c, runs(OFFSETS), strict=True)]
        )

    found = with_gradients(lambda a, b, c: anymul.grouped_matmul(a, b, OFFSETS, epilogue=shifted(c)), *inputs)
    torch.testing.assert_close(found, with_gradients(expected, *inputs))


def test_autocast_and_vmap():
    a, b = tensors((2, 9, 4), (4, 4, 8), requires_grad=True)
    with torch.autocast("cpu"):
        result = anymul.grouped_matmul(a[0], b, OFFSETS)
    torch.testing.assert_close(result, by_loop(a[0].bfloat16(), b.bfloat16(), OFFSETS))
    mapped = torch.vmap(lambda x: anymul.grouped_matmul(x, b, OFFSETS))(a)
    torch.testing.assert_close(mapped[1], by_loop(a[1], b, OFFSETS))


def test_compiled_without_a_graph_break():
    def layer(a, b, bias):
        return anymul.grouped_matmul(
            a, b, OFFSETS, epilogue=shifted(bias), batch_invariant=not bias.requires_grad
        )

    inputs = tensors((9, 4), (4, 4, 8), (4, 1, 8), requires_grad=True)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(with_gradients(compiled, *inputs), with_gradients(layer, *inputs))
    plain = [x.detach() for x in inputs]
    assert torch.equal(compiled(*plain), layer(*plain))


def test_accelerate_takes_grouped_mm_and_its_gradients(monkeypatch):
    inputs, kinds, multiply = tensors((8, 4), (4, 4, 8), requires_grad=True), [], grouped.multiply
    expected = with_gradients(lambda a, b: by_loop(a, b, OFFSETS), *inputs)
    monkeypatch.setattr(grouped, "multiply", lambda *given: kinds.append(given[0]) or multiply(*given))
    with anymul.accelerate("torch"):
        found = with_gradients(lambda a, b: torch._grouped_mm(a, b, OFFSETS), *inputs)
        with pytest.raises(RuntimeError):
            torch._grouped_mm(*inputs, OFFSETS[:3])
    torch.testing.assert_close(found, expected)
    assert sorted(kinds[:3]) == ["k", "m", "m"]


def test_accelerate_is_invariant_while_any_call_asks(set_environment):
    set_environment(ANYMUL_LIBRARY=1)
    x, weight, bias = tensors((70, 900), (16, 900), (16,))
    expected = anymul.linear(x, weight, bias, batch_invariant=True)
    plain = anymul.matmul(x, weight.T, batch_invariant=True)
    with anymul.accelerate("torch"):
        with anymul.accelerate(batch_invariant=True), anymul.accelerate("torch"):
            for rows in (slice(5, 6), slice(3, 9), slice(None)):
                assert torch.equal(torch.nn.functional.linear(x[rows], weight, bias), expected[rows])
            assert torch.equal(weight @ x[5], plain[5])
            assert torch.equal(torch.mm(x[:1], weight.T, out=torch.empty(0)), plain[:1])
            with pytest.raises(RuntimeError):
                x @ weight
        handed_back = x[5:6] @ weight.T
    assert torch.equal(handed_back, x[5:6] @ weight.T)
    with pytest.raises(ValueError, match="only 'torch'"):
        anymul.accelerate("numpy", batch_invariant=True)


def test_training_and_compiled_rows_have_the_bits_of_inference():
    x, weight, bias = tensors((70, 900), (16, 900), (16,), requires_grad=True)

    def layer(x, activation=None):
        return anymul.linear(x, weight, bias, activation, batch_invariant=True)

    with torch.no_grad():
        alone = layer(x[5:6])
    assert torch.equal(layer(x)[5:6], alone)
    assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(x)[5:6], alone)
    with pytest.raises(Unsupported, match="inside the kernel"):
        layer(x, "silu")


@pytest.mark.parametrize("model", ["Qwen3Moe", "GptOss"])
def test_a_transformers_model(model):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("transformers.integrations.moe")
    anymul.torch.register_experts()
    sizes = {"hidden_size": 16, "intermediate_size": 8, "moe_intermediate_size": 8, "head_dim": 8}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 32}
    outcomes, tokens = [], torch.arange(14).view(2, 7)
    for name in ("eager", "anymul"):
        torch.manual_seed(0)
        config = getattr(transformers, f"{model}Config")(
            **sizes, **counts, num_local_experts=4, num_experts_per_tok=2
        )
        network = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=name)
        for parameter in network.parameters():
            torch.nn.init.normal_(parameter, std=0.3)
        loss = network(tokens, labels=tokens).loss
        outcomes.append((loss, *torch.autograd.grad(loss, list(network.parameters()))))
    torch.testing.assert_close(*outcomes)
    from anymul.torch.experts.layer import _is_swiglu

    assert _is_swiglu(network.model.layers[0].mlp.experts) == (model != "GptOss")


@pytest.mark.gpu
def test_a_cuda_graph_follows_its_offsets():
    a, b = (x.cuda() for x in tensors((2400, 136), (4, 200, 136), dtype=torch.bfloat16))
    offsets, graph = OFFSETS.cuda(), torch.cuda.CUDAGraph()
    anymul.grouped_matmul(a, b.mT, offsets)
    with torch.cuda.graph(graph):
        result = anymul.grouped_matmul(a, b.mT, offsets)
    for values, meaning in (([700, 700, 701, 2000],) * 2, ([-3, 900, 5, 10**9], [0, 900, 900, 2400])):
        offsets.copy_(torch.tensor(values))
        graph.replay()
        expected = by_loop(a.float(), b.mT.float(), torch.tensor(meaning))
        torch.testing.assert_close(result.float(), expected, rtol=0.01, atol=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "tokens", "is_training", "has_bias"),
    [(torch.bfloat16, 300, True, False), (torch.bfloat16, 3, False, False), (torch.float32, 3, False, True)],
)
def test_experts_gather_their_rows_on_a_gpu(dtype, tokens, is_training, has_bias):
    """Expert 6 is on another rank."""
    from anymul.torch.experts import experts_forward

    shapes = (tokens, 320), (tokens, 3), (6, 272, 320), (6, 320, 136), (6, 272), (6, 320)
    inputs = [(x / 8).cuda().requires_grad_(is_training) for x in tensors(*shapes, dtype=dtype)]
    choices = torch.rand(tokens, 7, generator=torch.Generator().manual_seed(0)).topk(3).indices.cuda()

    def gate(rows):
        return torch.nn.functional.silu(rows[..., :136]) * rows[..., 136:]

    if not has_bias:  # which has passes of its own
        gate.__name__ = "_default_apply_gate"

    def by_anymul(x, shares, *weights):
        names = "gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias"
        flags = {"has_gate": True, "has_bias": has_bias, "is_transposed": False, "_apply_gate": gate}
        flags["act_fn"] = torch.nn.SiLU()
        return experts_forward(
            SimpleNamespace(**flags, **dict(zip(names, weights, strict=True))), x, choices, shares
        )

    def by_every_expert(*narrow):
        x, shares, up, down, up_bias, down_bias = (x.double() for x in narrow)
        rows = gate(x @ up.mT + has_bias * up_bias[:, None]) @ down.mT + has_bias * down_bias[:, None]
        weights = x.new_zeros(tokens, 7).scatter(1, choices, shares)[:, :6]
        return (rows * weights.T[..., None]).sum(0).to(dtype)

    outcomes = [[f(*inputs)] for f in (by_anymul, by_every_expert)]
    for outcome in outcomes if is_training else ():
        outcome += torch.autograd.grad(outcome[0].square().sum(), inputs[:4])
    for found, expected in zip(*outcomes, strict=True):
        assert (found - expected).abs().max() <= max(4 * torch.finfo(dtype).eps, 1e-5) * expected.abs().max()
