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
        """Return the stored form. The PTX stays out of the JSON, which would be slow to decode."""
        return b"\0".join((json.dumps(self[:-2]).encode(), self.ptx.encode(), self.cubin))

    @classmethod
    def decoded(cls, stored: bytes) -> Binary:
        header, ptx, cubin = stored.split(b"\0", 2)
        return cls._make([*json.loads(header), ptx.decode(), cubin])
