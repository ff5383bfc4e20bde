"""The quickest way from one of PyTorch's operators to a launch.

Decoding a token is bound by the host, where each step of Python among PyTorch's own code takes several times
as long as it would in a loop. So the kernels of `accelerate()` find a call by the address of its right
operand, which is most often a weight, check all its tensors at once, and launch in place of the plan.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anymul.arrays.torch import LIBRARY, allocator_here, checker, current_stream, may_not_be_current
from anymul.backends.base import Device, Launch
from anymul.core.problem import ALIGNMENT, Problem, View, dense
from anymul.dispatch import execution, selection
from anymul.dispatch.plan import Plan
from anymul.torch import routing

_HOST_SECONDS = 12e-6  # that any call takes, whatever the GPU does meanwhile


class Shortcut(NamedTuple):
    is_alike: Callable[..., bool]  # whether an operator's tensors differ only in their addresses
    launch: Launch | None = None  # None leaves the call to PyTorch
    stream: Any = None  # this and the next are functions of no arguments
    allocate: Any = None


NONE = Shortcut(lambda *tensors: False)


class Route:
    """The plan for one kind of call, and its shortcut if it can have one."""

    def __init__(self, plan: Plan, a: Tensor, b: Tensor, is_plain: bool) -> None:
        self.plan, self._shortcut = plan, NONE if is_plain and plan is routing.LEFT else None
        problem, device = plan.problem, plan.device
        if not (is_plain and problem and device and _reads_in_place(plan, problem, a)):
            return
        fresh = dense(problem.c.dtype, routing.result_shape(a, b))
        if plan.scratch and a.is_cuda:
            self.plan = plan = _in_one_launch(plan, problem, device, fresh)
        kernel = device.kernel(plan.kernel)
        if not kernel.scratch(problem, plan.config):
            launch = kernel.build(problem, plan.config)
            self._shortcut = NONE._replace(
                launch=routing.within_pytorchs_threads(launch) if a.is_cpu else launch,
                stream=current_stream(device),
                allocate=allocator_here(fresh, device),
            )

    def shortcut(self, tensors: Sequence[Tensor]) -> Shortcut | None:
        """For later calls like this one whose `b`, the last of the tensors, has the same address."""
        if self._shortcut is None or any(x.data_ptr() % ALIGNMENT for x in tensors[:-1]):
            return None
        if len(set(map(id, tensors))) < len(tensors):  # PyTorch's check refuses a tensor that comes twice
            return None
        shortcut = self._shortcut
        if not shortcut.is_alike(*tensors):  # a kind spans tensors that the check tells apart
            self._shortcut = shortcut = shortcut._replace(is_alike=_check(tensors))
        return shortcut


def _reads_in_place(plan: Plan, problem: Problem, a: Tensor) -> bool:
    """Whether the plan does nothing but pass the tensors' addresses to one kernel, in their order."""
    may_be_symmetric = problem.epilogue is None and problem.b == problem.a.T and problem.m > 1
    return bool(a.numel()) and not (plan.swapped or may_be_symmetric)


def _in_one_launch(plan: Plan, problem: Problem, device: Device, fresh: View) -> Plan:
    """Scratch and a second launch double the host's time, so a config without them may be a little slower."""
    offers = selection.candidates(problem, device, device.kernels)
    for _, kernel, config in takewhile(lambda offer: offer.estimate < _HOST_SECONDS, offers):
        if not kernel.scratch(problem, config):
            run, scratch = execution.kernel_run(LIBRARY, device, problem, False, kernel, config, fresh)
            return replace(plan, run=run, kernel=kernel.name, config=config, scratch=scratch)
    return plan


def _check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """It asks after the float32 precision and the current GPU only where they matter."""
    *_, a, b = tensors
    is_alike = checker(*tensors)
    if routing.follows_precision(a, b):
        precision = routing.FLOAT32_PRECISIONS["CUDA" if a.is_cuda else "CPU"]
        is_alike = _while(is_alike, precision, precision())
    if may_not_be_current(LIBRARY.device(a)):
        is_alike = _while(is_alike, torch._C._cuda_getDevice, a.device.index)
    return is_alike


def _while(check: Callable[..., bool], setting: Callable[[], object], value: object) -> Callable[..., bool]:
    return lambda *tensors: check(*tensors) and setting() == value
