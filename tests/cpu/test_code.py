"""The generated code, read as assembly: this is all that can be done for another processor's."""

import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import anymul
from anymul import backends
from anymul.backends import llvm_jit
from anymul.backends.base import Unavailable
from anymul.backends.cpu import CpuDevice, isa
from anymul.backends.cpu.runtime import scheduler
from anymul.backends.cpu.runtime.compiler import Code
from anymul.core import dtypes
from anymul.core.problem import Problem, dense
from anymul.dispatch import selection


def default_source(name, dtype, size=1000):
    view, kernel = dense(dtype, (size, size)), CpuDevice(name).kernels[0]
    problem = Problem(view, view, view, dtype)
    return kernel.source(problem, selection.ranked(problem, kernel)[0][1])


@pytest.mark.parametrize(
    ("name", "dtype", "instruction"),
    [
        ("avx512", dtypes.float32, r"vfmadd231ps\s.*zmm"),
        ("avx512", dtypes.complex128, r"vfmadd231pd\s.*zmm"),
        ("avx512_vnni", dtypes.int8, r"vpdpbusd\s.*zmm"),
        ("avx512_bf16", dtypes.bfloat16, r"vdpbf16ps\s.*zmm"),
        ("avx2", dtypes.float64, r"vfmadd231pd\s.*ymm"),
        ("avx2", dtypes.int8, r"vpmaddwd\s.*ymm"),
        ("avx2_vnni", dtypes.int8, r"vpdpbusd\s.*ymm"),
        ("neon", dtypes.float32, r"fmla\s.*\.4s"),
        ("neon", dtypes.float16, r"fmla\s.*\.4s"),
        ("neon", dtypes.complex128, r"fmla\s.*\.2d"),
        ("neon_dot", dtypes.int8, r"sdot\s.*\.16b"),
    ],
    ids=str,
)
def test_the_inner_loop_multiplies_whole_vectors_and_spills_none(name, dtype, instruction):
    blocks = re.split(r"\n\.?LBB\w+:", default_source(name, dtype))
    block = max(blocks, key=lambda text: len(re.findall(instruction, text)))
    loop = re.split(r"\n\s*(?:j[a-z]+|b\.[a-z]+)\s", block)[0]
    assert len(re.findall(instruction, loop)) >= 8
    assert not re.search(r"mm\d+, .*\(%r[sb]p\)|st[rp]\s+q\d+", loop)


@pytest.mark.parametrize("name", ["neon_dot", "avx2"])
def test_every_family_compiles_without_its_processor(name):
    device = CpuDevice(name)
    a, c = (dense(dtypes.int16, (50, 3, n)) for n in (1, 3))
    stack = Problem(a, a.T, c, dtypes.int16)
    a, c = (x.with_axes([(50, 1), (3, 50), (x.columns, 150)]) for x in (a, c))
    gate, state = (dense(dtypes.float32, (4, n)) for n in (4, 2**16))
    problems = {
        **dict.fromkeys(("modular", "modular_direct"), replace(stack, modulus=7)),
        "interleaved": Problem(a, a.T, c, dtypes.int16),
        "gate": Problem(gate, state, state, dtypes.float32),
        "ordered": Problem(gate, gate.T, gate, dtypes.float32, batch_invariant=True),
    }
    for kernel in device.kernels:
        problem = problems.get(kernel.name, stack)
        assert "ret" in kernel.source(problem, selection.ranked(problem, kernel)[0][1])


def test_the_scheduler_compiles_for_arm():
    assert re.search(r"isb.*FPCR", Code(isa.named("neon"), scheduler.generate).assembly(), re.DOTALL)


def test_code_for_another_processor_is_never_run():
    name = next(name for name, each in isa.INSTRUCTION_SETS.items() if not each.runs_here)
    view, kernel = dense(dtypes.float32, (4, 4)), CpuDevice(name).kernels[0]
    problem = Problem(view, view, view, dtypes.float32)
    with pytest.raises(Unavailable, match=name):
        kernel.build(problem, next(iter(kernel.legal_configs(problem))))


def test_the_environment_chooses_the_instruction_set(monkeypatch):
    monkeypatch.setenv("ANYMUL_CPU_ISA", "baseline")
    assert CpuDevice().architecture == "baseline"
    monkeypatch.setenv("ANYMUL_CPU_ISA", "mmx")
    with pytest.raises(ValueError, match=r"'mmx'.*baseline"):
        CpuDevice()


@pytest.mark.parametrize(("size", "kernel"), [(64, "blocked"), (512, "library")])
def test_dense_bfloat16_is_left_to_pytorch_where_it_has_amx(monkeypatch, set_environment, size, kernel):
    torch = pytest.importorskip("torch")
    set_environment(ANYMUL_LIBRARY=1)
    monkeypatch.setattr(backends.find("cpu"), "unused_units", (dtypes.bfloat16,))
    a = torch.ones(size, size, dtype=torch.bfloat16)
    assert anymul.plan(a, a).kernel == kernel
    assert (anymul.matmul(a, a) == size).all()


@pytest.mark.parametrize(("capabilities", "best"), [(0x1000FF, "neon_dot"), (0xFF, "neon")])
def test_linux_tells_whether_an_arm_processor_has_dot_products(monkeypatch, capabilities, best):
    reported = frozenset({"neon", "crc", "fp-armv8", "lse"})  # LLVM leaves dotprod out
    monkeypatch.setattr(llvm_jit, "host", lambda: llvm_jit.Host("aarch64-linux-gnu", "neoverse-n1", reported))
    monkeypatch.setattr(isa, "_hardware_capabilities", lambda: capabilities)
    monkeypatch.delenv("ANYMUL_CPU_ISA", raising=False)
    assert isa.default().name == best


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_capabilities_are_the_kernels():
    entries = dict(np.frombuffer(Path("/proc/self/auxv").read_bytes(), np.uint64).reshape(-1, 2).tolist())
    # On x86 the C library puts bits of its own in their place.
    assert isa._hardware_capabilities() == entries[16] or isa.BASELINE.is_x86


def test_instruction_sets_of_one_name_share_no_binary():
    plain = isa.named("avx2")
    codes = [Code(each, scheduler.generate) for each in (plain, replace(plain, features=plain.features[:2]))]
    assert codes[0].symbol() != codes[1].symbol()
