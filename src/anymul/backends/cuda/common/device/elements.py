"""Conversions between element types."""

import triton
import triton.language as tl


@triton.jit
def convert(x, source: tl.constexpr, target: tl.constexpr):
    """Stored elements of `source` as elements of `target`, rounded or wrapped as NumPy would."""
    if source.kind == "b" or target.kind == "b":
        x = x != 0
    elif source.name == "float8_e5m2" and target.itemsize > 1:
        x = (x.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif source.name == "float8_e4m3fn" and target.itemsize > 1:
        bits = x.to(tl.uint16)
        rebiased = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True) * 256
        x = tl.where(bits & 0x7F == 0x7F, float("nan"), rebiased)
    return x.to(target.triton)
