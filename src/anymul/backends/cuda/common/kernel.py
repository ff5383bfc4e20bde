"""The base of every CUDA kernel: a subclass lists its launches as steps, and this compiles and runs them."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING

from anymul.backends.base import Config, Kernel, Launch
from anymul.backends.cuda.steps import Arena, Step
from anymul.backends.cuda.toolchain import cache as cubins
from anymul.backends.cuda.toolchain.binary import Binary
from anymul.core.problem import Problem, per_problem

if TYPE_CHECKING:
    from anymul.backends.cuda.device import CudaDevice


class CudaKernel(Kernel[Config]):
    def __init__(self, device: CudaDevice) -> None:
        self.device, self.card = device, device.card

    @abstractmethod
    def steps(self, problem: Problem, config: Config, arena: Arena) -> list[Step]:
        """Return the launches that compute the product, in order. Their scratch comes from `arena`."""

    def _launches(self, problem: Problem, config: Config) -> tuple[list[Step], int]:
        return _steps_and_scratch(problem, self, config)

    def scratch(self, problem: Problem, config: Config) -> int:
        return self._launches(problem, config)[1]

    def binaries(self, problem: Problem, config: Config) -> list[Binary]:
        return cubins.binaries(self._launches(problem, config)[0], self.card.capability)

    def precompile(self, problem: Problem, config: Config) -> None:
        self.binaries(problem, config)

    def source(self, problem: Problem, config: Config) -> str:
        return "\n".join(binary.ptx for binary in self.binaries(problem, config))

    def build(self, problem: Problem, config: Config) -> Launch:
        return self.device.build(self._launches(problem, config)[0])


@per_problem
def _steps_and_scratch(
    problem: Problem, kernel: CudaKernel[Config], config: Config
) -> tuple[list[Step], int]:
    steps = kernel.steps(problem, config, arena := Arena())
    return steps, arena.nbytes
