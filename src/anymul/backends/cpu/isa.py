"""The instruction sets that kernels are generated for, and which of them this processor runs."""

from __future__ import annotations

import ctypes
import os
import sys
from dataclasses import dataclass
from functools import cache

from anymul.backends import llvm_jit

_X86, _ARM = "x86_64", "aarch64"
_AVX2 = ("avx2", "fma", "f16c", "bmi2", "popcnt")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_AMX = ("amx-tile", "amx-int8", "amx-bf16")
_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18  # from Linux's x86-64 headers
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20  # from Linux's auxvec.h, and hwcap.h for arm64


def _host_family() -> str:
    return llvm_jit.host().triple.split("-")[0].replace("arm64", _ARM)


@dataclass(frozen=True, eq=False)  # each new shape hashes one, which by identity is quick
class InstructionSet:
    name: str
    family: str
    features: tuple[str, ...]  # by LLVM's names
    vector_bytes: int
    registers: int

    @property
    def is_x86(self) -> bool:
        return self.family == _X86

    @property
    def is_arm(self) -> bool:
        return self.family == _ARM

    @property
    def target(self) -> llvm_jit.Target:
        triple = llvm_jit.host().triple if self.family == _host_family() else f"{self.family}-linux-gnu"
        return llvm_jit.Target(triple, (*self.features, *self.tuning))

    @property
    def runs_here(self) -> bool:
        return self.family == _host_family() and all(map(host_has, self.features))

    @property
    def is_amd(self) -> bool:
        return self.has("sse4a")

    @property
    def masks_stores(self) -> bool:
        """Whether masked stores are quick. Those of AVX2 take dozens of cycles on AMD processors."""
        return self.has("avx512bw")

    @property
    def tuning(self) -> tuple[str, ...]:
        """LLVM's tuning flags. Without this one, Intel's 64-bit multiply waits for its output register."""
        return ("false-deps-mullq",) if self.has("avx512dq") and not self.is_amd else ()

    def has(self, feature: str) -> bool:
        return feature in self.features or (feature == "sse2" and self.is_x86)

    def masks(self, itemsize: int) -> bool:
        """Whether one instruction loads some of a vector's elements and leaves the rest untouched."""
        return self.has("avx512bw") or (self.has("avx2") and itemsize >= 4)


def host_has(feature: str) -> bool:
    """Return whether this processor has a feature, by LLVM's name for it."""
    if feature in llvm_jit.host().features:
        return feature not in _AMX or _may_use_tiles()
    if _host_family() != _ARM:
        return False
    # On Linux LLVM reports few of Arm's features, and not this one. Every 64-bit Arm processor has NEON.
    return feature == "neon" or (feature == "dotprod" and bool(_hardware_capabilities() & _HWCAP_ASIMDDP))


@cache
def _may_use_tiles() -> bool:
    """Ask Linux for AMX's registers, and return whether it agreed. That holds for every thread and fork."""
    if sys.platform != "linux":
        return False
    syscall = ctypes.CFUNCTYPE(*[ctypes.c_long] * 4)(("syscall", ctypes.CDLL(None)))
    return syscall(_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA) == 0


def _hardware_capabilities() -> int:
    """Return the bits by which Linux tells a process its processor's features, or 0 on other systems."""
    if sys.platform != "linux":
        return 0
    return ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))(_AT_HWCAP)


# Best first. Only AMD has sse4a, and only there is the bfloat16 dot instruction faster than float32.
INSTRUCTION_SETS = {
    isa.name: isa
    for isa in (
        InstructionSet(
            "avx512_bf16", _X86, (*_AVX512, "avx512vnni", "avx512bf16", "avx512vpopcntdq", "sse4a"), 64, 32
        ),
        InstructionSet("avx512_amx", _X86, (*_AVX512, "avx512vnni", "avx512vpopcntdq", *_AMX), 64, 32),
        InstructionSet("avx512_vnni", _X86, (*_AVX512, "avx512vnni"), 64, 32),
        InstructionSet("avx512", _X86, _AVX512, 64, 32),
        InstructionSet("avx2_vnni", _X86, (*_AVX2, "avxvnni"), 32, 16),
        InstructionSet("avx2", _X86, _AVX2, 32, 16),
        InstructionSet("neon_dot", _ARM, ("neon", "dotprod"), 16, 32),
        InstructionSet("neon", _ARM, ("neon",), 16, 32),
        InstructionSet("baseline", _host_family(), (), 16, 16),
    )
}
BASELINE = INSTRUCTION_SETS["baseline"]


def named(name: str) -> InstructionSet:
    if name not in INSTRUCTION_SETS:
        raise ValueError(f"there is no instruction set {name!r}; there is {', '.join(INSTRUCTION_SETS)}")
    return INSTRUCTION_SETS[name]


def default() -> InstructionSet:
    """The one that ANYMUL_CPU_ISA names, or else the best that this processor runs."""
    usable = [name for name, isa in INSTRUCTION_SETS.items() if isa.runs_here]
    name = os.environ.get("ANYMUL_CPU_ISA") or usable[0]
    if name not in usable:
        raise ValueError(f"ANYMUL_CPU_ISA is {name!r}, but this processor runs only {', '.join(usable)}")
    return INSTRUCTION_SETS[name]
