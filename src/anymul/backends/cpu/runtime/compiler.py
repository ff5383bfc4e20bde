"""Generated code, from its generator to an address in this process, by way of the cache."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from llvmlite.ir import Module

from anymul.backends.base import Unavailable
from anymul.backends.cpu import toolchain
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.isa import InstructionSet
from anymul.backends.cpu.runtime import float_mode
from anymul.compile import cache as disk

_BACK_END = Path(__file__).parents[1]
_addresses: dict[Code, int] = {}


class Code(NamedTuple):
    """What `generate(module, name, *arguments)` defines.

    The arguments must tell all that it uses, both by their repr and by equality.
    """

    isa: InstructionSet
    generate: Callable[..., None]
    arguments: tuple[Any, ...] = ()

    def assembly(self) -> str:
        with float_mode.default():
            return toolchain.assembly(self._module(self._symbol()), self.isa.target)

    def binary(self) -> bytes:
        """Return the object code, from the cache or else compiled now."""
        with toolchain.locked(), float_mode.default():
            symbol = self._symbol()
            return disk.fetch(
                ("cpu", symbol), lambda: toolchain.object_code(self._module(symbol), self.isa.target)
            )

    def address(self) -> int:
        """Return the address of the function, which is loaded if need be."""
        if address := _addresses.get(self):
            return address
        if not self.isa.runs_here:
            raise Unavailable(f"this processor cannot run {self.isa.name} code")
        with toolchain.locked(), float_mode.default():
            if self not in _addresses:
                _addresses[self] = toolchain.load(self.binary(), self._symbol())
            return _addresses[self]

    def _symbol(self) -> str:
        """Return the function's name, which is a digest of all that shapes its binary."""
        key = (
            disk.fingerprint(_BACK_END),
            toolchain.VERSION,
            (self.isa, self.isa.target),
            (self.generate.__module__, self.generate.__name__, self.arguments),
        )
        return f"anymul_{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"

    def _module(self, symbol: str) -> Module:
        module = Module()
        ir.target.set(self.isa)
        self.generate(module, symbol, *self.arguments)
        return module
