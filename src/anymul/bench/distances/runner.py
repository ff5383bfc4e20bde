"""Checks a case on a few of its rows, and races it against its peers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import anymul
from anymul import timing
from anymul.accuracy import distances
from anymul.arrays.base import Array
from anymul.backends.base import Device
from anymul.bench.distances.cases import Case, cuda_peers, host_peers

_CHECKED_ROWS, _CHECKED_COLUMNS, _SHORTLIST = 4, 256, 64
_CLUSTER_POINTS, _CLUSTER_WIDTH = 500, 0.01


class Result(NamedTuple):
    case: str
    seconds: dict[str, float]  # of anymul, and of each peer that is installed
    fault: str | None


def _operands(case: Case, seed: int, on_gpu: bool) -> tuple[Array, Array]:
    """Return the points, or A and B. A GPU draws its own, which saves seconds."""
    random, shapes = np.random.default_rng(seed), ((case.m, case.d), (case.n, case.d))
    if case.dtype == "uint8":
        return tuple(random.integers(0, 256, shape, np.uint8) for shape in shapes)  # type: ignore[return-value]
    normal: Callable[..., Array] = partial(random.standard_normal, dtype=np.float32)
    if on_gpu:
        import torch

        normal = partial(torch.randn, device="cuda", generator=torch.Generator("cuda").manual_seed(seed))
    x, y = map(normal, (shapes[0], shapes[1][::-1]) if case.function == "matmul" else shapes)
    if case.data == "tight_clusters":
        centres = normal((max(1, case.n // _CLUSTER_POINTS), case.d))
        x, y = (
            centres[random.integers(len(centres), size=len(each))] + _CLUSTER_WIDTH * each for each in (x, y)
        )
    elif case.data != "normal":
        points = np.load(case.data)[: case.m + case.n, : case.d].astype(np.float32)
        x, y = (torch.from_numpy(each).cuda() if on_gpu else each for each in np.split(points, [case.m]))
    return (x.to(getattr(torch, case.dtype)), y.to(getattr(torch, case.dtype))) if on_gpu else (x, y)


def _host(array: Array) -> np.ndarray:
    return (
        array
        if isinstance(array, np.ndarray)
        else (array.float() if array.is_floating_point() else array).cpu().numpy()
    )


def _fault(case: Case, x: Array, y: Array, result: Any) -> str | None:
    rows, columns = (
        slice(None, None, -(-case.m // _CHECKED_ROWS)),
        slice(None, None, -(-case.n // _CHECKED_COLUMNS)),
    )
    if case.function == "matmul":
        return distances.semiring_fault(
            _host(result[rows, columns]), _host(x[rows]), _host(y[:, columns]), case.metric
        )
    if case.function == "cdist":
        return distances.cdist_fault(
            _host(result[rows, columns]), _host(x[rows]), _host(y[columns]), case.metric
        )
    # The exact reference sees only the rows of y that the direct formula, in the library itself, puts near.
    for row in range(case.m)[rows]:
        found, indices = (_host(each[row : row + 1]) for each in result)
        if case.metric == "bit_hamming":
            rough = np.bitwise_count(y ^ x[row]).sum(1)
        else:
            gaps = y - x[row] if isinstance(y, np.ndarray) else y.float() - x[row]
            rough = _host((gaps * gaps).sum(1))
        count = min(case.k + _SHORTLIST, case.n)
        near = np.union1d(np.argpartition(rough, count - 1)[:count], indices)
        places = np.searchsorted(near, indices)
        if fault := distances.nearest_fault(
            found, places, _host(x[row : row + 1]), _host(y[near]), case.metric
        ):
            return fault
    return None


def run(case: Case, device: Device, budget: float, with_peers: bool = True, seed: int = 0) -> Result:
    on_gpu = device.kind == "cuda"
    wait: Callable[[], object] = lambda: None  # noqa: E731
    if on_gpu:
        import torch

        torch.cuda.set_device(device.index)
        wait = torch.cuda.synchronize
    x, y = _operands(case, seed, on_gpu)
    calls: dict[str, Callable[[], Any]] = {
        "nearest": partial(anymul.nearest, x, y, case.k, case.metric, device=device),
        "cdist": partial(anymul.cdist, x, y, case.metric, device=device),
        "matmul": partial(anymul.matmul, x, y, semiring=case.metric, device=device),
    }
    contenders = {"anymul": calls[case.function]}
    fault = _fault(case, x, y, contenders["anymul"]())
    for name, prepare in (cuda_peers if on_gpu else host_peers)(case, x, y) if with_peers else ():
        with contextlib.suppress(ModuleNotFoundError):
            contenders[name] = prepare()
            contenders[name]()
    stopwatches = {name: timing.wall_clock(call, wait) for name, call in contenders.items()}
    return Result(
        str(case), timing.race(stopwatches, budget, timing.wait_for_idle_threads) if budget else {}, fault
    )
