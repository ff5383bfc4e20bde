"""The products to time, and how they are read from a shape or a CSV file."""

from __future__ import annotations

import csv
import difflib
import itertools
import math
import random
import re
from collections.abc import Iterable, Iterator, Sequence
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
_TRANSPOSED = ("a_transposed", "b_transposed")
_COLUMNS = ("m", "n", "k", "batch", "layout", *_TRANSPOSED)  # of a CSV file
_FLAGS = dict.fromkeys(("0", "0.0", "false", "no", "n"), "n") | dict.fromkeys(
    ("1", "1.0", "true", "yes", "t"), "t"
)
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
        """The options that NumPy's `matmul` has too."""
        return {"dtype": self.into.numpy} if self.into else {}

    @property
    def problem(self) -> Problem:
        """The problem that a kernel is given for this case."""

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
    found = []
    for line, row in _rows(path):
        try:
            found += [Case(**fields | sizes) for sizes in _sizes(row, rows)]
        except ValueError as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
    if not found:
        raise ValueError(f"{path} lists no products")
    return found


def _rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the line number and the fields of each row below the header, less empty rows and comments."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as CSV in UTF-8") from None
    start, delimiter = _find_header(lines)
    table = csv.reader(
        (f"{line}\n" for line in lines[start:]), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    try:
        header = list(map(_column_name, next(table, [])))
        _check_columns(header)
        width = len(header) - next(i for i, name in enumerate(reversed(header)) if name)
        for row in table:
            row = [field.strip() for field in row]
            is_comment = row and row[0].startswith("# ") and (header[0] in _COLUMNS or not any(row[1:]))
            if not any(row) or is_comment or list(map(_column_name, row)) == header:
                continue
            if any(row[width:]):
                raise ValueError(f"it has {len(row)} fields, and the header has {width}")
            yield start + table.line_num, dict(itertools.zip_longest(header, row, fillvalue=""))
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}, line {start + (table.line_num or 1)}: {error}") from None


def _find_header(lines: Sequence[str]) -> tuple[int, str]:
    """The index of the header and its delimiter: those that give the most known columns, near the top."""

    def known(choice: tuple[int, str]) -> int:
        index, delimiter = choice
        return len(set(map(_column_name, lines[index].split(delimiter))).intersection(_COLUMNS))

    return max(itertools.product(range(min(len(lines), 50)), ",;\t| "), key=known, default=(0, ","))


def _column_name(field: str) -> str:
    """A heading without its case, its punctuation and any remark in brackets."""
    name = "_".join(re.findall(r"[^\W_]+", re.split(r"[(\[]", field)[0].lower()))
    return "batch" if name in ("batch_size", "batchsize", "batch_count", "batches") else name


def _check_columns(header: Sequence[str]) -> None:
    is_column_major = any(flag in header for flag in _TRANSPOSED)
    for name in ("n", "k", *(("m", *_TRANSPOSED) if is_column_major else ())):
        if name not in header:
            raise ValueError(f"the header has no column {name!r}; it should be such as m,n,k")
    for name in _COLUMNS:
        if header.count(name) > 1:
            raise ValueError(f"the header has two columns {name!r}")
    # Other columns are ignored, so one that is meant as an optional column must not pass for one of them.
    absent = [name for name in ("m", "batch", "layout") if name not in header]
    for other in (name for name in header if name not in _COLUMNS):
        if meant := difflib.get_close_matches(other, absent, cutoff=0.8) or set(absent) & set(
            other.split("_")
        ):
            raise ValueError(f"the column {other!r} is not known; if it is {min(meant)!r}, name it so")


def _whole_number(column: str, text: str) -> int:
    """A size as a spreadsheet may show it, provided that every digit is there and it has one meaning."""
    if match := re.fullmatch(r"\+?(\d+)([.,]00?)?", text):
        return int(match[1])
    # 1.000 and 1,000 are a thousand in some countries and one in others.
    if re.fullmatch(r"[1-9]\d{0,2}([.,'\s]\d{3})+", text) and not re.fullmatch(r"\d+[.,]000", text):
        return int(re.sub(r"\D", "", text))
    match = re.fullmatch(r"(\d)[.,](\d+)[eE]\+?(\d\d?)", text)
    if match and len(match[2]) >= int(match[3]) and not match[2][int(match[3]) :].strip("0"):
        return int(match[1] + match[2][: int(match[3])])
    raise ValueError(f"{column} is {text!r}, and should be a whole number in plain digits")


def _sizes(row: dict[str, str], rows: Sequence[int]) -> list[dict[str, Any]]:
    def size(name: str) -> int:
        return _whole_number(name, row[name])

    def letter(flag: str) -> str:
        if row[flag].lower() not in _FLAGS:
            raise ValueError(f"{flag} is {row[flag]!r}, and should be 0 or 1")
        return _FLAGS[row[flag].lower()]

    sizes: dict[str, Any] = {
        "n": size("n"),
        "k": size("k"),
        "batch": size("batch") if row.get("batch") else 1,
    }
    if row.get("layout"):
        sizes["layout"] = row["layout"].lower()
    if "m" not in row:
        return [{"m": m, "layout": "nt"} | sizes for m in rows]
    if "a_transposed" in row:
        return [sizes | {"m": sizes["n"], "n": size("m"), "layout": "".join(map(letter, _TRANSPOSED[::-1]))}]
    return [sizes | {"m": size("m")}]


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
