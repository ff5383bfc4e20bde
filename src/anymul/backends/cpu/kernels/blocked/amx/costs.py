"""What the blocked GEMM costs on AMX, in cycles of one core."""

from __future__ import annotations

from typing import cast

from anymul.backends.base import ceil_div
from anymul.backends.cpu.codegen.amx.instructions import SIDE
from anymul.backends.cpu.codegen.amx.primitives import AmxPrimitive
from anymul.backends.cpu.kernels.blocked.costs import Costs

_MULTIPLY, _LOAD = 16, 12  # of a register
_CHAIN, _STORED_ROW, _TRANSPOSED_SQUARE = 300, 10, 150
_CONFIGURING = 400


class AmxCosts(Costs):
    def _tiles(self) -> float:
        problem, blocking, primitive = (
            self.problem,
            self.blocking,
            cast(AmxPrimitive, self.blocking.primitive),
        )
        down, across = ceil_div(problem.m, SIDE), ceil_div(problem.n, SIDE)
        loads = down * ceil_div(across, 2) + across * ceil_div(down, 2)
        multiplying = ceil_div(blocking.steps, SIDE) * (_MULTIPLY * down * across + _LOAD * loads)
        chains = ceil_div(blocking.steps, blocking.chain) * primitive.places
        storing = _STORED_ROW * problem.m * ceil_div(across, 2)
        if not problem.c.row_major:
            storing = _TRANSPOSED_SQUARE * down * across
        per_slice = _CONFIGURING + storing
        return (
            primitive.products * multiplying + _CHAIN * chains * blocking.tiles + blocking.slices * per_slice
        )

    def _a_packing(self) -> float:
        return super()._a_packing() * self.blocking.primitive.slices[0]

    def _b_packing(self) -> float:
        return super()._b_packing() * self.blocking.primitive.slices[1]
