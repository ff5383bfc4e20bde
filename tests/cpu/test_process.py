"""The back end in a process of its own: signals, the first calls, forks, and a system that forbids a JIT."""

import sys
import textwrap

import pytest

from .conftest import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs fork, setitimer and prctl")


def run(script, **variables):
    return run_python(
        "import numpy as np, anymul\n" + textwrap.dedent(script), ANYMUL_COMPILE_WORKERS="0", **variables
    )


def test_no_task_outlives_a_call_under_a_storm_of_signals():
    run("""
        import signal, time
        a = np.ones((3000, 3000))
        plan, armed = anymul.plan(a, a), False

        def interrupt(*_):
            if armed:
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        for first in (1e-5, 1e-4, 1e-3, 0.01, 0.03, 0.05, 0.07):
            operand = np.empty_like(a)  # freeing it unmaps it, so a task that went on would crash
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, first, 1e-4)
                plan(operand, operand)
            except KeyboardInterrupt:
                armed = False
            del operand
            signal.setitimer(signal.ITIMER_REAL, 0)
            assert not armed
            time.sleep(0.05)
        assert (anymul.matmul(a[:300], a[:, :300]) == 3000).all()
    """)


def test_a_handler_that_returns_leaves_the_product_whole_and_may_multiply():
    run("""
        import signal
        a, small, seen = np.broadcast_to(np.int64(2**40 + 1), (2000, 2000)), np.ones((50, 50)), []
        plan, nested = anymul.plan(a, a), anymul.plan(small, small)
        signal.signal(signal.SIGALRM, lambda *_: seen.append(nested(small, small).min()))
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        result = plan(a, a)
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert (result == a[0] @ a[0]).all() and len(seen) > 1 and set(seen) == {50}
    """)


def test_first_calls_from_many_threads(tmp_path):
    script = """
        import sys, threading
        from concurrent.futures import ThreadPoolExecutor
        from anymul.backends.cpu.runtime import threads
        anymul.backends.find("cpu")
        sys.setswitchinterval(1e-6)
        barrier = threading.Barrier(32)

        def first_call(index):
            a = np.full((200 + index % 2, 200), index, np.float32)
            barrier.wait()
            if index == 0:
                threads.set_num_threads(3)
            return (anymul.matmul(a, a.T.copy()) == 200 * index**2).all()

        with ThreadPoolExecutor(32) as callers:
            assert all(callers.map(first_call, range(32)))
        assert anymul.get_num_threads() == 3
    """
    run(script, ANYMUL_CACHE_DIR=str(tmp_path))


@pytest.mark.parametrize("stalled", ["get_host_cpu_name", "add_symbol", "parse_assembly"])
def test_a_fork_while_another_thread_is_inside_llvm(tmp_path, stalled):
    script = f"""
        import os, signal, threading, time
        from llvmlite import binding
        from anymul.backends import cpu, llvm_jit
        original, inside, a = binding.{stalled}, threading.Event(), np.ones((300, 300))

        def stalling(*arguments):
            binding.{stalled} = original
            with binding.ffi.lib._lock:  # which llvmlite holds during each call
                inside.set()
                time.sleep(0.2)
            return original(*arguments)

        def multiply():
            return (anymul.matmul(a, a, device=cpu.CpuDevice()) == 300).all()

        binding.{stalled} = stalling
        llvm_jit.host.cache_clear()
        threading.Thread(target=multiply).start()
        assert inside.wait(30)
        if not (child := os.fork()):
            signal.alarm(20)
            os._exit(not multiply())
        assert os.waitpid(child, 0)[1] == 0
    """
    run(script, ANYMUL_CACHE_DIR=str(tmp_path))


def test_a_process_that_may_not_make_code_gets_a_clear_error():
    said = run("""
        import ctypes
        from anymul.backends.base import Unavailable
        PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
        if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (REFUSE_EXEC_GAIN, 0, 0, 0))):
            raise SystemExit
        try:
            print(anymul.matmul(np.ones((9, 9)), np.ones((9, 9))))
        except Unavailable as error:
            print(error)
    """)
    if not said:
        pytest.skip("Linux has this limit from version 6.3")
    assert "may not make memory executable" in said and "MemoryDenyWriteExecute" in said


def test_a_launch_takes_a_limit_of_its_own():
    run("""
        import os
        anymul.set_num_threads(4)
        a, out = np.ones((400, 400)), np.zeros((400, 400))
        launch, before = anymul.plan(a, a.copy()).launch, len(os.listdir("/proc/self/task"))
        for limit, workers in ((1, 0), (-2, 1), (3, 2), (99, 3), (None, 3)):
            out[...] = 0
            launch(limit, a.ctypes.data, a.ctypes.data, out.ctypes.data, None)
            assert (out == 400).all() and len(os.listdir("/proc/self/task")) == before + workers
        assert anymul.get_num_threads() == 4
    """)


def test_accelerated_products_run_on_pytorchs_threads_and_a_child_on_its_own():
    pytest.importorskip("torch")
    run("""
        import os, signal, torch
        anymul.set_num_threads(4)
        a = torch.from_numpy(np.ones((400, 400), np.float32))
        with anymul.torch.accelerate():
            for limit in (1, 3, 6):
                torch.set_num_threads(limit)
                torch.ones(2**20).exp()  # which starts its team
                before = len(os.listdir("/proc/self/task"))
                assert ((a @ a).numpy() == 400).all() and len(os.listdir("/proc/self/task")) == before
            if not (child := os.fork()):
                signal.alarm(20)
                os._exit(not ((a @ a).numpy() == 400).all())
        assert os.waitpid(child, 0)[1] == 0 and anymul.get_num_threads() == 4
    """)
