"""A compiled program."""

from __future__ import annotations

import json
from typing import Any, NamedTuple


class Binary(NamedTuple):
    name: str
    threads: int
    shared: int  # bytes of shared memory
    maps: list[dict[str, Any]]  # for each tensor map, the "block_size" and "swizzle" that the code expects
    ptx: str
    cubin: bytes

    def encoded(self) -> bytes:
        return json.dumps(self[:-1]).encode() + b"\n" + self.cubin

    @classmethod
    def decoded(cls, stored: bytes) -> Binary:
        header, _, cubin = stored.partition(b"\n")
        return cls._make([*json.loads(header), cubin])
