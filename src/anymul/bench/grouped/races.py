"""Races grouped and batch-invariant products against the calls that they replace."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import anymul
from anymul import timing
from anymul.backends.base import Device
from anymul.bench.programs.statements import HEADINGS, WIDTHS, Result

__all__ = ["HEADINGS", "TABLES", "WIDTHS", "measure"]

_SMALL_SIDE = 48
Contenders = tuple[Callable[[], Any], Callable[[], Any]]  # the peer's call, and anymul's


class Groups(NamedTuple):
    """Uneven groups. With `gradient`, the product is the weights' gradient."""

    dtype: str
    groups: int
    rows: int
    k: int
    n: int
    gradient: bool = False
    peer: str = "torch._grouped_mm"

    def contenders(self, draw: Callable[..., Tensor]) -> Contenders:
        rng = np.random.default_rng(0)
        sizes = rng.multinomial(self.rows, rng.dirichlet(np.full(self.groups, 4)))
        a, b = draw(self.rows, self.k), draw(self.groups, self.n, self.k).mT
        offsets = torch.tensor(sizes.cumsum(), dtype=torch.int32, device=a.device)
        if self.peer == "a NumPy loop":
            arrays = a.numpy(), b.contiguous().numpy(), offsets.numpy()
            return partial(_loop, *arrays), partial(anymul.grouped_matmul, *arrays)
        if self.gradient:
            grad, weights = draw(self.rows, self.n), b.requires_grad_()
            results = (f(a, weights, offsets) for f in (torch._grouped_mm, anymul.grouped_matmul))
            peer, ours = (partial(torch.autograd.grad, y, weights, grad, retain_graph=True) for y in results)
            return peer, ours
        return partial(torch._grouped_mm, a, b, offsets), partial(anymul.grouped_matmul, a, b, offsets)


def _loop(a: np.ndarray, b: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    result = np.empty((len(a), b.shape[2]), a.dtype)
    for matrix, (start, end) in zip(b, itertools.pairwise([0, *offsets.tolist()]), strict=True):
        np.matmul(a[start:end], matrix, out=result[start:end])
    return result


class Layers(NamedTuple):
    """The four weights of a transformer block, which together fit no cache."""

    dtype: str
    m: int
    width: int
    hidden: int
    peer: str = "torch.matmul"

    def contenders(self, draw: Callable[..., Tensor]) -> Contenders:
        width, hidden = self.width, self.hidden
        shapes = (width * 3 // 2, width), (width, width), (2 * hidden, width), (width, hidden)
        pairs = [(draw(self.m, k), draw(n, k).T) for n, k in shapes]
        peer = torch.matmul if self.peer == "torch.matmul" else anymul.matmul
        return (
            lambda: [peer(*pair) for pair in pairs],
            lambda: [anymul.matmul(*pair, batch_invariant=True) for pair in pairs],
        )


_MODELS = {"qwen3": (128, 2048, 1536), "olmoe": (64, 2048, 2048), "mixtral": (8, 4096, 14336)}
_SHORT = {"bfloat16": "bf16", "float32": "f32"}
TABLES: dict[tuple[str, str], dict[str, Groups | Layers]] = {
    ("grouped", "cuda"): {
        **{
            f"{model}-{rows}": Groups("bfloat16", groups, rows, k, n)
            for (model, (groups, k, n)), rows in itertools.product(_MODELS.items(), (64, 2048, 32768))
        },
        "gradient": Groups("bfloat16", 128, 32768, 2048, 1536, gradient=True),
        "graph": Groups("bfloat16", 500, 200_000, 64, 64),
        **{f"f32-{rows}": Groups("float32", 128, rows, 2048, 1536) for rows in (512, 32768)},
        "f32-graph": Groups("float32", 500, 200_000, 64, 64),
    },
    ("grouped", "cpu"): {
        "graph": Groups("float32", 3000, 30_000, 32, 32, peer="a NumPy loop"),
        **{f"experts-{rows}": Groups("float32", 64, rows, 1024, 512) for rows in (64, 4096)},
        "bf16": Groups("bfloat16", 64, 4096, 1024, 512),
        "gradient": Groups("float32", 64, 4096, 1024, 512, gradient=True),
    },
    ("invariant", "cuda"): {
        f"{short}-{m}": Layers(dtype, m, 4096, 14336)
        for (dtype, short), m in itertools.product(_SHORT.items(), (1, 16, 128, 1024, 8192))
    },
    ("invariant", "cpu"): {
        f"{short}-{m}": Layers(dtype, m, 1024, 4096, peer="anymul.matmul")
        for (dtype, short), m in itertools.product(_SHORT.items(), (1, 8, 64, 512))
    },
}


def measure(name: str, case: Groups | Layers, device: Device, budget: float, small: bool) -> Result:
    """Check that both ways give one result, and time them in about `budget` seconds."""
    if small:
        case = type(case)(*(min(x, _SMALL_SIDE) if type(x) is int else x for x in case))  # type: ignore[arg-type]
    dtype = getattr(torch, case.dtype)
    calls = case.contenders(partial(torch.randn, dtype=dtype, device=str(device)))
    expected, found = (
        x if isinstance(x, list | tuple) else [torch.as_tensor(x)] for x in (f() for f in calls)
    )
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-5)
    agrees = all(
        (x - y).abs().max() <= tolerance * x.abs().max() for x, y in zip(expected, found, strict=True)
    )
    del expected, found
    on_cuda = device.kind == "cuda"
    wait = partial(torch.cuda.synchronize, device.index) if on_cuda else lambda: None
    stopwatches = {str(i): timing.wall_clock(call, wait) for i, call in enumerate(calls)}
    peer, ours = timing.race(stopwatches, budget, wait if on_cuda else timing.wait_for_idle_threads).values()
    sizes = ", ".join(f"{field} {x}" for field, x in case._asdict().items() if type(x) is int)
    return Result(name, f"{case.peer}, {case.dtype}, {sizes}", peer, ours, agrees)
