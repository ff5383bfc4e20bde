"""The named suites of each kind of device."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from anymul.bench.cases import LAYOUTS, Case, from_shape
from anymul.bench.drawn import interfaces, scattered, width
from anymul.core.dtypes import (
    FP8,
    HALVES,
    DType,
    bfloat16,
    bool_,
    complex64,
    complex128,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
)

Suites = dict[str, list[Case]]

REALS = (float32, float64)
USUAL = ("nn", "nt")
TORCH = ("torch",)
TINY = ("2x2x2", "3x3x3", "4x4x4", "8x8x8", "9x7x17")
THIN = ("16x600x600", "600x16x600", "600x600x16", "40x40x5000", "3000x40x100")
BRIEF = ("2x1x4000", "1x1x1000", "1x100x100", "16x16x16", "32x32x32", "200x8x8", "50x40x60")
UNEVEN_CUBES = ("8400x8200x8300", 10_000, "3000x20000x5000")
LARGE_LAYERS = ("6144x5120x13824", "8192x14336x4096", "4608x11008x4096", "12288x3584x3584", "3072x7168x5120")
COMPLEX_STACKS = ("2000x40x40x40", "500x75x90x61", "3000x24x30x50", "200x144x130x100", "800x48x96x64")
COMPLEX_THIN = ("8448x96x1072", "12x5000x5000", "5000x12x5000", "100000x20x30", "60x70x100000")
PROGRAM_DATA = ("gaussian_kernel", "gaussian_kernels", "sharp_softmax", "pixels", "nan_rows")
ROWS = (1, 3, 8, 20, 48, 100, 200, 400, 1000, 2000, 4000)
STREAMED_BYTES = 256_000_000  # several times any cache, so that main memory sets the pace


def grid(
    group: str,
    shapes: Iterable[int | str],
    dtypes: Iterable[DType],
    layouts: Iterable[str] = ("nn",),
    families: Iterable[str] = ("normal",),
    **fields: Any,
) -> list[Case]:
    """Return every combination. `group` may name `{shape}`, `{dtype}`, `{layout}` and `{data}`."""
    return [
        from_shape(
            str(shape),
            dtype=dtype,
            layout=layout,
            data=data,
            group=group.format(shape=shape, dtype=dtype, layout=layout, data=data),
            **fields,
        )
        for dtype, shape, layout, data in itertools.product(dtypes, shapes, layouts, families)
    ]


def filled(
    group: str, patterns: Iterable[str], dtypes: Iterable[DType], nbytes: int, **fields: Any
) -> list[Case]:
    """Shapes in which the size `{}` is as large as makes the product pass over `nbytes`."""

    def shape(pattern: str, dtype: DType) -> str:
        one, two = (from_shape(pattern.format(size), dtype=dtype).nbytes for size in (1, 2))
        return pattern.format(nbytes // (two - one) // 1024 * 1024)

    return [
        case
        for dtype, pattern in itertools.product(dtypes, patterns)
        for case in grid(group, [shape(pattern, dtype)], [dtype], **fields)
    ]


def featured(title: str, shape: int | str, dtype: DType, *peers: str, **fields: Any) -> Case:
    """A row of the headline chart. The first peer is the usual call."""
    return from_shape(str(shape), dtype=dtype, group=title, peers=peers, careful=True, **fields)


def curves(side: int, sizes: Iterable[int], dtypes: Sequence[DType], peers: tuple[str, ...]) -> Suites:
    """Return a square layer with ever more rows, and ever larger squares. Few sizes are powers of two."""
    layers = [f"{m}x{side}x{side}" for m in ROWS if m <= side]
    return {
        "rows": grid("rows {dtype}", layers, dtypes, ["nt"], peers=peers),
        "sizes": grid("sizes {dtype}", sizes, dtypes, peers=peers),
    }


def stacks(*shapes: str) -> list[str]:
    return ["{}x" + shape for shape in shapes]


def _cuda_peers(dtype: DType) -> tuple[str, ...]:
    return ("cupy",) if dtype.is_exact else () if dtype in FP8 else TORCH


def cuda(seed: int) -> Suites:
    large = (1024, 2048, 4096, 8192)
    streamed = [
        *stacks(*TINY, "16x16x16", "32x32x32", "3x1x3"),
        "{}x3x3",
        "{}x8x8",
        "{}x32x32",
        "8x8x{}",
        "33x33x{}",
    ]
    cupy = ("cupy",)
    close_race: dict[str, Any] = {"peers": TORCH, "careful": True}
    return {
        "headline": [
            featured("float32 4096³", 4096, float32, "torch", "cupy", "flashlib"),
            featured("float32 3000x5000x7000", "3000x5000x7000", float32, "torch", "cupy", "flashlib"),
            featured("complex64 4096³", 4096, complex64, "torch", "cupy"),
            featured("float64 8192³", 8192, float64, "torch", "cupy"),
            featured("int32 4096³", 4096, int32, "cupy"),
            featured("int8 to int32 4096³", 4096, int8, "torch._int_mm", layout="nt", into=int32),
            featured("a million float32 3x3", "1000000x3x3x3", float32, "torch", "cupy", "jax"),
            featured("bfloat16 4095³", 4095, bfloat16, "torch", "torch.compile"),
            featured("bfloat16, 8 rows by 4096²", "8x4096x4096", bfloat16, "torch", layout="nt"),
            featured("bfloat16 4096³", 4096, bfloat16, "torch"),
            featured("fp8 4096³", 4096, FP8[0], "torch._scaled_mm", layout="nt"),
        ],
        "halves": grid("halves", (2048, 4096, 8192, 16384), HALVES, LAYOUTS, **close_race),
        "float32": [
            *grid("float32 {shape}", large, [float32], USUAL, ("normal", "relu", "positive"), **close_race),
            *grid("float32 wide", [4096], [float32], USUAL, ("lognormal_4", "scaled_inner"), **close_race),
            *grid("complex64", [4096], [complex64], USUAL, **close_race),
        ],
        "data": grid(
            "{data}", ["4200x4100x4300"], [float32], ["nn"], ("normal", *PROGRAM_DATA), **close_race
        ),
        "float64": grid("{dtype}", large, (float64, complex128), USUAL, **close_race),
        "integers": [
            *grid("int8 {layout}", [4096], [int8], USUAL, into=int32, peers=("torch._int_mm",), careful=True),
            *grid("{dtype}", [4096], (int16, int32, int64), USUAL, peers=cupy),
            *grid("small values", [4096], (int32, int64), USUAL, ["small"], peers=cupy),
            *grid("small values", [4096], [bool_], USUAL, peers=cupy),
        ],
        # The peer takes no other layout, and no product of two e5m2 matrices.
        "fp8": grid("fp8", [4096], FP8[:1], ["nt"], peers=("torch._scaled_mm",), careful=True),
        "streaming": filled("streaming", streamed, (bfloat16, *REALS), STREAMED_BYTES, peers=TORCH),
        "odd": grid("odd", (4095, "4096x50257x768", "4096x768x50257"), [bfloat16], peers=TORCH),
        "uneven": [
            *grid("float64 {shape}", UNEVEN_CUBES, [float64], **close_race),
            *grid("{dtype} near 4096³", ["4000x3900x4400"], (int32, int64), peers=cupy),
            *grid("{dtype} near 4096³", ["4000x3900x4400"], [complex64], **close_race),
            *grid("large bfloat16 layers", LARGE_LAYERS, [bfloat16], ["nt"], **close_race),
        ],
        "complex": [
            *grid("stacks of {dtype}", COMPLEX_STACKS, (complex64, complex128), peers=TORCH),
            *grid("thin {dtype}", COMPLEX_THIN, (complex64, complex128), ("nn", "tn"), peers=TORCH),
        ],
        "random": scattered(200, 16384, (bfloat16, float32), seed, peers=TORCH),
        "small": [
            *grid("small {dtype}", [1024], [float16], ["tt"], **close_race),
            *grid("small {dtype}", [512], [float32], ["nt"], peers=TORCH),
        ],
        "gram": grid("gram", [4096], (bfloat16, *REALS), ("nt", "tn"), gram=True, peers=TORCH),
        "calls": [
            *grid("call torch", [64], (float16, float32), host_time=True, peers=TORCH),
            *grid("call cupy", [64], (float16, float32), host_time=True, arrays="cupy", peers=cupy),
        ],
        "residues": [
            *grid("residues {shape}", (4096, 8192, 16384), [float64], **close_race),
            *grid("residues wide", [8192], [float64], families=["lognormal_10"], peers=TORCH),
            *grid("residues {dtype}", [8192], [complex128], peers=TORCH),
            *grid("residues {dtype}", [4096], [int64], peers=cupy),
        ],
        "offload": grid("offload", [16384], [float32], arrays="numpy", peers=("torch.offload",)),
        **curves(4096, (200, 400, 720, 1200, 2000, 3000, 4800, 7200), (bfloat16, *REALS), TORCH),
        "width": width(640, 3600, seed, _cuda_peers),
        "interfaces": interfaces(640, 3600, seed, (float16, float32), "torch", "cupy", "jax"),
    }


def cpu(seed: int) -> Suites:
    both, cast = ("numpy", "torch"), ("numpy.cast",)
    skinny = [*(f"{m}x4096x4096" for m in (1, 2, 4, 8, 16)), "1000000x8x8", "32x32x1000000"]
    return {
        "headline": [
            featured("int32 1024³", 1024, int32, *both),
            featured("int64 1024³", 1024, int64, *both),
            featured("float16 1024³", 1024, float16, *both, *cast),
            featured("100,000 float32 3x3", "100000x3x3x3", float32, *both, "jax"),
            featured("float32, 8 rows by 4096²", "8x4096x4096", float32, *both, layout="nt"),
            featured("float64 2048³", 2048, float64, *both),
            featured("float32 2048³", 2048, float32, *both),
            featured("one float32 4x4", 4, float32, *both),
        ],
        "floats": grid("floats", (512, 1024, 2048, 4096), REALS, peers=("numpy",), careful=True),
        "data": grid("{data}", ["520x500x540"], [float32], ["nn"], ("normal", *PROGRAM_DATA), peers=both),
        "small": grid("small", (64, 128, 256, 512), REALS, peers=both),
        "integers": [
            *grid("full range", [1024], (int8, int16, int32, int64)),
            *grid("small values", [1024], (int32, int64), families=["small"], peers=cast),
            *grid("small values", [1024], [bool_], peers=cast),
            *grid("int8 to int32", [1024], [int8], USUAL, into=int32, peers=("torch._int_mm",), careful=True),
        ],
        "halves": [
            *grid("bfloat16", [1024], [bfloat16], USUAL, careful=True),
            *grid("thin bfloat16", THIN, [bfloat16], USUAL, peers=TORCH),
            *grid("float16", [1024], [float16]),
        ],
        "complex": grid("complex", (512, 1024, 2048), (complex64, complex128), peers=both, careful=True),
        "stacks": filled("stacks", stacks(*TINY), REALS, 16_000_000, peers=both),
        "skinny": grid("skinny", skinny, REALS, peers=both),
        "gram": grid("gram", ["1000x1000x20000"], [float64], ["tn"], gram=True, peers=both, careful=True),
        "random": scattered(20, 2048, REALS, seed, peers=both),
        "calls": [
            *grid("call", [4], REALS, host_time=True, peers=("numpy",)),
            *grid("microseconds", BRIEF, REALS, USUAL, peers=("numpy",)),
        ],
        "modulus": [
            case
            for prime in (2**31 - 1, 2**61 - 1)
            for case in grid("modulus", [1024], [int64], modulus=prime, peers=("flint",))
        ],
        **curves(2048, (10, 24, 50, 100, 200, 400, 720, 1200, 2000), (bfloat16, *REALS), both),
        "width": width(128, 640, seed),
        "interfaces": interfaces(128, 1280, seed, REALS, "numpy", "torch", "jax", "dask"),
    }


def opencl(seed: int) -> Suites:
    return {
        "floats": grid("floats", (1024, 1023), REALS),
        "large": grid("large", (4096, 4095), [float32], peers=("clblast",)),
        "integers": grid("integers", [1024], (int16, int32)),
        "stacks": filled("stacks", stacks(*TINY), [float32], STREAMED_BYTES, peers=("numpy",)),
        "random": scattered(20, 2048, [float32], seed),
        "width": width(128, 640, seed),
        "interfaces": interfaces(128, 1280, seed, [float32]),
    }


def suites(kind: str, seed: int = 0) -> Suites:
    return {"cpu": cpu, "cuda": cuda, "opencl": opencl}[kind](seed)
