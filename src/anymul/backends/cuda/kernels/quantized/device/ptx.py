"""wgmma and TMA on plain addresses, for operands that are decoded into registers.

Triton keeps a scalar in every thread, so here a tuple of scalars is one thread's share of a tile.
"""

import triton
import triton.language as tl

from anymul.backends.cuda.common.device.ptx.threads import text
from anymul.backends.cuda.common.device.ptx.warps import run

_NAMES = {"float16": "f16", "bfloat16": "bf16", "float8_e4m3fn": "e4m3"}
_LAYOUT = 0x40000040  # a descriptor's high word: K-major rows of 128 bytes, swizzled, 1024 bytes for each 8


@triton.jit
def special(NAME: tl.constexpr):
    """Return one of PTX's special registers."""
    return tl.inline_asm_elementwise(text("mov.u32 $0, %{};", NAME), "=r", (), tl.int32, True, 1)


@triton.jit
def lane():
    """Return the thread's number in its warp. Unlike `warps.thread_in`, this may leave a loop."""
    return special("tid.x") & 31


@triton.constexpr_function
def _listed(first, count):
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


@triton.constexpr_function
def _in_place(count, others=""):
    """Return the constraints of assembly that changes this many floats where they lie."""
    return ",".join(["=f"] * count + [*map(str, range(count)), *others])


@triton.constexpr_function
def _floats(count):
    return (tl.float32,) * count


@triton.constexpr_function
def _wgmma(count, name, registers):
    kind, depth = _NAMES[name], 16 if registers > 1 else 32
    first, right = 2 * count, 2 * count + registers
    code = f"""{{ .reg .pred keep; .reg .b64 left, right; setp.ne.b32 keep, ${right + 1}, 0;
        mov.b64 left, {{${first}, {_LAYOUT}}}; mov.b64 right, {{${right}, {_LAYOUT}}};
        wgmma.mma_async.sync.aligned.m64n{2 * count}k{depth}.f32.{kind}.{kind} {_listed(0, count)},
        {_listed(first, 4) if registers > 1 else "left"}, right, keep, 1, 1{", 0" * (registers > 1)}; }}"""
    return code, _in_place(count, "r" * registers + "rr")


@triton.jit
def descriptor(address):
    """Return the low word of wgmma's descriptor of a matrix. It counts units of 16 bytes."""
    return address >> 4 & 0x3FFF


@triton.jit
def wgmma(acc, left, right, keep, DTYPE: tl.constexpr):
    """Start to add one step of K to `acc`. `left` is four registers, or for fp8 one descriptor."""
    CODE: tl.constexpr = _wgmma(len(acc), DTYPE, len(left))
    return tl.inline_asm_elementwise(
        CODE[0], CODE[1], acc + left + (right, keep), _floats(len(acc)), False, 1
    )


@triton.jit
def pinned(acc):
    """Return the sums, so that the compiler moves no use of them above this point."""
    return tl.inline_asm_elementwise("", _in_place(len(acc)), acc, _floats(len(acc)), False, 1)


@triton.jit
def wgmma_fence():
    run("wgmma.fence.sync.aligned;", "", ())


@triton.jit
def wgmma_commit():
    run("wgmma.commit_group.sync.aligned;", "", ())


@triton.jit
def wgmma_wait(PENDING: tl.constexpr):
    run(text("wgmma.wait_group.sync.aligned {};", PENDING), "", ())


@triton.jit
def prefetch(source, column, row, matrix):
    """Start to bring a box into L2."""
    CODE: tl.constexpr = (
        "{ .reg .pred p; elect.sync _|p, -1; "
        "@p cp.async.bulk.prefetch.tensor.3d.L2.global [$1, {$2, $3, $4}]; }"
    )
    run(CODE, ",l,r,r,r", (source, column, row, matrix))


@triton.jit
def prefetch_map(source):
    run("prefetch.tensormap [$1];", ",l", (source,))


@triton.jit
def all_of_warpgroup(condition, barrier):
    """Whether the condition holds in each of the warpgroup's threads, which meet at this named barrier."""
    return tl.inline_asm_elementwise(
        "bar.red.and.pred $0, $2, 128, $1;", "=b,b,r", (condition, barrier), tl.int1, False, 1
    )


@triton.jit
def multiply_add(x, y, z):
    return tl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", (x, y, z), tl.float32, True, 1)
