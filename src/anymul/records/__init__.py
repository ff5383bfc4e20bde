"""Tuning records: which kernel and config to use for a bucket of problems on a device.

A file of records is JSON that maps keys to records. The tuner gives each record a file of its own, so that
concurrent writers lose nothing. The files beside this one are the records that ship with anymul.
"""

from __future__ import annotations

import json
import operator
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import fields
from functools import lru_cache
from pathlib import Path
from typing import Any

from anymul import settings
from anymul.backends.base import Device, round_bits
from anymul.compile import cache
from anymul.core import table
from anymul.core.problem import ALIGNMENT, Feature, Problem, View
from anymul.core.symbolic import deferred, pin

FORMAT = 1
SHIPPED = Path(__file__).parent

# "kernel" is a name and "config" holds a config's fields. "library", if present, names an array library
# whose own product was faster still. Other entries are for the reader.
Record = dict[str, Any]

_indexes = table.forgettable(64)


def folder() -> Path:
    return settings.cache_folder() / "records"


def stored() -> list[Path]:
    """The user's files of records."""
    return sorted(folder().rglob("*.json"))


def key(problem: Problem) -> str:
    """Return the key under which problems share a record. An epilogue is not part of it."""
    traits = (
        _dtypes(problem),
        ".".join(map(_layout, problem.views[:3])),
        "x".join(map(str, pin(_buckets(problem.count, problem.m, problem.n, problem.k)))),
        problem.precision != "full" and problem.precision,
        problem.symmetric and "symmetric",
        problem.batch_invariant and "invariant",
        problem.ragged and f"ragged_{problem.ragged}",
        problem.modulus and f"modulus{problem.modulus.bit_length()}",
        problem.semiring and problem.semiring.name,
        problem.pooling > 1 and "pooled",
    )
    return "-".join(trait for trait in traits if trait)


def _dtypes(problem: Problem) -> str:
    return f"{problem.a.dtype}.{problem.b.dtype}.{problem.dtype}"


@deferred
def _buckets(count: int, m: int, n: int, k: int) -> tuple[int, ...]:
    """Round the sizes up to eight buckets in each doubling. Wider ones would hide uneven waves."""
    return round_bits(count, 4), round_bits(m, 4), round_bits(n, 4), round_bits(k, 4)


def _layout(view: View) -> str:
    """Row-major, transposed or strided; then whether it is unaligned, and whether broadcast."""
    order = "n" if view.row_major else "t" if view.column_major else "s"
    steps = [stride * view.dtype.itemsize for stride in view.strides if stride != 1]
    unaligned = not view.aligned or any(step % ALIGNMENT for step in steps)
    return order + "u" * unaligned + "b" * (0 in view.batch_strides)


def file_names(device: Device) -> list[str]:
    """The file names for records of this very model, and for any device of its architecture."""
    family = f"{device.kind} {device.tuned_as or device.architecture}"
    model = family if device.name in family else f"{family} {device.name}"
    return [re.sub(r"\W+", "-", name.lower(), flags=re.ASCII)[:120].strip("-") for name in (model, family)]


def _sizes(device: Device) -> dict[str, set[tuple[int, ...]]]:
    """Return the sizes in the keys of the device's records, for each combination of dtypes."""
    if (sizes := _indexes.get((device, folder()))) is None:
        sizes, (model, family) = defaultdict(set), file_names(device)
        for root in (folder(), SHIPPED):
            alone = [path.stem for path in (root / model).glob("*.json")]
            for name in (*alone, *read(root / f"{model}.json"), *read(root / f"{family}.json")):
                if match := re.match(r"([^-]+)-[^-]+-(\d+)x(\d+)x(\d+)x(\d+)", name):
                    sizes[match[1]].add(tuple(map(int, match.groups()[1:])))
        _indexes.keep((device, folder()), sizes)
    return sizes


def find(device: Device, problem: Problem) -> Iterator[tuple[Path, Record]]:
    """Yield a problem's records and their files: the user's before the shipped, the most specific first.

    The sizes may be symbolic. A shape that no record has costs one look in a set.
    """
    # What was tuned on matrices says little about a tensor of several axes.
    sizes = None if Feature.GATHER in problem.features else _sizes(device).get(_dtypes(problem))
    if not (
        sizes and deferred(operator.contains)(sizes, _buckets(problem.count, problem.m, problem.n, problem.k))
    ):
        return
    wanted, (model, family) = key(problem), file_names(device)
    for root in (folder(), SHIPPED):
        for name in (f"{model}/{wanted}", model, family):
            path = f"{root}/{name}.json"  # making six `Path`s would take longer than looking for the files
            if isinstance(record := read(path).get(wanted), dict):
                yield Path(path), record


def names(record: Record, kernel: str, config: Any) -> bool:
    """Whether the record is for this config. Fields that only one of them has are from another version."""
    stored = record.get("config")
    if record.get("kernel") != kernel or not isinstance(stored, dict):
        return False
    return all(getattr(config, field, value) == value for field, value in stored.items())


def departures(record: Record, config: Any) -> int:
    """How many fields that are newer than the record are not at the default with which it was tuned."""
    newer = [field for field in fields(config) if field.name not in record["config"]]
    return sum(getattr(config, field.name) != field.default for field in newer)


def read(path: Path | str) -> Mapping[str, Record]:
    """The records in a file. One that is missing, damaged or of another format has none."""
    try:
        status = os.stat(path)
        return _parse(path, status.st_ino, status.st_mtime_ns, status.st_size)
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return {}


@lru_cache(maxsize=64)
def _parse(path: Path | str, *version: int) -> Mapping[str, Record]:
    content = json.loads(Path(path).read_bytes())
    return dict(content["records"]) if content["format"] == FORMAT else {}


def store(device: Device, problem: Problem, record: Record) -> None:
    write(folder() / file_names(device)[0] / f"{key(problem)}.json", device, {key(problem): record})


def write(path: Path, device: Device, records: Mapping[str, Record]) -> None:
    content = {"format": FORMAT, "device": device.name, "records": dict(sorted(records.items()))}
    cache.write_atomically(path, json.dumps(content, indent=1).encode() + b"\n")
    _indexes.clear()
