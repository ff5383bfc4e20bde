"""The pool of threads as a guest in the process."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anymul
from anymul.backends.cpu.runtime import threads


@pytest.fixture
def four_threads():
    before = anymul.get_num_threads()
    anymul.set_num_threads(4)
    yield
    anymul.set_num_threads(before)


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/pod/app", {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/elsewhere", {"cpu.max": "50000 100000"}, 1),
        (
            "1:cpu,cpuacct:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "200\n", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            2,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64),
    ],
)
def test_a_control_group_limits_the_cores(tmp_path, monkeypatch, membership, files, quota):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert threads.usable_cores(tmp_path, tmp_path / "membership") == quota


@pytest.mark.parametrize(
    ("ours", "openmp", "expected"),
    [("", "", 8), ("", "3,1", 3), ("5", "3", 5), ("99", "", 8), ("", "many", 8), ("", "0", 8)],
)
def test_the_environment_limits_the_threads(monkeypatch, ours, openmp, expected):
    monkeypatch.setattr(threads, "usable_cores", lambda: 8)
    monkeypatch.setenv("ANYMUL_NUM_THREADS", ours)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    assert threads.default_threads.__wrapped__() == expected


def test_a_bad_number_of_threads_is_refused(monkeypatch):
    for count in (0, -1, 10**6):
        with pytest.raises(ValueError, match=str(count)):
            anymul.set_num_threads(count)
    monkeypatch.setenv("ANYMUL_NUM_THREADS", "two")
    with pytest.raises(ValueError, match="two"):
        threads.default_threads.__wrapped__()


def test_concurrent_callers_get_their_own_products(four_threads):
    def multiply_often(seed):
        a = np.random.default_rng(seed).integers(9, size=(90 + 20 * seed, 200)).astype(np.float32)
        b, expected = a.T.copy(), a @ a.T
        return all(np.array_equal(anymul.matmul(a, b), expected) for _ in range(150))

    with ThreadPoolExecutor(6) as callers:
        assert all(callers.map(multiply_often, range(6)))


def test_workers_sleep_when_idle_and_wake_again(four_threads):
    a = np.ones((400, 400), np.float32)
    for _ in range(2):
        assert (anymul.matmul(a, a) == 400).all()
        time.sleep(0.2)  # by which time other libraries' threads have stopped spinning too
    before = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - before < 0.02


def test_workers_flush_subnormals_when_their_caller_does(four_threads):
    torch, a = pytest.importorskip("torch"), np.full((600, 600), 2.0**-70, np.float32)
    assert anymul.matmul(a, a).all()
    try:
        assert not torch.set_flush_denormal(True) or not anymul.matmul(a, a).view(np.int32).any()
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.skipif(sys.platform != "linux", reason="threads are counted in /proc")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_starts_workers_of_its_own_and_only_for_large_products(four_threads):
    small, large = np.ones((8, 8)), np.ones((400, 400))
    for a in (small, large):
        anymul.matmul(a, a)
    if not (child := os.fork()):
        before = len(os.listdir("/proc/self/task"))  # QEMU has a thread of its own
        counts = [
            anymul.matmul(a, a).min() == len(a) and len(os.listdir("/proc/self/task")) for a in (small, large)
        ]
        os._exit(counts != [before, before + 3])
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("shape", [(2000, 2000, 10**7), (2, 2, 10**12)], ids=str)
def test_ctrl_c_stops_a_product_that_would_take_minutes(shape):
    m, n, k = shape
    plan = anymul.plan(*(operands := [np.broadcast_to(np.int64(2**40), size) for size in ((m, k), (k, n))]))
    timer = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
    start = time.process_time()
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        plan(*operands)
    assert time.process_time() - start < 1.2 * anymul.get_num_threads()
    assert anymul.matmul(np.ones(3), np.ones(3)) == 3
