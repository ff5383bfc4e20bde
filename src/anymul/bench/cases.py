"""The products to time, and how they are read from a shape or a CSV file."""

from __future__ import annotations

import csv
import itertools
import math
import random
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from anymul.api import affine
from anymul.core import dtypes
from anymul.core.dtypes import DType
from anymul.core.epilogue.tracing import Epilogue
from anymul.core.problem import Problem, View, dense

LAYOUTS = ("nn", "nt", "tn", "tt")
CALLS = ("matmul", "plan", "gemm", "linear", "accelerate")
ALPHA, BETA = 0.75, -1.5  # of `gemm`
Item = TypeVar("Item")


@dataclass(frozen=True)
class Case:
    """`(m, k) @ (k, n)`, `batch` times over. Cases of one group are summarised together."""

    m: int
    n: int
    k: int
    batch: int = 1
    dtype: DType = dtypes.float32
    layout: str = "nn"  # a letter for each operand: n is row-major, t is column-major
    data: str = "normal"  # one of accuracy's families
    group: str = ""
    gram: bool = False  # b is a.T, in the same memory
    into: DType | None = None  # matmul's `dtype=`
    modulus: int | None = None
    precision: str = "full"
    kernel: str | None = None
    arrays: str | None = None  # the library whose arrays anymul is given, in place of the device's usual one
    call: str = "matmul"  # one of CALLS; `linear` has a bias and ReLU
    peers: tuple[str, ...] = ()  # none: the library of `arrays`, or else the device's usual peers
    careful: bool = False  # a close race or a headline, which takes longer blocks, more rounds and a control
    host_time: bool = False  # time the call, not the work that it launches

    def __post_init__(self) -> None:
        if min(self.m, self.n, self.k, self.batch) < 1:
            raise ValueError(f"sizes must be at least 1, not {self.shape}")
        if self.layout not in LAYOUTS:
            raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}, not {self.layout!r}")
        if self.call not in CALLS:
            raise ValueError(f"the call must be one of {', '.join(CALLS)}, not {self.call!r}")

    def __str__(self) -> str:
        words = [
            self.shape,
            f"{self.dtype}>{self.into}" if self.into else self.dtype,
            self.layout,
            self.data != "normal" and self.data,
            self.precision != "full" and self.precision,
            self.gram and "gram",
            self.modulus and f"mod {self.modulus.bit_length()} bits",
            self.arrays,
            self.call != "matmul" and self.call,
        ]
        return " ".join(str(word) for word in words if word)

    @property
    def shape(self) -> str:
        return "x".join(map(str, (*self.stack, self.m, self.n, self.k)))

    @property
    def stack(self) -> tuple[int, ...]:
        return (self.batch,) if self.batch > 1 else ()

    @property
    def fuses(self) -> bool:
        """Whether the call has a third operand, which its epilogue adds."""
        return self.call in ("gemm", "linear")

    def epilogue(self, addend: Any) -> Epilogue | None:
        return affine.scaling(addend, ALPHA, BETA) if self.call == "gemm" else affine.layer(addend, "relu")

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of `matmul` that are not at their defaults."""
        given = {
            "dtype": self.into and self.into.name,
            "modulus": self.modulus,
            "precision": None if self.precision == "full" else self.precision,
            "kernel": self.kernel,
        }
        return {name: value for name, value in given.items() if value is not None}

    @property
    def own_options(self) -> dict[str, Any]:
        """Those that NumPy's `matmul` has too."""
        return {"dtype": self.into.numpy} if self.into else {}

    @property
    def problem(self) -> Problem:
        """What a kernel is given for this case."""

        def matrices(dtype: DType, rows: int, columns: int, letter: str = "n") -> View:
            if letter == "t":
                return matrices(dtype, columns, rows).T
            view = dense(dtype, (*self.stack, rows, columns))
            return view.with_axes(view.axes())

        dtype = self.into or dtypes.promote(self.dtype, self.dtype)
        a = matrices(self.dtype, self.m, self.k, self.layout[0])
        b = a.T if self.gram else matrices(self.dtype, self.k, self.n, self.layout[1])
        c = matrices(dtype, self.m, self.n)
        if self.fuses and (epilogue := self.epilogue(np.empty(0))):
            addend = c if self.call == "gemm" else replace(c, strides=(0, c.column_stride))
            return Problem(a, b, c, dtype, self.precision, epilogue.lower(dtype, [dtype])[0], (addend,))
        return Problem(a, b, c, dtype, self.precision, modulus=self.modulus, symmetric=self.gram)

    @property
    def nbytes(self) -> int:
        """The least memory traffic."""
        problem = self.problem
        return problem.nbytes - self.gram * problem.b.nbytes


