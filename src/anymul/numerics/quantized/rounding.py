"""Rounds a weight to the nearest values of a format. No calibration data takes part."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from anymul.core import dtypes
from anymul.core.encoding import LEVELS, UNIT, VALUE_TYPES, Scheme, encoding_of
from anymul.numerics.quantized import rows
from anymul.numerics.quantized.rows import Header, Packed

_E2M1_MAX, _E4M3_MAX = 6, 448
_E2M1_EXPONENT = 2  # of its largest value
_TINY = np.float32(2.0**-126)  # scales stay normal, since some devices flush the others


class _Matrix(NamedTuple):
    """What rounding needs to know beyond its own rows."""

    largest: np.float32  # magnitude
    scale_type: dtypes.DType


Fields = dict[str, np.ndarray]
# round(groups, matrix) takes float32 of shape (rows, groups, group), and gives codes and (rows, groups).
Round = Callable[[np.ndarray, _Matrix], tuple[np.ndarray, Fields]]


def _largest(groups: np.ndarray) -> np.ndarray:
    return np.abs(groups).max(-1, keepdims=True)


def _scale(reach: np.ndarray, steps: int) -> np.ndarray:
    """Return `reach / steps`, rounded down if the top level would otherwise pass `reach` and may overflow."""
    scale = reach / np.float32(steps)
    return np.maximum(np.where(scale * np.float32(steps) > reach, np.nextafter(scale, 0), scale), _TINY)


def _int8(groups: np.ndarray, _: _Matrix) -> tuple[np.ndarray, Fields]:
    scales = _scale(_largest(groups), 127)
    return np.rint(groups / scales).astype(np.int8), {"scales": scales}


def _int4(groups: np.ndarray, matrix: _Matrix) -> tuple[np.ndarray, Fields]:
    """Span the group's range, and zero, in 15 steps."""
    low, high = groups.min(-1, keepdims=True, initial=0), groups.max(-1, keepdims=True, initial=0)
    step = np.maximum(((high.astype(np.float64) - low) / 15).astype(np.float32), _TINY)
    nearest = step.astype(matrix.scale_type.numpy)
    scales = (nearest.view(np.uint16) + (nearest < step)).view(nearest.dtype).astype(np.float32)  # rounded up
    zeros = np.rint(-low / scales)
    return np.clip(np.rint(groups / scales) + zeros, 0, 15).astype(np.uint8), {
        "scales": scales,
        "zeros": zeros,
    }


def _nf4(groups: np.ndarray, _: _Matrix) -> tuple[np.ndarray, Fields]:
    scales, table = np.maximum(_largest(groups), _TINY), np.array(LEVELS["nf4"].table, np.float32)
    scaled, codes = groups / scales, np.zeros(groups.shape, np.uint8)
    for midpoint in (table[:-1] + table[1:]) / 2:
        codes += scaled > midpoint
    return codes, {"scales": scales}


def _e2m1(scaled: np.ndarray) -> np.ndarray:
    """Return the nearest codes. A tie goes to the even one, and what is too large to the largest."""
    table, size = LEVELS["e2m1"].table, np.abs(scaled)
    codes = np.signbit(scaled).view(np.uint8) << 3
    for code in range(1, 8):
        midpoint = (table[code - 1] + table[code]) / 2
        codes += size > midpoint if code % 2 else size >= midpoint
    return codes


def _mxfp4(groups: np.ndarray, _: _Matrix) -> tuple[np.ndarray, Fields]:
    """Scale as the OCP's Microscaling specification does: the largest weight gets the top exponent."""
    exponents = np.frexp(_largest(groups))[1] - 1 - _E2M1_EXPONENT
    scales = np.ldexp(np.float32(1), np.maximum(exponents, -126))
    return _e2m1(groups / scales), {"scales": scales}


def _nvfp4(groups: np.ndarray, matrix: _Matrix) -> tuple[np.ndarray, Fields]:
    overall = _scale(np.asarray(matrix.largest), _E2M1_MAX * _E4M3_MAX)
    wanted = np.clip(_largest(groups) / overall / _E2M1_MAX, 2.0**-9, _E4M3_MAX)
    scales = wanted.astype(dtypes.float8_e4m3fn.numpy).astype(np.float32)
    return _e2m1(groups / (scales * overall)), {"scales": scales, "block_scales": overall[None]}


