"""Identifies the version of anymul's own code that generates a binary.

Modules load lazily, so a process whose package is upgraded or edited runs a mix of two versions, which the
files on disk no longer describe. The files' status is therefore noted on import, and compared later.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_ARCHIVE = getattr(__spec__.loader, "archive", None)  # the zip file from which the package is imported
_BACK_ENDS = "backends"
# What a back end may import. The modules that lie directly in backends/ count too.
_LOWER_LAYERS = ("compile", "core", "numerics", "ops", "settings", "timing")


def _layer(name: str) -> str:
    return name.partition("/")[0].partition(".")[0]


def _files(folder: str = "") -> Iterator[tuple[str, os.stat_result]]:
    """Yield the name within the package, and the status, of each file that may shape some binary."""
    with contextlib.suppress(OSError), os.scandir(os.path.join(_PACKAGE, folder)) as entries:
        for entry in entries:
            name = folder + entry.name
            if entry.name.startswith((".", "__pycache__")) or _layer(name) not in (
                _BACK_ENDS,
                *_LOWER_LAYERS,
            ):
                continue
            if entry.is_dir():
                yield from _files(f"{name}/")
            else:
                with contextlib.suppress(OSError):  # a dangling link, or an upgrade in progress
                    yield name, entry.stat()


def _stamps() -> dict[str, tuple[int, ...]]:
    files = _files()
    if _ARCHIVE:
        with contextlib.suppress(OSError):
            files = iter([(_ARCHIVE, os.stat(_ARCHIVE))])
    return {name: (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in files}


_ON_IMPORT = _stamps()


def unchanged() -> bool:
    """Whether the files are still those that this process found when it imported anymul."""
    return _stamps() == _ON_IMPORT


def covers(folder: Path, name: str) -> bool:
    """Whether the file `name` of the package can shape the binaries of the back end that holds `folder`."""
    own = "/".join(Path(os.path.relpath(folder, _PACKAGE)).parts[:2])
    is_shared = _layer(name) in _LOWER_LAYERS or name.rpartition("/")[0] == _BACK_ENDS
    return is_shared or name.startswith(f"{own}/")


def _contents(folder: Path) -> dict[str, bytes]:
    if not _ARCHIVE:
        return {name: Path(_PACKAGE, name).read_bytes() for name in _ON_IMPORT if covers(folder, name)}
    import zipfile

    prefix = Path(os.path.relpath(_PACKAGE, _ARCHIVE)).as_posix() + "/"
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(_ARCHIVE) as archive:
        files = [entry.filename for entry in archive.infolist() if not entry.is_dir()]
        names = [name.removeprefix(prefix) for name in files if name.startswith(prefix)]
        return {name: archive.read(prefix + name) for name in names if covers(folder, name)}
    return {}


@cache
def fingerprint(folder: Path) -> str:
    """A digest of the back end that holds `folder` and of the layers below it, as source or as bytecode.

    Where the running code cannot be identified the digest is random, so that no stored binary matches.
    """
    with contextlib.suppress(OSError):
        contents = _contents(folder)
        if any(name.endswith((".py", ".pyc")) for name in contents) and unchanged():
            digests = [(name, hashlib.sha256(contents[name]).digest()) for name in sorted(contents)]
            return hashlib.sha256(repr(digests).encode()).hexdigest()
    return os.urandom(32).hex()
