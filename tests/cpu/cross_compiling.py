"""A pytest plugin for a run under QEMU: kernels are compiled by the native Python in `NATIVE_PYTHON`.

Emulated, generating and compiling a kernel takes seconds. Run as a script, this file is that compiler.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from pathlib import Path

import anymul
from anymul.backends import llvm_jit
from anymul.backends.cpu import isa
from anymul.backends.cpu.runtime import float_mode
from anymul.backends.cpu.runtime.compiler import Code
from anymul.compile import cache as disk


def send(value, pipe):
    pickle.dump(value, pipe)
    pipe.flush()


def pytest_configure(config):
    assert isa.named("neon_dot").runs_here, "the tests of NEON would all be skipped"
    compiler = subprocess.Popen(
        [os.environ["NATIVE_PYTHON"], "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONHOME": "", "PYTHONPATH": str(Path(anymul.__file__).parents[1])},
    )
    config.add_cleanup(compiler.communicate)

    def compiled(code):
        send((code, code.symbol()), compiler.stdin)
        return pickle.load(compiler.stdout)

    def binary(code):
        with llvm_jit.locked(), float_mode.default():
            return disk.fetch(("cpu", code.symbol()), lambda: compiled(code))

    Code.binary = binary


if __name__ == "__main__":
    with contextlib.suppress(EOFError):
        while True:
            code, symbol = pickle.load(sys.stdin.buffer)
            send(llvm_jit.object_code(code._module(symbol), code.isa.target), sys.stdout.buffer)
