"""Every function beyond the plain product in a new process, with one thread and a damaged cache."""

import os
import sys
from pathlib import Path

import pytest
from cpu.conftest import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")

SCRIPT = """
    import hashlib, os, sys
    import numpy as np
    sys.path.insert(0, sys.argv[1])
    from faults.ways import EVERY_WAY

    a, b = np.random.default_rng(0).standard_normal((2, 320, 320), np.float32)
    for name, way in EVERY_WAY.items():
        print(name, hashlib.sha256(way(a, b).tobytes()).hexdigest())
    print("threads", len(os.listdir("/proc/self/task")))
"""


def digests(cache, **variables):
    """Return a digest of each function's result, and the threads that the process then has."""
    printed = run_python(SCRIPT, str(Path(__file__).parents[1]), ANYMUL_CACHE_DIR=str(cache), **variables)
    return dict(map(str.split, printed.splitlines()))


def test_one_thread_and_a_truncated_cache_give_the_same_bits_and_nothing_is_tuned(tmp_path):
    expected = digests(tmp_path)
    assert os.listdir(tmp_path) == ["binaries"]
    sizes = {path: path.stat().st_size for path in tmp_path.glob("binaries/*.bin")}
    for path, size in sizes.items():
        os.truncate(path, size // 2)
    assert digests(tmp_path, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1") == expected | {"threads": "1"}
    assert sizes and all(path.stat().st_size == size for path, size in sizes.items())
