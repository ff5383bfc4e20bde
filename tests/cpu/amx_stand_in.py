"""AMX in plain IR, so that any x86 processor with AVX2 runs its loop nest and packing.

The arithmetic follows the pseudocode of Intel's manual, flushing included.
"""

import contextlib
from dataclasses import dataclass

import pytest

from anymul import backends
from anymul.backends.cpu import isa
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.amx import instructions
from anymul.backends.cpu.codegen.amx.instructions import MULTIPLIES, REGISTERS, SIDE
from anymul.backends.cpu.codegen.control import loop, when
from anymul.backends.cpu.codegen.memory import Pointer, Variable, stack
from anymul.core.dtypes import bfloat16, float32, int8, int32, uint8, uint32
from anymul.dispatch import plan_cache

TYPES = {mnemonic: types for types, mnemonic in MULTIPLIES.items()}


@dataclass(frozen=True, eq=False)
class StandIn(isa.InstructionSet):
    def has(self, feature):
        return feature.startswith("amx-") or super().has(feature)


INSTRUCTION_SET = StandIn("amx_stand_in", "x86_64", isa.named("avx2").features, 64, 32)


def flushed(floats):
    return ir.select(ir.intrinsic("fabs", floats) < 2.0**-126, 0, floats)


def member(words, index, dtype):
    """Return one element of each word's group, widened."""
    if dtype is bfloat16:
        return flushed((words.view(uint32) >> 16 * index << 16).view(float32))
    return ((words.view(int32 if dtype is int8 else uint32) << 24 - 8 * index) >> 24).view(int32)


def multiply_add(sums, a, b, types):
    is_float = types[0] is bfloat16
    dtype, rounded = (float32, flushed) if is_float else (int32, lambda x: x)
    with loop(SIDE) as row:
        parts = [Variable(ir.constant(0, dtype, SIDE)) for _ in range(2 if is_float else 4)]
        with loop(SIDE) as step:
            words = a[row * SIDE + step].broadcast(SIDE), (b + step * SIDE).load(SIDE)
            for index, part in enumerate(parts):
                x, y = (member(each, index, kind) for each, kind in zip(words, types, strict=True))
                part.value = rounded(ir.multiply_add(x, y, part.value))
        target = (sums + row * SIDE).view(dtype)
        total = rounded(sum((part.value for part in parts[1:]), parts[0].value))
        target.store(rounded(target.load(SIDE) + total))


class Unit:
    """The registers of the task that is being generated. Using them with no config is a trap."""

    def emit(self, mnemonic, first, *rest):
        if mnemonic == "sttilecfg":
            self.registers, self.config = stack(int32, REGISTERS * SIDE * SIDE), stack(uint8, 64)
            for config in (self.config, first):
                config.store(ir.constant(0, uint8, 64))
        elif mnemonic == "ldtilecfg":
            self.config.store(first.load(64))
        else:
            with when(self.config[0].differs(1) | self.config[48 + first].differs(SIDE)):
                ir.call("llvm.trap", None)
            self.execute(mnemonic, self.register(first), *rest)

    def register(self, number):
        return self.registers + number * SIDE * SIDE

    def execute(self, mnemonic, register, *operands):
        if mnemonic in TYPES:
            return multiply_add(register, *map(self.register, operands), TYPES[mnemonic])
        with loop(SIDE) as row:
            inside = register + row * SIDE
            if mnemonic == "tilezero":
                inside.store(ir.constant(0, int32, SIDE))
            else:
                outside = Pointer.at(operands[0].address + row * operands[1], int32)
                source, target = (inside, outside) if mnemonic == "tilestored64" else (outside, inside)
                target.store(source.load(SIDE))


@contextlib.contextmanager
def stand_in():
    """Make the CPU a device whose AMX instructions are plain IR, and yield it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backends, "_devices", {})
        with pytest.MonkeyPatch.context() as briefly:
            briefly.setattr(isa, "default", lambda: INSTRUCTION_SET)
            device = backends.find("cpu")
        patch.setattr(instructions, "emit", Unit().emit)
        patch.setattr(ir, "scheduling_barrier", lambda vectors: None)  # no register holds 64 bytes
        plan_cache.forget()
        yield device
    plan_cache.forget()
