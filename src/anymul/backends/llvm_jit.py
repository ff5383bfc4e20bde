"""Every call into LLVM itself, under one lock: what the host is, compiling, and loading object code.

LLVM's context serves one thread at a time, and a forked child must inherit neither it nor llvmlite's own lock
half way through a call. Nothing here returns an LLVM object, whose finaliser would run outside the lock.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import llvmlite
from llvmlite import binding as llvm
from llvmlite.ir import Module

from anymul.backends.base import Unavailable
from anymul.core import forking

VERSION = (llvmlite.__version__, llvm.llvm_version_info)

_lock = threading.RLock()


@contextlib.contextmanager
def locked() -> Iterator[None]:
    """Keep other threads from calling LLVM, and from forking, during a block."""
    with forking.postponed(), _lock:
        yield


class Target(NamedTuple):
    triple: str
    features: tuple[str, ...] = ()


class Host(NamedTuple):
    triple: str
    name: str
    features: frozenset[str]


@cache
def host() -> Host:
    """Return what LLVM finds out about this processor."""
    with locked():
        try:
            features = frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
        except RuntimeError:  # LLVM cannot ask every operating system
            features = frozenset()
        return Host(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def assembly(module: Module, target: Target) -> str:
    with locked(), _optimised(module, target) as optimised:
        return _machine(target).emit_assembly(optimised)


def object_code(module: Module, target: Target) -> bytes:
    with locked(), _optimised(module, target) as optimised:
        return _machine(target).emit_object(optimised)


def load(binary: bytes, symbol: str) -> int:
    """Link object code into this process for good, and return the address of one of its functions."""
    with locked():
        engine = _engine()
        with llvm.ObjectFileRef.from_data(binary) as file:
            engine.add_object_file(file)
        engine.finalize_object()
        return engine.get_function_address(symbol)


def define(symbol: str, address: int) -> None:
    """Let code that is loaded later call a function of the process by this name."""
    with locked():
        llvm.add_symbol(symbol, address)


@contextlib.contextmanager
def _optimised(module: Module, target: Target) -> Iterator[llvm.ModuleRef]:
    machine = _machine(target)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    with (
        llvm.parse_assembly(str(module)) as parsed,
        llvm.create_new_module_pass_manager() as passes,
        llvm.create_pipeline_tuning_options() as options,
        llvm.create_pass_builder(machine, options) as pass_builder,
    ):
        parsed.verify()
        # The generators vectorise and unroll for themselves, so LLVM's full pipeline would only cost time.
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(parsed, pass_builder)
        yield parsed


def _new_machine(target: Target) -> llvm.TargetMachine:
    if target.triple == host().triple:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    features = ",".join(f"+{feature}" for feature in target.features)
    return llvm.Target.from_triple(target.triple).create_target_machine(features=features, opt=2, jit=True)


_machine = cache(_new_machine)


@cache
def _engine() -> llvm.ExecutionEngine:
    try:
        llvm.check_jit_execution()  # the engine itself would go on, and the first call would crash
    except OSError as error:
        raise Unavailable(
            f"anymul generates machine code at run time, but this process may not make memory executable "
            f"({os.strerror(error.errno or 0)}). Lift that limit for it: systemd's MemoryDenyWriteExecute, "
            f"SELinux's execmem or the like"
        ) from None
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(Target(host().triple)))
