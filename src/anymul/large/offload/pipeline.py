"""Runs a layout's tiles: while a kernel works on one, threads upload the next and download the last."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from anymul.backends.base import Address, Buffer, Device, Launch
from anymul.backends.cpu.runtime.threads import get_num_threads
from anymul.dispatch import panels
from anymul.large.offload.staging import Layout, Region, is_column_major

PIECE_BYTES = 4 << 20  # what one thread copies at a time
MOST_THREADS = 16  # a core copies at a fifth of the bus's rate or less, and far less into fresh pages
KEPT_BYTES = 64 << 20  # up to this size, allocating would cost about as much as the product


class Memory(NamedTuple):
    buffer: Buffer
    nbytes: int


_kept: dict[Device, Memory] = {}


class Transfers:
    """Blocking copies that any thread may make, in order with the work on the device's own stream."""

    def __init__(self, device: Device) -> None:
        self.device, self.stream = device, device.stream

    def upload(self, target: Address, source: np.ndarray) -> None:
        self.device.upload(target, np.ascontiguousarray(source))

    def download(self, source: Address, target: np.ndarray) -> None:
        received = target if target.flags.c_contiguous else np.empty(target.shape, target.dtype)
        self.device.download(received, source)
        target[...] = received

    def wait(self) -> None:
        """Return once later copies are sure to follow the kernels launched so far."""


@cache
def transfers_of(device: Device) -> Any:
    if device.kind != "cuda":
        return Transfers(device)
    from anymul.backends.cuda.runtime.pinned import PinnedTransfers

    return PinnedTransfers(device.context, PIECE_BYTES)  # type: ignore[attr-defined]


class Copy(NamedTuple):
    array: int  # its place in `Problem.views`
    region: Region
    transposed: bool  # the device holds the region's columns one after another
    offset: int


class PanelStep(NamedTuple):
    uploads: list[Copy]
    launch: Launch
    offsets: list[int]  # of a, b, c, the scratch and the extras
    downloads: list[Copy]


class Pipeline:
    def __init__(self, device: Device, layout: Layout) -> None:
        self.device, self.layout, self.nbytes = device, layout, layout.nbytes
        self.steps = list(_steps(layout))

    def allocate(self) -> Memory:
        if (kept := _kept.pop(self.device, None)) and kept.nbytes >= self.nbytes:
            return kept
        del kept  # so that its memory is free for the larger one
        return Memory(self.device.allocate(self.nbytes), self.nbytes)

    def run(self, memory: Memory, arrays: Sequence[np.ndarray], scalars: Sequence[float]) -> None:
        transfers, base = transfers_of(self.device), memory.buffer.address
        threads = ThreadPoolExecutor(min(MOST_THREADS, get_num_threads()))

        def start(copies: Sequence[Copy], move: Callable[[Address, np.ndarray], None]) -> list[Future[None]]:
            started = []
            for array, region, transposed, offset in copies:
                part = arrays[array][region].mT if transposed else arrays[array][region]
                if part.nbytes <= PIECE_BYTES // 4:  # quicker than waking a thread
                    move(base + offset, part)
                else:
                    started += [threads.submit(move, base + at, piece) for at, piece in _pieces(part, offset)]
            return started

        try:
            arriving = start(self.steps[0].uploads, transfers.upload)
            leaving: list[list[Future[None]]] = [[], []]  # from each slot of c, the next to be used first
            for step, following in itertools.zip_longest(self.steps, self.steps[1:]):
                needed = arriving + leaving.pop(0)
                arriving = start(following.uploads, transfers.upload) if following else []
                _finish(needed)
                a, b, c, scratch, *extras = (base + offset for offset in step.offsets)
                step.launch(
                    transfers.stream, a, b, c, scratch if self.layout.scratch else None, *extras, *scalars
                )
                transfers.wait()
                leaving.append(start(step.downloads, transfers.download))
            _finish(leaving[0] + leaving[1])
        finally:
            threads.shutdown(cancel_futures=True)
        if self.nbytes <= KEPT_BYTES:
            _kept[self.device] = memory


def _steps(layout: Layout) -> Iterator[PanelStep]:
    """A panel goes to the slot that was used longest ago, which the running kernel cannot be reading."""
    sizes = [
        size for size, count in zip(layout.slot_bytes, layout.slot_counts, strict=True) for _ in range(count)
    ]
    starts = itertools.accumulate(sizes, initial=0)
    slots: list[list[tuple[Region | None, int]]] = [
        [(None, next(starts)) for _ in range(count)] for count in layout.slot_counts
    ]
    scratch = next(starts)
    schedule = cache(lambda panel: panels.schedule(panel, layout.kernel, layout.config, layout.scratch))

    for panel, regions in layout.tiles():
        uploads, downloads = [], []
        offsets: list[int] = []
        for array, (view, region, held) in enumerate(zip(panel.views, regions, slots, strict=True)):
            if array == 1 and panel.symmetric:
                offsets.append(offsets[0])
                continue
            place = next((i for i, (content, _) in enumerate(held) if content == region), 0)
            content, offset = held.pop(place)
            held.append((region, offset))
            offsets.append(offset)
            copy = Copy(array, region, is_column_major(view), offset)
            if array == 2:
                downloads.append(copy)
                if layout.problem.symmetric and not panel.symmetric:
                    mirrored = (*region[:-2], region[-1], region[-2])
                    downloads.append(Copy(array, mirrored, not copy.transposed, offset))
            elif content != region:
                uploads.append(copy)
        offsets.insert(3, scratch)
        scheduled = schedule(panel)
        assert scheduled, "the scratch was sized for every kind of panel"
        yield PanelStep(uploads, scheduled.launch, offsets, downloads)


def _pieces(array: np.ndarray, offset: int) -> Iterator[tuple[int, np.ndarray]]:
    """Parts of at most `PIECE_BYTES`, and where each lies in a dense copy of the array at `offset`."""
    each = array.nbytes // len(array)
    if each > PIECE_BYTES:
        for index, part in enumerate(array):
            yield from _pieces(part, offset + index * each)
        return
    count = PIECE_BYTES // each
    for index in range(0, len(array), count):
        yield offset + index * each, array[index : index + count]


def _finish(copies: Sequence[Future[None]]) -> None:
    for copy in copies:
        copy.result()
