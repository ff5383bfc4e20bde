"""The seeded shapes that the cost models are fitted on."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from anymul.backends.base import round_up
from anymul.backends.probes import probe
from anymul.bench.cases import Case
from anymul.cli.targets.quantized import problem_of
from anymul.core import dtypes
from anymul.core.problem import Problem, View

_DTYPE_SHARES = {"bfloat16": 46, "float32": 42, "float64": 5, "complex64": 3, "int8": 4}
_QUANTIZED = "int4"  # the weights of a bfloat16 layer
_LAYOUTS = ("nn", "nt", "tn", "tt")
_WIDTHS = (256, 384, 512, 768, 1024, 1280, 1536, 2048, 2304, 3072, 4096, 5120, 8192, 11008)  # of layers


class Sample(NamedTuple):
    """A product of dense matrices, or of two stacks of them."""

    dtype: str
    batch: int
    m: int
    n: int
    k: int
    layouts: str  # of A and B: "n" is row-major and "t" is column-major
    bias: bool = False

    def problem(self) -> Problem:
        if self.dtype == _QUANTIZED:
            return problem_of(Case(self.m, self.n, self.k, dtype=dtypes.bfloat16), self.dtype)
        single = probe(dtypes.named(self.dtype), self.m, self.n, self.k, self.layouts, self.bias)
        if self.batch == 1:
            return single

        def stacked(view: View) -> View:
            stride = view.nbytes // view.dtype.itemsize
            return replace(view, shape=(self.batch, *view.shape), strides=(stride, *view.strides))

        return single.with_views(stacked(single.a), stacked(single.b), stacked)


def samples(seed: int) -> Iterator[Sample]:
    """Yield samples without end. The kinds take turns, so that a run may be cut anywhere."""
    draw = random.Random(seed)
    for kind in itertools.cycle(
        (_odd, _layer, _thin, _aligned, _layer, _stack, _odd, _layer, _deep, _aligned, _quantized)
    ):
        (dtype,) = draw.choices(list(_DTYPE_SHARES), list(_DTYPE_SHARES.values()))
        yield kind(draw, dtype)


def _size(draw: random.Random, least: int, most: int, multiple: int = 1) -> int:
    """Return a size whose logarithm is uniform."""
    return round_up(round(math.exp(draw.uniform(math.log(least), math.log(most)))), multiple)


def _odd(draw: random.Random, dtype: str, multiple: int = 1) -> Sample:
    m, n, k = (_size(draw, 64, 12000, multiple) for _ in range(3))
    return Sample(dtype, 1, m, n, k, draw.choice(_LAYOUTS))


def _aligned(draw: random.Random, dtype: str) -> Sample:
    return _odd(draw, dtype, draw.choice((8, 16, 64)))


def _layer(draw: random.Random, dtype: str) -> Sample:
    """Return a linear layer's forward pass, or one of its two gradients, on any number of tokens."""
    tokens, inputs, outputs = _size(draw, 8, 32768), draw.choice(_WIDTHS), draw.choice(_WIDTHS)
    forward = Sample(dtype, 1, tokens, outputs, inputs, "nt")
    biased = forward._replace(bias=dtype in ("bfloat16", "float32"))
    gradient = Sample(dtype, 1, outputs, inputs, tokens, "tn")
    return draw.choice((forward, biased, biased, forward._replace(layouts="nn"), gradient))


def _quantized(draw: random.Random, dtype: str) -> Sample:
    return Sample(_QUANTIZED, 1, _size(draw, 1, 4096), draw.choice(_WIDTHS), draw.choice(_WIDTHS), "nt")


def _thin(draw: random.Random, dtype: str) -> Sample:
    """Return a product with one short side, as GEMV has, or with two."""
    multiple = draw.choice((1, 8))
    if draw.random() < 0.65:
        sizes = [_size(draw, 1, 48), _size(draw, 256, 16384, multiple), _size(draw, 256, 16384, multiple)]
    else:
        sizes = [_size(draw, 2, 64), _size(draw, 2, 64), _size(draw, 8192, 1 << 22, multiple)]
    m, n, k = draw.sample(sizes, 3)
    return Sample(dtype, 1, m, n, k, draw.choice(_LAYOUTS))


def _deep(draw: random.Random, dtype: str) -> Sample:
    multiple = draw.choice((1, 8, 64))
    m, n, k = (_size(draw, *limits, multiple) for limits in ((32, 1024), (32, 1024), (4096, 1 << 19)))
    return Sample(dtype, 1, m, n, k, draw.choice(_LAYOUTS))


def _stack(draw: random.Random, dtype: str) -> Sample:
    """Return a stack of small matrices, or one of attention's two products."""
    if draw.random() < 0.5:
        multiple = draw.choice((1, 1, 8))
        m, n, k = (_size(draw, 2, 200, multiple) for _ in range(3))
        return Sample(dtype, _size(draw, 64, 1 << 16), m, n, k, draw.choice(_LAYOUTS))
    heads, tokens, width = _size(draw, 4, 512), _size(draw, 32, 2048), draw.choice((32, 64, 128))
    scores = Sample(dtype, heads, tokens, tokens, width, "nt")
    return draw.choice((scores, Sample(dtype, heads, tokens, width, tokens, "nn")))
