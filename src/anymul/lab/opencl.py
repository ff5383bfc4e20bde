"""Users' kernels in OpenCL C."""

from __future__ import annotations

import contextlib
import json
import operator
import re
import shlex
from functools import cache
from typing import cast

import numpy as np
import pyopencl as cl

from anymul.backends.base import Launch
from anymul.backends.opencl.codegen.elements import c_type
from anymul.backends.opencl.device import OpenCLDevice
from anymul.backends.opencl.runtime import compiler
from anymul.backends.opencl.runtime.launcher import Location
from anymul.core import dtypes
from anymul.core.problem import Problem
from anymul.lab.declaration import KernelVariant
from anymul.lab.kernel import CompileError, Resources, UserKernel, from_first_error

_WRONG_SIZE_TYPES = r"(unsigned |u)?(char|short|long)|half|float|double|.*\*"
# What PyOpenCL and PoCL put around a log. The options would make each variant's log differ.
_BOILERPLATE = r"(?m)^(\(options: |\(source saved as |Device .* failed to build the program).*\n?"


class OpenCLC(UserKernel):
    kind = "opencl"

    @property
    def device(self) -> OpenCLDevice:
        return cast(OpenCLDevice, super().device)

    def signature(self, problem: Problem) -> str:
        a, b, c = _element_types(problem)
        pointers = f"global const {a} *a, global const {b} *b, global {c} *c"
        return f"kernel void {self.entry}(int m, int n, int k, {pointers})"

    def _compile(self, problem: Problem, options: list[str]) -> bytes:
        # Drivers compile a copy under a name of their own, and report its lines.
        source = f"#line 1 {json.dumps(str(self.path), ensure_ascii=False)}\n{self.text}"
        try:
            program = compiler.build_source(self.device.handle, source, [*options, "-cl-kernel-arg-info"])
        except compiler.BuildError as error:
            # NVIDIA's log ignores the directive, and counts it as a line.
            log = re.sub(r"<kernel>:(\d+)", lambda place: f"{self.path}:{int(place[1]) - 1}", str(error))
            raise CompileError(from_first_error(re.sub(_BOILERPLATE, "", log))) from None
        names = program.kernel_names.split(";")
        if self.entry not in names:
            raise CompileError(f"{self.path} has no kernel {self.entry}; declare one of {names} as its entry")
        self._check_signature(problem, cl.Kernel(program, self.entry))
        return bytes(program.binaries[0])

    def _check_signature(self, problem: Problem, kernel: cl.Kernel) -> None:
        """Refuse parameters that are surely wrong. A typedef, or a vector of other elements, may be right."""
        types: list[str] = []
        with contextlib.suppress(cl.Error):  # a driver need not tell them
            types = [
                str(kernel.get_arg_info(i, cl.kernel_arg_info.TYPE_NAME)) for i in range(kernel.num_args)
            ]
        is_wrong = any(re.fullmatch(_WRONG_SIZE_TYPES, name) for name in types[:3]) or any(
            name in {"int", "uint", "float", "half*", "float*", "double*"} - {f"{element}*"}
            for name, element in zip(types[3:], _element_types(problem), strict=False)
        )
        if is_wrong or kernel.num_args != 6:
            raise self.wrong_signature(problem, ", ".join(types))

    def _kernel(self, problem: Problem, config: KernelVariant) -> cl.Kernel:
        handle, tunables = self.device.handle, dict(config.values)
        options = [f"-D{name}={value}" for name, value in tunables.items()]
        options += shlex.split(self.declaration.value("options", tunables, ""))
        options += [f'-I "{self.path.parent}"'] * ("#include" in self.text)
        binary = self.cached(problem, config, lambda: self._compile(problem, options))
        return cl.Kernel(compiler.load(self.device.stream.context, handle, binary), self.entry)

    def build(self, problem: Problem, config: KernelVariant) -> Launch:
        kernel, values = self._kernel(problem, config), self.values(problem, config)
        grid, block = (self.declaration.extent(name, values) for name in ("grid", "block"))
        items, zeroed = tuple(map(operator.mul, grid, block)), self.declaration.value("zeroed", values, False)
        for position, size in enumerate((problem.m, problem.n, problem.k)):
            kernel.set_arg(position, np.int32(size))

        @cache
        def starting_at(buffer: cl.Buffer, offset: int) -> cl.Buffer:
            """Return the buffer from `offset` on, since the kernel takes no offsets."""
            return buffer.get_sub_region(offset, buffer.size - offset)

        def launch(queue: cl.CommandQueue, a: Location, b: Location, c: Location, scratch: None) -> None:
            for position, at in enumerate((a, b, c), 3):
                kernel.set_arg(position, starting_at(at.buffer, at.offset))
            if zeroed:
                cl.enqueue_fill_buffer(queue, starting_at(c.buffer, c.offset), b"\0", 0, problem.c.nbytes)
            cl.enqueue_nd_range_kernel(queue, kernel, items, block)

        return launch

    def resources(self, problem: Problem, config: KernelVariant) -> Resources:
        shared = cl.kernel_work_group_info.LOCAL_MEM_SIZE
        return Resources(
            None, cast(int, self._kernel(problem, config).get_work_group_info(shared, self.device.handle))
        )


def _element_types(problem: Problem) -> list[str]:
    """Return the OpenCL C types of the elements of a, b and c, or of their real parts."""
    return ["half" if view.dtype is dtypes.float16 else c_type(view.dtype) for view in problem.views]
