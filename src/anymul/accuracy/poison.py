"""Outputs that show which elements a kernel skipped, and whether it wrote anywhere else."""

from __future__ import annotations

import numpy as np

from anymul.core.problem import View

GUARD_BYTES = 4096


class Poisoned:
    """Host memory for an array laid out as `view`, with guard bytes before, after and between its elements.

    Pass `array` as `out`; or copy `memory` to a device, run on the address `offset` bytes into the copy,
    and copy it back. A view that is not marked as aligned starts one element past an aligned address.
    """

    def __init__(self, view: View) -> None:
        self.view = view
        start, end = view.span
        self.offset = GUARD_BYTES * (1 - start // GUARD_BYTES) + (0 if view.aligned else view.dtype.itemsize)
        word = np.dtype(f"u{min(view.dtype.itemsize, 8)}")
        count = (self.offset + max(end, 0) + GUARD_BYTES) // word.itemsize
        # All ones is a NaN in every float type. Any integer may be a right answer, so those get noise.
        if view.dtype.is_exact:
            self._poison = np.random.SFC64(0).random_raw(count * word.itemsize // 8 + 1).view(word)[:count]
        else:
            self._poison = np.broadcast_to(~word.type(0), count)
        self._words = self._poison.copy()
        self.memory = self._words.view(np.uint8)

    @property
    def array(self) -> np.ndarray:
        strides = [stride * self.view.dtype.itemsize for stride in self.view.strides]
        return np.ndarray(self.view.shape, self.view.dtype.numpy, self.memory, self.offset, strides)

    def reset(self) -> None:
        self._words[:] = self._poison

    def untouched(self) -> bool:
        return np.array_equal(self._words, self._poison)

    def fault(self) -> str | None:
        """What is amiss with where a kernel wrote, if anything."""
        view, size = self.view, self._words.itemsize
        written, words = self._words != self._poison, view.dtype.itemsize // size
        strides = [1, *(stride * words for stride in view.strides)]
        elements = np.ndarray((words, *view.shape), bool, written, self.offset // size, strides)
        skipped = ~elements.all(axis=0)
        elements[...] = False
        if written.any():
            stray = np.flatnonzero(written) * size - self.offset
            return (
                f"{len(stray) * size} bytes written outside the result, at offsets {stray[0]} to {stray[-1]}"
            )
        by_chance = 12 + 2 * skipped.size // 256**size if view.dtype.is_exact else 0
        return _describe(np.atleast_2d(skipped)) if np.count_nonzero(skipped) > by_chance else None


def _describe(skipped: np.ndarray) -> str:
    for name, axis in (("rows", -1), ("columns", -2)):
        indices = np.unique(np.nonzero(skipped.all(axis))[-1])
        if len(indices):
            some = "" if len(indices) == indices[-1] - indices[0] + 1 else f"{len(indices)} of "
            return f"{some}{name} {indices[0]}-{indices[-1]} never written"
    return (
        f"{np.count_nonzero(skipped)} elements never written, the first at {np.argwhere(skipped)[0].tolist()}"
    )
