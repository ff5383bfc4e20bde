"""The native gates before `accelerate()`'s kernels, and what they assume of PyTorch's dispatcher."""

import gc
import subprocess
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import anymul
from anymul.api.acceleration import Acceleration
from anymul.api.profile import Profile
from anymul.backends.base import Unavailable
from anymul.torch import acceleration, dispatcher, routing, small_products

pytestmark = pytest.mark.skipif(not dispatcher.is_pinned(), reason="no gates on this platform or release")
every_operator = pytest.mark.parametrize("operator", routing.OPERATORS, ids=lambda x: x.name)


@pytest.fixture(autouse=True)
def library_allowed(set_environment):
    set_environment(ANYMUL_LIBRARY=1)


@pytest.fixture
def entered(monkeypatch):
    """The tensors that the Python kernels look at from now on. The gates are open."""
    with anymul.torch.accelerate():
        torch.ones(2, 2) @ torch.ones(2, 2)
    tensors, signature = [], acceleration.memory_signature
    monkeypatch.setattr(acceleration, "memory_signature", lambda x: tensors.append(x) or signature(x))
    return tensors


def overload(operator):
    name, _, variant = operator.name.partition(".")
    return getattr(getattr(torch.ops.aten, name), variant or "default")


def call_of(operator, device, dtype=torch.float32):
    """Return a small call of the operator, and its tensors by name."""
    shapes = {
        (2, 2): ((3, 4), (4, 5)),
        (3, 3): ((2, 3, 4), (2, 4, 5)),
        (2, 1): ((3, 4), (4,)),
        (1, 1): (4, 4),
    }
    torch.manual_seed(0)
    a, b = (torch.randn(shape, dtype=dtype, device=device) for shape in shapes[operator.ranks])
    c, out = (torch.ones(routing.result_shape(a, b), dtype=dtype, device=device) for _ in range(2))
    given = {"a": a, "b": b, "c": c, "beta": 2, "alpha": -0.5, "out": out}
    positional = [given[name] for name in operator.arguments if name in ("a", "b", "c")]
    named = {name: given[name] for name in operator.arguments[len(positional) :]}
    tensors = {name: given[name] for name in operator.arguments if torch.is_tensor(given[name])}
    return partial(overload(operator), *positional, **named), tensors


@every_operator
def test_the_arguments_are_those_of_the_schema(operator):
    kinds = [(x.name, str(x.type)) for x in overload(operator)._schema.arguments]
    assert [name if kind == "number" else kind for name, kind in kinds] == [
        name if name in ("beta", "alpha") else "Tensor" for name in operator.arguments
    ]


def test_a_native_kernel_reads_back_as_it_was_registered():
    """This pins the first two words of a KernelFunction, and the way to one from Python."""
    before, marker = torch._C._dispatch_dump("aten::mm"), dispatcher.address_of("aoti_torch_get_dim")
    with acceleration._overriding_quietly():
        library = dispatcher.Library("CPU")
        library.impl("mm", marker)
    found = dispatcher.boxed(torch.library.get_kernel("aten::mm", "CPU"))
    library.close()
    assert found == (0, marker)
    assert torch._C._dispatch_dump("aten::mm") == before


@every_operator
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex128], ids=str)
def test_a_small_product_gets_pytorchs_bits_without_python(operator, dtype, device, entered):
    call, _ = call_of(operator, device, dtype)
    expected = call().clone()
    with anymul.torch.accelerate():
        assert torch.equal(call(), expected)
    assert not entered


def test_arguments_are_found_above_others_on_the_stack(entered):
    """TorchScript keeps all its values on one stack."""
    unit = torch.jit.CompilationUnit("def f(c, a):\n return torch.addmm(c, c, torch.mm(a, a))\n")
    x = torch.ones(2, 2)
    with anymul.torch.accelerate():
        assert unit.f(x, x).tolist() == [[5, 5], [5, 5]]
    assert not entered


