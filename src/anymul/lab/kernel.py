"""Loads a user's file as a `Kernel` that the tuner can run."""

from __future__ import annotations

import importlib
import os
import re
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
from anymul.lab.declaration import Declaration, KernelVariant

_LANGUAGES = {".cu": ("cuda", "CudaC"), ".py": ("cuda", "Triton"), ".cl": ("opencl", "OpenCLC")}

MNK = tuple[int, int, int]  # m, n, k


class CompileError(ValueError):
    """A user's kernel does not compile, or has the wrong signature. The first line says why."""


def from_first_error(log: str) -> str:
    """Return a compiler's log from its first error on, without the warnings and headings before that."""
    first = re.search(r"(?m)^.*\berror(:| #)", log)
    return log[first.start() if first else 0 :].strip()


class Resources(NamedTuple):
    registers: int | None  # for each thread; OpenCL does not say
    shared: int  # bytes for each block


class UserKernel(Kernel[KernelVariant]):
    """A user's kernel, which takes `m, n, k, a, b, c`: three 32-bit integers, then dense matrices."""

    features = Feature(0)
    kind: ClassVar[str]  # of device
    needs: ClassVar[tuple[str, ...]] = ("grid", "block")

    def __init__(self, path: Path, text: str, declaration: Declaration) -> None:
        for name in self.needs:
            if name not in declaration.formulas:
                raise ValueError(f"{path} does not declare its {name}: add a comment `anymul: {name} = ...`")
        self.name, self.path, self.text, self.declaration = path.stem, path.resolve(), text, declaration
        self.entry = declaration.settings["entry"]
        self.where = self.kind  # the device or the architecture, by name, so that the kernel can be pickled
        # What the file includes or imports is unknown, so its binaries serve only until it is loaded again.
        self._loaded = time.time_ns()

    def __repr__(self) -> str:
        return f"<kernel {self.path}>"

    @property
    def device(self) -> Device:
        return backends.find(self.where) if self.where.startswith(self.kind) else backends.target(self.where)

    def case(self, m: int, n: int, k: int) -> Case:
        settings = self.declaration.settings
        dtype = dtypes.named(settings["dtype"])
        into = dtypes.named(settings["result"]) if settings["result"] not in ("", dtype.name) else None
        return Case(
            m, n, k, dtype=dtype, into=into, layout=settings["layout"][:2], precision=settings["precision"]
        )

    def problem(self, m: int, n: int, k: int) -> Problem:
        problem = self.case(m, n, k).problem
        is_column_major = self.declaration.settings["layout"][2:] == "t"
        return replace(problem, c=dense(problem.dtype, (n, m)).T) if is_column_major else problem

    def values(self, problem: Problem, config: KernelVariant) -> dict[str, int]:
        """Return the names and values that the declaration's formulas may use."""
        return {"m": problem.m, "n": problem.n, "k": problem.k, **dict(config.values)}

    def takes(self, problem: Problem, config: KernelVariant) -> bool:
        return all(requirement(self.values(problem, config)) for requirement in self.declaration.requirements)

    def candidates(self, problem: Problem) -> list[KernelVariant]:
        variants = [variant for variant in self.declaration.variants() if self.takes(problem, variant)]
        require(variants, "no variant meets its requirements")
        return variants

    def estimate(self, problem: Problem, config: KernelVariant) -> float:
        return problem.operations / self.device.peak(problem.a.dtype)

    def source(self, problem: Problem, config: KernelVariant) -> str:
        return self.text

    def specialisation(self, problem: Problem, config: KernelVariant) -> Hashable:
        """Return what tells this binary from the kernel's others."""
        return config

    def cached(self, problem: Problem, config: KernelVariant, compile_binary: Callable[[], bytes]) -> bytes:
        key = ("lab", str(self.path), self._loaded, self.device.architecture)
        return cache.fetch((*key, self.specialisation(problem, config)), compile_binary)

    def wrong_signature(self, problem: Problem, found: str = "") -> CompileError:
        """Return the error for an entry point with other parameters, which shows the right ones."""
        has = f", not ({found})" if found else ""
        return CompileError(f"{self.path.name}: the signature must be {self.signature(problem)}{has}")

    @abstractmethod
    def signature(self, problem: Problem) -> str:
        """Return the declaration that the entry point should have, in the kernel's language."""

    @abstractmethod
    def resources(self, problem: Problem, config: KernelVariant) -> Resources:
        """Return the registers and shared memory of a compiled variant."""


def load(path: str | os.PathLike[str], **declared: object) -> UserKernel:
    """Load the kernel in a .cu, .cl or .py file. Keywords add to its declaration, or replace lines of it."""
    path = Path(path)
    if path.suffix not in _LANGUAGES:
        raise ValueError(f"{path}: a kernel's file must end in {', '.join(_LANGUAGES)}")
    module, language = _LANGUAGES[path.suffix]
    text = path.read_text(encoding="utf-8-sig")
    declaration = Declaration.read(path, text, declared)
    return getattr(importlib.import_module(f"anymul.lab.{module}"), language)(path, text, declaration)


def ladder(kind: str) -> list[UserKernel]:
    """Load the built-in kernels for "cuda" or "opencl", from the simplest to the fastest."""
    if kind not in ("cuda", "opencl"):
        raise ValueError(f"the lab runs kernels on cuda and opencl devices, not on {kind}")
    return list(map(load, sorted((Path(__file__).parent / "ladder" / kind).glob("[0-9]*"))))
