"""What the generators need of `llvmlite.ir` beyond its documented API, which assumes typed pointers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir as llvm


def opaque_alloca(emit: llvm.IRBuilder, kind: llvm.Type, count: Any = None) -> Any:
    """Return stack memory as an opaque pointer, through which llvmlite lets any type be stored."""
    slot = emit.alloca(kind, count)
    slot.type = llvm.PointerType()
    return slot


def intrinsic_name(scalar: llvm.Type) -> str:
    """Return a scalar type as the names of overloaded intrinsics spell it, such as "f32"."""
    return scalar.intrinsic_name


def call_address(
    emit: llvm.IRBuilder, address: Any, arguments: Sequence[Any], returns: llvm.Type | None = None
) -> Any:
    """Call the function at an integer address. llvmlite takes its type from a typed pointer."""
    signature = llvm.FunctionType(returns or llvm.VoidType(), [argument.type for argument in arguments])
    return emit.call(emit.inttoptr(address, llvm.PointerType(signature)), arguments)
