"""`accelerate()`, and the count of its calls that decides when a library gets its own products back."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable

from anymul.api.profile import Profile
from anymul.core import forking, front_ends

LIBRARIES = ("numpy", "cupy", "torch")
Undo = Callable[[], None]

_lock = threading.RLock()
_installed: dict[str, tuple[Undo, set[Acceleration]]] = {}  # by library, with the calls that hold it


class Acceleration:
    """One call of `accelerate()`. A library stays accelerated until every call that names it is undone."""

    def __init__(self, libraries: Iterable[str], profile: Profile | None = None) -> None:
        """A `profile` times the products of those libraries that are not accelerated yet."""
        self.libraries, self._profile = tuple(dict.fromkeys(libraries)), profile

    def __repr__(self) -> str:
        return f"anymul.accelerate({', '.join(map(repr, self.libraries))})"

    @forking.postponed()
    def __enter__(self) -> Acceleration:
        installers = {name: front_ends.load(f"{name}.accelerate").install for name in self.libraries}
        with _lock:
            try:
                for name, install in installers.items():
                    if name not in _installed:
                        _installed[name] = install(self._profile), set()
                    _installed[name][1].add(self)
            except BaseException:
                self.undo()
                raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    @forking.postponed()
    def undo(self) -> None:
        """Give each library its own products back, unless another call still holds it."""
        with _lock:
            for name, (undo, holders) in list(_installed.items()):
                holders.discard(self)
                if not holders:
                    del _installed[name]
                    undo()


def accelerate(*libraries: str) -> Acceleration:
    """Run these libraries' products through anymul where it is faster, from now on and in every thread.

    The names are "numpy", "cupy" and "torch". With none, it takes those that are already imported.
    Use the result as a context manager, or call its `undo()`, to give them their own products back.
    """
    for name in libraries:
        if not isinstance(name, str) or name not in LIBRARIES:
            raise ValueError(f"accelerate takes the names {', '.join(map(repr, LIBRARIES))}, not {name!r}")
    return Acceleration(libraries or filter(sys.modules.get, LIBRARIES)).__enter__()
