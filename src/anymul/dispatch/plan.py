"""A prepared product."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from anymul.backends.base import Device, Launch
from anymul.core import dtypes
from anymul.core.problem import Feature, Problem
from anymul.dispatch.execution import Run

if TYPE_CHECKING:
    from anymul.arrays.base import Array


@dataclass(frozen=True, slots=True)
class Plan:
    """How a product will run. Call it as `plan(a, b, out=None)`; it holds no operands."""

    run: Run = field(repr=False)
    kernel: str
    reason: str
    device: Device | None = None
    problem: Problem | None = None
    config: Any = None
    recipe: str = "the library's own"
    scratch: int = 0
    swapped: bool = False  # the problem is the call's transpose
    launch: Launch | None = field(default=None, repr=False)  # of the problem's addresses: see `core.operands`

    def __call__(self, a: Array, b: Array, out: Array = None) -> Array:
        return self.run(a, b, out, None)

    def source(self) -> str:
        """The generated assembly, PTX or OpenCL C."""
        if not (self.device and self.problem) or self.config is None:
            raise ValueError(f"anymul generates no code for this product: {self.reason}")
        if Feature.FORMULA in self.problem.features:
            raise ValueError(f"{self.problem} is several programs, and has no one source: {self.recipe}")
        return self.device.kernel(self.kernel).source(self.problem, self.config)

    def _roofline(self) -> str | None:
        problem, device = self.problem, self.device
        if not (problem and device and device.kernels):
            return None
        narrowest = min(
            problem.dtype,
            dtypes.promote(problem.a.dtype.decoded, problem.b.dtype.decoded),
            key=lambda dtype: dtype.itemsize,
        )
        arithmetic = 1e6 * problem.operations / device.peak(narrowest)
        memory = 1e6 * problem.nbytes / device.bandwidth
        return f"{memory:.1f} us of memory traffic, {arithmetic:.1f} us of native {narrowest} arithmetic"

    def __str__(self) -> str:
        facts = {
            "problem": self.problem,
            "device": self.device and f"{self.device} ({self.device.name})",
            "kernel": self.kernel,
            "recipe": self.recipe,
            "config": self.config,
            "scratch": f"{self.scratch} bytes",
            "chosen by": self.reason,
            "roofline": self._roofline(),
        }
        return "\n".join(f"{label:<10} {fact}" for label, fact in facts.items() if fact is not None)
