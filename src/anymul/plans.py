"""A prepared product."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from anymul.backends.base import Device
from anymul.execution import Run
from anymul.problem import Problem

if TYPE_CHECKING:
    from anymul.arrays.base import Array


@dataclass(frozen=True, slots=True)
class Plan:
    """How a product will run. Call it as `plan(a, b, out=None)`; it holds no operands."""

    run: Run
    kernel: str
    reason: str
    device: Device | None = None
    problem: Problem | None = None
    config: Any = None
    recipe: str = "the library's own"
    scratch: int = 0

    def __call__(self, a: Array, b: Array, out: Array = None) -> Array:
        return self.run(a, b, out, None)

    def __str__(self) -> str:
        facts = {
            "problem": self.problem,
            "device": self.device and f"{self.device} ({self.device.name})",
            "kernel": self.kernel,
            "recipe": self.recipe,
            "config": self.config,
            "scratch": f"{self.scratch} bytes",
            "chosen by": self.reason,
        }
        return "\n".join(f"{label:<10} {fact}" for label, fact in facts.items() if fact is not None)
