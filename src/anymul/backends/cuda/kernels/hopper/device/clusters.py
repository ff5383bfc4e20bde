"""TMA multicast and barrier arrivals for a thread block cluster. `toolchain.multicast` completes them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from anymul.backends.cuda.toolchain.versions import tma_load


@gluon.jit
def _emit(TEXT: gl.constexpr):
    gl.inline_asm_elementwise(TEXT, "=r", [], gl.int32, False, 1)


@gluon.jit
def meet():
    """Wait until each block has set its barriers up. Every warp of the cluster must call this."""
    _emit("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;")


@gluon.jit
def copy(source, corner, filled, buffer, rotation, schedule, SIDE: gl.constexpr):
    """Fill a buffer with a box of A (`SIDE` 0) or B.

    The blocks that need the same box fetch it in rotation and multicast it: a row of the cluster for A, and a
    column, whose ranks are consecutive, for B.
    """
    SHARERS: gl.constexpr = schedule.cluster_rows if SIDE else schedule.cluster_columns
    if SHARERS == 1:
        tma_load(source, corner, filled, buffer)
    else:
        STRIDE: gl.constexpr = 1 if SIDE else schedule.cluster_rows
        rank = gl.program_id(0) % (schedule.cluster_rows * schedule.cluster_columns)
        place, receivers = rank // STRIDE % SHARERS, gl.to_tensor(0)
        for other in gl.static_range(SHARERS):
            receivers |= 1 << rank + (other - place) * STRIDE
        gl.inline_asm_elementwise("// cluster copy $1", "=r,h", [receivers.to(gl.int16)], gl.int32, False, 1)
        tma_load(source, corner, filled, buffer, rotation % SHARERS == place)
        _emit("// cluster end")


@gluon.jit
def arrive(barrier, BLOCKS: gl.constexpr, pred=True):
    """Arrive at this barrier in each of the cluster's blocks."""
    if BLOCKS == 1:
        mbarrier.arrive(barrier, pred=pred)
    else:
        gl.inline_asm_elementwise("// cluster arrive $1", "=r,n", [BLOCKS], gl.int32, False, 1)
        mbarrier.arrive(barrier, pred=pred)
        _emit("// cluster end")
