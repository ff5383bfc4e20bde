"""Packs codes and scales into the rows that `core.encoding` describes, and decodes those rows again."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from anymul.core import dtypes
from anymul.core.dtypes import DType
from anymul.core.encoding import UNIT, Encoding, Scheme, encoding_of

VERSION = 1  # of the stored format. Every later release must open it
_PIECE = 1 << 20  # weights that the host works on at a time, which bounds its temporaries


class Header(NamedTuple):
    """All that is needed to read the rows."""

    format: str  # the name that users know; decoding does not depend on it
    encoding: Encoding
    k: int

    def dumps(self) -> str:
        scheme = self.encoding.scheme._asdict()
        return json.dumps({"version": VERSION, "format": self.format, "k": self.k, "scheme": scheme})

    @staticmethod
    @lru_cache(maxsize=256)
    def loads(text: str | bytes) -> Header:
        try:
            entries = json.loads(text)
            if (version := entries["version"]) == VERSION and type(entries["k"]) is int and entries["k"] > 0:
                return Header(str(entries["format"]), encoding_of(Scheme(**entries["scheme"])), entries["k"])
        except (ValueError, LookupError, TypeError) as error:
            raise ValueError(f"the header of the quantised weight is damaged: {error}") from None
        if version == VERSION:
            raise ValueError(f"the header of the quantised weight is damaged: K is {entries['k']!r}")
        raise ValueError(
            f"the weight is stored in version {version}, and this anymul reads up to {VERSION}: upgrade it"
        )


class Packed(NamedTuple):
    """A quantised weight on the host."""

    header: Header
    data: np.ndarray  # bytes, of shape (..., N, row bytes)
    order: np.ndarray | None = None  # stored column j is the weight's column order[j]


def pieces(n: int, k: int, multiple: int = 1) -> Iterator[slice]:
    """Yield slices of `n` rows that are small enough to work on at once."""
    step = max(1, _PIECE // k // multiple) * multiple
    return (slice(start, start + step) for start in range(0, n, step))


def pack(encoding: Encoding, codes: np.ndarray, **fields: np.ndarray) -> np.ndarray:
    """Return the rows for codes of shape (N, K), as bytes, and for fields that broadcast to (N, groups)."""
    n, k = codes.shape
    starts, rows = encoding.offsets(k), np.zeros((n, encoding.row_bytes(k)), np.uint8)
    codes, taken = codes.view(np.uint8), 0
    for name, bits in encoding.planes.items():
        per_byte = 8 // bits
        part = padded(codes >> taken & (1 << bits) - 1, UNIT * per_byte).reshape(n, -1, per_byte, UNIT)
        units = sum(part[:, :, i] << bits * i for i in range(per_byte)).reshape(n, -1)  # type: ignore[union-attr]
        rows[:, starts[name] :][:, : units.shape[1]] = units
        taken += bits
    for name, dtype, span in encoding.fields.values():
        numbers = np.broadcast_to(fields[name], (n, -(-k // span) if span else 1))
        stored = np.ascontiguousarray(numbers, dtype.numpy).view(np.uint8)
        rows[:, starts[name] :][:, : stored.shape[1]] = stored
    return rows


def random(encoding: Encoding, n: int, k: int) -> np.ndarray:
    """Return rows with random codes, and small integers in every field."""
    generator = np.random.default_rng(0)
    codes = generator.integers(0, 1 << encoding.levels.bits, (n, k), np.uint8)
    codes -= codes & 0x7F == 0x7F  # which e4m3 takes for NaN
    fields = {
        name: generator.integers(1, 4, (n, -(-k // span) if span else 1)).astype(np.float32)
        for name, _, span in encoding.fields.values()
    }
    return pack(encoding, codes, **fields)


def padded(matrix: np.ndarray, multiple: int) -> np.ndarray:
    """Return the matrix with zeros after each row, up to a multiple of this length."""
    extra = -matrix.shape[1] % multiple
    return np.pad(matrix, ((0, 0), (0, extra))) if extra else matrix


class Operations(NamedTuple):
    """What an array library lends to `decode`, beside its operators."""

    stack: Callable[[Sequence[Any], int], Any]
    repeat: Callable[[Any, int, int], Any]  # each element, along an axis
    as_floats: Callable[[Any, DType], Any]  # the bytes of the last axis as this type, and then as float32
    look_up: Callable[[tuple[float, ...], Any], Any]


def decode(header: Header, rows: Any, operations: Operations) -> Any:
    """Return the float32 weights of these rows, before their rounding to the encoding's dtype."""
    _, encoding, k = header
    starts, outer, units = encoding.offsets(k), tuple(rows.shape[:-1]), -(-k // UNIT)

    def plane(name: str, bits: int) -> Any:
        count = -(-units * bits // 8)
        stored = rows[..., starts[name] : starts[name] + count * UNIT].reshape(*outer, count, UNIT)
        if bits == 8:
            return stored
        parts = [stored >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
        return operations.stack(parts, -2).reshape(*outer, count * 8 // bits, UNIT)[..., :units, :]

    def field(name: str) -> Any:
        _, dtype, span = encoding.fields[name]
        count = -(-k // span) if span else 1
        numbers = operations.as_floats(rows[..., starts[name] : starts[name] + count * dtype.itemsize], dtype)
        return (operations.repeat(numbers, span // UNIT, -1)[..., :units] if count > 1 else numbers)[
            ..., None
        ]

    codes, *high = (plane(*each) for each in encoding.planes.items())
    codes, levels = codes | high[0] << 4 if high else codes, encoding.levels
    if levels.table:
        level = operations.look_up(levels.table, codes)
    else:
        level = operations.as_floats(codes, levels.stored or dtypes.uint8)
    weights = encoding.decode(level - levels.bias if levels.bias else level, field)
    return weights.reshape(*outer, units * UNIT)[..., :k]


_NUMPY = Operations(
    np.stack,
    np.repeat,
    lambda stored, dtype: stored.view(dtype.numpy).astype(np.float32),
    lambda table, codes: np.array(table, np.float32)[codes],
)


def dequantize(header: Header, data: np.ndarray) -> np.ndarray:
    """Return the weights of rows on the host, in the order in which their columns are stored."""
    n = math.prod(data.shape[:-1])
    rows, weights = data.reshape(n, -1), np.empty((n, header.k), header.encoding.decoded.numpy)
    with np.errstate(all="ignore"):
        for piece in pieces(n, header.k):
            weights[piece] = decode(header, np.ascontiguousarray(rows[piece]), _NUMPY)
    return weights.reshape(*data.shape[:-1], header.k)
