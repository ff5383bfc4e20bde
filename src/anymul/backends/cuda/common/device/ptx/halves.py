"""Decoding two 16-bit floats to an instruction, which Triton would do one element at a time."""

import triton
import triton.language as tl


@triton.constexpr_function
def integer_base(dtype):
    """Return the power of two whose last digit is worth 1, so that a code in its low bits is added to it."""
    return 1024.0 if dtype.is_fp16() else 128.0


@triton.constexpr_function
def _split(dtype):
    base = "0x64006400" if dtype.is_fp16() else "0x43004300"
    spread = "prmt.b32 a, $8, 0, 0x4140; prmt.b32 b, $8, 0, 0x4342;"
    low, high = (
        " ".join(
            f"lop3.b32 c, {x}, 0x000f000f, {base}, 0xea; mov.b32 {{${i}, ${i + 1}}}, c;"
            for x, i in (("a", first), ("b", first + 2))
        )
        for first in (0, 4)
    )
    return f"{{ .reg .b32 a, b, c; {spread} {low} shr.u32 a, a, 4; shr.u32 b, b, 4; {high} }}"


@triton.jit
def nibbles(words, dtype: tl.constexpr):
    """Return the bits of `integer_base` plus a code, for the low nibbles of four bytes and then the high."""
    return tl.inline_asm_elementwise(
        _split(dtype),
        "=h,=h,=h,=h,=h,=h,=h,=h,r",
        [words],
        (tl.int16, tl.int16, tl.int16, tl.int16, tl.int16, tl.int16, tl.int16, tl.int16),
        True,
        1,
    )


@triton.constexpr_function
def _affine(dtype):
    # Before sm_90, bfloat16 has only the multiply-add.
    kind, minus_one = ("f16x2", "0xbc00bc00") if dtype.is_fp16() else ("bf16x2", "0xbf80bf80")
    constants = f".reg .b32 m, z, d; mov.b32 m, {minus_one}; mov.b32 z, 0x80008000;"
    return f"{{ {constants} fma.rn.{kind} d, $2, m, $1; fma.rn.{kind} $0, d, $3, z; }}"


@triton.jit
def scaled_difference(x, y, scales):
    """Return `(x - y) * scales`, with each step rounded."""
    return tl.inline_asm_elementwise(_affine(x.dtype), "=r,r,r,r", [x, y, scales], x.dtype, True, 2)


@triton.jit
def scaled_e2m1(codes, scales):
    """Return bfloat16 scales times e2m1 codes. Moved to a bfloat16's fields, a code is 2^126 too small."""
    return tl.inline_asm_elementwise(
        "{ .reg .b32 m, s, k, z; mov.b32 k, 0x7e807e80; mov.b32 z, 0x80008000; "
        "shl.b32 m, $1, 6; shl.b32 s, $1, 12; and.b32 m, m, 0x01c001c0; lop3.b32 m, s, z, m, 0xea; "
        "fma.rn.bf16x2 m, m, k, z; fma.rn.bf16x2 $0, m, $2, z; }",
        "=r,r,r",
        [codes, scales],
        tl.bfloat16,
        True,
        2,
    )
