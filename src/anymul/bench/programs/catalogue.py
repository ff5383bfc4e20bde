"""The programs' names and needs. This module does not import PyTorch, which only the children load."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

Step = Callable[[], Any]  # does the program's next step, and returns a tensor that shows what it computed
Scale = Literal["cuda", "cpu", "small"]
Value = TypeVar("Value")


@dataclass(frozen=True)
class Setup:
    """What a program is built from. Two programs built from equal setups meet the same shapes."""

    device: str
    scale: Scale
    steps: int  # that are timed. One untimed step comes before them
    seed: int = 0

    def pick(self, cuda: Value, cpu: Value, small: Value) -> Value:
        return {"cuda": cuda, "cpu": cpu, "small": small}[self.scale]

    def sizes(self, least: int, most: int) -> Iterator[int]:
        """Yield sizes in random order, none twice until all have come.

        The largest is first, so that the untimed step shows how much memory the program needs.
        """
        rest = random.Random(self.seed).sample(range(least, most), most - least)
        return itertools.cycle([most, *rest])


class Program(NamedTuple):
    """`build` and each of `peers` name a function from a `Setup` to a `Step`, as `module:function`."""

    build: str
    packages: tuple[str, ...] = ()
    tolerance: float = 1e-3  # for the norm of a step's difference from plain PyTorch, over the result's norm
    kinds: tuple[str, ...] = ("cpu", "cuda")
    peers: tuple[tuple[str, str], ...] = ()  # other runtimes: the package, and its function


_HUGGING_FACE = ("transformers",)
PROGRAMS = {
    "bert-embedding": Program("transformer_models:bert_embedding", _HUGGING_FACE),
    "bert-tuning": Program("transformer_models:bert_tuning", _HUGGING_FACE),
    "generation": Program("transformer_models:generation", _HUGGING_FACE, tolerance=5e-2),
    # A last bit can send a token to another expert.
    "experts": Program("networks:experts", tolerance=5e-2),
    "graphsage": Program("networks:graphsage", tolerance=1e-2),
    "pinn": Program("networks:pinn"),
    "vit": Program("transformer_models:vit_training", _HUGGING_FACE),
    "gaussian-process": Program("numerical:gaussian_process", tolerance=1e-2),
    "tensor-network": Program("numerical:tensor_network", tolerance=1e-10),
    "compiled": Program("networks:compiled"),
    "growing-keys": Program("numerical:growing_keys"),
    "minilm": Program(
        "transformer_models:minilm",
        _HUGGING_FACE,
        kinds=("cpu",),
        peers=(("onnxruntime", "transformer_models:minilm_in_onnx_runtime"),),
    ),
}
