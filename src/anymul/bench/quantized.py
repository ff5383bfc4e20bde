"""Checks and times `linear` on quantised weights that are not in the cache, beside PyTorch and Humming."""

from __future__ import annotations

import copy
import importlib.util
import json
import re
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anymul import api, timing
from anymul.accuracy import Reference
from anymul.arrays.quantized import Quantized, storage
from anymul.backends.base import Device, ceil_div
from anymul.numerics.quantized.rounding import FORMATS, FP8_PAIR

ANYMUL = "anymul"
PEERS = BFLOAT16, INT4, HUMMING, SCALED_MM = "torch bfloat16", "torch int4", "Humming", "torch _scaled_mm"
# N and K of layers of Llama-3 8B, and then of GPT-2.
_LAYERS = ((4096, 4096), (14336, 4096), (4096, 14336), (1024, 4096), (6144, 4096), (3072, 768), (768, 3072))
_ROWS = {"cpu": (1, 16, 256), "cuda": (1, 16, 64, 256, 2048)}
_FP8_LAYERS, _FP8_ROWS = ((7168, 4096), *_LAYERS[:3]), (64, 4096)
_ROTATED_BYTES = 128 << 20  # of weights, which is more than a last-level cache holds
_MOST_COPIES = 512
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


def cases(device: Device, shapes: Sequence[tuple[int, int, int]], only: str, small: bool) -> list[Case]:
    """Return each format at these M, N and K, or else int4 on the usual layers and the others on the first.

    Only those are returned whose names match `only`.
    """
    if device.kind not in _ROWS:
        raise ValueError("quantised weights are timed beside PyTorch, so on the CPU or CUDA")
    layers, rows = (((256, 256),), (1,)) if small else (_LAYERS, _ROWS[device.kind])
    usual = [(m, *layer) for layer in layers for m in rows]
    found = [Case("int4", *shape) for shape in shapes or usual]
    found += [Case(x, *shape) for x in FORMATS if x != "int4" for shape in shapes or usual[: len(rows)]]
    if device.architecture == "sm_90" and not small:
        pairs = shapes or [(m, *layer) for layer in _FP8_LAYERS for m in _FP8_ROWS]
        # `_scaled_mm` misreads the scales unless K is a multiple of four groups.
        found += [
            Case(FP8_PAIR, m, n, k) for m, n, k in pairs if m % 4 == n % _GROUP == k % (4 * _GROUP) == 0
        ]
    if not (matching := [case for case in found if re.search(only, str(case))]):
        raise ValueError(f"no case matches {only!r}; their names are like '{found[0]}'")
    return list(dict.fromkeys(matching))


def run(case: Case, device: Device, kernel: str | None, budget: float) -> Result:
    """Check one case in bfloat16 against the contract, and race it."""
    torch.manual_seed(0)
    format, m, _, k = case
    x = torch.randn(m, k, dtype=torch.bfloat16, device=str(device))
    left, weights, passed, calls = (_fp8_pair if format == FP8_PAIR else _weight_only)(case, x, kernel)
    calls[ANYMUL] = [partial(api.linear, left, each, kernel=kernel) for each in weights]
    if x.is_cpu and m >= 256:  # memory hardly counts there, and a pass over every copy takes seconds
        calls = {name: each[:2] for name, each in calls.items()}
    stopwatches = {name: _stopwatch(each, device) for name, each in calls.items()}
    seconds = timing.race(stopwatches, budget, timing.wait_for_idle_threads if x.is_cpu else lambda: None)
    chosen = api.plan(left, weights[0].T, kernel=kernel).kernel
    return Result(case, chosen, passed, {name: seconds[name] / len(calls[name]) for name in calls})


_Calls = dict[str, list[Callable[[], Any]]]


class _Contest(NamedTuple):
    x: Tensor | Quantized
    weights: list[Quantized]
    passed: bool
    peers: _Calls


class _Layer(NamedTuple):
    """The copies of a weight that each contender goes through."""

    weights: list[Quantized]
    values: Sequence[Tensor]
    humming: list[Any]


@lru_cache(maxsize=16)
def _distinct_rows(format: str, k: int, device: torch.device) -> Quantized:
    return api.quantize(torch.randn(_DISTINCT_ROWS, k, dtype=torch.bfloat16, device=device), format)


@lru_cache(maxsize=1)
def _layer(format: str, n: int, k: int, device: torch.device) -> _Layer:
    few, repeats = _distinct_rows(format, k, device), ceil_div(n, _DISTINCT_ROWS)
    weights = [Quantized(few.header, data) for data in _copies(few.data.repeat(repeats, 1)[:n])]
    values = _copies(few.dequantize().repeat(repeats, 1)[:n])
    races_humming = format == "int4" and device.type == "cuda" and importlib.util.find_spec("humming")
    return _Layer(weights, values, _humming_layers(values[0], len(weights)) if races_humming else [])


