"""Generated code, from its generator to an address in this process, by way of the cache."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
from llvmlite import binding as llvm
from llvmlite.ir import Module

from anymul.backends.base import Unavailable
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.isa import BASELINE, InstructionSet
from anymul.compile import cache as disk

_addresses: dict[str, int] = {}
# LLVM's context serves one thread at a time, and a child must not inherit it half way through a change.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Code(NamedTuple):
    """What `generate(module, name, *arguments)` defines. The arguments' repr must tell all that it uses."""

    isa: InstructionSet
    generate: Callable[..., None]
    arguments: tuple[Any, ...] = ()

    @property
    def _symbol(self) -> str:
        key = (
            disk.fingerprint(Path(__file__).parents[1]),
            (llvmlite.__version__, llvm.llvm_version_info),
            (self.isa.triple, self.isa.name),
            (self.generate.__module__, self.generate.__name__, self.arguments),
        )
        return f"anymul_{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"

    def assembly(self) -> str:
        with _lock:
            return _machine(self.isa).emit_assembly(self._optimised())

    def binary(self) -> bytes:
        with _lock:
            return disk.fetch(
                ("cpu", self._symbol), lambda: _machine(self.isa).emit_object(self._optimised())
            )

    def address(self) -> int:
        if not self.isa.runs_here:
            raise Unavailable(f"this processor cannot run {self.isa.name} code")
        symbol = self._symbol
        with _lock:
            if symbol not in _addresses:
                engine = _engine()
                engine.add_object_file(llvm.ObjectFileRef.from_data(self.binary()))
                engine.finalize_object()
                _addresses[symbol] = engine.get_function_address(symbol)
            return _addresses[symbol]

    def _optimised(self) -> llvm.ModuleRef:
        machine, module = _machine(self.isa), Module()
        module.triple, module.data_layout = self.isa.triple, str(machine.target_data)
        ir.target.set(self.isa)
        self.generate(module, self._symbol, *self.arguments)
        parsed = llvm.parse_assembly(str(module))
        parsed.verify()
        # The generators vectorise and unroll for themselves, so LLVM's full pipeline would only cost time.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return parsed


def _new_machine(isa: InstructionSet) -> llvm.TargetMachine:
    if isa.family == BASELINE.family:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    features = ",".join(f"+{feature}" for feature in (*isa.features, *isa.tuning))
    return llvm.Target.from_triple(isa.triple).create_target_machine(features=features, opt=2, jit=True)


_machine = cache(_new_machine)


@cache
def _engine() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(BASELINE))
