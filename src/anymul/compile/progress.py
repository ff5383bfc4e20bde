"""Shows on a terminal that a long wait is the compiler's."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator

QUIET_SECONDS = 1.5  # of compiling, before anything is shown
_PAUSE_SECONDS = 0.5  # waits that are no further apart count as one
_STDERR, _ERASE_LINE = 2, "\r\x1b[K"


class _Wait:
    """A run of compiles, and the thread that reports it."""

    def __init__(self) -> None:
        self.process, self.start = os.getpid(), time.monotonic()
        self.end, self.done, self.is_shown = self.start, 0, False
        self.running: list[None] = []
        self.lock = threading.Lock()

    def is_over(self) -> bool:
        has_ended = not self.running and time.monotonic() - self.end > _PAUSE_SECONDS
        return has_ended or self.process != os.getpid()

    def report(self) -> None:
        while not self.is_over():
            time.sleep(0.1)
            with self.lock:
                if self.running and (seconds := time.monotonic() - self.start) > QUIET_SECONDS:
                    self.show(f"anymul: compiling kernels for the cache ({self.done} done, {seconds:.0f} s)")

    def show(self, text: str) -> None:
        if text or self.is_shown:
            with contextlib.suppress(OSError):
                os.write(_STDERR, (_ERASE_LINE + text).encode())
        self.is_shown = bool(text)


_wait: _Wait | None = None


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Count the block as one kernel's compile. The line is erased before the program carries on."""
    global _wait
    if not os.isatty(_STDERR):
        yield
        return
    if (wait := _wait) is None or wait.is_over():
        wait = _wait = _Wait()
        with contextlib.suppress(RuntimeError):  # no thread starts while Python exits
            threading.Thread(target=wait.report, daemon=True).start()
    wait.running.append(None)
    try:
        yield
    finally:
        with wait.lock:
            wait.running.pop()
            wait.end, wait.done = time.monotonic(), wait.done + 1
            if not wait.running:
                wait.show("")
