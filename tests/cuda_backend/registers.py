"""Reads the compiler's report on a cubin."""

import re
import subprocess
from pathlib import Path

import triton

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"


def assert_no_spills(kernel, problem, config, folder):
    for binary in kernel.binaries(problem, config):
        (cubin := folder / "program.cubin").write_bytes(binary.cubin)
        usage = subprocess.run([CUOBJDUMP, "-res-usage", cubin], capture_output=True, text=True, check=True)
        assert re.findall(r"STACK:(\d+)", usage.stdout) == ["0"], binary.name
