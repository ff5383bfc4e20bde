"""A file with a declaration, as one more kernel for the tuner."""

from __future__ import annotations

import importlib
import os
import time
from abc import abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, NamedTuple

from anymul import backends
from anymul.backends.base import Device, Kernel, require
from anymul.bench.cases import Case
from anymul.compile import cache
from anymul.core import dtypes
from anymul.core.problem import Feature, Problem, dense
from anymul.lab.declaration import Declaration, Variant

_LANGUAGES = {".cu": ("cuda", "CudaC"), ".py": ("cuda", "Triton"), ".cl": ("opencl", "OpenCLC")}
WRONG_ARGUMENTS = "the kernel must take int m, int n, int k and the pointers a, b, c"

Shape = tuple[int, int, int]  # m, n, k


class Resources(NamedTuple):
    registers: int | None  # for each thread; OpenCL does not say
    shared: int  # bytes for each block


class UserKernel(Kernel[Variant]):
    """It takes `m, n, k, a, b, c`: three 32-bit integers, then pointers to dense matrices."""

    features = Feature(0)
    kind: ClassVar[str]  # of device
    needs: ClassVar[tuple[str, ...]] = ("grid", "block")

    def __init__(self, path: Path, text: str, declaration: Declaration) -> None:
        for name in self.needs:
            if name not in declaration.formulas:
                raise ValueError(f"{path} does not declare its {name}: add a comment `anymul: {name} = ...`")
        self.name, self.path, self.text, self.declaration = path.stem, path.resolve(), text, declaration
        self.entry = declaration.words["entry"]
        self.where = self.kind  # the device or the architecture, by name, so that the kernel can be pickled
        # What the file includes or imports is unknown, so its binaries serve only until it is loaded again.
        self._loaded = time.time_ns()

    def __repr__(self) -> str:
        return f"<kernel {self.path}>"

    @property
    def device(self) -> Device:
        return backends.find(self.where) if self.where.startswith(self.kind) else backends.target(self.where)

    def case(self, m: int, n: int, k: int) -> Case:
        words = self.declaration.words
        dtype = dtypes.named(words["dtype"])
        into = dtypes.named(words["result"]) if words["result"] not in ("", dtype.name) else None
        return Case(m, n, k, dtype=dtype, into=into, layout=words["layout"][:2], precision=words["precision"])

    def problem(self, m: int, n: int, k: int) -> Problem:
        problem = self.case(m, n, k).problem
        is_column_major = self.declaration.words["layout"][2:] == "t"
        return replace(problem, c=dense(problem.dtype, (n, m)).T) if is_column_major else problem

    def values(self, problem: Problem, config: Variant) -> dict[str, int]:
        """What the declaration's formulas may name."""
        return {"m": problem.m, "n": problem.n, "k": problem.k, **dict(config.values)}

    def takes(self, problem: Problem, config: Variant) -> bool:
        return all(requirement(self.values(problem, config)) for requirement in self.declaration.requirements)

    def candidates(self, problem: Problem) -> list[Variant]:
        variants = [variant for variant in self.declaration.variants() if self.takes(problem, variant)]
        require(variants, "no variant meets its requirements")
        return variants

    def estimate(self, problem: Problem, config: Variant) -> float:
        return problem.operations / self.device.peak(problem.a.dtype)

    def source(self, problem: Problem, config: Variant) -> str:
        return self.text

    def specialisation(self, problem: Problem, config: Variant) -> Hashable:
        """All that the compiler is told."""
        return config

    def cached(self, problem: Problem, config: Variant, compile_binary: Callable[[], bytes]) -> bytes:
        key = ("lab", str(self.path), self._loaded, self.where, self.specialisation(problem, config))
        return cache.fetch(key, compile_binary)

    @abstractmethod
    def resources(self, problem: Problem, config: Variant) -> Resources: ...


def load(path: str | os.PathLike[str], **declared: object) -> UserKernel:
    """The kernel in a .cu, .cl or .py file. Keywords add to the file's declaration, or replace its lines."""
    path = Path(path)
    if path.suffix not in _LANGUAGES:
        raise ValueError(f"{path}: a kernel's file must end in {', '.join(_LANGUAGES)}")
    module, language = _LANGUAGES[path.suffix]
    text = path.read_text(encoding="utf-8-sig")
    declaration = Declaration.read(path, text, declared)
    return getattr(importlib.import_module(f"anymul.lab.{module}"), language)(path, text, declaration)


def ladder(kind: str) -> list[UserKernel]:
    """The built-in kernels for "cuda" or "opencl", from the simplest to the fastest."""
    if kind not in ("cuda", "opencl"):
        raise ValueError(f"the lab runs kernels on cuda and opencl devices, not on {kind}")
    return list(map(load, sorted((Path(__file__).parent / "ladder" / kind).glob("[0-9]*"))))
