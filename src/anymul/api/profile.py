"""Where a program's time in products goes, for `anymul run --profile`."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

ANYMUL = "anymul"
_MOST_PRODUCTS = 10_000  # that are told apart, which bounds the memory of a program whose shapes never repeat
_SHOWN = 15


class _Thread(threading.local):
    runner: str | None = None  # of the product that is being timed


class Profile:
    """The calls and seconds of each product, by who ran it. One that calls another is counted once."""

    def __init__(self) -> None:
        self.calls: Counter[tuple[str, str]] = Counter()
        self.seconds: dict[tuple[str, str], float] = {}
        self._thread = _Thread()
        self._lock = threading.RLock()

    @property
    def is_timing(self) -> bool:
        """Whether this thread is inside a product."""
        return self._thread.runner is not None

    def credit(self, runner: str) -> None:
        """Name who runs the product that this thread is timing."""
        if self.is_timing:
            self._thread.runner = runner

    def crediting(self, runner: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return the function, as one whose calls name who runs the product."""

        def credited(*arguments: Any, **keywords: Any) -> Any:
            self.credit(runner)
            return function(*arguments, **keywords)

        return credited

    def time(
        self,
        name: str,
        arguments: Iterable[object],
        runner: str,
        call: Callable[[], Any],
        wait: Callable[[], object] = lambda: None,
    ) -> Any:
        """Return `call()`, and count its time. `wait` returns once the device has done its work."""
        if self.is_timing:
            return call()
        wait()
        self._thread.runner, start = runner, time.perf_counter()
        try:
            result = call()
            wait()
            seconds, runner = time.perf_counter() - start, self._thread.runner
        finally:
            self._thread.runner = None
        key = runner, " ".join([name, *_described(arguments)])
        with self._lock:
            if key not in self.calls and len(self.calls) >= _MOST_PRODUCTS:
                key = runner, f"{name} of other shapes"
            self.calls[key] += 1
            self.seconds[key] = self.seconds.get(key, 0) + seconds
        return result

    def report(self, elapsed: float) -> Iterator[str]:
        """Yield a line for the totals of a run of `elapsed` seconds, and a table of the longest products."""
        with self._lock:
            rows = sorted(((s, self.calls[key], *key) for key, s in self.seconds.items()), reverse=True)
        total = sum(row[0] for row in rows)
        ours = sum(row[0] for row in rows if row[2] == ANYMUL)
        count = sum(row[1] for row in rows)
        yield f"{count} products took {total:.3f} s of {elapsed:.3f} s, and anymul's took {ours:.3f} s"
        if rest := rows[_SHOWN:]:
            rows[_SHOWN:] = [(sum(x[0] for x in rest), sum(x[1] for x in rest), "", f"{len(rest)} more")]
        if rows:
            yield f"{'seconds':>9} {'share':>6} {'calls':>8}  {'ran in':<8} product"
        for seconds, calls, runner, product in rows:
            yield f"{seconds:9.4f} {seconds / (total or 1):6.1%} {calls:8}  {runner:<8} {product}"


def _described(arguments: Iterable[Any]) -> Iterator[str]:
    """Yield a call's subscripts, and each array's dtype and shape."""
    for argument in arguments:
        if isinstance(argument, str):
            yield repr(argument)
        elif hasattr(argument, "shape") and hasattr(argument, "dtype"):
            yield f"{str(argument.dtype).removeprefix('torch.')}[{','.join(map(str, argument.shape))}]"
