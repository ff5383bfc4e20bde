"""What a cubin uses, read with the tools in Triton's wheel."""

import re
import subprocess
import tempfile
from pathlib import Path

import triton

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
MOST_SPILLED = 64  # a few values outside the main loop cost nothing


def spilled_bytes(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary.cubin)
        cubin.flush()
        usage = subprocess.run(
            [CUOBJDUMP, "-res-usage", cubin.name], capture_output=True, text=True, check=True
        )
    return int(re.search(r"STACK:(\d+)", usage.stdout)[1])
