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
_invariant: set[str] = set()  # the libraries whose replacements are batch-invariant


class Acceleration:
    """One call of `accelerate()`. A library stays accelerated until every call that names it is undone."""

    def __init__(
        self, libraries: Iterable[str], profile: Profile | None = None, batch_invariant: bool = False
    ) -> None:
        """A `profile` times the products of those libraries that are not accelerated yet."""
        self.libraries, self.profile = tuple(dict.fromkeys(libraries)), profile
        self.batch_invariant = batch_invariant

    def __repr__(self) -> str:
        arguments = [*map(repr, self.libraries), *["batch_invariant=True"] * self.batch_invariant]
        return f"anymul.accelerate({', '.join(arguments)})"

    @forking.postponed()
    def __enter__(self) -> Acceleration:
        installers = {name: front_ends.load(f"{name}.accelerate").install for name in self.libraries}
        with _lock:
            try:
                for name, install in installers.items():
                    if name not in _installed:
                        _installed[name] = install(self.profile), set()
                    _installed[name][1].add(self)
                    _settle(name)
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
                    _invariant.discard(name)
                    undo()
                else:
                    _settle(name)


def is_batch_invariant(library: str) -> bool:
    """Return whether some `accelerate()` now asks that this library's products be batch-invariant."""
    return library in _invariant


def _settle(name: str) -> None:
    """Make a library's replacements batch-invariant for as long as any call that holds it asks for that."""
    undo, holders = _installed[name]
    if (wanted := any(holder.batch_invariant for holder in holders)) != (name in _invariant):
        profile = next(filter(None, (holder.profile for holder in holders)), None)
        undo()
        _installed[name] = front_ends.load(f"{name}.accelerate").install(profile, wanted), holders
        (_invariant.add if wanted else _invariant.discard)(name)


def accelerate(*libraries: str, batch_invariant: bool = False) -> Acceleration:
    """Run these libraries' products through anymul where it is faster, from now on and in every thread.

    The names are "numpy", "cupy" and "torch". With none, it takes those that are already imported.
    Use the result as a context manager, or call its `undo()`, to give them their own products back.

    With `batch_invariant`, anymul takes all of PyTorch's products, so that no row's bits depend on the batch.
    """
    if batch_invariant:
        if any(name != "torch" for name in libraries):
            raise ValueError(f"accelerate(batch_invariant=True) takes only 'torch', not {libraries}")
        return Acceleration(["torch"], batch_invariant=True).__enter__()
    for name in libraries:
        if not isinstance(name, str) or name not in LIBRARIES:
            raise ValueError(f"accelerate takes the names {', '.join(map(repr, LIBRARIES))}, not {name!r}")
    return Acceleration(libraries or filter(sys.modules.get, LIBRARIES)).__enter__()
