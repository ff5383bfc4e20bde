"""Users' kernels in CUDA C++ and Triton, compiled to cubins and launched through the driver."""

from __future__ import annotations

import ctypes
import importlib.util
import re
import runpy
import sys
from abc import abstractmethod
from collections.abc import Hashable
from pathlib import Path
from typing import Any, ClassVar, cast

from cuda.bindings import driver as cu

from anymul.backends.base import Launch
from anymul.backends.cuda.device import CudaDevice
from anymul.backends.cuda.runtime.driver import check
from anymul.backends.cuda.toolchain.binary import Binary
from anymul.core.problem import ALIGNMENT, Problem
from anymul.lab.declaration import SIZES, KernelVariant
from anymul.lab.kernel import CompileError, Resources, UserKernel, from_first_error

_TYPES = (*[ctypes.c_int] * 3, *[ctypes.c_void_p] * 3)
_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}
_ELEMENTS = {
    "float16": "half",
    "bfloat16": "__nv_bfloat16",
    "float32": "float",
    "float64": "double",
    "complex64": "float2",
    "complex128": "double2",
    "float8_e4m3fn": "__nv_fp8_e4m3",
    "float8_e5m2": "__nv_fp8_e5m2",
    "bool": "bool",
    **{f"int{bits}": "signed " * (bits == 8) + name for bits, name in _INTEGERS.items()},
    **{f"uint{bits}": f"unsigned {name}" for bits, name in _INTEGERS.items()},
}
# Appended to a CUDA C++ file, so that the compiler checks the signature. A pointer to anything but the wrong
# one of float and double may be right, since kernels move data as vectors and integers.
_SIGNATURE_CHECK = """
#line 1 "signature check"
namespace anymul_lab {
template <class T> constexpr bool is_size = false;
template <> constexpr bool is_size<int> = true;
template <> constexpr bool is_size<unsigned> = true;
template <class T, int float_bytes> constexpr bool holds = true;
template <int float_bytes> constexpr bool holds<const float, float_bytes> = float_bytes == 4;
template <int float_bytes> constexpr bool holds<const double, float_bytes> = float_bytes == 8;
template <class F, int operands, int result> constexpr bool fits = false;
template <class M, class N, class K, class A, class B, class C, int operands, int result>
constexpr bool fits<void (*)(M, N, K, A *, B *, C *), operands, result> = is_size<M> && is_size<N>
    && is_size<K> && holds<const A, operands> && holds<const B, operands> && holds<const C, result>;
}
static_assert(anymul_lab::fits<decltype(+%s), %d, %d>, "wrong signature");
"""


class _OnCuda(UserKernel):
    kind = "cuda"
    hidden_pointers: ClassVar[int] = 0  # that the compiler adds to the arguments

    @abstractmethod
    def binary(self, problem: Problem, config: KernelVariant) -> Binary: ...

    @abstractmethod
    def block(self, values: dict[str, int], binary: Binary) -> tuple[int, int, int]: ...

    @property
    def device(self) -> CudaDevice:
        return cast(CudaDevice, super().device)

    def precompile(self, problem: Problem, config: KernelVariant) -> None:
        self.binary(problem, config)

    def build(self, problem: Problem, config: KernelVariant) -> Launch:
        values, context = self.values(problem, config), self.device.context
        binary = self.binary(problem, config)
        grid, block = self.declaration.extent("grid", values), self.block(values, binary)
        zeroed = problem.c.nbytes if self.declaration.value("zeroed", values, False) else 0
        function, types = context.function(binary), _TYPES + (ctypes.c_void_p,) * self.hidden_pointers
        with context.current():
            replies = [cu.cuFuncGetParamInfo(function, position) for position in range(len(types) + 1)]
        if [size for status, _, size in replies if not status] != list(map(ctypes.sizeof, types)):
            raise self.wrong_signature(problem)

        def launch(stream: int, a: int, b: int, c: int, scratch: None) -> None:
            arguments = (problem.m, problem.n, problem.k, a, b, c, *[0] * self.hidden_pointers)
            with context.current():
                if zeroed:
                    check(cu.cuMemsetD8Async(c, 0, zeroed, stream))
                check(
                    cu.cuLaunchKernel(function, *grid, *block, binary.shared, stream, (arguments, types), 0)
                )

        return launch

    def resources(self, problem: Problem, config: KernelVariant) -> Resources:
        binary, context = self.binary(problem, config), self.device.context
        names = cu.CUfunction_attribute
        with context.current():
            registers, static = (
                check(cu.cuFuncGetAttribute(name, context.function(binary)))
                for name in (names.CU_FUNC_ATTRIBUTE_NUM_REGS, names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)
            )
        return Resources(registers, static + binary.shared)


