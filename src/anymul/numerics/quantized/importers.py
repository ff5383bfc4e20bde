"""Reorders other libraries' quantised weights into anymul's rows. No value changes.

Each importer takes the parts as its format stores them, and raises `ValueError` if they do not fit together.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anymul.core import dtypes
from anymul.core.encoding import LEVELS, UNIT, VALUE_TYPES, Scheme, encoding_of
from anymul.numerics.quantized import rows
from anymul.numerics.quantized.rows import Header, Packed

_FLOATS = tuple(dtype.name for dtype in VALUE_TYPES)
_WORDS, _BYTES, _E4M3 = ("int32", "uint32"), ("uint8",), ("float8_e4m3fn", "uint8")
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble that holds each of eight neighbouring columns


def _check(name: str, part: np.ndarray, types: Sequence[str], shape: Sequence[int] | None = None) -> None:
    if part.dtype.name not in types:
        raise ValueError(f"{name} must be of {' or '.join(types)}, not {part.dtype}")
    if shape is not None and part.shape != tuple(shape):
        raise ValueError(f"{name} has shape {part.shape}, and the other parts call for {tuple(shape)}")


def _check_matrix(name: str, part: np.ndarray, types: Sequence[str], stacks: bool = False) -> None:
    _check(name, part, types)
    if not part.size or part.ndim < 2 or (part.ndim > 2 and not stacks):
        raise ValueError(f"{name} must be a matrix, not of shape {part.shape}")


def _split(stored: np.ndarray, bits: int) -> np.ndarray:
    """Return the codes that are packed along the last axis, the first in the lowest bits."""
    octets = np.ascontiguousarray(stored).view(np.uint8)
    return octets if bits == 8 else np.stack([octets & 15, octets >> 4], -1).reshape(*stored.shape[:-1], -1)


def _flat(part: np.ndarray) -> np.ndarray:
    return part.reshape(-1, part.shape[-1])


def _group(k: int, groups: int, given: int | None) -> int:
    """Return the scheme's group for so many scales along K. If the last group is short, it must be given."""
    if groups == 1:
        return 0
    group = given if given and given > 0 else k // groups
    if not group or -(-k // group) != groups or (k % group and group != given):
        raise ValueError(f"{groups} scales do not fit K = {k}" + (f" in groups of {given}" if given else ""))
    if group % UNIT:
        raise ValueError(f"groups of {group} are not supported: a group must be a multiple of {UNIT}")
    return group


def _packed(format: str, scheme: Scheme, codes: np.ndarray, **fields: np.ndarray) -> Packed:
    """Pack codes of shape (..., N, K), with fields that have or broadcast to (..., N, groups)."""
    encoding, (*outer, k) = encoding_of(scheme), codes.shape
    flat = {name: _flat(np.broadcast_to(x, (*outer, x.shape[-1]))) for name, x in fields.items()}
    data = rows.pack(encoding, _flat(codes), **flat)
    return Packed(Header(format, encoding, k), data.reshape(*outer, -1))


def _affine(
    format: str,
    bits: int,
    codes: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray,
    group: int | None,
    g_idx: np.ndarray | None = None,
) -> Packed:
    """Pack `scales * (codes - zeros)`, for unsigned codes (N, K) and the others (N, groups)."""
    k, groups, middle, order = codes.shape[1], scales.shape[1], 1 << bits - 1, None
    if g_idx is not None:
        _check("g_idx", g_idx, ("int32", "int64"), (k,))
        group = int(np.count_nonzero(g_idx == 0))
        order = np.argsort(g_idx, kind="stable").astype(np.int32)
        if not group or not np.array_equal(g_idx[order], np.arange(k) // group) or g_idx.max() >= groups:
            raise ValueError(f"g_idx must deal K = {k} into {groups} groups, all but the last of one size")
        codes, order = (codes, None) if np.array_equal(order, np.arange(k)) else (codes[:, order], order)
    has_zeros = bool(np.any(zeros != middle))
    levels = "int8" if bits == 8 else "uint4" if has_zeros else "int4"
    if bits == 8:
        codes, zeros = codes ^ 128, (zeros ^ 128).view(np.int8)
    scheme = Scheme(levels, scales.dtype.name, scales.dtype.name, _group(k, groups, group), has_zeros)
    return _packed(format, scheme, codes, scales=scales, zeros=zeros)._replace(order=order)


def _check_bits(bits: int) -> None:
    if bits not in (4, 8):
        raise ValueError(f"codes of {bits} bits are not supported, only those of 4 or 8")


def gptq(
    qweight: np.ndarray,
    scales: np.ndarray,
    qzeros: np.ndarray,
    g_idx: np.ndarray | None,
    bits: int | None,
    group: int | None,
    version: int,
) -> Packed:
    _check_matrix("qweight", qweight, _WORDS)
    _check_matrix("scales", scales, _FLOATS)
    _check_matrix("qzeros", qzeros, _WORDS)
    n, groups = qweight.shape[1], len(scales)
    _check("scales", scales, _FLOATS, (groups, n))
    bits = bits or (4 if qzeros.shape[1] == -(-n // 8) else 32 * qzeros.shape[1] // n)
    _check_bits(bits)
    _check("qzeros", qzeros, _WORDS, (groups, -(-n * bits // 32)))
    if version not in (1, 2):
        raise ValueError(f"GPTQ's checkpoints have version 1 or 2, not {version!r}")
    zeros = _split(qzeros, bits)[:, :n] + np.uint8(version == 1) & (1 << bits) - 1
    return _affine("gptq", bits, _split(qweight.T, bits), scales.T, zeros.T, group, g_idx)


def awq(qweight: np.ndarray, scales: np.ndarray, qzeros: np.ndarray) -> Packed:
    _check_matrix("qweight", qweight, _WORDS)
    _check_matrix("scales", scales, _FLOATS)
    _check("scales", scales, _FLOATS, (len(scales), 8 * qweight.shape[1]))
    _check("qzeros", qzeros, _WORDS, (len(scales), qweight.shape[1]))
    codes, zeros = (_split(x, 4).reshape(len(x), -1, 8)[..., _AWQ_ORDER] for x in (qweight, qzeros))
    return _affine("awq", 4, codes.reshape(len(codes), -1).T, scales.T, zeros.reshape(len(zeros), -1).T, None)


def compressed_tensors(
    weight_packed: np.ndarray,
    weight_scale: np.ndarray,
    weight_zero_point: np.ndarray | None,
    g_idx: np.ndarray | None,
    shape: Sequence[int] | None,
    bits: int,
    group: int | None,
) -> Packed:
    _check_bits(bits)
    _check_matrix("weight_packed", weight_packed, (*_WORDS, "int8") if bits == 8 else _WORDS)
    codes = _split(weight_packed, bits)
    if weight_packed.dtype == np.int8:  # "int-quantized" checkpoints store the signed codes themselves
        codes = codes ^ 128
    n, k = codes.shape
    if shape is not None:
        if len(shape) != 2 or shape[0] != n or not 0 <= k - shape[1] < 32 // bits:
            raise ValueError(f"weight_packed holds {(n, k)} codes, and the weight's shape is {tuple(shape)}")
        codes = codes[:, : shape[1]]
    if weight_scale.size == 1:
        weight_scale = np.broadcast_to(weight_scale.reshape(1, 1), (n, 1))
    _check_matrix("weight_scale", weight_scale, _FLOATS)
    groups, middle = weight_scale.shape[1], 1 << bits - 1
    _check("weight_scale", weight_scale, _FLOATS, (n, groups))
    zeros = np.full((1, 1), middle, np.uint8)
    if weight_zero_point is not None and weight_zero_point.dtype == np.int8:
        if weight_zero_point.size > 1:
            _check("weight_zero_point", weight_zero_point, ("int8",), (n, groups))
        zeros = np.atleast_2d(weight_zero_point).view(np.uint8) + np.uint8(middle)
    elif weight_zero_point is not None:  # packed down the rows
        _check("weight_zero_point", weight_zero_point, _WORDS, (-(-n * bits // 32), groups))
        zeros = _split(weight_zero_point.T, bits)[:, :n].T
    if g_idx is not None and np.all(g_idx == -1):  # its mark for an order that was never set
        g_idx = None
    return _affine("compressed-tensors", bits, codes, weight_scale, zeros, group, g_idx)


def nested_absmax(
    codes: np.ndarray, table: np.ndarray, absmax: np.ndarray, block: int, offset: float
) -> np.ndarray:
    """Return bitsandbytes' `absmax` in float32, where it is itself quantised."""
    _check("absmax", codes, _BYTES, (codes.size,))
    _check("nested_quant_map", table, ("float32",), (256,))
    _check("nested_absmax", absmax, ("float32",), (-(-codes.size // block),))
    return table[codes] * absmax[np.arange(codes.size) // block] + np.float32(offset)


def nf4(
    packed: np.ndarray,
    absmax: np.ndarray,
    shape: Sequence[int],
    block: int,
    table: np.ndarray | None,
    dtype: str,
) -> Packed:
    if len(shape) < 2 or min(shape) < 1 or block < 1:
        raise ValueError(f"the weight must be a matrix with blocks, not of shape {tuple(shape)} in {block}s")
    size, k = math.prod(shape), shape[-1]
    octets = np.ascontiguousarray(packed).reshape(-1).view(np.uint8)  # FSDP stores them as floats
    _check("the packed weight", octets, _BYTES, (-(-size // 2),))
    _check("absmax", absmax, ("float32",), (-(-size // block),))
    if table is not None and not np.array_equal(table, np.array(LEVELS["nf4"].table, np.float32)):
        raise ValueError("quant_map is not NF4's table, and bitsandbytes' other types are not supported")
    # Its blocks run on from one row into the next, so a group is what both are made of.
    if (group := math.gcd(k, block)) % UNIT:
        raise ValueError(
            f"NF4 is supported where K and the block are multiples of {UNIT}, not {k} and {block}"
        )
    codes = np.stack([octets >> 4, octets & 15], -1).reshape(shape)
    scales = absmax[np.arange(0, size, group) // block].reshape(*shape[:-1], -1)
    return _packed("nf4", Scheme("nf4", dtype, "float32", group), codes, scales=scales)


def _powers_of_two(exponents: np.ndarray) -> np.ndarray:
    """Return E8M0 scales as bfloat16, which holds each of them. The ends are a subnormal and NaN."""
    bits = exponents.astype(np.uint16) << 7 | np.where((exponents == 0) | (exponents == 255), 0x40, 0)
    return bits.astype(np.uint16).view(dtypes.bfloat16.numpy)


def mxfp4(blocks: np.ndarray, scales: np.ndarray, dtype: str) -> Packed:
    _check_matrix("scales", scales, ("uint8", "float8_e8m0fnu"), stacks=True)
    is_flat = blocks.ndim == scales.ndim
    _check(
        "blocks",
        blocks,
        _BYTES,
        (*scales.shape[:-1], 16 * scales.shape[-1]) if is_flat else (*scales.shape, 16),
    )
    codes = _split(blocks.reshape(*scales.shape[:-1], -1), 4)
    scheme = Scheme("e2m1", dtype, "bfloat16", 32)
    return _packed("mxfp4", scheme, codes, scales=_powers_of_two(scales.view(np.uint8)))


def nvfp4(packed: np.ndarray, scales: np.ndarray, overall: np.ndarray, divides: bool, dtype: str) -> Packed:
    _check_matrix("the scales", scales, _E4M3, stacks=True)
    _check("the packed weight", packed, _BYTES, (*scales.shape[:-1], 8 * scales.shape[-1]))
    if overall.size not in (1, math.prod(scales.shape[:-2])):
        raise ValueError(f"there must be one global scale for each matrix, not {overall.size}")
    overall = overall.astype(np.float32).reshape(*(scales.shape[:-2] if overall.size > 1 else ()), 1, 1)
    scheme = Scheme("e2m1", dtype, "float8_e4m3fn", 16, block_scales="float32", divides=divides)
    scales = scales.view(dtypes.float8_e4m3fn.numpy)
    return _packed("nvfp4", scheme, _split(packed, 4), scales=scales, block_scales=overall)


def fp8(weight: np.ndarray, scales: np.ndarray, block: Sequence[int] | None, dtype: str) -> Packed:
    header, height = fp8_header(weight, scales, block, dtype)
    scales = (
        scales.reshape(1, 1) if scales.size == 1 else scales[..., np.arange(weight.shape[-2]) // height, :]
    )
    return _packed("fp8", header.encoding.scheme, weight, scales=scales)


def fp8_header(
    weight: np.ndarray, scales: np.ndarray, block: Sequence[int] | None, dtype: str
) -> tuple[Header, int]:
    """Check the parts by their shapes and dtypes alone. Returns the header, and the rows of a block."""
    _check_matrix("the weight", weight, _E4M3, stacks=True)
    *outer, n, k = weight.shape
    if block is None:
        block = (n, k) if scales.size == 1 else (1, k) if scales.shape[-2:] == (n, 1) else (128, 128)
    if len(block) != 2 or min(block) < 1:
        raise ValueError(f"a block has two positive sides, unlike {block}")
    down, across = -(-n // block[0]), -(-k // block[1])
    if scales.size == 1 == down * across:
        scales = np.broadcast_to(scales.reshape(()), (*outer, 1, 1))
    _check("the scales", scales, _FLOATS, (*outer, down, across))
    scheme = Scheme("e4m3", dtype, "float32", _group(k, across, block[1]))
    return Header("fp8", encoding_of(scheme), k), block[0]


# GGUF. Each function takes blocks of shape (count, bytes), and gives their codes and fields.
_Parts = tuple[np.ndarray, dict[str, np.ndarray]]


def _half(blocks: np.ndarray, start: int) -> np.ndarray:
    return blocks[:, start : start + 2].view(np.float16)


def _planes(stored: np.ndarray, run: int, bits: int) -> np.ndarray:
    """Return codes that are stored in runs of bytes, whose lowest bits hold the first codes."""
    runs = stored.reshape(len(stored), -1, 1, run) >> np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (runs & (1 << bits) - 1).reshape(len(stored), -1)


def _q4_0(blocks: np.ndarray) -> _Parts:
    return _planes(blocks[:, 2:], 16, 4), {"scales": _half(blocks, 0)}


def _q8_0(blocks: np.ndarray) -> _Parts:
    return blocks[:, 2:], {"scales": _half(blocks, 0)}


def _q4_k(blocks: np.ndarray) -> _Parts:
    # Twelve bytes hold eight scales and eight minimums, of six bits each.
    first, second, rest = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    return _planes(blocks[:, 16:], 32, 4), {
        "scales": np.hstack([first & 63, rest & 15 | first >> 6 << 4]),
        "minimums": np.hstack([second & 63, rest >> 4 | second >> 6 << 4]),
        "block_scales": _half(blocks, 0),
        "block_minimums": _half(blocks, 2),
    }


def _q6_k(blocks: np.ndarray) -> _Parts:
    codes = _planes(blocks[:, :128], 64, 4) | _planes(blocks[:, 128:192], 32, 2) << 4
    return codes, {"scales": blocks[:, 192:208].view(np.int8), "block_scales": _half(blocks, 208)}


def _gguf_mxfp4(blocks: np.ndarray) -> _Parts:
    codes = _planes(blocks[:, 1:], 16, 4)
    return np.where(codes == 8, 0, codes), {"scales": _powers_of_two(blocks[:, :1])}  # it has no -0


_TWO_LEVELS: dict[str, Any] = {"block_scales": "float16", "block": 256}
# The weights and bytes in a block, its reader, and its scheme.
GGUF_TYPES: dict[str, tuple[int, int, Callable[[np.ndarray], _Parts], Scheme]] = {
    "Q4_0": (32, 18, _q4_0, Scheme("int4", "float32", "float16", 32)),
    "Q8_0": (32, 34, _q8_0, Scheme("int8", "float32", "float16", 32)),
    "Q4_K": (256, 144, _q4_k, Scheme("uint4", "float32", "int8", 32, minimums=True, **_TWO_LEVELS)),
    "Q6_K": (256, 210, _q6_k, Scheme("int6", "float32", "int8", 16, **_TWO_LEVELS)),
    "MXFP4": (32, 17, _gguf_mxfp4, Scheme("e2m1", "float32", "bfloat16", 32)),
}


def gguf(blocks: np.ndarray, kind: str) -> Packed:
    if kind not in GGUF_TYPES:
        raise ValueError(f"GGUF's type {kind} is not supported, only {', '.join(GGUF_TYPES)}")
    weights, size, read, scheme = GGUF_TYPES[kind]
    _check_matrix("the blocks", blocks, _BYTES, stacks=True)
    if blocks.shape[-1] % size:
        raise ValueError(f"a row of {blocks.shape[-1]} bytes is not made of {kind}'s blocks of {size}")
    encoding, flat, k = encoding_of(scheme), _flat(blocks), blocks.shape[-1] // size * weights
    data = np.empty((len(flat), encoding.row_bytes(k)), np.uint8)
    for piece in rows.pieces(len(flat), k):
        n, (codes, fields) = len(flat[piece]), read(np.ascontiguousarray(flat[piece]).reshape(-1, size))
        by_row = {name: numbers.reshape(n, -1) for name, numbers in fields.items()}
        data[piece] = rows.pack(encoding, codes.reshape(n, k), **by_row)
    return Packed(Header(kind, encoding, k), data.reshape(*blocks.shape[:-1], -1))
