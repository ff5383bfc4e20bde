"""Compiled binaries on disk: one checksummed file each. A damaged or unwritable cache costs a recompile."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import stat
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from anymul import settings
from anymul.compile import locks, progress, sources
from anymul.compile.sources import fingerprint as fingerprint
from anymul.core import forking

DEFAULT_LIMIT = 10**9
_DIGEST_BYTES = hashlib.sha256().digest_size
_WRITES_BETWEEN_TRIMS = 32  # a trim lists the whole folder
_ABANDONED_SECONDS = 3600  # a part-written file of this age has lost its writer
_PATIENCE = 5  # seconds to wait for another process's compile, which may be stopped or starved
_writes = itertools.count()

miss_listeners: list[Callable[[], None]] = []  # called before a compile
skips_locked = False  # a background worker moves on where another process has a kernel in hand


def folder() -> Path:
    return settings.cache_folder() / "binaries"


def _make_private(path: Path) -> None:
    for part in (*reversed(path.parents), path):
        if not part.exists():
            part.mkdir(mode=0o700, exist_ok=True)


def check_writable() -> None:
    _make_private(folder())
    tempfile.TemporaryFile(dir=folder()).close()


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path`, so that a reader or a crash sees the old file or the new one."""
    _make_private(path.parent)
    handle, temporary = tempfile.mkstemp(dir=path.parent, suffix=".part")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


@forking.postponed()
def fetch(key: tuple[object, ...], compile_binary: Callable[[], bytes]) -> bytes:
    """Return the binary stored under `repr(key)`, and compile it now unless another process is doing so.

    The key must hold the architecture, the compiler's version and settings, and the source or a fingerprint.
    """
    label = repr(key).encode()
    path = folder() / f"{hashlib.sha256(label).hexdigest()}.bin"
    if (binary := _read(path, label)) is not None:
        return binary
    with contextlib.suppress(OSError):
        _make_private(folder())
    with (
        progress.compiling(),
        locks.holding(folder(), path.name, 0 if skips_locked else _PATIENCE) as is_free,
    ):
        if (binary := _read(path, label)) is not None:
            return binary
        if skips_locked and not is_free:
            raise BlockingIOError("another process is compiling this kernel")
        for listener in [*miss_listeners]:
            listener()
        binary = compile_binary()
        if sources.unchanged():  # or compiling may have imported modules of another version than the key's
            with contextlib.suppress(OSError):
                write_atomically(path, hashlib.sha256(label + binary).digest() + binary)
                if next(_writes) % _WRITES_BETWEEN_TRIMS == 0:
                    trim(limit())
    return binary


def _read(path: Path, label: bytes) -> bytes | None:
    with contextlib.suppress(OSError), path.open("rb") as file:
        digest, binary = file.read(_DIGEST_BYTES), file.read()
        # The checksum covers the key, so that a sound file under the wrong name is a miss too.
        if _is_trusted(os.fstat(file.fileno())) and digest == hashlib.sha256(label + binary).digest():
            with contextlib.suppress(OSError):
                os.utime(path)  # the longest unused go first
            return binary
    return None


def _is_trusted(status: os.stat_result) -> bool:
    """A binary is code, so nobody but this user and root may have been able to write it."""
    if not hasattr(os, "geteuid"):
        return True  # on Windows the user's profile is private by its access list
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def limit() -> int:
    """The bytes that the binaries are kept to."""
    try:
        return settings.parse_size((settings.cache_folder() / "limit").read_text(encoding="ascii"))
    except (OSError, ValueError):
        return DEFAULT_LIMIT


def set_limit(nbytes: int) -> None:
    write_atomically(settings.cache_folder() / "limit", f"{nbytes}\n".encode())
    trim(nbytes)


def entries(pattern: str = "*.bin") -> list[tuple[Path, os.stat_result]]:
    """The stored binaries, the last used first."""
    found = []
    for path in folder().glob(pattern):
        with contextlib.suppress(FileNotFoundError):  # another process is trimming too
            found.append((path, path.stat()))
    return sorted(found, key=lambda entry: -entry[1].st_mtime)


def trim(nbytes: int) -> None:
    """Delete the longest unused binaries until the rest take at most `nbytes`."""
    for path, status in entries("*.part"):
        if status.st_mtime < time.time() - _ABANDONED_SECONDS:
            path.unlink(missing_ok=True)
    for path, status in entries():
        nbytes -= max(status.st_size, 1)
        if nbytes < 0:
            path.unlink(missing_ok=True)