class CudaC(_OnCuda):
    def binary(self, problem: Problem, config: KernelVariant) -> Binary:
        stored = self.cached(problem, config, lambda: self._compile(problem, dict(config.values)).encoded())
        shared = self.declaration.value("shared", self.values(problem, config), 0)
        return Binary.decoded(stored)._replace(shared=shared)

    def block(self, values: dict[str, int], binary: Binary) -> tuple[int, int, int]:
        return self.declaration.extent("block", values)

    def signature(self, problem: Problem) -> str:
        a, b, c = (_ELEMENTS[view.dtype.name] for view in problem.views)
        return f"__global__ void {self.entry}(int m, int n, int k, const {a} *a, const {b} *b, {c} *c)"

    def _compile(self, problem: Problem, tunables: dict[str, int]) -> Binary:
        from cuda.core import Program, ProgramOptions

        # A template's arguments are not macros too, or they would replace its parameters of the same name.
        arguments = set(re.findall(r"\w+", self.entry))
        entry = re.sub(r"\w+", lambda word: str(tunables.get(word[0], word[0])), self.entry)
        options = {"std": "c++17", "lineinfo": True, **self.declaration.value("options", tunables, {})}
        for name, ours in {
            "define_macro": [f"{name}={value}" for name, value in tunables.items() if name not in arguments],
            "include_path": [str(self.path.parent), str(_headers())],
        }.items():
            theirs = options.get(name, [])
            options[name] = [*([theirs] if isinstance(theirs, str) else theirs), *ours] or None
        # The "a" variant of an architecture has the instructions that later ones may drop, such as wgmma.
        architecture = self.device.architecture + "a" * (self.device.card.capability >= 90)
        float_bytes = [x.dtype.real.itemsize * (x.dtype.real.kind == "f") for x in (problem.a, problem.c)]

        def compiled(text: str) -> Any:
            program = Program(text, "c++", ProgramOptions(name=str(self.path), arch=architecture, **options))
            return program.compile("cubin", name_expressions=[entry])

        # The type of NVRTC's error is private to cuda.core.
        try:
            code = compiled(self.text + _SIGNATURE_CHECK % (entry, *float_bytes))
        except Exception as error:
            if 'failed with "wrong signature"' in from_first_error(str(error)).partition("\n")[0]:
                raise self.wrong_signature(problem) from None
            try:
                code = compiled(self.text)  # for a log that is about the user's file alone
            except Exception as own:
                log = from_first_error(str(own).split("compilation log:", 1)[-1]).rstrip("\0 \n")
                if log.startswith("__nv_name_map"):  # where NVRTC looks the entry point up
                    log = f"{self.path} has no kernel {entry}; declare its name as the entry"
                raise CompileError(log) from None
        return Binary(code.symbol_mapping[entry].decode(), 0, 0, [], "", bytes(code.code))


def _headers() -> Path:
    """Return the folder of CUDA's headers in Triton's wheel, so that no toolkit need be installed."""
    spec = importlib.util.find_spec("triton")
    assert spec and spec.origin, "the cuda extra installs it"
    return Path(spec.origin).parent / "backends" / "nvidia" / "include"


class Triton(_OnCuda):
    needs = ("grid",)
    hidden_pointers = 2

    def specialisation(self, problem: Problem, config: KernelVariant) -> Hashable:
        return config, _divisible(problem)

    def binary(self, problem: Problem, config: KernelVariant) -> Binary:
        stored = self.cached(problem, config, lambda: self._compile(problem, dict(config.values)).encoded())
        return Binary.decoded(stored)

    def block(self, values: dict[str, int], binary: Binary) -> tuple[int, int, int]:
        return binary.threads, 1, 1

    def signature(self, problem: Problem) -> str:
        return f"def {self.entry}(m, n, k, a, b, c, ...), with only tunable names after c"

    def _compile(self, problem: Problem, tunables: dict[str, int]) -> Binary:
        from triton.compiler import ASTSource, CompilationError

        from anymul.backends.cuda.toolchain import builtins, compiler

        function = self._function()
        names = function.arg_names
        has_late_sizes = any(name.lower() in SIZES for name in names[len(SIZES) : len(_TYPES)])
        if len(names) < len(_TYPES) or has_late_sizes or not set(names[len(_TYPES) :]) <= set(tunables):
            raise self.wrong_signature(problem, ", ".join(names))
        pointers = [f"*{builtins.element_name(view.dtype, fp8=True)}" for view in problem.views]
        types = ["i32"] * len(SIZES) + pointers + ["constexpr"] * (len(names) - len(_TYPES))
        known = {
            (position,): tunables[name] for position, name in enumerate(names) if position >= len(_TYPES)
        }
        aligned = (*_divisible(problem), *[True] * len(pointers))
        hints = {(position,): [["tt.divisibility", ALIGNMENT]] for position, yes in enumerate(aligned) if yes}
        source = ASTSource(function, dict(zip(names, types, strict=True)), known, hints)
        options = self.declaration.value("options", tunables, {})
        try:
            return compiler.compile_source(source, self.device.card.capability, options)
        except CompilationError as error:
            # Triton counts lines from the function's `def`.
            start = self.text.count("\n", 0, self.text.find(f"def {function.__name__}("))
            line = start + getattr(error.node, "lineno", 1)
            cause = error.__cause__ or error
            reason = getattr(cause, "error_message", None) or str(cause)
            raise CompileError(f"{self.path}:{line}: {reason}\n{self.text.splitlines()[line - 1]}") from None

    def _function(self) -> Any:
        from triton import JITFunction

        sys.path.insert(0, str(self.path.parent))  # as if it were run; this is a child process
        function = runpy.run_path(str(self.path)).get(self.entry)
        if not isinstance(function, JITFunction):
            raise CompileError(
                f"{self.path} has no function {self.entry} with @triton.jit as its outer decorator"
            )
        return function


def _divisible(problem: Problem) -> tuple[bool, ...]:
    """Return which sizes are multiples of 16, as Triton's own launcher tells its compiler."""
    return tuple(getattr(problem, size) % ALIGNMENT == 0 for size in SIZES)
