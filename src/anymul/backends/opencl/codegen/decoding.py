"""Generates the OpenCL C that decodes a quantised B."""

from __future__ import annotations

from dataclasses import dataclass

from anymul.backends.opencl.codegen.elements import c_type, convert
from anymul.core import dtypes
from anymul.core.dtypes import DType
from anymul.core.encoding import UNIT, Encoding


@dataclass(frozen=True)
class _Text:
    """An expression in C, for the arithmetic of `Encoding`."""

    text: str

    def __str__(self) -> str:
        return self.text

    def __add__(self, other: object) -> _Text:
        return _Text(f"({self} + {other})")

    __radd__ = __add__

    def __sub__(self, other: object) -> _Text:
        return _Text(f"({self} - {other})")

    def __mul__(self, other: object) -> _Text:
        return _Text(f"({self} * {other})")

    def __floordiv__(self, other: object) -> _Text:
        return _Text(f"({self} / {other})")

    def __truediv__(self, other: object) -> _Text:
        return _Text(f"quotient({self}, {other})")


_QUOTIENT = """
// OpenCL's own division may be 2.5 units out. One step of Newton's method rounds it properly.
INLINE floatN quotient(floatN x, floatN y) {
    const floatN first = x / y, better = first + fma(-first, y, x) / y;
    return isfinite(better) && first != 0.0f ? better : first;
}"""


def types_of(encoding: Encoding) -> set[DType]:
    """Return the types that decoding touches."""
    stored = [field.dtype for field in encoding.fields.values()]
    return {encoding.decoded, encoding.levels.stored or dtypes.uint8, *stored}


def reader(encoding: Encoding, product: DType, width: int) -> str:
    """Return `read_b_along_k`, which decodes `count` weights of a row, from a multiple of WIDTH."""
    levels, starts, definitions = encoding.levels, encoding.offsets(_Text("p->k")), []

    def plane(name: str, bits: int) -> str:
        per_byte = 8 // bits
        octets = f"vloadN(0, row + {starts[name]} + k / {UNIT * per_byte} * {UNIT} + k % {UNIT})"
        return f"(convert_intN({octets}) >> (int)(k / {UNIT} % {per_byte} * {bits}) & {(1 << bits) - 1})"

    def field(name: str) -> _Text:
        _, dtype, span = encoding.fields[name]
        stored = f"((global const {c_type(dtype)} *)(row + {starts[name]}))[{f'k / {span}' if span else 0}]"
        return _Text(convert(f"({c_type(dtype)}N)({stored})", dtype, dtypes.float32))

    codes = " | ".join(f"{plane(*each)} << {4 * i}" for i, each in enumerate(encoding.planes.items()))
    if levels.stored:
        octets = f"vloadN(0, (global const {c_type(levels.stored)} *)row + k)"
        level = convert(octets, levels.stored, dtypes.float32)
    elif levels.table:
        definitions.append(f"constant float LEVELS[16] = {{{', '.join(f'{x!r}f' for x in levels.table)}}};")
        lanes = [f"codes.s{lane:x}" for lane in range(width)] if width > 1 else ["codes"]
        level = f"(floatN)({', '.join(f'LEVELS[{lane}]' for lane in lanes)})"
    else:
        level = f"convert_floatN(codes - {levels.bias})"
    weights = str(encoding.decode(_Text(level), field))
    for dtype in (encoding.decoded, product):
        weights = convert(convert(weights, dtypes.float32, dtype), dtype, dtypes.float32)
    return f"""{_QUOTIENT * encoding.scheme.divides}
{" ".join(definitions)}
INLINE fragment read_b_along_k(const Problem *p, global const uchar *row, ulong k, int count) {{
    const intN codes = {0 if levels.stored else codes};
    const floatN weights = {weights};
    const intN lanes = (intN)({", ".join(map(str, range(width)))});
    const fragment ready = {{{{lanes < count ? weights : (floatN)0.0f}}}};
    return ready;
}}"""
