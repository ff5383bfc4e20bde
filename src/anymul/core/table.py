"""A bounded cache whose hit rate falls gradually once it is full."""

from __future__ import annotations

import random
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")

_draw = random.Random(0).random  # not the program's own generator, whose sequence it may rely on


class Table(dict[K, V]):
    """A dict that evicts at random. Evicting the oldest would miss every time on a cycle just too long."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._keys: list[K] = []

    def keep(self, key: K, value: V) -> V:
        """Store the value and return it. Threads may call this at once."""
        keys = self._keys
        if len(keys) < self.capacity:
            keys.append(key)
        else:
            place = int(_draw() * self.capacity)
            evicted, keys[place] = keys[place], key
            self.pop(evicted, None)
        self[key] = value
        return value

    def clear(self) -> None:
        self._keys = []
        super().clear()


_clearers: list[Callable[[], None]] = []


def forgettable(capacity: int) -> Table[Any, Any]:
    """Return a table for what depends on the settings and the tuning records."""
    table: Table[Any, Any] = Table(capacity)
    _clearers.append(table.clear)
    return table


def until_forgotten(read: Callable[[], V]) -> Callable[[], V]:
    """Return a cached form of a function that reads a setting."""
    cached = cache(read)
    _clearers.append(cached.cache_clear)
    return cached


def forget() -> None:
    """Drop every plan and choice, so that changed settings and tuning records take effect."""
    for clear in _clearers:
        clear()