def _weight_only(case: Case, x: Tensor, kernel: str | None) -> _Contest:
    format, m, n, k = case
    weights, values, humming = _layer(format, n, k, x.device)
    peers: _Calls = {}
    if x.is_cuda or m <= 16:  # without bfloat16 instructions, a CPU takes seconds over more
        peers[BFLOAT16] = [partial(torch.nn.functional.linear, x, each) for each in values]
    # It takes only whole tiles. With more rows, on a GPU it is over ten times as slow as the others.
    if format == "int4" and n % 16 == k % _GROUP == 0 and (x.is_cpu or m <= 16):
        peers[INT4] = _pytorch_int4(x, n)
    if humming:
        peers[HUMMING] = _humming(x, humming)
    native = None if x.is_cpu else partial(torch.mm, x, values[0].T, out_dtype=torch.float32)
    passed = _meets_the_contract(x, values[0].T, api.linear(x, weights[0], kernel=kernel), native)
    return _Contest(x, weights, passed, peers)


def _fp8_pair(case: Case, x: Tensor, kernel: str | None) -> _Contest:
    """Scale x by runs of 128 and the weight by blocks of 128 x 128. The native product is `_scaled_mm`."""
    _, m, n, k = case
    codes, rows = x.to(torch.float8_e4m3fn), x.new_empty(n, k).normal_().to(torch.float8_e4m3fn)
    x_scales, scales = (torch.rand(k // _GROUP, count, device=x.device) + 0.5 for count in (m, n // _GROUP))
    scales = scales.T.contiguous()
    left = Quantized.from_fp8(codes, x_scales.T, block=(1, _GROUP))
    weight = Quantized.from_fp8(rows, scales)

    def scaled_mm(each: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch._scaled_mm(codes, each.T, x_scales.T, scales.T, out_dtype=dtype)

    result, native = api.linear(left, weight, kernel=kernel), partial(scaled_mm, rows, torch.float32)
    passed = _meets_the_contract(left.dequantize(), weight.dequantize().T, result, native)
    weights = [Quantized(weight.with_dtype(x.dtype).header, data) for data in _copies(weight.data)]
    peers: _Calls = {SCALED_MM: [partial(scaled_mm, each) for each in _copies(rows)]}
    return _Contest(left.with_dtype(x.dtype), weights, passed, peers)


def _humming_layers(values: Tensor, count: int) -> list[Any]:
    """Return copies of Humming's layer in the same format. It needs whole groups and whole tiles."""
    values = _in_whole_groups(_in_whole_groups(values).T).T.contiguous()
    (n, k), scheme = values.shape, {"dtype": "uint4", "group_size": _GROUP, "has_zero_point": True}
    make = importlib.import_module("humming.layer").HummingLayer
    layer = make(n, k, scheme, pad_n_to_multiple=128 if n < 8192 else 256, torch_dtype=values.dtype)
    layer.to(values.device).load_from_unquantized(values)
    layer.transform()
    copies = [copy.copy(layer) for _ in range(count)]
    for name, tensor in layer.named_parameters():
        for each, own in zip(copies, _copies(tensor.data, count), strict=True):
            vars(each)[name] = own
    return copies


def _humming(x: Tensor, layers: list[Any]) -> list[Callable[[], Any]]:
    """Return its calls, with its own choice for this M, since it would otherwise compile for every M."""
    choices = importlib.import_module("humming.tune").get_heuristics_config(layers[0].humming_config)
    choice = json.dumps(next(config for low, high, config in choices if low < len(x) <= high))
    x = _in_whole_groups(x)
    return [partial(layer.forward, x, tuning_config=choice) for layer in layers]


def _in_whole_groups(matrix: Tensor) -> Tensor:
    return torch.nn.functional.pad(matrix, (0, -matrix.shape[1] % _GROUP))


def _meets_the_contract(a: Tensor, b: Tensor, result: Tensor, native: Callable[[], Tensor] | None) -> bool:
    return Reference(a, b, lines=16, host=storage.to_host).judge(result, native).passed


def _copies(weight: Tensor, count: int = 0) -> Sequence[Tensor]:
    """Return so many copies, or enough that each has left the cache by its next turn."""
    count = count or min(ceil_div(_ROTATED_BYTES, weight.nbytes), _MOST_COPIES)
    return weight.expand(count, *weight.shape).clone(memory_format=torch.contiguous_format).unbind()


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
    pairs = zip(copies := _copies(codes), _copies(scales, len(copies)), strict=True)
    return [partial(multiply, x, each, _GROUP, own) for each, own in pairs]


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
