"""Generated code, from its generator to an address in this process, by way of the cache."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from llvmlite.ir import Module

from anymul.backends import llvm_jit
from anymul.backends.base import Unavailable
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.isa import InstructionSet
from anymul.backends.cpu.runtime import float_mode
from anymul.compile import cache as disk
from anymul.core.symbolic import item

_BACK_END = Path(__file__).parents[1]


class Code(NamedTuple):
    """What `generate(module, name, *arguments)` defines.

    The arguments must tell all that it uses, both by their repr and by equality.
    """

    isa: InstructionSet
    generate: Callable[..., None]
    arguments: tuple[Any, ...] = ()

    def assembly(self) -> str:
        with float_mode.default():
            return llvm_jit.assembly(self._module(self.symbol()), self.isa.target)

    def binary(self) -> bytes:
        """Return the object code, from the cache or else compiled now."""
        with llvm_jit.locked(), float_mode.default():
            symbol = self.symbol()
            return disk.fetch(
                ("cpu", symbol), lambda: llvm_jit.object_code(self._module(symbol), self.isa.target)
            )

    def address(self) -> int:
        """Return the address of the function, which is loaded if need be. The arguments may be symbolic."""
        return item(_ADDRESSES, self)

    def symbol(self) -> str:
        """Return the function's name, which is a digest of all that shapes its binary."""
        key = (
            disk.fingerprint(_BACK_END),
            llvm_jit.VERSION,
            (self.isa, self.isa.target),
            (self.generate.__module__, self.generate.__name__, self.arguments),
        )
        return f"anymul_{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"

    def _module(self, symbol: str) -> Module:
        module = Module()
        ir.target.set(self.isa)
        self.generate(module, symbol, *self.arguments)
        return module


class _Addresses(dict[Code, int]):
    def __init__(self) -> None:
        self._by_symbol: dict[str, int] = {}  # unequal codes may be the same, and none may be loaded twice

    def __missing__(self, code: Code) -> int:
        if not code.isa.runs_here:
            raise Unavailable(f"this processor cannot run {code.isa.name} code")
        with llvm_jit.locked(), float_mode.default():
            if (symbol := code.symbol()) not in self._by_symbol:
                self._by_symbol[symbol] = llvm_jit.load(code.binary(), symbol)
            return self.setdefault(code, self._by_symbol[symbol])


_ADDRESSES = _Addresses()
