"""Checks a contraction against the accuracy contract, and races it."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import anymul
from anymul import timing
from anymul.accuracy import Reference
from anymul.backends.base import Device
from anymul.bench.contractions.cases import Case
from anymul.core.contractions.pairs import Groups
from anymul.core.dtypes import DType

COPY, TBLIS = "copy", "pytblis"
_SAMPLED_AXES = 4  # of the result, along which a check takes three indices; along the others it takes one


class Result(NamedTuple):
    group: str
    case: str
    dtype: str
    seconds: dict[str, float]  # by contender
    fault: str | None

    def speed(self, *peers: str) -> float:
        """Return how many times faster anymul is than the fastest of these, or of all peers but TBLIS."""
        peers = peers or tuple(self.seconds.keys() - {"anymul", TBLIS})
        return min(map(self.seconds.__getitem__, peers)) / self.seconds["anymul"]


class Arrays:
    """Makes random arrays for a device: PyTorch's on CUDA, and else NumPy's, which `device=` sends on."""

    def __init__(self, device: Device, seed: int) -> None:
        self.device, self.rng, self.on_cuda = device, np.random.default_rng(seed), device.kind == "cuda"
        has_torch = self.on_cuda or importlib.util.find_spec("torch")
        self.torch = importlib.import_module("torch") if has_torch else None
        self.options: dict[str, Any] = {"device": device} if device.kind == "opencl" else {}
        self._pools: dict[tuple[DType, int], Any] = {}

    def operands(self, case: Case, dtype: DType) -> list[Any]:
        """Return slices of arrays that are kept, since drawing them takes longer than contracting them."""
        found = []
        for index, shape in enumerate(case.shapes):
            if len(self._pools.get((dtype, index), ())) < (size := math.prod(shape)):
                self._pools[dtype, index] = self._drawn(size, dtype)
            found.append(self._pools[dtype, index][:size].reshape(shape))
        return found

    def _drawn(self, size: int, dtype: DType) -> Any:
        if self.torch and self.on_cuda:
            return self.torch.randn(size, dtype=getattr(self.torch, dtype.name), device=str(self.device))
        parts = self.rng.standard_normal(size * (1 + dtype.is_complex), dtype.real.numpy)
        return parts.view(dtype.numpy)

    def host(self, array: Any) -> np.ndarray:
        return array.cpu().numpy() if self.on_cuda else array

    def wait(self) -> None:
        if self.torch and self.on_cuda:
            self.torch.cuda.synchronize(self.device.index)


def fault(case: Case, arrays: Arrays, operands: list[Any], result: Any) -> str | None:
    """Return how a sample of a pair's result breaks the contract, or None."""
    (terms, output), lengths = case.equation, case.lengths
    picks = {x: arrays.rng.integers(lengths[x], size=1) for x in output}
    for x in [*output[::-1][:2], *arrays.rng.permutation(output)][:_SAMPLED_AXES]:
        picks[x] = np.unique([0, *picks[x], lengths[x] - 1])
    batch, m, n, k = Groups.of(case.equation)

    def stack(array: Any, term: tuple[int, ...], *sides: tuple[int, ...]) -> np.ndarray:
        single = {x: int(picks[x][0]) for x in term if len(picks.get(x, ())) == 1}
        array, term = (
            array[(*(single.get(x, slice(None)) for x in term), ...)],
            tuple(x for x in term if x not in single),
        )
        for axis, x in enumerate(term):
            array = array[(*[slice(None)] * axis, picks[x].tolist())] if x in picks else array
        sample = arrays.host(array).transpose([term.index(x) for side in sides for x in side if x in term])
        return sample.reshape([math.prod(len(picks.get(x, range(lengths[x]))) for x in y) for y in sides])

    a, b = stack(operands[0], terms[0], batch, m, k), stack(operands[1], terms[1], batch, k, n)
    # NumPy sums a product as small as the sample in shorter chains than it would the whole.
    rows, columns = (
        max(1, min(256, math.prod(lengths[x] for x in y)) // z) for y, z in ((m, a.shape[1]), (n, b.shape[2]))
    )

    def native() -> np.ndarray:
        return (np.tile(a, (1, rows, 1)) @ np.tile(b, (1, 1, columns)))[:, : a.shape[1], : b.shape[2]]

    verdict = Reference(a, b, lines=None).judge(stack(result, output, batch, m, n), native)
    return None if verdict.passed else str(verdict)


def prepared(case: Case, arrays: Arrays, operands: list[Any], order: str) -> Callable[..., Any]:
    return partial(anymul.einsum, str(case.equation), *operands, order=order, **arrays.options)


def run(case: Case, dtype: DType, arrays: Arrays, order: str, budget: float) -> Result:
    """Check and time a contraction. A gate writes to `out`, and races a copy of its state."""
    operands, subscripts = arrays.operands(case, dtype), str(case.equation)
    contract = prepared(case, arrays, operands, order)
    result = contract()
    error = fault(case, arrays, operands, result)
    contenders: dict[str, Callable[[], Any]]
    if case.group == "gates":
        contenders = {"anymul": partial(contract, out=result), **_copies(arrays, operands[1], result)}
    else:
        contenders = {"anymul": contract, **_peers(arrays, subscripts, operands, order)}
        del result
    stopwatches = {name: timing.wall_clock(call, arrays.wait) for name, call in contenders.items()}
    seconds = timing.race(
        stopwatches, budget, arrays.wait if arrays.on_cuda else timing.wait_for_idle_threads
    )
    return Result(case.group, case.name, dtype.name, seconds, error)


def _peers(arrays: Arrays, subscripts: str, operands: list[Any], order: str) -> dict[str, Callable[[], Any]]:
    peers: dict[str, Callable[[], Any]] = {}
    if not arrays.on_cuda:
        peers["numpy"] = partial(np.einsum, subscripts, *operands, optimize=True, order=order)
    if torch := arrays.torch:
        contract = partial(torch.einsum, subscripts, *map(torch.as_tensor, operands))
        peers["torch"] = contract if order == "K" else lambda: contract().contiguous()
    if not arrays.on_cuda and importlib.util.find_spec(TBLIS):
        peers[TBLIS] = partial(importlib.import_module(TBLIS).einsum, subscripts, *operands)
    return peers


def _copies(arrays: Arrays, state: Any, out: Any) -> dict[str, Callable[[], Any]]:
    """Return NumPy's copy, which has one thread, and PyTorch's, which has them all."""
    state, out = state.reshape(-1), out.reshape(-1)
    copies: dict[str, Callable[[], Any]] = {}
    if not arrays.on_cuda:
        copies[f"numpy {COPY}"] = partial(np.copyto, out, state)
    if torch := arrays.torch:
        copies[f"torch {COPY}"] = partial(torch.as_tensor(out).copy_, torch.as_tensor(state))
    return copies
