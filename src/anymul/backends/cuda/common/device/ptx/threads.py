"""Per-thread instructions that Triton lacks: `cp.async`, shared memory by address, and `mma.sync`.

Every tensor here has one element for each thread of the block.
"""

# ruff: noqa: RUF005 (Triton cannot unpack into a tuple)

import triton
import triton.language as tl


@triton.constexpr_function
def text(template, *values):
    return template.format(*values)


@triton.constexpr_function
def _registers(first, count):
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


@triton.constexpr_function
def _repeated(text, count):
    return text * count


@triton.constexpr_function
def _types(dtype, count):
    return (dtype,) * count


@triton.constexpr_function
def _unsigned(nbytes):
    return {1: tl.uint8, 2: tl.uint16, 4: tl.uint32, 8: tl.uint64}[nbytes]


@triton.constexpr_function
def _word_bytes(dtype):
    return max(4, dtype.primitive_bitwidth // 8)


@triton.constexpr_function
def _access(nbytes, word):
    """Return the type suffix of a load or store."""
    return f"v{nbytes // word}.b{8 * word}" if nbytes > word else f"u{8 * nbytes}"


@triton.jit
def reserve(NBYTES: tl.constexpr):
    """Return the address of this much static shared memory."""
    CODE: tl.constexpr = text("{{ .shared .align 128 .b8 room[{}]; mov.u32 $0, room; }}", NBYTES)
    return tl.inline_asm_elementwise(CODE, "=r", [], tl.int32, False, 1)


@triton.jit
def start_copy(target, source, nbytes, wanted, CACHED: tl.constexpr):
    """Fill 16 aligned bytes of shared memory with `nbytes` from global memory, and zeros after them."""
    LEVELS: tl.constexpr = "ca" if CACHED else "cg"
    CODE: tl.constexpr = text("@$4 cp.async.{}.shared.global.L2::128B [$1], [$2], 16, $3;", LEVELS)
    tl.inline_asm_elementwise(CODE, "=r,r,l,r,b", [target, source, nbytes, wanted], tl.int32, False, 1)


@triton.jit
def close_group():
    tl.inline_asm_elementwise("cp.async.commit_group;", "=r", [], tl.int32, False, 1)


@triton.jit
def await_groups(PENDING: tl.constexpr):
    """Wait for all but the latest groups of copies, and for the other threads."""
    tl.inline_asm_elementwise(text("cp.async.wait_group {};", PENDING), "=r", [], tl.int32, False, 1)
    tl.debug_barrier()


@triton.jit
def packed(values):
    """Pack elements side by side into 32-bit words, or 64-bit ones if they are that wide."""
    SIZE: tl.constexpr = values[0].dtype.primitive_bitwidth // 8
    WORD: tl.constexpr = _word_bytes(values[0].dtype)
    words = ()
    for i in tl.static_range(len(values)):
        bits = values[i].to(_unsigned(SIZE), bitcast=True).to(_unsigned(WORD)) << 8 * (i * SIZE % WORD)
        words = words + (bits,) if i * SIZE % WORD == 0 else words[:-1] + (words[-1] | bits,)
    return words


@triton.jit
def load(address, TYPE: tl.constexpr, NBYTES: tl.constexpr):
    """Load the elements of one aligned access to shared memory."""
    SIZE: tl.constexpr = TYPE.primitive_bitwidth // 8
    WORD: tl.constexpr = _word_bytes(TYPE)
    COUNT: tl.constexpr = (NBYTES + WORD - 1) // WORD
    CODE: tl.constexpr = text("ld.shared.{} {}, [${}];", _access(NBYTES, WORD), _registers(0, COUNT), COUNT)
    KINDS: tl.constexpr = _repeated("=l," if WORD == 8 else "=r,", COUNT) + "r"
    words = tl.inline_asm_elementwise(CODE, KINDS, [address], _types(_unsigned(WORD), COUNT), False, 1)
    values = ()
    for at in tl.static_range(0, NBYTES, SIZE):
        values += ((words[at // WORD] >> 8 * (at % WORD)).to(_unsigned(SIZE)).to(TYPE, bitcast=True),)
    return values


@triton.jit
def store(address, values, wanted):
    """Write the elements in one aligned access: to shared memory, or with a 64-bit address to global."""
    WORD: tl.constexpr = _word_bytes(values[0].dtype)
    ACCESS: tl.constexpr = _access(len(values) * values[0].dtype.primitive_bitwidth // 8, WORD)
    SPACE: tl.constexpr = ("global", "l") if address.dtype == tl.int64 else ("shared", "r")
    words = packed(values)
    CODE: tl.constexpr = text("@$2 st.{}.{} [$1], {};", SPACE[0], ACCESS, _registers(3, len(words)))
    KINDS: tl.constexpr = text("=r,{},b{}", SPACE[1], _repeated(",l" if WORD == 8 else ",r", len(words)))
    tl.inline_asm_elementwise(CODE, KINDS, (address, wanted) + words, tl.int32, False, 1)


@triton.constexpr_function
def _multiply_code(primitive):
    if primitive == tl.float64:
        shape, kinds = "k4.row.col.f64.f64.f64.f64", "=d,=d,=d,=d,d,d,d,d,l,l,l"
    elif primitive == tl.int8:
        shape, kinds = "k32.row.col.s32.s8.s8.s32", "=r,=r,=r,=r,r,r,r,r,r,r,r,r,r,r"
    else:
        name = "bf16" if primitive == tl.bfloat16 else "f16"
        shape, kinds = f"k16.row.col.f32.{name}.{name}.f32", "=f,=f,=f,=f,f,f,f,f,r,r,r,r,r,r"
    operands = "{$8, $9}, {$10}" if primitive == tl.float64 else "{$8, $9, $10, $11}, {$12, $13}"
    return f"mma.sync.aligned.m16n8{shape} {{$0, $1, $2, $3}}, {operands}, {{$4, $5, $6, $7}};", kinds


@triton.jit
def multiply_add(acc, upper, lower, column):
    """Add a warp's `mma.sync` product of 16 rows by 8 columns to `acc`. The arguments are tuples.

    Thread `4 * g + t` gives the `t`th 8 bytes along K of rows `g` and `g + 8` and of column `g`, and holds
    the sums of those two rows with columns `2 * t` and `2 * t + 1`.
    """
    CODE: tl.constexpr = _multiply_code(column[0].dtype)
    upper, lower = packed(upper), packed(lower)
    operands = acc
    for i in tl.static_range(len(upper)):
        operands += (upper[i], lower[i])
    return tl.inline_asm_elementwise(
        CODE[0], CODE[1], operands + packed(column), _types(acc[0].dtype, 4), False, 1
    )
