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
from anymul.accuracy.grouped import uneven_offsets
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
        a, b = draw(self.rows, self.k), draw(self.groups, self.n, self.k).mT
        offsets = torch.tensor(uneven_offsets(self.groups, self.rows), dtype=torch.int32, device=a.device)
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


class Experts(NamedTuple):
    """A `transformers` layer of experts, of which a token meets `chosen`."""

    dtype: str
    tokens: int
    training: bool = False
    experts: int = 128
    chosen: int = 8
    width: int = 2048
    hidden: int = 768
    peer: str = "transformers' default"

    def contenders(self, draw: Callable[..., Tensor]) -> Contenders:
        from transformers import Qwen3MoeConfig
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
        from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

        from anymul.torch.experts import experts_forward

        sizes: dict[str, Any] = {"hidden_size": self.width, "moe_intermediate_size": self.hidden}
        with torch.device("meta"):
            layer = Qwen3MoeExperts(Qwen3MoeConfig(num_experts=self.experts, **sizes))
        weights = {name: draw(*x.shape) * x.shape[-1] ** -0.5 for name, x in layer.named_parameters()}
        layer.load_state_dict(weights, assign=True)
        layer.train(self.training).requires_grad_(self.training)
        tokens, grad = (
            draw(self.tokens, self.width).requires_grad_(self.training),
            draw(self.tokens, self.width),
        )
        shares, index = draw(self.tokens, self.experts).softmax(1).topk(self.chosen)

        def step(forward: Callable[..., Tensor]) -> Any:
            result = forward(layer, tokens, index, shares)
            return torch.autograd.grad(result, list(layer.parameters()), grad) if self.training else result

        # Before "auto", generation chose "batched_mm" itself.
        usual = "grouped_mm" if self.training else "batched_mm"
        default = ALL_EXPERTS_FUNCTIONS.get("auto") or ALL_EXPERTS_FUNCTIONS[usual]
        return partial(step, default), partial(step, experts_forward)


Case = Groups | Layers | Experts
_MODELS = {"qwen3": (128, 2048, 1536), "olmoe": (64, 2048, 2048), "mixtral": (8, 4096, 14336)}
_SHORT = {"bfloat16": "bf16", "float32": "f32"}
TABLES: dict[tuple[str, str], dict[str, Case]] = {
    ("grouped", "cuda"): {
        **{
            f"{short}-{model}-{rows}": Groups(dtype, groups, rows, k, n)
            for (dtype, short), (model, (groups, k, n)), rows in itertools.product(
                _SHORT.items(), _MODELS.items(), (64, 2048, 32768)
            )
        },
        "gradient": Groups("bfloat16", 128, 32768, 2048, 1536, gradient=True),
        "graph": Groups("bfloat16", 500, 200_000, 64, 64),
        "f32-graph": Groups("float32", 500, 200_000, 64, 64),
        "training": Experts("bfloat16", 4096, training=True),
        **{f"decoding-{tokens}": Experts("bfloat16", tokens) for tokens in (1, 16)},
    },
    ("grouped", "cpu"): {
        "graph": Groups("float32", 3000, 30_000, 32, 32, peer="a NumPy loop"),
        **{f"experts-{rows}": Groups("float32", 64, rows, 1024, 512) for rows in (64, 4096)},
        "bf16": Groups("bfloat16", 64, 4096, 1024, 512),
        "gradient": Groups("float32", 64, 4096, 1024, 512, gradient=True),
        "training": Experts("float32", 512, training=True, experts=16, chosen=4, width=512, hidden=256),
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


def measure(name: str, case: Case, device: Device, budget: float, small: bool) -> Result:
    """Check that both ways give one result, and time them in about `budget` seconds."""
    if small:
        case = type(case)(*(min(x, _SMALL_SIDE) if type(x) is int else x for x in case))  # type: ignore[arg-type]
    dtype = getattr(torch, case.dtype)
    calls = case.contenders(partial(torch.randn, dtype=dtype, device=str(device)))
    expected, found = (
        x if isinstance(x, list | tuple) else [torch.as_tensor(x)] for x in (f() for f in calls)
    )
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-5)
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
