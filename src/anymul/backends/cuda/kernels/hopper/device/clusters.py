"""Clusters of blocks that share the copies of an operand, which Gluon 3.6 cannot express.

Inline PTX cannot name a buffer, a barrier or a tensor map either. So a program puts Gluon's own copy or
arrival between two comments, and `rewrite` gives what they enclose its form for a cluster.
"""

import re

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from anymul.backends.cuda.toolchain.versions import tma_load

_BRACKET = re.compile(r"// cluster (copy|arrive) (\S+)\n(.*?)// cluster end", re.DOTALL)
_COPY = re.compile(
    r"(cp\.async\.bulk\.tensor\.3d)\.shared::\w+(\.global\.mbarrier::complete_tx::bytes) (.*);"
)
_ARRIVAL = re.compile(r"(@%p\d+) mbarrier\.arrive\.shared::cta\.b64 _, \[(.*)\];")
_REMOTE_ARRIVAL = (
    r"{{ .reg .b32 remote; mapa.shared::cluster.u32 remote, \2, {rank}; "
    r"\1 mbarrier.arrive.shared::cluster.b64 _, [remote]; }}"
)


@gluon.jit
def _emit(TEXT: gl.constexpr):
    gl.inline_asm_elementwise(TEXT, "=r", [], gl.int32, False, 1)


@gluon.jit
def meet():
    """Wait until each block has set its barriers up. Every warp of the cluster must call this."""
    _emit("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;")


@gluon.jit
def copy(source, corner, filled, buffer, turn, schedule, SIDE: gl.constexpr):
    """Fill a buffer with a block of A (`SIDE` 0) or B. The blocks that need the same one take turns to fetch
    it for them all: a row of the cluster for A, and a column, whose ranks are consecutive, for B."""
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
        tma_load(source, corner, filled, buffer, turn % SHARERS == place)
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


def rewrite(ptx: str) -> str:
    return _BRACKET.sub(lambda bracket: _rewritten(*bracket.groups()), ptx)


def _rewritten(kind: str, operand: str, code: str) -> str:
    if kind == "copy":
        changed, count = _COPY.subn(rf"\1.shared::cluster\2.multicast::cluster \3, {operand};", code)
    else:
        arrivals = (_REMOTE_ARRIVAL.format(rank=rank) for rank in range(int(operand)))
        changed, count = _ARRIVAL.subn("\n\t".join(arrivals), code)
    # With a branch between them, the comments might enclose other code than the program put there.
    if not count or "$L__BB" in code:
        raise RuntimeError(f"this version of Triton writes a {kind} that clusters cannot use:\n{code}")
    return changed
