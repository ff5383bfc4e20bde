"""How each dtype is stored, widened and rounded in OpenCL C.

In all generated text a type or built-in function that ends in N, such as `floatN`, has the kernel's
vector width. Complex arrays are read and written as two interleaved real ones.
"""

from __future__ import annotations

from anymul.core import dtypes
from anymul.core.dtypes import DType

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}

# float16 passes through vload_half and vstore_half, which need no extension. Both fp8 types are float16
# with fewer digits: e5m2 is its upper byte, and e4m3 lies one bit lower, scaled by 2^8.
_WIDEN = {
    dtypes.float16: "return vload_halfN(0, (const half *)&bits);",
    dtypes.bfloat16: "return as_floatN(convert_uintN(bits) << 16);",
    dtypes.float8_e5m2: "return from_float16(convert_ushortN(convert_uintN(bits) << 8));",
    dtypes.float8_e4m3fn: """const uintN wide = convert_uintN(bits), size = wide & 0x7fu;
    const floatN x = from_float16(convert_ushortN((wide & 0x80u) << 8 | size << 7)) * 256.0f;
    return size == 0x7fu ? (floatN)NAN : x;""",
}
_ROUND = {
    dtypes.float16: """ushortN bits;
    vstore_halfN_rte(x, 0, (half *)&bits);
    return bits;""",
    dtypes.bfloat16: """const uintN bits = as_uintN(x);
    return convert_ushortN(x != x ? (uintN)0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16);""",
    dtypes.float8_e5m2: """const floatN rounded = to_digits(x, 3, 0x1p-14f);
    return convert_ucharN(convert_uintN(to_float16(rounded)) >> 8);""",
    dtypes.float8_e4m3fn: """const uintN bits = convert_uintN(to_float16(to_digits(x, 4, 0x1p-6f) * 0x1p-8f));
    return convert_ucharN((bits >> 8 & 0x80u) | min((bits & 0x7fffu) >> 7, (uintN)0x7fu));""",
}
_TO_DIGITS = """
// Adding a large enough power of two rounds away all but the leading digits.
INLINE floatN to_digits(floatN x, int digits, float smallest_normal) {
    const floatN power = clamp(as_floatN(as_uintN(x) & 0x7f800000u), smallest_normal, 0x1p20f);
    const floatN large = power * (float)(1 << (24 - digits));
    return copysign(fabs(x) + large - large, x);
}"""


def c_type(dtype: DType) -> str:
    """The type in which one part of an element lies in memory."""
    real = dtype.real
    if real.kind == "f" and real.itemsize >= 4:
        return "float" if real.itemsize == 4 else "double"
    return ("" if real.kind == "i" else "u") + _INTEGERS[real.itemsize]


def parts(dtype: DType) -> int:
    return 2 if dtype.is_complex else 1


def functions(used: set[DType]) -> list[str]:
    """The definitions that `convert` relies on for these types."""
    has_fp8 = bool(used & set(dtypes.FP8))
    narrow = [dtype for dtype in _WIDEN if dtype in used or (dtype is dtypes.float16 and has_fp8)]
    return [_TO_DIGITS] * has_fp8 + [
        f"""
INLINE floatN from_{dtype}({c_type(dtype)}N bits) {{
    {_WIDEN[dtype]}
}}
INLINE {c_type(dtype)}N to_{dtype}(floatN x) {{
    {_ROUND[dtype]}
}}"""
        for dtype in narrow
    ]


def convert(value: str, source: DType, target: DType) -> str:
    """An expression for a vector stored as `source`, cast as NumPy casts it and stored as `target`."""
    source, target = source.real, target.real
    if source is target:
        return value
    if source in _WIDEN:
        return convert(f"from_{source}({value})", dtypes.float32, target)
    if target in _ROUND:
        return f"to_{target}({convert(value, source, dtypes.float32)})"
    if dtypes.bool_ in (source, target):
        # A comparison gives 1 for a scalar and -1 for a vector. Any byte but 0 is a true bool.
        truth = f"(convert_intN({value} != ({c_type(source)})0) & 1)"
        return f"convert_{c_type(target)}N({truth})"
    if source.kind == "f" and target.is_exact:
        whole = "ulong" if target is dtypes.uint64 else "long"
        return f"convert_{c_type(target)}N(convert_{whole}N_sat({value}))"
    return f"convert_{c_type(target)}N({value})"