def _fp8(groups: np.ndarray, _: _Matrix) -> tuple[np.ndarray, Fields]:
    """Give each square block one scale."""
    n, _, side = groups.shape
    blocks = np.maximum.reduceat(_largest(groups), np.arange(0, n, side))
    scales = _scale(blocks, _E4M3_MAX)[np.arange(n) // side]
    codes = np.clip(groups / scales, -_E4M3_MAX, _E4M3_MAX).astype(dtypes.float8_e4m3fn.numpy)
    return codes, {"scales": scales}


class _Format(NamedTuple):
    round: Round
    scheme: Scheme  # with the default group
    has_fixed_group: bool = False


FORMATS = {
    "int8": _Format(_int8, Scheme("int8", "", "float32", 0)),
    "int4": _Format(_int4, Scheme("uint4", "", "bfloat16", 128, zeros=True)),
    "nf4": _Format(_nf4, Scheme("nf4", "", "float32", 64)),
    "mxfp4": _Format(_mxfp4, Scheme("e2m1", "", "bfloat16", 32), True),
    "nvfp4": _Format(_nvfp4, Scheme("e2m1", "", "float8_e4m3fn", 16, block_scales="float32"), True),
    "fp8": _Format(_fp8, Scheme("e4m3", "", "float32", 128)),
}
FP8_PAIR = "w8a8"  # to the commands a format too: "fp8", with an x that is likewise


def header_for(format: str, dtype: dtypes.DType, k: int, group: int | None = None) -> Header:
    """Return the header that `quantize` gives a weight of this dtype and K. Raises if it would refuse."""
    if not isinstance(format, str) or format not in FORMATS:
        raise ValueError(f"quantize: there is no format {format!r}; use {', '.join(FORMATS)}")
    if dtype not in (*VALUE_TYPES, dtypes.float64):
        raise TypeError(f"quantize: the weight must be of float16, bfloat16, float32 or float64, not {dtype}")
    _, scheme, has_fixed_group = FORMATS[format]
    if group is not None:
        group = operator.index(group)
        if has_fixed_group and group != scheme.group:
            raise ValueError(f"quantize: {format} has groups of {scheme.group}, not of {group}")
        if group <= 0 or (group % UNIT and group != k):
            raise ValueError(f"quantize: group must be K or a positive multiple of {UNIT}, not {group}")
        scheme = scheme._replace(group=0 if group >= k and not has_fixed_group else group)
    values = dtypes.float32 if dtype is dtypes.float64 else dtype
    if format == "int4" and dtype is dtypes.float16:  # scales of the weights' own type decode fastest
        scheme = scheme._replace(scales=dtype.name)
    return Header(format, encoding_of(scheme._replace(values=values.name)), k)


def quantize(weight: np.ndarray, format: str, group: int | None) -> Packed:
    """Return a weight of shape (..., N, K) rounded to a format."""
    if weight.ndim < 2:
        raise ValueError(
            f"quantize: the weight must be a matrix or a stack of them, not of shape {weight.shape}"
        )
    if not weight.size:
        raise ValueError(f"quantize: the weight is empty, with the shape {weight.shape}")
    n, k = weight.shape[-2:]
    header = header_for(format, dtypes.parse(weight.dtype), k, group)
    encoding = header.encoding
    span, data = encoding.scheme.group or k, np.empty((*weight.shape[:-1], encoding.row_bytes(k)), np.uint8)
    for index in np.ndindex(weight.shape[:-2]):
        pieces = list(rows.pieces(n, k, span if format == "fp8" else 1))
        with np.errstate(all="ignore"):
            largest = np.max([np.abs(weight[index][piece].astype(np.float32)).max() for piece in pieces])
            if not np.isfinite(largest):
                raise ValueError("quantize: the weight holds NaN, infinity, or a value too large for float32")
            matrix = _Matrix(largest, encoding.fields["scales"].dtype)
            for piece in pieces:
                part = rows.padded(weight[index][piece].astype(np.float32), span)
                codes, fields = FORMATS[format].round(part.reshape(len(part), -1, span), matrix)
                flat = {name: numbers[..., 0] for name, numbers in fields.items()}
                codes = _within_range(header, codes, fields, largest).reshape(len(part), -1)
                data[index][piece] = rows.pack(encoding, codes[:, :k], **flat)
    return Packed(header, data)


def _within_range(header: Header, codes: np.ndarray, fields: Fields, largest: np.float32) -> np.ndarray:
    """Return the codes, with those whose values would overflow the dtype moved one level towards zero.

    Only the levels of int4 and nvfp4 can lie beyond the largest weight.
    """
    encoding = header.encoding
    if header.format not in ("int4", "nvfp4") or largest < encoding.decoded.limits.max / 2:
        return codes
    table = np.array(encoding.levels.table or range(16), np.float32)
    values = encoding.decode(table[codes], fields.__getitem__).astype(encoding.decoded.numpy)
    inwards = np.where((values < 0) & (header.format == "int4"), codes + 1, codes - 1)
    return np.where(np.isinf(values), inwards, codes)
