"""Outputs that show which cells a kernel skipped, and whether it wrote anywhere else."""

from __future__ import annotations

import numpy as np

from anymul.problem import View

GUARD_BYTES = 4096


class Poisoned:
    """Host memory for an array laid out as `view`, with guard bytes before, after and between its cells.

    Pass `array` as `out`; or copy `memory` to a device, run on the address `offset` bytes into the copy,
    and copy it back. A view that is not marked as aligned starts one element past an aligned address.
    """

    def __init__(self, view: View) -> None:
        self.view = view
        start, end = view.span
        self.offset = GUARD_BYTES * (1 - start // GUARD_BYTES) + (0 if view.aligned else view.dtype.itemsize)
        size = self.offset + max(end, 0) + GUARD_BYTES
        # All ones is a NaN in every float type. Any integer may be a right answer, so those get noise.
        noise = np.random.default_rng(0).integers(256, size=4093, dtype=np.uint8)
        self._poison = np.resize(noise, size) if view.dtype.is_exact else np.full(size, 255, np.uint8)
        self.memory = self._poison.copy()

    @property
    def array(self) -> np.ndarray:
        return self._cells(self.memory, self.view.dtype.numpy)

    def untouched(self) -> bool:
        return np.array_equal(self.memory, self._poison)

    def fault(self) -> str | None:
        """What is amiss with where a kernel wrote, if anything."""
        word = np.dtype(f"u{min(self.view.dtype.itemsize, 8)}")
        whole = np.dtype((word, (self.view.dtype.itemsize // word.itemsize,)))
        changes = self.memory ^ self._poison
        cells = self._cells(changes, whole)
        skipped = (cells == 0).any(axis=-1)
        cells[...] = 0
        if changes.any():
            stray = np.flatnonzero(changes) - self.offset
            return f"{len(stray)} bytes written outside the result, at offsets {stray[0]} to {stray[-1]}"
        by_chance = 8 + 2 * skipped.size // 256**word.itemsize if self.view.dtype.is_exact else 0
        return _describe(np.atleast_2d(skipped)) if np.count_nonzero(skipped) > by_chance else None

    def _cells(self, memory: np.ndarray, dtype: np.dtype) -> np.ndarray:
        strides = [stride * self.view.dtype.itemsize for stride in self.view.strides]
        return np.ndarray(self.view.shape, dtype, memory, self.offset, strides)


def _describe(skipped: np.ndarray) -> str:
    for name, axis in (("rows", -1), ("columns", -2)):
        lines = np.unique(np.nonzero(skipped.all(axis))[-1])
        if len(lines):
            some = "" if len(lines) == lines[-1] - lines[0] + 1 else f"{len(lines)} of "
            return f"{some}{name} {lines[0]}-{lines[-1]} never written"
    return f"{np.count_nonzero(skipped)} cells never written, the first at {np.argwhere(skipped)[0].tolist()}"
