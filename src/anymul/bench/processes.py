"""Fresh processes with anymul's default settings, on the user's cache or on an empty one."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from anymul import records, settings
from anymul.compile import cache
from anymul.compile.workers import Worker

EMPTY, FULL = "empty", "full"
CACHE_STATES = (EMPTY, FULL)
_DEFAULTS = {
    "ANYMUL_LIBRARY": "1",
    # Inductor's pool of compilers would still be starting while another process is timed.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}


def fresh_process(state: str) -> contextlib.AbstractContextManager[Worker]:
    """Return a child process, as a context manager. The full cache is the user's own."""
    return _on_empty_cache() if state == EMPTY else contextlib.closing(Worker(_DEFAULTS))


@contextlib.contextmanager
def _on_empty_cache() -> Iterator[Worker]:
    """Yield a child that has the user's tuning records and no binaries, and then keep what it compiled."""
    cache.check_writable()
    with tempfile.TemporaryDirectory(prefix="anymul-bench-", ignore_cleanup_errors=True) as name:
        ours, theirs = Path(name, "anymul"), settings.cache_folder()
        if records.folder().exists():
            shutil.copytree(records.folder(), ours / records.folder().relative_to(theirs))
        folders = {"ANYMUL_CACHE_DIR": str(ours), "TRITON_CACHE_DIR": str(Path(name, "triton"))}
        background = {"ANYMUL_COMPILE_WORKERS": os.environ.get("ANYMUL_COMPILE_WORKERS", "")}
        with contextlib.closing(Worker(_DEFAULTS | folders | background)) as worker:
            yield worker
        for binary in (ours / cache.folder().relative_to(theirs)).glob("*.bin"):
            cache.write_atomically(cache.folder() / binary.name, binary.read_bytes())
