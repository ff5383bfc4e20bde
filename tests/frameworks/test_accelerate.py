"""`anymul.torch.accelerate()`."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import anymul
from anymul.dispatch import plan_cache


def test_forward_and_backward_passes_are_taken(planned, device):
    layer, x = torch.nn.Linear(3, 4, device=device), torch.ones(2, 5, 3, device=device, requires_grad=True)
    with anymul.torch.accelerate():
        (layer(x) * 1).sum().backward()  # a dense gradient, so that each product has a layout of its own
    assert [bool(plan.problem.epilogue) for plan in planned] == [True, False, False]
    assert_close(layer.weight.grad, torch.full_like(layer.weight, 10))


def test_it_is_undone_by_the_last_to_leave(planned):
    def is_taken():
        before = len(planned)
        plan_cache.forget()
        torch.ones(2, 3) @ torch.ones(3, 2)
        return len(planned) > before

    kernels = torch._C._dispatch_dump("aten::mm")
    with pytest.raises(KeyError), anymul.torch.accelerate():
        plain = anymul.torch.accelerate()
        with anymul.torch.accelerate():
            assert is_taken()
        raise KeyError
    assert is_taken()
    plain.undo()
    plain.undo()
    assert not is_taken()
    assert torch._C._dispatch_dump("aten::mm") == kernels


def test_other_threads_are_taken_too(planned):
    with anymul.torch.accelerate():
        thread = threading.Thread(target=torch.mm, args=(torch.ones(2, 3), torch.ones(3, 2)))
        thread.start()
        thread.join()
    assert len(planned) == 1


BAD_CALLS = {
    "shapes": lambda x: x @ x[:2],
    "dtypes": lambda x: x @ x.double(),
    "ranks": lambda x: torch.mm(x[None], x),
    "batches": lambda x: torch.bmm(x[None], x.expand(2, 3, 3)),
    "bool": lambda x: x.bool() @ x.bool(),
    "addend": lambda x: torch.addmm(x[:2], x, x),
    "unread addend": lambda x: torch.addmm(x[:2].cpu(), x.cpu(), x.cpu(), beta=0),
    "alpha": lambda x: torch.addmm(x, x, x, alpha=1j),
    "out": lambda x: torch.mm(x, x, out=x.double()),
}


@pytest.mark.parametrize("call", BAD_CALLS.values(), ids=BAD_CALLS)
def test_errors_are_pytorchs(call, device):
    x = torch.ones(3, 3, device=device)
    with pytest.raises(RuntimeError) as expected:
        call(x)
    with anymul.torch.accelerate(), pytest.raises(expected.type) as raised:
        call(x)
    assert str(raised.value) == str(expected.value)


def test_layers_of_one_shape_are_told_apart(device):
    values = torch.arange(17.0, device=device)
    x, shifted = values[:16].view(4, 4), values[1:17].view(4, 4)
    calls = [(x[0], x, x), (x[1], x, x), (x[0], x.T, x), (x, x, x), (x[0], shifted, x), (x[:, :1], x, x)]
    calls += [(shifted[0], x, x), (x[0], x, x.T), (x[0], x, shifted), (x[0], x[:1], x), (x[0], x[1:2], x)]
    calls += [
        (x[0], x[:, :0], x[:0]),
        (x[0], x[:0], x),
        tuple(tensor.double() for tensor in calls[0]),
        calls[0],
    ]

    def results():
        twice = [call for call in calls for _ in range(2)]
        return [(torch.addmm(*call), call[1] @ call[2], torch.addmm(*call, alpha=2)) for call in twice]

    expected = results()
    with anymul.torch.accelerate():
        assert_close(results(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_a_repeated_product_reads_its_own_tensors(dtype, device):
    weight, stack = (
        torch.randn(4, 8, dtype=dtype, device=device),
        torch.ones(3, 8, 1, dtype=dtype, device=device),
    )

    def results():
        for seed in range(3):
            torch.manual_seed(seed)
            x = torch.randn(2, 4, dtype=dtype, device=device)
            yield x @ weight, x.conj() @ weight, x[0] @ weight, x[0] @ weight[:, 0], x @ x.T
            yield weight @ stack[0, :, 0], torch.bmm(weight.expand(3, 4, 8), stack), x @ weight.conj()

    expected = list(results())
    with anymul.torch.accelerate():
        assert_close(list(results()), expected)


@pytest.mark.gpu
def test_a_layer_runs_on_the_callers_stream_in_any_thread():
    layer, x = torch.nn.Linear(3072, 768, device="cuda"), torch.ones(1, 3072, device="cuda")
    expected, graph = layer(2 * x), torch.cuda.CUDAGraph()
    with anymul.torch.accelerate(), torch.no_grad(), ThreadPoolExecutor(1) as thread:
        first = layer(x)
        assert torch.equal(
            thread.submit(torch.addmm, layer.bias.data, x, layer.weight.data.T).result(), first
        )
        with torch.cuda.graph(graph):
            captured = layer(x)
    x *= 2
    graph.replay()
    assert_close(captured, expected)


def test_a_product_like_a_gram_matrix_is_not_mirrored():
    x = torch.arange(32.0).view(4, 8)
    y = x.flip(0)
    expected = [x @ x.T, y @ x.T] * 2
    with anymul.torch.accelerate():
        assert_close([left @ x.T for left in (x, y, x, y)], expected)


def test_out_is_filled_or_resized(planned):
    x, out, empty = torch.ones(3, 3), torch.zeros(3, 3), torch.empty(0)
    with anymul.torch.accelerate():
        assert torch.addmm(x, x, x, alpha=2, out=out) is out
        torch.mm(x, x, out=empty)
    assert (out == 7).all() and empty.tolist() == [[3] * 3] * 3 and len(planned) == 1


@pytest.mark.parametrize(("setting", "precision"), [("highest", "full"), ("high", "tf32")])
def test_it_follows_the_float32_precision(planned, setting, precision, device):
    x = torch.ones(3, 3, device=device)
    with anymul.torch.accelerate():
        x[:2] @ x
        torch.set_float32_matmul_precision(setting)
        try:
            x[:2] @ x
        finally:
            torch.set_float32_matmul_precision("highest")
    assert planned[-1].problem.precision == precision


def test_autocast_and_transforms_pass_through(planned):
    x = torch.ones(2, 3, 3)
    with anymul.torch.accelerate():
        with torch.autocast("cpu", torch.bfloat16):
            assert (x @ x).dtype == torch.bfloat16
        assert planned[0].problem.dtype.name == "bfloat16"
        assert_close(torch.vmap(torch.func.grad(lambda m: (m @ m).sum()))(x), 6 * x)
        assert_close(torch.func.jvp(lambda m: m @ m, (x,), (x,))[1], 6 * x)


def test_small_products_and_the_library_kernel_are_left_to_pytorch(planned, set_environment):
    set_environment(ANYMUL_LIBRARY=1)
    small, large = torch.ones(4, 4), torch.ones(200, 200)
    with anymul.torch.accelerate():
        assert_close(small @ small, 4 * small)
        assert_close(anymul.matmul(large, large, kernel="library"), 200 * large)
        assert not planned
        assert_close(large @ large, 200 * large)
    assert len(planned) == 1


def through_flop_counter(function, *inputs):
    with FlopCounterMode(display=False):
        return function(*inputs)


def through_selective_checkpoint(function, *inputs):
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    return checkpoint(function, *inputs, use_reentrant=False, context_fn=contexts)


def through_compile(function, *inputs):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager")(*inputs)


@pytest.mark.parametrize("through", [through_flop_counter, through_selective_checkpoint, through_compile])
def test_conjugate_and_negative_bits_are_seen_in_every_mode(through, device, planned):
    def products(a, b):
        real = b.real.contiguous()
        return (
            a @ b + a.conj() @ b + a @ b.conj(),
            torch.addmm(b, a, b) + torch.addmm(b.conj(), a, b),
            a.imag @ real + 2 * (a.conj().imag @ real),
            a[0] @ b[0] + a[0].conj() @ b[0],
        )

    torch.manual_seed(0)
    a, b = torch.randn(2, 64, 64, dtype=torch.complex64, device=device)
    expected = through(products, a, b)
    with anymul.torch.accelerate():
        for _ in range(2):
            assert_close(through(products, a, b), expected, atol=1e-3, rtol=1e-4)
    assert planned


def test_a_mode_can_multiply_with_anymul_and_see_the_conjugate_bit(device):
    class Replacing(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            return (anymul.matmul if function is torch.ops.aten.mm.default else function)(*args, **kwargs)

    torch.manual_seed(0)
    a, b = torch.randn(2, 64, 64, dtype=torch.complex64, device=device)
    pairs = [(a, b), (a.conj(), b), (a.imag, b.real), (a.conj().imag, b.real)] * 2
    with Replacing():
        results = [left @ right for left, right in pairs]
    assert_close(results, [left @ right for left, right in pairs], atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("library", [0, 1])
def test_forward_mode_and_tensors_without_memory(library, set_environment, device):
    set_environment(ANYMUL_LIBRARY=library)
    torch.manual_seed(0)
    x, w, t = torch.randn(3, 64, 64, dtype=torch.float64, device=device)
    zeros = torch._efficientzerotensor((65, 64), dtype=x.dtype, device=device)[1:]

    def results():
        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(torch.addmm(w[0], forward_ad.make_dual(x, t), w))
        return (
            dual,
            torch.func.jvp(lambda x: x @ w, (x,), (t,)),
            torch.func.jvp(lambda c: torch.addmm(c, x, w), (x,), (t,)),
            torch.func.hessian(lambda s: ((s * x) @ w).sin().sum())(x[0, 0]),
            torch.func.functionalize(torch.mm)(x, w),
            [(zeros @ w).clone(), torch.addmm(zeros, x, w), torch.addmm(x, zeros, w)],
        )

    expected = results()
    with anymul.torch.accelerate():
        assert_close([results(), results()], [expected, expected])


@pytest.mark.parametrize("missing", ["triton", "cuda.bindings"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_cuda_tensors_stay_with_pytorch_where_a_package_is_missing(missing, device, tmp_path):
    """Without a GPU, tensors that claim to be on one stand in."""
    program = f"""if True:
        import sys, torch
        sys.modules[{missing!r}] = None
        import anymul.torch
        x = torch.ones(64, 64, device={device!r})
        if not x.is_cuda:
            torch.Tensor.is_cuda, torch.Tensor.is_cpu = True, False
            torch.Tensor.device = torch.device("cuda:0")
        with anymul.torch.accelerate():
            print((x @ x).sum().item())
    """
    environment = {**os.environ, "ANYMUL_CACHE_DIR": str(tmp_path)}
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=environment)
    assert ran.stdout.split() == ["262144.0"], ran.stderr
