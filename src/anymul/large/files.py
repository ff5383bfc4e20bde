"""Multiplies .npy files tile by tile, within a limit on memory."""

from __future__ import annotations

import contextlib
import errno
import itertools
import math
import os
import secrets
import shutil
import tokenize
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from anymul.dispatch import panels
from anymul.large import blocks

Region = tuple[slice, ...]
# progress(done, total) counts multiply-adds.
Progress = Callable[[int, int], object]

# Every further slice of K costs a pass over a tile of the result, so K is left this much longer than M and N.
DEPTH_PREFERENCE = 4
TILES_PER_THREAD = 2  # on a cluster: one to work on, and one on its way


def load(path: Path) -> np.ndarray:
    """A read-only map of the file. Nothing is ever unpickled."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, OverflowError, SyntaxError, tokenize.TokenError) as error:
        causes = {"Python objects": "it holds Python objects, not numbers", "mmap length": "it is truncated"}
        if zipfile.is_zipfile(path):
            causes["magic string"] = "it is a .npz or other zip archive; save one array with numpy.save"
        else:
            causes["magic string"] = "it lacks NumPy's header; convert CSV with numpy.loadtxt and numpy.save"
        cause = next((cause for words, cause in causes.items() if words in str(error)), error)
        raise ValueError(f"{path} is not a readable .npy file: {cause}") from None
    if array.dtype.kind not in "biufc":
        raise TypeError(f"{path} holds {array.dtype}, not numbers")
    return np.asarray(array)


def _operand(path: Path, transposed: bool) -> np.ndarray:
    array = load(path)
    return array.mT if transposed and array.ndim > 1 else array


@dataclass(frozen=True)
class FileProduct:
    """A product of two files, in a form that can be sent to any machine which sees the same files."""

    paths: tuple[Path, Path]
    transposed: tuple[bool, bool]
    kinds: tuple[Any, ...]  # the shape and dtype of each file
    series: blocks.Series
    depth: int  # the length of a slice of K

    def operands(self) -> list[np.ndarray]:
        a, b = map(_operand, self.paths, self.transposed)
        if _kinds(a, b) != self.kinds:
            raise ValueError(f"{self.paths[0]} or {self.paths[1]} differs from the file that was checked")
        return _as_stacks(a, b)

    def fill(self, out: np.ndarray, a: np.ndarray, b: np.ndarray, advance: Callable[[int], object]) -> None:
        k, total = a.shape[-1], None
        if k <= self.depth:
            self.series.whole(a, b, out=out)
            advance(out.size * k)
            return
        for start in range(0, k, self.depth):
            cut = slice(start, start + self.depth)
            total = self.series.extend(total, a[..., cut], b[..., cut, :])
            advance(out.size * min(self.depth, k - start))
        out[...] = self.series.finish(total)

    def on_worker(self, region: Region) -> np.ndarray:
        from anymul.large.dask import own_cores

        tile = np.empty([part.stop - part.start for part in region], self.series.product)
        with own_cores(tile):
            self.fill(tile, *_operands_of(region, *self.operands()), lambda done: None)
        return tile


def multiply(
    a_path: Path,
    b_path: Path,
    out_path: Path,
    memory: int,
    client: Any = None,
    progress: Progress = lambda done, total: None,
    transposed: tuple[bool, bool] = (False, False),
    **options: Any,
) -> bool:
    """Write `a @ b` to `out_path`, and return whether integer sums wrapped around.

    The file changes only when all is done. `options` are `matmul`'s.
    The tiles of the three arrays that are in use at one time take at most `memory` bytes. With a Dask
    `client` that holds for each task, and the workers read the inputs from the same paths.
    """
    a, b = map(_operand, (a_path, b_path), transposed)
    shape = blocks.arranged(a, b).result
    series = blocks.Series.of(a, b, options)
    if (dtype := series.product).kind not in "biufc":
        raise TypeError(f"a .npy file cannot hold {dtype}")
    left, right = _as_stacks(a, b)
    whole = (*np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
    *tile, depth = _tile_shape(left, right, whole, series, memory)
    product = FileProduct((a_path.absolute(), b_path.absolute()), transposed, _kinds(a, b), series, depth)
    done, work = 0, math.prod(whole) * left.shape[-1]

    def advance(more: int) -> None:
        nonlocal done
        done += more
        progress(done, work)

    with _replacing(out_path, shape, dtype) as mapped:
        out = np.asarray(mapped).reshape(whole)
        if client is None:
            for region in _regions(whole, tile):
                product.fill(out[region], *_operands_of(region, left, right), advance)
        else:
            for region, values in _from_cluster(client, product, whole, tile):
                out[region] = values
                advance(values.size * left.shape[-1])
        return dtype.kind in "iu" and not options.get("modulus") and _has_wrapped(out, left, right, memory)


def _has_wrapped(out: np.ndarray, a: np.ndarray, b: np.ndarray, memory: int) -> bool:
    """Whether `out` differs from the unbounded `a @ b`, by Freivalds' test in float64.

    A sum that has wrapped is off by at least 2^bits, far more than the test's own rounding.
    """

    def times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        return np.einsum(
            "...ij,...j->...i", matrices, vectors, dtype=float, casting="unsafe"
        )  # makes no copy

    tile, random = [max(n, 1) for n in (*out.shape, a.shape[-1])], np.random.default_rng(0)
    while max(tile) > 1 and 32 * math.prod(tile[:-3]) * sum(tile[-3:]) > memory:
        _halve(tile, [1, 1, 1])
    *shape, depth = tile
    for region in _regions(out.shape, shape):
        rows, columns = _operands_of(region, a, b)
        weights = 1 + random.random((columns.shape[-1],))
        error = times(out[region], weights)
        for start in range(0, a.shape[-1], depth):
            cut = slice(start, start + depth)
            error -= times(rows[..., cut], times(columns[..., cut, :], weights))
        if (abs(error) > 2.0 ** (8 * out.itemsize - 2)).any():
            return True
    return False


def _kinds(*arrays: np.ndarray) -> tuple[Any, ...]:
    return tuple((array.shape, array.dtype) for array in arrays)


def _as_stacks(a: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
    a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    return [x[(None,) * (max(a.ndim, b.ndim) - x.ndim)] for x in (a, b)]


def _tile_shape(
    a: np.ndarray, b: np.ndarray, whole: Sequence[int], series: blocks.Series, memory: int
) -> list[int]:
    """A tile's lengths along the batch, M, N and K."""
    # An operand that is converted on its way to the kernel is held twice, and modular sums make temporaries.
    a_bytes, b_bytes = (x.itemsize + series.product.itemsize * (x.dtype != series.product) for x in (a, b))
    copies = 8 if series.options.get("modulus") else 3

    def nbytes(*batch_m_n_k: int) -> int:
        *batch, m, n, k = batch_m_n_k
        a_count, b_count = (math.prod(map(min, batch, x.shape)) for x in (a, b))
        element = series.accumulator.itemsize * (copies if k < a.shape[-1] else 1)
        return a_count * m * k * a_bytes + b_count * k * n * b_bytes + math.prod(batch) * m * n * element

    tile = [max(n, 1) for n in (*whole, a.shape[-1])]
    while nbytes(*tile) > memory:
        if max(tile) == 1:
            raise ValueError(f"{memory} bytes of memory are too few for even one element of the product")
        _halve(tile, [1, 1, 1 / DEPTH_PREFERENCE])
    return tile


