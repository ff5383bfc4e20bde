"""Makes a fork wait for other threads' first calls.

A first call imports modules and runs compilers, all under locks. A child that was forked meanwhile would
inherit those locks without the thread that releases them, and hang at its own first call.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

_PATIENCE = 20  # seconds, in case the first call waits for a lock that another fork handler has taken

_changed = threading.Condition()
_threads: list[int] = []  # in a first call; one that nests them is listed once for each


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """Keep other threads from forking during the block. Any number of threads may be in one."""
    thread = threading.get_ident()
    with _changed:
        _threads.append(thread)
    try:
        yield
    finally:
        with _changed:
            _threads.remove(thread)
            _changed.notify_all()


def _before() -> None:
    _changed.acquire()
    _changed.wait_for(lambda: set(_threads) <= {threading.get_ident()}, _PATIENCE)


def _in_child() -> None:
    global _changed
    _changed = threading.Condition()
    _threads[:] = [thread for thread in _threads if thread == threading.get_ident()]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=lambda: _changed.release(), after_in_child=_in_child)
