"""How quantised weights lie in memory, and the one formula that decodes every format.

Each row of a weight (N, K) is a record of its own, so one address and a stride reach any panel of rows:

    | codes | high bits of 6-bit codes | scales, zeros, ... widest type first | padding |

Codes come in units of 16 bytes. Byte i of a unit holds codes i, i + 16, ..., the first in its lowest bits, so
one shift and mask give 16 neighbours. All is little-endian. This is version 1 of the stored format too: it
is the same on every device, and `docs/quantised.md` specifies it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

from anymul.core import dtypes
from anymul.core.dtypes import DType

UNIT = 16  # bytes of codes that are stored together; groups are multiples of this many weights

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# Dettmers et al., "QLoRA" (2023): quantiles of the normal distribution, as float32 values.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941),
    *(0.7229568362236023, 1.0),
)


class Levels(NamedTuple):
    """What a code stands for before it is scaled: `table[code]`, a byte as `stored`, or `code - bias`."""

    bits: int
    bias: int = 0
    table: tuple[float, ...] = ()
    stored: DType | None = None


LEVELS = {
    "int4": Levels(4, bias=8),
    "uint4": Levels(4),
    "nf4": Levels(4, table=_NF4),
    "e2m1": Levels(4, table=(*_E2M1, *(-x for x in _E2M1))),
    "int6": Levels(6, bias=32),
    "int8": Levels(8, stored=dtypes.int8),
    "e4m3": Levels(8, stored=dtypes.float8_e4m3fn),
}
VALUE_TYPES = (dtypes.float32, dtypes.bfloat16, dtypes.float16)
_SCALE_TYPES = (*VALUE_TYPES, dtypes.float8_e4m3fn, dtypes.int8)


class Field(NamedTuple):
    """A section of a row that holds one number for every `span` weights, or with 0 for the whole row."""

    name: str
    dtype: DType
    span: int


class Scheme(NamedTuple):
    """The parameters of the decoding step. Stored weights name these fields, so they may only be added to."""

    levels: str  # a key of `LEVELS`
    values: str  # the dtype to which a decoded weight is rounded
    scales: str  # their dtype
    group: int  # weights that share a scale; 0 for a whole row
    zeros: bool = False  # an int8 zero point for each group
    block_scales: str | None = None  # the dtype of a second level of scales
    block: int = 0  # weights that share one of those; 0 for a whole row
    divides: bool = False  # the scales are divided by them, and not multiplied
    minimums: bool = False  # an offset for each group, stored in two levels as the scales are


@dataclass(frozen=True, eq=False, repr=False)
class Encoding(DType):
    """The element type of a quantised operand. Make one with `encoding_of`, and compare with `is`.

    A view of this type has the weights' shape, a stride of 1 along K, and its other strides in bytes. So an
    offset along K is not an address: a kernel takes it back off, and finds the code from the row's start.
    """

    scheme: Scheme

    def __reduce__(self) -> tuple[Any, ...]:
        return encoding_of, (self.scheme,)

    @cached_property
    def decoded(self) -> DType:
        return dtypes.named(self.scheme.values)

    @cached_property
    def levels(self) -> Levels:
        return LEVELS[self.scheme.levels]

    @cached_property
    def planes(self) -> dict[str, int]:
        """The bits of a code that each section of codes holds, the lowest first."""
        return {"codes": 4, "high_bits": 2} if self.levels.bits == 6 else {"codes": self.levels.bits}

    @cached_property
    def fields(self) -> dict[str, Field]:
        """The sections after the codes, in order. The widest come first, which aligns them all."""
        scheme = self.scheme
        names = ("scales", "minimums") if scheme.minimums else ("scales",)
        found = [Field(name, dtypes.named(scheme.scales), scheme.group) for name in names]
        if scheme.zeros:
            found.append(Field("zeros", dtypes.int8, scheme.group))
        if scheme.block_scales:
            found += [Field(f"block_{x}", dtypes.named(scheme.block_scales), scheme.block) for x in names]
        return {field.name: field for field in sorted(found, key=lambda field: -field.dtype.itemsize)}

    def offsets(self, k: Any) -> dict[str, Any]:
        """Return the byte at which each section starts, and the "end". `k` may be of any integer type."""
        starts, end = {}, 0
        for name, bits in self.planes.items():
            per_unit = UNIT * 8 // bits
            starts[name], end = end, (k + (per_unit - 1)) // per_unit * UNIT + end
        for name, dtype, span in self.fields.values():
            starts[name], end = end, ((k + (span - 1)) // span if span else 1) * dtype.itemsize + end
        return {**starts, "end": end}

    def row_bytes(self, k: int) -> int:
        """Return a row's size. Only a long row is padded to whole vectors, so that short ones stay small."""
        end = self.offsets(k)["end"]
        return end + -end % (UNIT if end > 256 else 4)

    def decode(self, level: Any, field: Callable[[str], Any]) -> Any:
        """Return weights before their rounding to `decoded`, from float32 levels and fields of any kind."""
        scheme, scale = self.scheme, field("scales")
        if scheme.block_scales:
            scale = scale / field("block_scales") if scheme.divides else scale * field("block_scales")
        value = (level - field("zeros") if scheme.zeros else level) * scale
        return value - field("minimums") * field("block_minimums") if scheme.minimums else value


@cache
def encoding_of(scheme: Scheme) -> Encoding:
    """Return the element type with these parameters. Raises `ValueError` if they make no sense."""
    scale_names, value_names = ([dtype.name for dtype in each] for each in (_SCALE_TYPES, VALUE_TYPES))
    spans = all(type(x) is int and 0 <= x < 2**31 and x % UNIT == 0 for x in (scheme.group, scheme.block))
    types = scheme.values in value_names and scheme.scales in scale_names
    flags = all(type(x) is bool for x in (scheme.zeros, scheme.divides, scheme.minimums))
    has_no_second_level = scheme.block_scales is None and not (
        scheme.minimums or scheme.divides or scheme.block
    )
    levels = flags and (scheme.block_scales in value_names or has_no_second_level)
    if not (scheme.levels in LEVELS and spans and types and levels):
        raise ValueError(f"anymul cannot decode weights of {scheme}")
    # Tuning records have the name in their keys, and so in their files' names.
    parts = [
        scheme.levels,
        f"{scheme.scales}g{scheme.group}",
        "zeros" * scheme.zeros,
        "min" * scheme.minimums,
    ]
    if scheme.block_scales:
        parts.append(f"{'over' if scheme.divides else 'times'}_{scheme.block_scales}g{scheme.block}")
    name = "_".join(filter(None, (*parts, "as", scheme.values)))
    return Encoding(name, "f", 1, dtypes.named(scheme.values).digits, scheme)
