"""Settings from the environment. They are read when a plan is built."""

from __future__ import annotations

import os
import re
from pathlib import Path

DEFAULT_SCRATCH_LIMIT = "4GiB"
MOST_COMPILE_WORKERS = 12  # by default: each takes about 300 MB


def parse_size(text: str, prefix: str = "") -> int:
    """Bytes, from text such as "500000", "2GB" or "1.5GiB"."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d*)?)\s*(?:([kmgt])(i?))?b?\s*", text, re.IGNORECASE)
    if not match:
        raise ValueError(f"{prefix}{text!r} is not a size such as 512MB or 2GiB")
    power = " kmgt".index((match[2] or " ").lower())
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def _size(variable: str) -> int | None:
    return parse_size(text, f"{variable}=") if (text := os.environ.get(variable)) else None


def scratch_limit() -> int:
    limit = _size("ANYMUL_SCRATCH_LIMIT")
    return parse_size(DEFAULT_SCRATCH_LIMIT) if limit is None else limit


def device_memory() -> int | None:
    """The most device memory that a product of host arrays may take, if the user has set a limit."""
    return _size("ANYMUL_DEVICE_MEMORY")


def library_allowed() -> bool:
    return os.environ.get("ANYMUL_LIBRARY") != "0"


def compile_workers(cores: int) -> int:
    """Return how many processes may compile in the background. By default they take most of the cores."""
    text = os.environ.get("ANYMUL_COMPILE_WORKERS", "").strip()
    if text and not text.isdecimal():
        raise ValueError(f"ANYMUL_COMPILE_WORKERS={text!r} is not a count such as 0 or 4")
    return int(text) if text else min(max(1, cores * 3 // 4), MOST_COMPILE_WORKERS)


def journal() -> Path | None:
    """Where to list the problems that are planned. `anymul tune` sets it for the program that it runs."""
    return Path(name) if (name := os.environ.get("ANYMUL_JOURNAL")) else None


def cache_folder() -> Path:
    if folder := os.environ.get("ANYMUL_CACHE_DIR"):
        return Path(folder)
    import platformdirs

    return platformdirs.user_cache_path("anymul")
