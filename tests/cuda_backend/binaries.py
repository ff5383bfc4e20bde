"""What a cubin uses, read with the tools in Triton's wheel."""

import re
import subprocess
import tempfile
from pathlib import Path

import triton

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
MOST_SPILLED = 64  # a few values outside the main loop cost nothing


def _dump(binary, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary.cubin)
        cubin.flush()
        return subprocess.check_output([CUOBJDUMP, option, cubin.name], text=True)


def spilled_bytes(binary):
    return int(re.search(r"STACK:(\d+)", _dump(binary, "-res-usage"))[1])


def machine_code(binary):
    return _dump(binary, "-sass")
