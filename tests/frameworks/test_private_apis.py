"""What anymul assumes of its dependencies' private APIs. A failure here points at one function to mend."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import anymul
from anymul.arrays import numpy_private, torch_private
from anymul.arrays.torch import memory_signature

PRIVATE_USES = {
    "arrays/torch_private.py": r"(?<![\w\"])(torch|forward_ad)(\.\w+)*\._(?!_)",
    "arrays/jax_private.py": r"\bjax\.(_src|core|experimental|extend)|unsafe_buffer_pointer",
    "arrays/numpy_private.py": r"\b(np|numpy)\._(?!_)|__basicsize__",
    "arrays/cupy.py": r"\bcupy(\.\w+)*\._(?!_)",
}


@pytest.mark.parametrize(("home", "pattern"), PRIVATE_USES.items(), ids=PRIVATE_USES)
def test_private_names_stand_in_one_module(home, pattern):
    """The scoreboard and the accuracy checks call their peers' private kernels, and are not searched."""
    root = Path(anymul.__file__).parent
    files = [
        path for path in root.rglob("*.py") if path.relative_to(root).parts[0] not in ("bench", "accuracy")
    ]
    assert [str(path.relative_to(root)) for path in files if re.search(pattern, path.read_text())] == [home]


def within(context):
    def run(function, x):
        with context():
            function(x)

    return run


THREAD_STATES = {
    "dispatch_mode_count": within(lambda: FlopCounterMode(display=False)),
    "in_pre_dispatch_mode": lambda function, x: make_fx(function, pre_dispatch=True)(x),
    "transforms_active": lambda function, x: torch.vmap(function)(x),
    "is_jit_tracing": lambda function, x: torch.jit.trace(function, x, check_trace=False),
    "any_autocast_enabled": within(lambda: torch.autocast("cpu")),
    "in_dual_level": within(forward_ad.dual_level),
}


@pytest.mark.parametrize(("name", "enter"), THREAD_STATES.items(), ids=THREAD_STATES)
def test_pytorch_reports_the_threads_state(name, enter):
    ask, answers = getattr(torch_private, name), []
    enter(lambda x: answers.append(bool(ask())) or x + 1, torch.ones(2))
    assert answers == [True] and not ask()


def test_pytorchs_contexts_suspend_autocast_and_autograd():
    x = torch.ones(2, 2, requires_grad=True)
    with torch.autocast("cpu"), torch_private.without_autocast():
        assert (x @ x).dtype == torch.float32
    with torch_private.below_autograd():
        assert not (x @ x).requires_grad


@pytest.mark.parametrize(("kind", "backend"), [("cpu", "mkldnn"), ("cuda", "cuda")])
def test_pytorchs_float32_setting_is_the_public_one(kind, backend):
    public = getattr(torch.backends, backend).matmul
    public.fp32_precision = "none"  # the default, which inherits
    assert torch_private.FLOAT32_SETTINGS[kind]() == public.fp32_precision == "none"
    with torch.backends.flags(fp32_precision="tf32"):
        assert torch_private.FLOAT32_SETTINGS[kind]() == public.fp32_precision == "tf32"


def test_pytorch_allocates_the_layout_that_is_asked_for(device):
    x = torch_private.empty_strided(device)((2, 3), (1, 2), torch.int16)
    assert (x.shape, x.stride(), x.dtype, x.device.type) == ((2, 3), (1, 2), torch.int16, device)
    assert x.untyped_storage().nbytes() == 12 and x.data_ptr() % 16 == 0


@pytest.mark.gpu
def test_pytorchs_raw_stream_is_the_current_one():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert torch_private.raw_stream(stream.device.index)() == stream.cuda_stream


def test_pytorch_answers_for_the_cpus_16_bit_kernels():
    assert {type(torch_private.onednn_supports(t)) for t in (torch.float16, torch.bfloat16)} == {bool}
    assert torch_private.cpu_sums_in_float16() is False


def test_dynamo_skips_a_hidden_function():
    def hidden(x):
        return x + torch.compiler.is_compiling()

    torch_private.hide_from_dynamo(hidden)
    outer = torch.compiler.disable(lambda x: hidden(x), recursive=False)
    assert torch.compile(lambda x: outer(x), backend="eager")(torch.zeros(())) == 0


def test_pytorchs_plain_apply_records_the_function():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: 2 * grad)

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(torch_private.plain_apply(Doubled)(x), x) == (2,)


def test_pytorchs_tracing_types_are_what_a_compiler_passes():
    seen = set()

    @torch.compiler.allow_in_graph
    def note(x):
        seen.add(type(x))
        return x + 1

    torch.compile(lambda x: note(x), backend="aot_eager")(torch.ones(2))
    assert seen == set(torch_private.TRACING_TYPES)


def test_tensors_without_memory_have_no_memory_signature():
    x = torch.ones(3, 3)
    others = [torch._efficientzerotensor((3, 3)), x.to("meta"), torch._to_functional_tensor(x)]
    others += [others[0][1:], others[1][1:], others[1][:0], x.to_sparse(), x.to_mkldnn()]
    assert memory_signature(x) and memory_signature(x[:0])
    assert [memory_signature(tensor) for tensor in others] == [None] * len(others)


def test_numpys_object_holds_its_address_and_flags_where_they_are_read():
    whole = np.zeros((4, 6))
    unaligned = np.zeros(17, "u1")[1:].view("f8")
    for array in (
        whole,
        whole[::-1, 1:],
        whole.view(np.matrix),
        np.broadcast_to(whole, (2, 4, 6)),
        unaligned,
    ):
        assert numpy_private.address(array) == array.ctypes.data
        bits = array.flags.num & numpy_private.ALIGNED_AND_WRITEABLE
        assert bits.bit_count() == array.flags.aligned + array.flags.writeable
