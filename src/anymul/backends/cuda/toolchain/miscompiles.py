"""Keeps the assembler away from a fault of its own.

From sm_90 on, ptxas 12.8 and 12.9 fuse `max(x - y, z)` into one instruction, and drop the minus if `x` is
the same in every thread. Any integer minimum or maximum of a difference is at risk, an epilogue's too.
"""

import re

_REGISTER = r"%rd?\d+"
_LINEAR = re.compile(rf"\b(sub|neg|not|add|mad|mul|shl|mov|cvt)\.\S+\s+({_REGISTER}), ([^;]*);")
_EXTREME = re.compile(r"(?<![\w.])((?:min|max)\.[su]32\s+%r\d+), (\S+), (\S+);")


def _differences(ptx: str) -> set[str]:
    """Return the registers that hold a difference, or that ptxas could rearrange into one."""
    steps = [
        (
            target,
            re.findall(_REGISTER, sources),
            name in ("sub", "neg", "not") or (name in ("mad", "mul") and "-" in sources),
        )
        for name, target, sources in _LINEAR.findall(ptx)
    ]
    found: set[str] = set()
    while True:
        count = len(found)
        found.update(target for target, sources, negates in steps if negates or not found.isdisjoint(sources))
        if len(found) == count:
            return found


def avoided(ptx: str) -> str:
    """Passes each such difference through a permutation that changes nothing, and that ptxas cannot fuse."""
    differences = _differences(ptx)

    def apart(match: re.Match[str]) -> str:
        head, *operands = match.groups()
        copies = ""
        for i, operand in enumerate(operands):
            if operand in differences:
                copies += f".reg .b32 apart{i}; prmt.b32 apart{i}, {operand}, 0, 0x3210; "
                operands[i] = f"apart{i}"
        return f"{{ {copies}{head}, {', '.join(operands)}; }}"

    return _EXTREME.sub(apart, ptx)
