"""Quantised weights under autograd and `torch.compile`, and in a model's layers."""

import copy
import json
import runpy
from pathlib import Path

import pytest
from typer.testing import CliRunner

import anymul
from anymul.cli import app
from quantized import weights

torch = pytest.importorskip("torch")
nn, close = torch.nn, torch.testing.assert_close
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def network(device="cpu"):
    torch.manual_seed(0)
    with torch.device(device):
        return nn.Sequential(nn.Linear(200, 64), nn.ReLU(), nn.Linear(64, 24, bias=False))


def with_its_dequantised_twin(device, format="int4"):
    plain = network(device)
    model = anymul.torch.quantize(copy.deepcopy(plain), format)
    for index in (0, 2):
        plain[index].weight.data = model[index].weight
    return model, plain


@on_each_device
@pytest.mark.parametrize("format", ["int4", "gptq"])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_gradients_reach_the_activations_and_keep_no_copy(device, format, activation):
    x, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 2, 200), (24,)))
    quantized, saved = weights.weight(format, 24, 200).to(x), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        result = anymul.linear(x, quantized, bias, activation)
    expected = nn.functional.linear(x, quantized.dequantize().float(), bias)
    expected = nn.functional.silu(expected) if activation else expected
    close(result, expected, atol=1e-3, rtol=1e-4)
    close(*(torch.autograd.grad(y.sum(), (x, bias)) for y in (result, expected)), atol=1e-3, rtol=1e-4)
    assert max(saved) < 24 * 200


def test_transforms_autocast_and_a_numpy_weight():
    host, x = weights.weight("int4", 24, 200), torch.randn(4, 200)
    quantized, values = host.to(x), torch.tensor(host.dequantize())
    tolerances = {"atol": 1e-4, "rtol": 1e-4}
    close(anymul.linear(x, host), x @ values.T, **tolerances)
    close(torch.func.vmap(lambda row: anymul.linear(row, quantized))(x), x @ values.T, **tolerances)
    close(
        torch.func.jvp(lambda x: anymul.linear(x, quantized), (x,), (2 * x,))[1],
        2 * x @ values.T,
        **tolerances,
    )
    close(torch.func.jacrev(lambda row: anymul.linear(row, quantized))(x[0]), values)
    with torch.autocast("cpu"):
        close(anymul.linear(x, quantized), x @ values.T)
    compiled = torch.compile(lambda x: anymul.linear(x, quantized, x[0, :24], "relu"), backend="aot_eager")
    close(compiled(x), (x @ values.T + x[0, :24]).relu(), **tolerances)


@on_each_device
def test_a_model_trains_an_adapter_and_compiles(device):
    model, plain = with_its_dequantised_twin(device)
    adapter, x = nn.Linear(200, 200, device=device), torch.randn(4, 200, device=device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert not any(isinstance(layer, nn.Linear) for layer in model.modules())
    expected = torch.autograd.grad(plain(adapter(x)).square().sum(), [adapter.weight, plain[0].bias])
    for each in (model, compiled):
        close(torch.autograd.grad(each(adapter(x)).square().sum(), [adapter.weight, model[0].bias]), expected)
    close(torch.export.export(model, (x,)).module()(x), plain(x))
    with torch.no_grad():
        close(model(x), plain(x))
        close(model.bfloat16()(x.bfloat16()), plain.bfloat16()(x.bfloat16()), atol=0.02, rtol=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [4, 300])
def test_a_model_moves_and_is_captured_in_a_graph(rows):
    model, plain = (each.cuda() for each in with_its_dequantised_twin("cpu"))
    x, graph = torch.randn(rows, 200, device="cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(x)
        with torch.cuda.graph(graph):
            result = model(x)
        x.normal_()
        graph.replay()
        close(result, plain(x))
        close(model.cpu()(x.cpu()), result.cpu())


def test_a_state_dict_is_whole(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    model, x = anymul.torch.quantize(network(), "int4"), torch.randn(4, 200)
    model[0] = anymul.torch.QuantizedLinear(weights.weight("gptq", 64, 200), torch.randn(64))
    safetensors.save_file(model.state_dict(), tmp_path / "model.safetensors")
    torch.save(model.state_dict(), tmp_path / "model.pt")
    other, waiting = anymul.torch.quantize(network(), "nf4"), anymul.torch.quantize(network("meta"), "int8")
    other.load_state_dict(safetensors.load_file(tmp_path / "model.safetensors"))
    waiting.load_state_dict(torch.load(tmp_path / "model.pt", weights_only=True), assign=True)
    for each in (other, waiting, copy.deepcopy(model)):
        assert torch.equal(each(x), model(x)) and torch.equal(each[0].weight, model[0].weight)
    loaded = anymul.load_quantized(tmp_path)
    assert torch.equal(torch.tensor(loaded["2.weight"].dequantize()), model[2].weight)
    with pytest.raises(RuntimeError, match=r"'2\.weight': its shape is"):
        other.load_state_dict({key.replace("0.", "2."): x for key, x in model[:1].state_dict().items()})
    with pytest.raises(RuntimeError, match="Missing key"):
        other.load_state_dict(network().state_dict())


def test_which_layers_are_replaced():
    shared = nn.Linear(32, 32)
    model = nn.ModuleDict({"a": shared, "b": shared, "gate": nn.Linear(32, 2), "bad": nn.Linear(32, 2)})
    model["bad"].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="layer 'bad'"):
        anymul.torch.quantize(model, "int8")
    with pytest.raises(ValueError, match="name like 'gait'"):
        anymul.torch.quantize(model, "int8", skip=["gait"])
    assert model["a"] is shared
    anymul.torch.quantize(model, "int8", skip=["g*", "bad"])
    assert model["a"] is model["b"] is not shared and type(model["gate"]) is nn.Linear
    block, x = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval(), torch.randn(1, 4, 32)
    with torch.no_grad():  # its fast path reads the weights, and calls no layer
        close(block(x), anymul.torch.quantize(block, "int8")(x), atol=0.05, rtol=0)


def test_the_example_on_a_tiny_model():
    transformers = pytest.importorskip("transformers")
    script = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "quantised_model.py"))
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=101)
    ).eval()
    plain, (_, _, ours, theirs) = script["compare"](model, torch.arange(20)[None], ["int4"], 2)
    assert ours == pytest.approx(theirs, rel=1e-5) and ours == pytest.approx(plain[2], rel=0.02)


def test_the_bench(tmp_path):
    arguments = ["bench", "quantized", "--device=cpu", "--small", "--only=int4", "--budget=0"]
    outcome = CliRunner().invoke(app, [*arguments, f"--json={tmp_path / 'times.json'}"])
    (result,) = json.loads((tmp_path / "times.json").read_text())["results"]
    assert outcome.exit_code == 0 and result["passed"] and len(result["seconds"]) == 3


def test_the_bench_takes_the_layers_of_shapes(tmp_path):
    arguments = ["bench", "quantized", "3x96x256", "--device=cpu", "--only=int4", "--budget=0"]
    outcome = CliRunner().invoke(app, [*arguments, f"--json={tmp_path / 'times.json'}"])
    (result,) = json.loads((tmp_path / "times.json").read_text())["results"]
    assert outcome.exit_code == 0 and result["passed"] and "3x96x256" in outcome.output
