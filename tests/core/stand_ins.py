"""A kernel that compiles nothing, so that the core can be tried on thousands of calls."""

import ctypes
from dataclasses import dataclass

import numpy as np

from anymul.backends.base import Kernel


def array_at(address, view):
    start, end = view.span
    memory = (ctypes.c_char * (end - start)).from_address(address + start)
    strides = [stride * view.dtype.itemsize for stride in view.strides]
    return np.ndarray(view.shape, view.dtype.numpy, memory, -start, strides)


def multiply(problem, a, b, c):
    left, right, result = map(array_at, (a, b, c), problem.views)
    wide = (problem.dtype if problem.dtype.is_exact else problem.dtype.accumulator).numpy
    with np.errstate(all="ignore"):
        left, right = (x.astype(problem.dtype.numpy).astype(wide) for x in (left, right))
        result[...] = np.einsum("...ik,...kj->...ij", left, right)
    return result


@dataclass(frozen=True)
class Config:
    style: str = "plain"


class Interpreted(Kernel):
    """Asks for a byte of scratch for each cell, and fills it."""

    name = "interpreted"

    def candidates(self, problem):
        return [Config()]

    def estimate(self, problem, config):
        return 1e-6

    def scratch(self, problem, config):
        return problem.count * problem.m * problem.n

    def source(self, problem, config):
        return "einsum"

    def build(self, problem, config):
        def launch(stream, a, b, c, scratch):
            ctypes.memset(scratch, 1, self.scratch(problem, config))
            multiply(problem, a, b, c)

        return launch
