"""The `library` kernel keeps full precision under the libraries' own settings, and changes none of them."""

import os
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch.overrides import TorchFunctionMode

import anymul
from anymul import backends

CUBLAS, ONEDNN = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul


@pytest.fixture(autouse=True)
def library_allowed(set_environment):
    set_environment(ANYMUL_LIBRARY=1)
    yield
    torch.set_float32_matmul_precision("highest")
    CUBLAS.fp32_precision = ONEDNN.fp32_precision = "none"


@contextmanager
def setting(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def legacy(precision):
    torch.set_float32_matmul_precision(precision)
    yield


def settings():
    return (
        CUBLAS.fp32_precision,
        ONEDNN.fp32_precision,
        CUBLAS.allow_fp16_accumulation,
        CUBLAS.allow_fp16_reduced_precision_reduction,
        CUBLAS.allow_bf16_reduced_precision_reduction,
    )


class Watch(TorchFunctionMode):
    """Notes the settings at each of PyTorch's calls, as another thread might find them."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.add(settings())
        return function(*args, **(kwargs or {}))


LOWERINGS = {
    "flags": partial(torch.backends.flags, fp32_precision="tf32"),
    "high": partial(legacy, "high"),
    "medium": partial(legacy, "medium"),
    "allow_tf32": partial(setting, CUBLAS, "allow_tf32", True),
    "cublas": partial(setting, CUBLAS, "fp32_precision", "tf32"),
    "onednn": partial(setting, ONEDNN, "fp32_precision", "bf16"),
}


@pytest.mark.parametrize("lowering", LOWERINGS.values(), ids=LOWERINGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_float32_keeps_its_precision_and_the_settings_stay(lowering, dtype, device):
    x = torch.full((256, 256), 1 + 2**-12, dtype=dtype, device=device)
    multiply = partial(anymul.matmul, x, torch.eye(256, dtype=dtype, device=device), kernel="library")
    assert torch.equal(multiply(), x)
    with lowering(), Watch() as watch:
        chosen = settings()
        assert torch.equal(multiply(), x)
    assert watch.seen == {chosen}


def test_an_inherited_setting_ends_with_its_block(device):
    x = torch.ones(8, 8, device=device)
    CUBLAS.fp32_precision = ONEDNN.fp32_precision = "none"
    before = settings()
    with torch.backends.flags(fp32_precision="tf32"):
        anymul.matmul(x, x, kernel="library")
    assert settings() == before


def test_anymuls_kernel_stands_in_while_the_chosen_library_is_lowered(monkeypatch, device):
    monkeypatch.setattr(backends.find(device), "measured", False)
    torch.manual_seed(0)
    a, b = torch.randn(2, 1024, 1024, device=device)
    assert anymul.plan(a, b).kernel == "library"
    native = anymul.matmul(a, b)
    with setting(CUBLAS, "fp32_precision", "tf32"), setting(ONEDNN, "fp32_precision", "bf16"):
        stand_in = anymul.matmul(a, b)
    assert torch.equal(anymul.matmul(a, b), native)
    monkeypatch.setenv("ANYMUL_LIBRARY", "0")
    assert torch.equal(stand_in, anymul.matmul(a, b, order="C"))  # an option that makes a new plan


@pytest.mark.gpu
@pytest.mark.parametrize("accumulation", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "shapes",
    [
        [(64, 14336), (14336, 256)],
        [(14336,), (14336,)],
        [(14336,), (2, 14336, 8)],
        [(2, 3, 14336), (14336,)],
        [(2, 1, 8, 14336), (3, 14336, 8)],
    ],
)
def test_16_bit_sums_are_rounded_once(shapes, dtype, accumulation):
    torch.manual_seed(0)
    a, b = (torch.randint(0, 4, shape, device="cuda").to(dtype) for shape in shapes)
    with setting(CUBLAS, "allow_fp16_accumulation", accumulation), Watch() as watch:
        chosen, result = settings(), anymul.matmul(a, b, kernel="library")
    assert torch.equal(result, (a.double() @ b.double()).to(dtype))
    assert watch.seen == {chosen}


@pytest.mark.gpu
def test_cupy_keeps_its_precision_under_cupy_tf32():
    program = """if True:
        import anymul, cupy
        for dtype in ("float32", "complex64"):
            x, eye = cupy.full((256, 256), 1 + 2**-12, dtype), cupy.eye(256, dtype=dtype)
            result = anymul.matmul(x, eye, kernel="library")
            print(result.dtype == dtype and (result == x).all(), (x @ eye == x).all())
    """
    environment = {**os.environ, "CUPY_TF32": "1"}
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=environment)
    assert ran.stdout.split()[:3] == ["True", "False", "True"], ran.stderr
