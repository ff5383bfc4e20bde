"""A process's first calls: from many threads, beside a fork, and with compiles in the background."""

import os
import pty
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from anymul.compile import workers


def start(source, tmp_path, workers_wanted=0, **streams):
    environment = workers.child_environment({"ANYMUL_CACHE_DIR": str(tmp_path)})
    environment["ANYMUL_COMPILE_WORKERS"] = str(workers_wanted)
    source = "import os, sys, threading, time\nimport numpy as np, anymul\nx = np.ones((70, 70))\n" + source
    streams = {"stdout": subprocess.PIPE} | streams
    return subprocess.Popen([sys.executable, "-c", source], env=environment, text=True, **streams)


def output(process):
    try:
        text, _ = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == 0
    return text.split()


def test_first_calls_from_many_threads(tmp_path):
    source = """
from concurrent.futures import ThreadPoolExecutor
barrier = threading.Barrier(32)
sys.setswitchinterval(1e-5)
def first(rows):
    barrier.wait()
    return anymul.matmul(x[rows:], x).sum() == (70 - rows) * 4900
print(all(ThreadPoolExecutor(32).map(first, range(32))))
"""
    assert output(start(source, tmp_path)) == ["True"]


@pytest.mark.parametrize("delay", [0.002, 0.02, 0.1])
def test_a_fork_during_the_first_call(tmp_path, delay):
    source = f"""
import signal
threading.Thread(target=anymul.matmul, args=(x, x)).start()
time.sleep({delay})
if not (child := os.fork()):
    signal.alarm(100)
    os._exit(int(anymul.matmul(x, x)[0, 0]))
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    assert output(start(source, tmp_path)) == ["70"]


def test_processes_that_share_a_cache_compile_a_kernel_once(tmp_path):
    source = """
from anymul.compile import cache
print("ready", flush=True)
sys.stdin.readline()
cache.fetch(("shared",), lambda: print("compiled") or time.sleep(1) or b"code")
"""
    processes = [start(source, tmp_path, stdin=subprocess.PIPE) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    assert [word for process in processes for word in output(process)] == ["compiled"]


def test_the_background_builds_the_default_set(tmp_path):
    source = """
from anymul.compile import background, cache
anymul.matmul(x, x)
for child in background._children:
    os.setpriority(os.PRIO_PROCESS, child.pid, 0) if os.geteuid() == 0 else None
background.wait()
built = len(cache.entries())
for m, n, k in np.random.default_rng(0).integers(1, 200, (60, 3)):
    assert anymul.matmul(np.ones((m, k)), np.ones((k, n)))[-1, -1] == k
print(len(cache.entries()) - built)
"""
    assert output(start(source, tmp_path, workers_wanted=1)) == ["0"]


@pytest.mark.parametrize("ending", ["", "os.kill(os.getpid(), 9)"], ids=["exit", "kill"])
def test_no_worker_outlives_the_program(tmp_path, ending):
    source = f"""
from anymul.compile import background
anymul.matmul(x, x)
print(*(child.pid for child in background._children), flush=True)
{ending}
"""
    children = start(source, tmp_path, workers_wanted=2).communicate()[0].split()
    assert len(children) == 2

    def is_running(child):
        try:
            return Path(f"/proc/{child}/stat").read_text().split()[2] != "Z"
        except OSError:
            return False

    deadline = time.monotonic() + 60
    while any(map(is_running, children)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_full_cache_starts_no_worker(tmp_path):
    source = "from anymul.compile import background\nanymul.matmul(x, x)\nprint(len(background._children))"
    assert [output(start(source, tmp_path, workers_wanted=1)) for _ in range(2)] == [["1"], ["0"]]


@pytest.mark.parametrize(
    ("change", "children"),
    [("sys.path.append(__import__('pathlib').Path('lib'))", "1"), ("sys.executable = None", "0")],
    ids=["a Path in sys.path", "an embedded Python"],
)
def test_an_unusual_interpreter_survives_its_first_compile(tmp_path, change, children):
    source = f"""
from anymul.compile import background
{change}
print(anymul.matmul(x, x)[0, 0], len(background._children))
"""
    assert output(start(source, tmp_path, workers_wanted=1)) == ["70.0", children]


def test_a_program_without_workers_leaves_the_default_set_to_another(tmp_path):
    source = """
from anymul.compile import background
from anymul.core import dtypes
background.start(anymul.backends.find("cpu"), dtypes.float64)
print(len(background._children), flush=True)
sys.stdin.read()
"""
    with start(source, tmp_path, stdin=subprocess.PIPE) as first:
        assert first.stdout.readline() == "0\n"
        assert output(start(source, tmp_path, workers_wanted=1, stdin=subprocess.DEVNULL)) == ["1"]


def test_an_interrupted_call_leaves_no_answer_for_the_next():
    handler, worker = signal.signal(signal.SIGUSR1, lambda *_: sys.exit()), workers.Worker()
    interrupt = f"import os, time; os.kill({os.getpid()}, {int(signal.SIGUSR1)}); time.sleep(1)"
    try:
        with pytest.raises(SystemExit):
            worker.call(partial(exec, interrupt))
        assert worker.call(partial(abs, -2)) == 2
    finally:
        signal.signal(signal.SIGUSR1, handler)
        worker.close()


def test_a_long_wait_shows_on_a_terminal_and_is_erased(tmp_path):
    source = """
from anymul.compile import cache, progress
progress.QUIET_SECONDS = 0
cache.fetch(("slow",), lambda: time.sleep(1) or b"code")
"""
    screen, terminal = pty.openpty()
    output(start(source, tmp_path / "terminal", stderr=terminal))
    shown = os.read(screen, 10_000).decode()
    assert "compiling kernels" in shown and shown.endswith("\r\x1b[K")
    assert output(start(source, tmp_path / "pipe", stderr=subprocess.STDOUT)) == []
