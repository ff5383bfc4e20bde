"""Identifies the installed Triton and its settings for the cache's key, without importing it."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import os
import re
import shutil
import struct
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from anymul.backends.base import needing_extra

# The variables that Triton's compiler, LLVM or ptxas read, less those that only say where to keep files.
_VARIABLES = re.compile(
    r"TRITON_|LLVM_|MLIR_|NVPTX_|PTXAS_|DISABLE_(LLVM|MMA|PTXAS)_|USE_IR_LOC|ALLOW_LHS_TMEM"
)
_HARMLESS = re.compile(r"TRITON_(HOME|CACHE_|DUMP_DIR|OVERRIDE_DIR|REMOTE_|REDIS_|LIBCUDA_PATH)")
_FILES = (
    "_C/libtriton*.*",
    "backends/nvidia/bin/ptxas*",
    "backends/nvidia/lib/libdevice*",
    "backends/nvidia/compiler.py",
    "compiler/*.py",
    "language/**/*.py",
    "experimental/gluon/**/*.py",
)
_END_BYTES = 1 << 17
_PROCESS = os.urandom(8)


@cache
def find() -> Path | None:
    """Return Triton's folder, or None if it is not installed."""
    spec = importlib.util.find_spec("triton")
    return Path(spec.origin).parent if spec and spec.origin else None


def _folder() -> Path:
    if not (folder := find()):
        with needing_extra("cuda", "the cuda back end"):
            raise ModuleNotFoundError(name="triton")
    return folder


@cache
def triton_version() -> str:
    """Return Triton's version, read from its source because its distribution has several names."""
    return re.findall(r"__version__ = .(\S+).", (_folder() / "__init__.py").read_text(encoding="utf-8"))[0]


def _digest(paths: Iterable[Path | str]) -> str:
    """Hash each file's size and both its ends, where a binary has its build ID and its table of sections.

    Hashing all of Triton's library would take most of a second.
    """
    digest = hashlib.sha256()
    for path in paths:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            digest.update(b"%d\n" % size + file.read(_END_BYTES))
            file.seek(max(_END_BYTES, size - _END_BYTES))
            digest.update(file.read())
    return digest.hexdigest()


@cache
def _pytorchs_ptxas() -> list[Path]:
    """Return the ptxas that some builds of PyTorch bundle, if there is one.

    Inductor names it in `TRITON_PTXAS_PATH` whenever its own cache misses. So it counts as a part of the
    build, and not as a setting: or a program's second run would compile everything again.
    """
    spec = importlib.util.find_spec("torch")
    return [*Path(spec.origin).parent.glob("bin/ptxas")] if spec and spec.origin else []


def _read_build() -> str:
    own = (path for pattern in _FILES for path in sorted(_folder().glob(pattern)))
    return _digest([*own, *_pytorchs_ptxas()])


_build = cache(_read_build)


def _variables() -> list[tuple[str, str, str]]:
    """Return each variable that may shape a cubin, its value, and a digest of the tool that it names."""
    found = []
    for name in sorted(name for name in os.environ if _VARIABLES.match(name) and not _HARMLESS.match(name)):
        value = os.environ[name]
        if name == "TRITON_PTXAS_PATH" and Path(value) in _pytorchs_ptxas():
            continue
        tools = (shutil.which(x) or x for x in value.split(os.pathsep) if name.endswith(("_PATH", "_PATHS")))
        found.append((name, value, _digest(filter(os.path.isfile, tools))))
    return found


def identity() -> tuple[object, ...]:
    """Return all that shapes a cubin, beside anymul's source and the step."""
    # Triton rounds float32 constants on the host, where flush-to-zero and the rounding mode apply.
    rounding = struct.pack("3f", 1e-40, 0.1, -0.1)
    knobs = getattr(sys.modules.get("triton.knobs"), "runtime", None)
    hook = getattr(knobs, "add_stages_inspection_hook", None)  # it may rewrite any stage, and has no name
    return triton_version(), _build(), tuple(_variables()), rounding, hook and (id(hook), _PROCESS)


def is_unchanged() -> bool:
    """Whether the imported Triton and its files are those that `identity` describes, and no upgrade's."""
    is_same_release = getattr(sys.modules.get("triton"), "__version__", None) == triton_version()
    return is_same_release and _read_build() == _build()