def is_shape(text: str) -> bool:
    return re.fullmatch(r"\d+((x\d+){2,3})?", text) is not None


def from_shape(text: str, **fields: Any) -> Case:
    """The case for "SIZE", "MxNxK" or "BATCHxMxNxK"."""
    if not is_shape(text):
        raise ValueError(f"{text!r} is not a shape such as 1024, 512x256x64 (MxNxK) or 1000x3x3x3 (a stack)")
    sizes = [int(size) for size in text.split("x")]
    *batch, m, n, k = sizes * 3 if len(sizes) == 1 else sizes
    return Case(m, n, k, math.prod(batch), **fields)


def from_csv(path: Path, rows: Sequence[int], **fields: Any) -> list[Case]:
    """The cases of a table with columns `m`, `n` and `k`, and optionally `batch` and `layout`.

    With `a_transposed` and `b_transposed` the table is column-major, as DeepBench's is. Without `m` it
    lists linear layers, `x @ weight.T`, and each is taken with every number of `rows`.
    """
    with path.open(newline="", encoding="utf-8-sig") as file:
        table = csv.DictReader(file, restval="", skipinitialspace=True)
        try:
            found = [Case(**fields | sizes) for row in table for sizes in _sizes(row, rows)]
        except KeyError as error:
            raise ValueError(f"{path} has no column {error}") from None
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{path}, line {table.line_num or 1}: {error}") from None
    if not found:
        raise ValueError(f"{path} lists no products")
    return found


def _sizes(row: dict[str, str], rows: Sequence[int]) -> list[dict[str, Any]]:
    sizes: dict[str, Any] = {"n": int(row["n"]), "k": int(row["k"]), "batch": int(row.get("batch") or 1)}
    if "m" not in row:
        return [sizes | {"m": m, "layout": "nt"} for m in rows]
    if "a_transposed" in row:
        layout = "".join("t" if int(row[flag]) else "n" for flag in ("b_transposed", "a_transposed"))
        return [sizes | {"m": sizes["n"], "n": int(row["m"]), "layout": layout}]
    return [sizes | {"m": int(row["m"])} | ({"layout": row["layout"]} if row.get("layout") else {})]


def through(cases: Iterable[Case], libraries: Iterable[str | None], calls: Iterable[str]) -> list[Case]:
    """The cases on each library's arrays and through each call, less those that a call has no form for."""
    chosen = []
    for library, call, case in itertools.product(libraries, calls, cases):
        arrays = "torch" if call == "accelerate" else library or case.arrays
        peers = case.peers if arrays == case.arrays else ()
        varied = replace(case, arrays=arrays, call=call, peers=peers)
        if call == "matmul" or _has_a_form(varied):
            chosen.append(varied)
    return list(dict.fromkeys(chosen))


def _has_a_form(case: Case) -> bool:
    if case.arrays == "dask" or (case.call == "accelerate" and case.options):
        return False
    plain = not (case.into or case.modulus or case.dtype.is_exact or case.dtype in dtypes.FP8)
    return case.call == "plan" or (
        plain and not (case.call == "linear" and (case.stack or case.dtype.is_complex))
    )


def sample(cases: Sequence[Case], count: int, seed: int) -> list[Case]:
    """At most `count` cases of each group, in their order."""
    chosen = []
    for group in by_group((case.group, case) for case in cases).values():
        positions = random.Random(seed).sample(range(len(group)), min(count, len(group)))
        chosen += [group[position] for position in sorted(positions)]
    return chosen


def nearby(case: Case, step: int, seed: int) -> Case:
    """The case with each large size moved by a multiple of `step`, within 5%."""
    draw = random.Random(f"{seed} {case}")
    reach = [size // (20 * step) if size >= 256 else 0 for size in (case.m, case.n, case.k)]
    m, n, k = (step * draw.randint(-steps, steps) for steps in reach)
    return replace(case, m=case.m + m, n=case.n + (m if case.gram else n), k=case.k + k)


def by_group(pairs: Iterable[tuple[str, Item]]) -> dict[str, list[Item]]:
    groups: dict[str, list[Item]] = {}
    for name, item in pairs:
        groups.setdefault(name, []).append(item)
    return groups
