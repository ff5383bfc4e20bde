"""Settings from the environment. They are read when a plan is built."""

from __future__ import annotations

import os
import re
from pathlib import Path

DEFAULT_SCRATCH_LIMIT = "4GiB"


def parse_size(text: str) -> int:
    """Bytes, from text such as "500000", "2GB" or "1.5GiB"."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d*)?)\s*(?:([kmgt])(i?))?b?\s*", text, re.IGNORECASE)
    if not match:
        raise ValueError(f"{text!r} is not a size such as 512MB or 2GiB")
    power = " kmgt".index((match[2] or " ").lower())
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def scratch_limit() -> int:
    return parse_size(os.environ.get("ANYMUL_SCRATCH_LIMIT") or DEFAULT_SCRATCH_LIMIT)


def device_memory() -> int | None:
    """The most device memory that a product of host arrays may take, if the user has set a limit."""
    return parse_size(text) if (text := os.environ.get("ANYMUL_DEVICE_MEMORY")) else None


def library_allowed() -> bool:
    return os.environ.get("ANYMUL_LIBRARY") != "0"


def journal() -> Path | None:
    """Where to list the problems that are planned. `anymul tune` sets it for the program that it runs."""
    return Path(name) if (name := os.environ.get("ANYMUL_JOURNAL")) else None


def cache_folder() -> Path:
    if folder := os.environ.get("ANYMUL_CACHE_DIR"):
        return Path(folder)
    import platformdirs

    return platformdirs.user_cache_path("anymul")