def _halve(tile: list[int], weights: Sequence[float]) -> None:
    """Cut the batch while there is one, and then the longest of the last axes by their weights."""
    first = len(tile) - len(weights)
    axes = [axis for axis, n in enumerate(tile) if n > 1]
    axis = axes[0] if axes[0] < first else max(axes, key=lambda axis: tile[axis] * weights[axis - first])
    tile[axis] = -(-tile[axis] // 2)


def _regions(whole: Sequence[int], tile: Sequence[int]) -> Iterator[Region]:
    return itertools.product(*panels.slices(whole, tile))


def _operands_of(region: Region, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of `a` and the columns of `b` that make this region of the result."""
    *batch, rows, columns = region
    a, b = (
        x[tuple(part if n > 1 else slice(None) for part, n in zip(batch, x.shape, strict=False))]
        for x in (a, b)
    )
    return a[..., rows, :], b[..., columns]


def _from_cluster(
    client: Any, product: FileProduct, whole: Sequence[int], tile: list[int]
) -> Iterator[tuple[Region, np.ndarray]]:
    from distributed import as_completed

    window = TILES_PER_THREAD * max(1, sum(client.nthreads().values()))
    while max(tile) > 1 and math.prod(whole) < window * math.prod(tile):
        _halve(tile, [1, 1])
    waiting, regions, running = _regions(whole, tile), {}, as_completed(loop=client.loop)

    def submit(count: int) -> None:
        for region in itertools.islice(waiting, count):
            running.add(future := client.submit(product.on_worker, region, pure=False))
            regions[future.key] = region

    submit(window)
    for future in running:
        submit(1)
        yield regions.pop(future.key), future.result()


@contextlib.contextmanager
def _replacing(path: Path, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Iterator[np.memmap[Any, Any]]:
    """A mapped array that takes the place of `path` if the block ends well, and else leaves no trace."""
    path = path.resolve()
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file")
    if (nbytes := math.prod(shape) * dtype.itemsize) > (free := shutil.disk_usage(path.parent).free):
        raise OSError(
            errno.ENOSPC, f"the result needs {nbytes:,} bytes, and the disk has {free:,}", str(path)
        )
    temporary = path.with_name(f".anymul-{secrets.token_hex(8)}.part")
    try:
        mapped = np.lib.format.open_memmap(temporary, mode="w+", dtype=dtype, shape=shape)
        # A disk that fills up under a map kills the process, so the room is claimed while that is an error.
        if hasattr(os, "posix_fallocate"):
            with temporary.open("r+b") as file:
                os.posix_fallocate(file.fileno(), 0, temporary.stat().st_size)
        if path.exists():
            shutil.copymode(path, temporary)
        yield mapped
        mapped.flush()
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
