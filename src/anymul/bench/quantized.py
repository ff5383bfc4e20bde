"""Checks and times `linear` on quantised weights that are not in the cache, beside PyTorch."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anymul import api, timing
from anymul.accuracy import Reference
from anymul.arrays.quantized import Quantized, storage
from anymul.backends.base import Device, ceil_div
from anymul.numerics.quantized.rounding import FORMATS

ANYMUL, BFLOAT16, INT4 = "anymul", "torch bfloat16", "torch int4"
# N and K of layers of Llama-3 8B, and then of GPT-2.
_LAYERS = ((4096, 4096), (14336, 4096), (4096, 14336), (1024, 4096), (6144, 4096), (3072, 768), (768, 3072))
_ROWS = {"cpu": (1, 16, 256), "cuda": (1, 16, 64, 256, 2048)}
_ROTATED_BYTES = 128 << 20  # of weights, which is more than a last-level cache holds
_DISTINCT_ROWS = 256  # rounding is slow, so a weight repeats so many
_GROUP = 128


class Case(NamedTuple):
    format: str
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.format} {self.m}x{self.n}x{self.k}"


class Result(NamedTuple):
    case: Case
    kernel: str
    passed: bool
    seconds: dict[str, float]  # by contender


def cases(device: Device, only: str, small: bool) -> list[Case]:
    """Return int4 on every layer and the other formats on the first, where their names match `only`."""
    if device.kind not in _ROWS:
        raise ValueError("quantised weights are timed beside PyTorch, so on the CPU or CUDA")
    layers, rows = (((256, 256),), (1,)) if small else (_LAYERS, _ROWS[device.kind])
    found = [Case("int4", m, *layer) for layer in layers for m in rows]
    found += [Case(format, m, *layers[0]) for format in FORMATS if format != "int4" for m in rows]
    if not (matching := [case for case in found if re.search(only, str(case))]):
        raise ValueError(f"no case matches {only!r}; their names are like '{found[0]}'")
    return matching


def run(case: Case, device: Device, kernel: str | None, budget: float) -> Result:
    """Check one case in bfloat16 against the contract, and race it."""
    torch.manual_seed(0)
    format, m, n, k = case
    x = torch.randn(m, k, dtype=torch.bfloat16, device=str(device))
    few = api.quantize(x.new_empty(_DISTINCT_ROWS, k).normal_(), format)
    weight = Quantized(few.header, few.data.repeat(n // _DISTINCT_ROWS, 1))
    values = few.dequantize().repeat(n // _DISTINCT_ROWS, 1)
    passed = _meets_the_contract(x, values, api.linear(x, weight, kernel=kernel))

    def ours(data: Tensor) -> Callable[[], Any]:
        return partial(api.linear, x, Quantized(weight.header, data), kernel=kernel)

    calls = {ANYMUL: [*map(ours, _copies(weight.data, m))]}
    if device.kind == "cuda" or m <= 16:  # without bfloat16 instructions, a CPU takes seconds over more
        calls[BFLOAT16] = [partial(torch.nn.functional.linear, x, each) for each in _copies(values, m)]
    if format == "int4":
        calls[INT4] = _pytorch_int4(x, n)
    stopwatches = {name: _stopwatch(each, device) for name, each in calls.items()}
    seconds = timing.race(stopwatches, budget, timing.wait_for_idle_threads if x.is_cpu else lambda: None)
    chosen = api.plan(x, weight.T, kernel=kernel).kernel
    return Result(case, chosen, passed, {name: seconds[name] / len(calls[name]) for name in calls})


def _meets_the_contract(x: Tensor, values: Tensor, result: Tensor) -> bool:
    a, b, c = map(storage.to_host, (x, values.T, result))
    native = None if x.is_cpu else lambda: storage.to_host(torch.mm(x, values.T, out_dtype=torch.float32))
    return Reference(a, b, lines=16).judge(c, native).passed


def _copies(weight: Tensor, m: int) -> Iterator[Tensor]:
    """Yield enough copies that each has left the cache by its next turn, where that counts."""
    count = 2 if m >= 256 and weight.is_cpu else min(ceil_div(_ROTATED_BYTES, weight.nbytes), 128)
    return (weight.clone() for _ in range(count))


def _pytorch_int4(x: Tensor, n: int) -> list[Callable[[], Any]]:
    """Return calls of PyTorch's weight-only kernel, which has no public name."""
    k, aten = x.shape[1], torch.ops.aten
    scales = torch.randn(k // _GROUP, n, 2, dtype=x.dtype, device=x.device)
    if x.is_cpu:
        codes = aten._convert_weight_to_int4pack_for_cpu(torch.randint(16, (n, k), dtype=torch.int32), 1)
    else:
        octets = torch.randint(256, (n, k // 2), dtype=torch.uint8, device=x.device)
        codes = aten._convert_weight_to_int4pack(octets, 8)
    multiply = aten._weight_int4pack_mm_for_cpu if x.is_cpu else aten._weight_int4pack_mm
    return [partial(multiply, x, each, _GROUP, scales.clone()) for each in _copies(codes, len(x))]


def _stopwatch(calls: Sequence[Callable[[], Any]], device: Device) -> timing.Stopwatch:
    """Return a stopwatch for one pass over the calls. A GPU replays them as a graph, without the host."""

    def one_pass() -> None:
        for call in calls:
            call()

    if device.kind == "cpu":
        return timing.wall_clock(one_pass)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        calls[0]()  # what a library keeps for each stream must not be made during a capture
        graph.capture_begin(capture_error_mode="relaxed")
        one_pass()
        graph.capture_end()
    torch.cuda.synchronize()
    return timing.wall_clock(graph.replay, torch.cuda.synchronize)