_CPU_DEPTH = int(small_products.limits("CPU", torch.float32).multiplications) // 64**2  # by the processor
# Matrices, M, K and N just within one of the limits, and just past it.
EDGES = {
    "cpu": [
        (torch.float32, (1, 64, _CPU_DEPTH, 64), (1, 64, _CPU_DEPTH + 1, 64)),
        (torch.float32, (1, 1, 393_215, 1), (1, 1, 393_216, 1)),
        (torch.float32, (128, 2, 2, 2), (129, 2, 2, 2)),
        (torch.float64, (1, 64, 64, 64), (1, 64, 64, 65)),
        (torch.int64, (4, 16, 16, 16), (4, 17, 16, 16)),
    ],
    "cuda": [
        (torch.float32, (1, 1000, 488, 1000), (1, 1000, 489, 1000)),
        (torch.float16, (1, 976, 2024, 976), (1, 976, 2025, 976)),
        (torch.bfloat16, (1, 1, 4096, 8189), (1, 1, 4096, 8190)),
        (torch.float32, (16384, 8, 8, 8), (16385, 8, 8, 8)),
        (torch.float64, (2, 4, 2048, 4), (2, 4, 2049, 4)),
    ],
}


def test_the_gate_and_python_draw_the_same_line(device, entered, monkeypatch):
    monkeypatch.setattr(routing, "planner", lambda *_: lambda numbers: routing.LEFT)  # so nothing compiles
    for dtype, within, past in EDGES[device]:
        for (count, m, k, n), is_small in ((within, True), (past, False)):
            a, b = (torch.ones(count, *x, dtype=dtype, device=device) for x in ((m, k), (k, n)))
            entered.clear()
            with anymul.torch.accelerate():
                assert (torch.bmm(a, b) == k).all()
            assert (not entered) == small_products.is_small(device.upper(), (3, 3), a, b) == is_small


def test_integers_on_a_gpu_are_never_small():
    assert not small_products.limits("CUDA", torch.int32).admit((0, 1, 1), (0, 1, 1))


@every_operator
def test_a_tensor_past_its_storage_raises(operator, device, entered):
    with anymul.torch.accelerate():
        for name in call_of(operator, device)[1]:
            call, tensors = call_of(operator, device)
            storage = tensors[name].untyped_storage()
            for size in (storage.nbytes() - 1, 0):
                storage.resize_(size)
                with pytest.raises(RuntimeError, match="storage was freed"):
                    call()


ODD_CALLS = {
    "shapes": lambda x: x @ x[:2],
    "dtypes": lambda x: x @ x.double(),
    "ranks": lambda x: torch.bmm(x[0, 0], x),
    "bool": lambda x: x.bool() @ x.bool(),
    "addend": lambda x: torch.addmm(x[:2], x, x),
    "alpha": lambda x: torch.addmm(x, x, x, alpha=1j),
    "out": lambda x: torch.mm(x, x, out=x.double()),
    "resized out": lambda x: torch.mm(x, x, out=x.new_ones(2)),
    "empty out": lambda x: torch.mm(x, x, out=x.new_ones(0)),
    "undefined": lambda x: torch.ops.aten.mv(x, None),
    "no depth": lambda x: x[:, :0] @ x[:0],
    "no rows": lambda x: x[:0] @ x,
    "devices": lambda x: x @ x.cpu(),
    "negative bit": lambda x: (1j * x).conj().imag @ x,
    "conjugate bit": lambda x: torch.dot((1j * x[0]).conj(), 1j * x[0]),
    "zero tensor": lambda x: (torch._efficientzerotensor((3, 3), device=x.device) @ x).clone(),
    "sparse": lambda x: x.to_sparse() @ x,
    "vmap": lambda x: torch.vmap(torch.dot)(x, x),
}


