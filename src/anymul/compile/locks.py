"""Locks between the processes that share a cache. The system releases a process's locks when it ends."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import sys
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path

_POLL_SECONDS = 0.01


@cache
def _descriptor(folder: Path) -> int:
    """Open the file whose bytes are the locks. It is never closed, since that would release them all."""
    return os.open(folder / "locks", os.O_RDWR | os.O_CREAT, 0o600)


def _set(folder: Path, name: str, held: bool) -> None:
    if sys.platform == "win32":
        raise OSError(errno.ENOLCK, "anymul locks no files on Windows")
    import fcntl

    place = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
    fcntl.lockf(_descriptor(folder), fcntl.LOCK_EX | fcntl.LOCK_NB if held else fcntl.LOCK_UN, 1, place)


def acquire(folder: Path, name: str, patience: float = 0) -> bool:
    """Take a lock, and return False if another process still holds it after `patience` seconds.

    Raises `OSError` where the folder cannot hold locks.
    """
    deadline = time.monotonic() + patience
    while True:
        try:
            _set(folder, name, held=True)
            return True
        except OSError as error:
            if error.errno != errno.EAGAIN:
                raise
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_SECONDS if patience < 60 else 1)


@contextlib.contextmanager
def holding(folder: Path, name: str, patience: float) -> Iterator[bool]:
    """Hold a lock if it can be had, and yield whether no other process has it."""
    try:
        is_free = acquire(folder, name, patience)
    except OSError:
        is_free = True
    try:
        yield is_free
    finally:
        with contextlib.suppress(OSError):
            _set(folder, name, held=False)
