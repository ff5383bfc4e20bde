"""Rewrites marked lines of PTX into their forms for a thread block cluster, which Gluon 3.6 cannot express.

A program puts Gluon's own TMA load or barrier arrival between two comments, because inline PTX cannot name a
buffer, a barrier or a tensor map. The load becomes a multicast, and the arrival one in each block.
"""

from __future__ import annotations

import re

_BRACKET = re.compile(r"// cluster (copy|arrive) (\S+)\n(.*?)// cluster end", re.DOTALL)
_COPY = re.compile(
    r"(cp\.async\.bulk\.tensor\.3d)\.shared::\w+(\.global\.mbarrier::complete_tx::bytes) (.*);"
)
_ARRIVAL = re.compile(r"(@%p\d+) mbarrier\.arrive\.shared::cta\.b64 _, \[(.*)\];")
_REMOTE_ARRIVAL = (
    r"{{ .reg .b32 remote; mapa.shared::cluster.u32 remote, \2, {rank}; "
    r"\1 mbarrier.arrive.shared::cluster.b64 _, [remote]; }}"
)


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
