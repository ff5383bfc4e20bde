"""The blocked GEMM on AMX: on the processor's own unit if it has one, and else on a stand-in."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import anymul
from anymul import accuracy, backends, records
from anymul.backends import llvm_jit
from anymul.backends.cpu import CpuDevice, isa
from anymul.backends.cpu.kernels.blocked.kernel import Blocked
from anymul.core import dtypes
from anymul.core.problem import dense

from .amx_stand_in import stand_in
from .conftest import run_python
from .test_configs import laid_out, problem_of, run

BFLOAT16 = ml_dtypes.bfloat16
HAS_AMX = isa.default().has("amx-tile")
needs_amx = pytest.mark.skipif(not HAS_AMX, reason="this processor has no AMX")


@pytest.fixture(scope="module")
def device():
    if HAS_AMX:
        yield backends.find("cpu")
    elif isa.named("avx2").runs_here:
        with stand_in() as device:
            yield device
    else:
        pytest.skip("the stand-in needs AVX2")


def on_amx(device, a, b, dtype, **fields):
    """Multiply under the first AMX config, whatever the cost model would choose."""
    problem, kernel, dtype = problem_of(a, b), device.kernels[0], dtypes.named(dtype)
    problem = replace(problem, dtype=dtype, c=dense(dtype, problem.c.shape))
    config = next(each for each in kernel.defaults(problem) if each.on_amx)
    return run(kernel, replace(config, **{"split": 0, "transposed": False} | fields), problem, a, b)


@pytest.mark.parametrize("layout", ["nn", "tt"])
@pytest.mark.parametrize(("source", "dtype"), [(BFLOAT16, "float32"), ("int8", "int32")])
def test_every_edge_and_several_blocks(device, source, dtype, layout):
    rng = np.random.default_rng(0)
    shapes = [(1, 1, 1), (16, 17, 31), (17, 16, 64), (33, 49, 65), (70, 130, 2111), (80, 40, 4200)]
    for m, n, k in shapes:
        a, b = (rng.integers(-40, 40, shape).astype(source) for shape in ((m, k), (k, n)))
        a, b = map(laid_out, (a, b), layout)
        for fields in ({}, {"block_kib": 64, "split": 2048}):
            assert np.array_equal(on_amx(device, a, b, dtype, **fields), a.astype(float) @ b.astype(float))


def test_a_result_that_runs_down_its_columns(device):
    a, b = np.random.default_rng(0).integers(-128, 128, (2, 53, 70), np.int8)
    a, b = a[:37], b.T
    assert np.array_equal(on_amx(device, a, b, "int32", transposed=True), a.astype(int) @ b)


@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    [
        ("uint8", "uint8", "int32"),
        ("uint8", "int16", "int64"),
        ("int16",) * 3,
        ("int64",) * 3,
        ("uint32",) * 3,
    ],
)
def test_integers_of_every_width_are_exact(device, left, right, dtype):
    rng = np.random.default_rng(0)

    def values(name, shape, dropped_bits):
        limits = np.iinfo(name)
        low, high = (limit >> min(dropped_bits, limits.bits - 8) for limit in (limits.min, limits.max))
        drawn = rng.integers(low, high, shape, name, endpoint=True)
        drawn[:2], drawn[:, :2] = low, high
        drawn[2:4], drawn[:, 2:4] = high, low
        return drawn

    bits = 8 * np.dtype(right).itemsize
    for used in (x for x in (8, 9, 16, 17, 32, 33, 64) if x <= bits):
        a, b = values(left, (35, 1100), bits - used), values(right, (1100, 34), bits - used)
        assert np.array_equal(on_amx(device, a, b, dtype), np.matmul(a, b, dtype=dtype)), used


@pytest.mark.parametrize("value", [-128, 127])
def test_a_long_sum_of_bytes_does_not_wrap_in_the_registers(device, value):
    a = np.full((2, 200_000), value, np.int8)
    assert (on_amx(device, a, a.T, "int64") == 200_000 * value**2).all()


@pytest.mark.parametrize("family", accuracy.families(dtypes.bfloat16))
def test_bfloat16_keeps_the_contract(device, family):
    a, b = accuracy.operands(family, dtypes.bfloat16, 40, 40, 2100)
    verdict = accuracy.Reference(a, b, dtypes.float32).judge(
        on_amx(device, a, b, "float32"), exactly=accuracy.is_exact(family, dtypes.bfloat16)
    )
    assert verdict.passed, str(verdict)


def test_a_tiny_value_changes_no_bit_of_other_rows(device):
    a, b = accuracy.operands("lognormal_4", dtypes.bfloat16, 40, 70, 2100 + 19)
    plain = on_amx(device, a, b, "float32")
    a[0], a[0, 5] = 0, 2.0**-130
    b[5, 0] = 2.0**40
    result = on_amx(device, a, b, "float32")
    assert result[0, 0] == 2.0**-90
    assert np.array_equal(result[1:, 1:], plain[1:, 1:])


def test_a_row_has_the_same_bits_in_any_batch(device):
    x, weight = accuracy.operands("normal", dtypes.bfloat16, 70, 50, 1300)
    options = {"batch_invariant": True, "dtype": "float32", "device": device}
    assert anymul.plan(x[:1], weight, **options).config.on_amx
    whole = anymul.matmul(x, weight, **options)
    for rows in (1, 3, 33):
        assert np.array_equal(anymul.matmul(x[-rows:], weight, **options), whole[-rows:])


def test_the_other_functions_reach_it(device, monkeypatch):
    chosen, attempts = [], Blocked.attempts
    monkeypatch.setattr(Blocked, "attempts", lambda *given: chosen.append(given[2]) or attempts(*given))
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-7, 8, shape).astype(BFLOAT16) for shape in ((200, 256), (2, 150, 256)))
    w[..., ::32] = -8  # which makes int4's scale 1
    exact = x.astype(float) @ w.astype(float).mT
    options = {"device": device, "dtype": "float32", "kernel": "blocked"}
    weight, bias = anymul.quantize(w[0], "int4", group=32), np.arange(150, dtype="f4")
    residues = rng.integers(2**31 - 1, size=(100, 100))
    cases = [
        (lambda: anymul.linear(x, w[0], bias, **options), exact[0] + bias),
        (lambda: anymul.linear(x, weight, **options), x.astype(float) @ weight.dequantize().astype(float).T),
        (lambda: anymul.grouped_matmul(x, w.mT, [90, 200], **options), [*exact[0, :90], *exact[1, 90:]]),
        (
            lambda: anymul.matmul(residues, residues, modulus=2**31 - 1, device=device, kernel="modular"),
            accuracy.exact.modular(residues, residues, 2**31 - 1),
        ),
    ]
    for multiply, expected in cases:
        chosen.clear()
        assert np.array_equal(multiply(), expected)
        assert chosen and all(config.on_amx for config in chosen)


@pytest.mark.parametrize(("is_granted", "best"), [(True, "avx512_amx"), (False, "avx512_vnni")])
def test_it_is_used_only_with_the_permission_of_linux(monkeypatch, is_granted, best):
    features = frozenset(isa.named("avx512_amx").features)
    monkeypatch.setattr(llvm_jit, "host", lambda: llvm_jit.Host("x86_64-linux-gnu", "any", features))
    monkeypatch.setattr(isa, "_may_use_tiles", lambda: is_granted)
    monkeypatch.delenv("ANYMUL_CPU_ISA", raising=False)
    assert isa.default().name == best
    assert records.file_names(CpuDevice())[1] == "cpu-avx512_vnni"  # as before AMX was used


def test_linux_refuses_a_processor_without_it():
    assert isa._may_use_tiles() == ("amx-tile" in llvm_jit.host().features)


@needs_amx
def test_a_small_signal_stack_makes_linux_refuse():
    script = """
        import ctypes, numpy as np, anymul
        from anymul.backends.cpu import CpuDevice
        memory = ctypes.create_string_buffer(8192)  # too small for a signal's copy of the tile registers
        stack = (ctypes.c_long * 3)(ctypes.addressof(memory), 0, len(memory))
        assert ctypes.CDLL(None).sigaltstack(stack, None) == 0
        a = np.ones((200, 200), np.int8)
        print(CpuDevice().architecture, anymul.matmul(a, a, dtype="int32").min())
    """
    assert run_python(script).split() == ["avx512_vnni", "200"]


@needs_amx
def test_every_kind_of_thread_runs_it_between_pytorchs_own_products():
    pytest.importorskip("torch")
    script = """
        import os, torch, anymul
        from concurrent.futures import ThreadPoolExecutor
        a = torch.randint(-1, 2, (512, 512)).bfloat16()
        expected = (a.float() @ a.float()).bfloat16()
        assert anymul.plan(a, a).config.on_amx

        def both(_):
            return all(torch.equal(each(a, a), expected) for each in (torch.mm, anymul.matmul, torch.mm))

        assert both(0) and all(ThreadPoolExecutor(4).map(both, range(20)))
        with anymul.accelerate("torch"):
            assert both(0)
        assert both(0)
        if not (child := os.fork()):
            bits = [each.view(torch.int16).numpy() for each in (anymul.matmul(a, a), expected)]
            os._exit(int((bits[0] != bits[1]).any()))
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(script).strip() == "0"
