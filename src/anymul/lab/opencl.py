"""Users' kernels in OpenCL C."""

from __future__ import annotations

import json
import operator
import re
import shlex
from functools import cache
from typing import cast

import numpy as np
import pyopencl as cl

from anymul.backends.base import Launch
from anymul.backends.opencl.device import OpenCLDevice
from anymul.backends.opencl.runtime import compiler
from anymul.backends.opencl.runtime.launcher import Location
from anymul.core.problem import Problem
from anymul.lab.declaration import Variant
from anymul.lab.kernel import WRONG_ARGUMENTS, Resources, UserKernel


class OpenCLC(UserKernel):
    kind = "opencl"

    @property
    def device(self) -> OpenCLDevice:
        return cast(OpenCLDevice, super().device)

    def _compile(self, options: list[str]) -> bytes:
        # Drivers compile a copy under a name of their own, and report its lines.
        source = f"#line 1 {json.dumps(str(self.path), ensure_ascii=False)}\n{self.text}"
        try:
            return compiler.compile_source(self.device.handle, source, options)
        except compiler.BuildError as error:
            # NVIDIA's log ignores the directive, and counts it as a line.
            log = re.sub(r"<kernel>:(\d+)", lambda place: f"{self.path}:{int(place[1]) - 1}", str(error))
            raise compiler.BuildError(log) from None

    def _kernel(self, problem: Problem, config: Variant) -> cl.Kernel:
        handle, tunables = self.device.handle, dict(config.values)
        options = [f"-D{name}={value}" for name, value in tunables.items()]
        options += shlex.split(self.declaration.value("options", tunables, ""))
        options += [f'-I "{self.path.parent}"'] * ("#include" in self.text)
        binary = self.cached(problem, config, lambda: self._compile(options))
        program = compiler.load(self.device.stream.context, handle, binary)
        names = program.kernel_names.split(";")
        if self.entry not in names:
            raise ValueError(f"{self.path} has no kernel {self.entry}; declare one of {names} as its entry")
        kernel = cl.Kernel(program, self.entry)
        if kernel.num_args != 6:
            raise TypeError(WRONG_ARGUMENTS)
        return kernel

    def build(self, problem: Problem, config: Variant) -> Launch:
        kernel, values = self._kernel(problem, config), self.values(problem, config)
        grid, block = (self.declaration.extent(name, values) for name in ("grid", "block"))
        items, zeroed = tuple(map(operator.mul, grid, block)), self.declaration.value("zeroed", values, False)
        for position, size in enumerate((problem.m, problem.n, problem.k)):
            kernel.set_arg(position, np.int32(size))

        @cache
        def starting_at(buffer: cl.Buffer, offset: int) -> cl.Buffer:
            """The kernel takes no offsets. What lies past the end of its matrix stays within reach."""
            return buffer.get_sub_region(offset, buffer.size - offset)

        def launch(queue: cl.CommandQueue, a: Location, b: Location, c: Location, scratch: None) -> None:
            for position, at in enumerate((a, b, c), 3):
                kernel.set_arg(position, starting_at(at.buffer, at.offset))
            if zeroed:
                cl.enqueue_fill_buffer(queue, starting_at(c.buffer, c.offset), b"\0", 0, problem.c.nbytes)
            cl.enqueue_nd_range_kernel(queue, kernel, items, block)

        return launch

    def resources(self, problem: Problem, config: Variant) -> Resources:
        shared = cl.kernel_work_group_info.LOCAL_MEM_SIZE
        return Resources(
            None, cast(int, self._kernel(problem, config).get_work_group_info(shared, self.device.handle))
        )
