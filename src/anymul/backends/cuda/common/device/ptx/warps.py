"""Mbarriers and TMA loads for single warps, where Gluon's would synchronise a whole partition.

They take plain addresses. Triton keeps a scalar in every thread, so here one may differ between threads.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anymul.backends.cuda.common.device.ptx.threads import text

_MAP_PARAMETERS = tl.constexpr(7)  # a tensor map, then its three sizes and three strides


@triton.jit
def run(CODE: tl.constexpr, KINDS: tl.constexpr, operands):
    """Emit PTX with side effects. `KINDS` has the operands' constraints, and `$0` is a 32-bit result."""
    return tl.inline_asm_elementwise(CODE, "=r" + KINDS, operands, tl.int32, False, 1)


@triton.jit
def thread_in(WARPS: tl.constexpr):
    """Return the thread's number in a partition that starts at a multiple of this many warps."""
    return run("mov.u32 $0, %tid.x;", "", ()) & 32 * WARPS - 1


@triton.jit
def uniform(value):
    """Return a value on which the warp's threads agree, through a shuffle that shows ptxas that they do."""
    return run("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", ",r", (value,))


@triton.jit
def any_bits(words, MASK: tl.constexpr):
    """Whether any of the warp's words has a bit of the mask. A named register takes them to a scalar."""
    run("{ .reg .b32 seen; .reg .pred some; mov.b32 seen, 0;", "", ())
    run("or.b32 seen, seen, $1;", ",r", (words,))
    CODE: tl.constexpr = (
        "and.b32 seen, seen, $1; setp.ne.u32 some, seen, 0; vote.sync.any.pred $0, some, -1; }"
    )
    return tl.inline_asm_elementwise(CODE, "=b,r", [MASK], tl.int1, False, 1)


@gluon.jit
def ping_pong_wait():
    """Wait for the previous warpgroup's `ping_pong_signal`. Triton's own barriers have lower numbers."""
    run("bar.sync $1, 256;", ",r", (8 + thread_in(gl.num_warps()) // 128,))


@gluon.jit
def ping_pong_signal():
    run("bar.arrive $1, 256;", ",r", (8 + (thread_in(gl.num_warps()) // 128 + 1) % (gl.num_warps() // 4),))


@triton.jit
def room(NBYTES: tl.constexpr):
    """Return the address of the last `NBYTES` of dynamic shared memory, which the step reserves as `room`.

    Unlike static shared memory, it may pass 48 KB.
    """
    return run("mov.u32 $0, global_smem;", "", ()) + run("mov.u32 $0, %dynamic_smem_size;", "", ()) - NBYTES


@triton.jit
def map_address(INDEX: tl.constexpr):
    """Return the address of one of the tensor maps that lead the arguments of a program named `multiply`."""
    CODE: tl.constexpr = text(
        "mov.u64 $0, multiply_param_{}; cvta.param.u64 $0, $0;", INDEX * _MAP_PARAMETERS
    )
    return tl.inline_asm_elementwise(CODE, "=l", (), tl.int64, True, 1)


@triton.jit
def meet():
    """Synchronise the warp, as `__syncwarp` does, which orders its accesses to shared memory."""
    run("bar.warp.sync -1;", "", ())


@triton.jit
def set_up(barrier, arrivals, wanted):
    run("@$3 mbarrier.init.shared::cta.b64 [$1], $2;", ",r,r,b", (barrier, arrivals, wanted))


@triton.jit
def wait(barrier, phase):
    CODE: tl.constexpr = (
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2; @!p bra again; }"
    )
    run(CODE, ",r,r", (barrier, phase))


@triton.jit
def arrive(barrier):
    """Arrive at an mbarrier once for the whole warp."""
    meet()
    run("{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.shared::cta.b64 _, [$1]; }", ",r", (barrier,))


@triton.jit
def expect(barrier, nbytes):
    """Arrive at a barrier once for the warp, and tell it to wait for this many bytes."""
    CODE: tl.constexpr = (
        "{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2; }"
    )
    run(CODE, ",r,r", (barrier, nbytes))


@triton.jit
def copy(target, source, column, row, matrix, barrier):
    """Start a TMA load of a box of the tensor map at `source`."""
    CODE: tl.constexpr = (
        "{ .reg .pred p; elect.sync _|p, -1; @p cp.async.bulk.tensor.3d.shared::cluster.global"
        ".mbarrier::complete_tx::bytes [$1], [$2, {$3, $4, $5}], [$6]; }"
    )
    run(CODE, ",r,l,r,r,r,r", (target, source, column, row, matrix, barrier))
