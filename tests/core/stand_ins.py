"""Kernels that compile nothing: a right one to try the core on thousands of calls, and wrong ones."""

import ctypes
import os
import time
from dataclasses import dataclass, replace

import numpy as np

from anymul.backends.base import Kernel
from anymul.core.problem import Feature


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
    """Asks for a byte of scratch for each cell, or half of one in a symmetric product, and fills it."""

    name = "interpreted"
    features = Feature.EPILOGUE | Feature.SYMMETRY

    def candidates(self, problem):
        return [Config()]

    def estimate(self, problem, config):
        return 1e-6

    def scratch(self, problem, config):
        return 1 + (problem.count * problem.m * problem.n - 1) // (1 + problem.symmetric)

    def source(self, problem, config):
        return "einsum"

    def build(self, problem, config):
        def launch(stream, a, b, c, scratch):
            ctypes.memset(scratch, 1, self.scratch(problem, config))
            multiply(problem, a, b, c)

        return launch


class Planted(Kernel):
    """Each config is one behaviour, most of them faults. The cost model prefers them in the order given."""

    name = "planted"
    features = Feature.EPILOGUE | Feature.SYMMETRY

    def __init__(self, *styles):
        self.styles = styles

    def candidates(self, problem):
        return list(map(Config, self.styles))

    def estimate(self, problem, config):
        return 1e-3 * (1 + self.styles.index(config.style) / 100)

    def source(self, problem, config):
        return config.style

    def precompile(self, problem, config):
        if config.style == "does not compile":
            raise SyntaxError("expected ';'")
        if config.style == "compiles for ever":
            time.sleep(1000)

    def build(self, problem, config):
        def launch(stream, a, b, c, scratch):
            style, computed = config.style, problem
            if style == "crashes":
                os._exit(3)
            if style == "skips rows":
                computed = replace(problem, a=problem.a.resized(0, 4), c=problem.c.resized(0, 4))
            if style == "drops a k":
                computed = replace(
                    problem, a=problem.a.resized(1, problem.k - 1), b=problem.b.resized(0, problem.k - 1)
                )
            if style == "overruns":
                ctypes.memset(c + problem.c.nbytes, 0, 4)
            result = multiply(computed, a, b, c)
            if style == "fails on wide data" and abs(result).max() > 1000:
                result[0, 0] = 0
            time.sleep({"hangs": 1000, "slow": 0.02, "slow too": 0.02, "quick": 0.004}.get(style, 0))

        return launch
