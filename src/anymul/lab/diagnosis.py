"""Says in words where a wrong kernel goes wrong. It runs in a child process."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from anymul.accuracy import Poisoned
from anymul.backends.base import Device, Launch
from anymul.core.operands import arguments
from anymul.lab.declaration import KernelVariant
from anymul.lab.kernel import MNK, UserKernel


def diagnose(kernel: UserKernel, shape: MNK, variant: KernelVariant) -> str | None:
    """Return where a variant goes wrong on operands of 1 and -1, or None if it only skips elements."""
    problem, random = kernel.problem(*shape), np.random.default_rng(0)
    arrays = [Poisoned(view) for view in problem.views]
    a, b, c = (poisoned.array for poisoned in arrays)
    a[...], b[...] = (random.choice([-1, 1], x.shape) for x in (a, b))
    # Poison that is read passes into the sums, where it looks like an element that was never written.
    c[...] = before = 0.5 if c.dtype.kind not in "biu" else 1
    _run(kernel.device, kernel.build(problem, variant), arrays)

    a, b, result = (x.real.astype(np.float64) for x in (a, b, c))
    expected = (a @ b).astype(np.int64).astype(c.dtype).real.astype(np.float64)
    wrong = result != expected
    if (result[wrong] == before).all():
        return None
    rows, columns = (_ranges(np.flatnonzero(wrong.any(axis))) for axis in (1, 0))
    elements = f"rows {rows} of columns {columns} are wrong"
    if np.isnan(result[wrong]).all():
        return f"{elements}, and NaN: it reads outside a or b"
    if np.array_equal(result, expected + before):
        return "it adds to what c held; declare `zeroed = True` if it must"
    return _miscounted(a, b, result) or elements


def _run(device: Device, launch: Launch, arrays: Sequence[Poisoned]) -> None:
    buffers = [device.allocate(array.memory.nbytes) for array in arrays]
    for buffer, array in zip(buffers, arrays, strict=True):
        device.upload(buffer.address, array.memory)
    launch(device.stream, *arguments([at.address + x.offset for at, x in zip(buffers, arrays, strict=True)]))
    device.download(arrays[2].memory, buffers[2].address)


def _miscounted(a: np.ndarray, b: np.ndarray, result: np.ndarray) -> str | None:
    """Solve for how often each k was summed, in case that alone explains the result."""
    if result.size < 4 * len(b) or not np.isfinite(result).all():
        return None
    normal_equations = (a.T @ a) * (b @ b.T), ((a.T @ result) * b).sum(axis=1)
    counts = np.rint(np.linalg.lstsq(*normal_equations)[0])
    if not np.array_equal((a * counts) @ b, result):
        return None
    findings = {"left out of the sums": counts == 0, "summed more than once": counts > 1}
    return "; ".join(f"k = {_ranges(np.flatnonzero(k))} {what}" for what, k in findings.items() if k.any())


def _ranges(indices: np.ndarray, most: int = 4) -> str:
    """Return sorted indices in the form "0-3, 8, 12-15, ..."."""
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    words = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs]
    return ", ".join(words[:most] + ["..."] * (len(words) > most))
