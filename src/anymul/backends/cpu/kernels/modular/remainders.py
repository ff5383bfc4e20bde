"""Remainders of vectors of integers by a modulus that is given at run time."""

from __future__ import annotations

from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import loop, when
from anymul.backends.cpu.codegen.conversions import convert
from anymul.backends.cpu.codegen.ir import Value, select
from anymul.backends.cpu.codegen.memory import Variable, stack
from anymul.core.dtypes import int64, uint64


def non_negative(values: Value, modulus: Value) -> Value:
    return select(values < 0, values + modulus.broadcast(values.lanes), values)


def nearest_remainder(wrapped: Value, quotient: Value, modulus: Value) -> Value:
    """Return the remainder, perhaps negative, of a number known modulo 2^64 given a rough quotient."""
    return wrapped - ir.round_to_even(quotient).cast(int64) * modulus.broadcast(wrapped.lanes)


def reduced(values: Value, modulus: Value) -> Value:
    """Return remainders from 0 up to the modulus. Only values far outside that range pay for a division."""
    wide, lanes = uint64 if values.dtype is uint64 else int64, values.lanes
    values, p = convert(values, wide), modulus.view(wide).broadcast(lanes)
    result = Variable(non_negative(values, modulus))
    with when((result.value.view(uint64) >= p.view(uint64)).any()):
        spilled = stack(wide, lanes)
        spilled.store(values)
        with loop(lanes) as lane:
            spilled[lane] = non_negative(spilled[lane] % modulus.view(wide), modulus)
        result.value = spilled.load(lanes)
    return result.value.view(int64)
