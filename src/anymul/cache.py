"""Compiled binaries on disk: one checksummed file each. A damaged or unwritable cache costs a recompile."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

from anymul import settings

_DIGEST_BYTES = hashlib.sha256().digest_size


@cache
def fingerprint(folder: Path) -> str:
    """A digest of the Python source under `folder`, so that an edited generator misses the cache."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py")))).hexdigest()


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path`, so that a reader or a crash sees the old file or the new one."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, temporary = tempfile.mkstemp(dir=path.parent, suffix=".part")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def fetch(key: tuple[object, ...], compile_binary: Callable[[], bytes]) -> bytes:
    """The binary stored under `repr(key)`, compiled now if need be.

    The key must hold the architecture, the compiler's version and the source or its fingerprint.
    """
    label = repr(key).encode()
    path = settings.cache_folder() / "binaries" / f"{hashlib.sha256(label).hexdigest()}.bin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        binary = stored[_DIGEST_BYTES:]
        # The checksum covers the key, so that a sound file under the wrong name is a miss too.
        if stored[:_DIGEST_BYTES] == hashlib.sha256(label + binary).digest():
            return binary
    binary = compile_binary()
    with contextlib.suppress(OSError):
        write_atomically(path, hashlib.sha256(label + binary).digest() + binary)
    return binary
