"""How commands name a device and the products to work on."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from anymul import backends, settings
from anymul.arrays import numpy
from anymul.cli.targets import quantized
from anymul.core import dtypes, semirings, shapes
from anymul.core.options import Options
from anymul.core.problem import Problem
from anymul.dispatch import promotion

if TYPE_CHECKING:
    from anymul.bench.cases import Case

TARGETS = """Suites (or `all`), shapes (SIZE, MxNxK or BATCHxMxNxK) and CSV files of shapes.
Add `:DTYPE,...` to one to give it its own dtypes."""
SHAPES, CHOICE = "For shapes and CSV files", "Choosing cases"
DECODING_ROWS = "1,8,32,128"
_ABBREVIATIONS = {"bf16": "bfloat16", "half": "float16", "double": "float64"} | {
    f"fp{bits}": f"float{bits}" for bits in (16, 32, 64)
}

DeviceName = Annotated[str | None, Option(help="By default cuda if there is one, or else cpu.")]
Architecture = Annotated[str | None, Option(help="An architecture that need not be here: sm_90, avx2...")]
DTypes = Annotated[str, Option(help="Of the operands; a list.", rich_help_panel=SHAPES)]
Layouts = Annotated[str, Option(help="A list of nn, nt, tn, tt.", rich_help_panel=SHAPES)]
Into = Annotated[str | None, Option(help="matmul's dtype=.", rich_help_panel=SHAPES)]
Modulus = Annotated[int | None, Option(help="matmul's modulus=.", rich_help_panel=SHAPES)]
Rows = Annotated[str, Option(help="M, for a CSV of layers.", rich_help_panel=SHAPES)]
Sample = Annotated[int | None, Option(min=1, help="Cases for each group.", rich_help_panel=CHOICE)]
Seed = Annotated[int, Option(min=0, help="For shapes, samples and data.", rich_help_panel=CHOICE)]
Precision = Annotated[str, Option(help="matmul's precision=.")]
SemiringName = Annotated[
    str | None, Option(help="matmul's semiring=, or a metric of cdist.", rich_help_panel=SHAPES)
]
Weights = Annotated[
    str | None, Option(help="B is quantised: a format of `quantize`, such as int4.", rich_help_panel=SHAPES)
]
KernelName = Annotated[str | None, Option(help="Force this kernel.")]


def parse_dtype(word: str) -> dtypes.DType:
    """The dtype that a word on the command line names, in full or as in `fp16`."""
    name = word.strip().lower()
    return dtypes.named(_ABBREVIATIONS.get(name, name))


def parse_size(option: str, text: str) -> int:
    """The bytes that an option gives. A small number with no unit is more likely a slip than meant."""
    nbytes = settings.parse_size(text)
    if 0 < nbytes < 10**6 and not text.strip()[-1].isalpha():
        raise ValueError(f"{option} {text} has no unit; write {text}MB or {text}GB")
    return nbytes


def find_device(name: str | None, architecture: str | None = None) -> backends.Device:
    if name and architecture:
        raise ValueError("give --device or --target, not both")
    if architecture:
        return backends.target(architecture)
    try:
        return backends.find(name or "cuda")
    except backends.Unavailable:
        if name:
            raise
        return backends.find("cpu")


def select(
    targets: list[str],
    device: backends.Device,
    dtype: str,
    layout: str,
    into: str | None,
    modulus: int | None,
    rows: str,
    precision: str,
    data: str = "normal",
    seed: int = 0,
) -> list["Case"]:
    """The cases that a command's arguments name."""
    from anymul.bench import suites

    Options(precision=precision, modulus=modulus).checked()
    if not re.fullmatch(r" *\d+ *(, *\d+ *)*", rows):
        raise ValueError(f"--rows takes numbers such as {DECODING_ROWS}, not {rows!r}")
    variants = [
        {"layout": letters, "data": family, "into": into and parse_dtype(into), "modulus": modulus}
        for letters in layout.split(",")
        for family in data.split(",")
    ]
    named, heights = suites.suites(device.kind, seed), [int(height) for height in rows.split(",")]
    chosen = (case for target in targets for case in _expand(target, named, dtype, variants, heights))
    return [replace(case, precision=precision) for case in chosen]


def problem_of(case: "Case", weights: str | None = None) -> Problem:
    """The problem that `matmul` would hand to a kernel. `weights` is the format of a quantised B."""
    if weights:
        return quantized.problem_of(case, weights)
    options = Options(**case.options)
    product, _, _ = promotion.resolve_types(numpy.LIBRARY, [case.dtype] * 2, None, None, options)
    return shapes.fold(replace(case, into=product).problem)[0]


def under_semiring(problem: Problem, name: str | None) -> Problem:
    """The problem of the same operands under `semiring=name`."""
    if name is None:
        return problem
    options = Options(modulus=problem.modulus, semiring=name).checked()
    dtype, _, _ = promotion.resolve_types(
        numpy.LIBRARY, [problem.a.dtype, problem.b.dtype], None, None, options
    )
    return replace(
        problem, c=replace(problem.c, dtype=dtype), dtype=dtype, semiring=semirings.of_product(name, dtype)
    )


def _expand(
    target: str, named: dict[str, list["Case"]], dtype: str, variants: list[dict[str, Any]], rows: list[int]
) -> Iterator["Case"]:
    from anymul.bench import cases

    name, own = re.fullmatch(r"(.*?)(?::([\w,]+))?", target, re.DOTALL).groups()  # type: ignore[union-attr]
    types = [parse_dtype(word) for word in (own or dtype).split(",")]
    if name in (*named, "all"):
        members = named.get(name) or [case for suite in named.values() for case in suite]
        yield from (case for case in members if not own or case.dtype in types)
        return
    for fields in ({"dtype": element} | variant for element in types for variant in variants):
        # What is nearly a shape is told the right form by `from_shape`.
        if cases.is_shape(name) or (re.fullmatch(r"\d[\d\s,xX*\u00d7]*", name) and not Path(name).exists()):
            yield cases.from_shape(name, group=str(fields["dtype"]), **fields)
        elif name.lower().endswith(".npy"):
            raise ValueError(f"{name} is an array, not a shape; only `anymul explain A.npy B.npy` takes two")
        elif Path(name).exists() or Path(name).suffix:
            yield from cases.from_csv(
                Path(name), rows, group=f"{Path(name).stem} {fields['dtype']}", **fields
            )
        else:
            raise ValueError(f"{name!r} is not a shape, a file or one of the suites {', '.join(named)}")