@pytest.mark.parametrize("call", ODD_CALLS.values(), ids=ODD_CALLS)
def test_results_errors_and_warnings_are_pytorchs(call, device, entered, capfd):
    def outcome():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                return call(torch.ones(3, 3, device=device)).tolist(), [str(x.message) for x in caught]
            except RuntimeError as error:
                return type(error), str(error)

    outcome()  # some warnings come only once
    expected = outcome()
    with anymul.torch.accelerate():
        assert outcome() == expected
    assert not capfd.readouterr().err


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_an_exception_from_either_kernel_passes_and_frees_the_operands(error, entered, monkeypatch):
    def interrupted(tensor):
        raise KeyboardInterrupt

    monkeypatch.setattr(acceleration, "memory_signature", interrupted)
    a = torch.ones(1024 if error is KeyboardInterrupt else 2, 100)
    storage = weakref.ref(a.untyped_storage())
    with anymul.torch.accelerate(), pytest.raises(error):
        torch.mm(a, a)
    del a
    gc.collect()
    assert storage() is None


def test_gradients_and_threads_work_through_it(device, entered):
    x = torch.ones(4, 4, device=device, requires_grad=True)
    with anymul.torch.accelerate(), ThreadPoolExecutor(4) as pool:
        gradients = pool.map(lambda _: torch.autograd.grad(torch.addmm(x, x, x).sum(), x)[0], range(40))
        assert all((gradient == 9).all() for gradient in gradients)
    assert not entered


def test_a_mode_still_sees_a_small_product(entered):
    with anymul.torch.accelerate(), FlopCounterMode(display=False) as counter:
        torch.ones(4, 4) @ torch.ones(4, 4)
    assert counter.get_total_flops() == 128
    assert not entered


@pytest.mark.gpu
def test_a_cuda_graph_captures_a_small_product(entered):
    x, graph = torch.ones(8, 8, device="cuda"), torch.cuda.CUDAGraph()
    with anymul.torch.accelerate():
        x @ x
        with torch.cuda.graph(graph):
            result = x @ x
    x.fill_(2)
    graph.replay()
    assert (result == 32).all()
    assert not entered


def test_forbidding_the_library_shuts_the_gates(entered, planned, set_environment):
    x = torch.ones(4, 4)
    with anymul.torch.accelerate():
        x @ x
        assert not planned
        set_environment(ANYMUL_LIBRARY=0)
        x @ x
        assert len(planned) == 1
        set_environment(ANYMUL_LIBRARY=1)
        x @ x
        entered.clear()
        x @ x
    assert not entered


def test_a_profile_sees_small_products(entered):
    x, profile = torch.ones(4, 4), Profile()
    with Acceleration(["torch"], profile):
        x @ x
    assert len(profile.calls) == 1


@pytest.mark.parametrize("obstacle", ["release", "symbol", "executable memory"])
def test_python_serves_alone_where_no_gate_can_be_had(obstacle, entered, planned, monkeypatch):
    def refuse():
        raise Unavailable("this process may not make memory executable")

    if obstacle == "release":
        monkeypatch.setattr(torch, "__version__", "2.110.0")
    elif obstacle == "symbol":
        monkeypatch.setitem(dispatcher._PARAMETERS, "no_such_function", ())
    else:
        monkeypatch.setattr("anymul.torch.gates._records", refuse)
    x = torch.ones(4, 4)
    with anymul.torch.accelerate():
        assert (x @ x == 4).all()
        entered.clear()
        x @ x
    assert entered
    assert not planned


def test_a_program_may_fork_and_exit_without_undoing_and_nothing_is_printed():
    program = """if True:
        import atexit, os, torch
        a, b = torch.ones(4, 4), torch.ones(200, 2, 2)
        atexit.register(lambda: print(int((a @ a).sum() + (b @ b).sum())))
        import anymul.torch
        torch.set_warn_always(True)
        torch.set_num_threads(1)
        anymul.torch.accelerate()
        assert torch.is_warn_always_enabled()
        a @ a
        if os.fork():
            assert os.wait()[1] == 0
        assert (a @ a == 4).all() and (b @ b == 2).all()
    """
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", program]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (ran.returncode, ran.stdout.split(), ran.stderr) == (0, ["1664", "1664"], "")
