"""The base of every CUDA kernel: a subclass lists its launches as steps, and this compiles and runs them."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING

from anymul.backends.base import Config, Kernel, Launch
from anymul.backends.cuda.runtime.launcher import launcher
from anymul.backends.cuda.steps import Arena, Step
from anymul.backends.cuda.toolchain import cache as cubins
from anymul.core.problem import Problem

if TYPE_CHECKING:
    from anymul.backends.cuda.device import CudaDevice


class CudaKernel(Kernel[Config]):
    def __init__(self, device: CudaDevice) -> None:
        self.device, self.card = device, device.card

    @abstractmethod
    def steps(self, problem: Problem, config: Config, arena: Arena) -> list[Step]:
        """Return the launches that compute the product, in order. Their scratch comes from `arena`."""

    def scratch(self, problem: Problem, config: Config) -> int:
        self.steps(problem, config, arena := Arena())
        return arena.nbytes

    def binaries(self, problem: Problem, config: Config) -> list[cubins.Binary]:
        return cubins.binaries(self.steps(problem, config, Arena()), self.card.capability)

    def precompile(self, problem: Problem, config: Config) -> None:
        self.binaries(problem, config)

    def source(self, problem: Problem, config: Config) -> str:
        return "\n".join(binary.ptx for binary in self.binaries(problem, config))

    def build(self, problem: Problem, config: Config) -> Launch:
        steps = self.steps(problem, config, Arena())
        binaries = cubins.binaries(steps, self.card.capability)
        return launcher(self.device.context, steps, binaries, pdl=self.card.capability >= 90)
