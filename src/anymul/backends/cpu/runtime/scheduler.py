"""The generated scheduler, which spreads a grid of tasks over native threads.

Its entry is a Python builtin, since a call through ctypes costs as much as a small product. It gets threads,
locks and memory from Python's own C API, which is the same on every system.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum

from llvmlite import ir as llvm

from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import either, function, leave, loop, when, while_
from anymul.backends.cpu.codegen.gathering import TABLE_BYTES
from anymul.backends.cpu.codegen.ir import POINTER, Index, Value, constant, llvm_type
from anymul.backends.cpu.codegen.llvmlite_private import call_address
from anymul.backends.cpu.codegen.memory import CACHE_LINE, Pointer, Variable, prefetch_span, stack
from anymul.backends.cpu.machine import CLOCK
from anymul.backends.cpu.runtime import cpython, float_mode
from anymul.core.dtypes import float64, int32, int64
from anymul.core.operands import Slot

MAX_THREADS = 512
WORKSPACE_BYTES = 8 << 20  # each thread's packing memory
THREAD_BYTES = WORKSPACE_BYTES + TABLE_BYTES  # which the tables of gathered matrices follow
RECORD_WORDS = 16  # two cache lines, so that neighbours in the pool do not disturb each other
_SPINS, _YIELDS = 256, 48  # a few hundred microseconds in all, after which a waiting thread sleeps
_CYCLES_PER_CLAIM = 20_000  # short tasks are claimed several at a time
CYCLES_PER_THREAD = 4_400  # less work than this is done sooner than handed over
_CYCLES_WITH_GIL = 50_000  # getting the GIL back can take far longer than a small product
_CYCLES_UNINTERRUPTED = int(0.1 * CLOCK)

# A job is these words, then a row for each axis, then the task's constants. CYCLES is a float64.
Header = IntEnum("Header", "TASK POOL TASKS CYCLES VIEWS INTEGERS WORDS AXES END", start=0)
# An axis is cut into COUNT steps. From one to the next, each view's address jumps by a number of bytes.
Row = IntEnum("Row", "COUNT STEP LENGTH JUMPS", start=0)
# The pool is this record, then one for each thread. The first thread is whichever caller holds the pool.
Pool = IntEnum("Pool", "BUSY LIMIT WORKERS MAIN_THREAD OPENMP_PARALLEL OPENMP_RANK", start=0)
Thread = IntEnum("Thread", "STATE CALL RANK WORKSPACE OFFERED FINISHED", start=0)
# A call is a record on the caller's stack. ROUNDS leads to each thread's count of claims, a record apart.
_Call = IntEnum(
    "_Call", "JOB TEAM GRAIN ROUNDS FLOAT_MODE STATUS WORKSPACE OPENMP JOINED DONE WORDS", start=0
)
_IDLE, _OFFERED, _RUNNING, _ASLEEP = 0, 1, 2, 4
_SIGNAL_MICROSECONDS = 50_000  # between looks for a signal that another thread received
_THREAD_ID = int32 if sys.platform == "win32" else int64  # a C long

YIELD = "anymul_yield"  # a function that offers the core to another thread


def generate(module: llvm.Module, name: str) -> None:
    """Generate a METH_FASTCALL function, bound to None, of a job's table and a `Launch`'s arguments.

    It returns the call's status word, which stops the tasks once it is not 0. During a long job it runs
    Python's signal handlers, but it never returns or raises while a task still runs.

    The stream is None, or the most threads for this call. A negative number asks for an OpenMP team of that
    size in place of the pool's workers, if `threads.share_openmp` has named a runtime.
    """
    internal: dict[str, tuple[Callable[..., None], *tuple[type, ...]]] = {
        "run_claim": (_run_claim, Pointer, Pointer, Value),
        "drain": (_drain, Pointer, Pointer, Value),
        "wait_while": (_wait_while, Pointer, Value, Value),
        "work": (_work, Pointer),
        "member": (_member, Pointer),
        "lead": (_lead, Pointer),
        "stand_in": (_stand_in, Pointer),
    }
    for label, (body, *parameters) in internal.items():
        with function(module, label, *parameters) as given:
            body(*given)
        module.globals[label].linkage = "internal"
    with function(module, name, Pointer, Pointer, returns=POINTER) as (none, arguments):
        job = Pointer(ir.call("PyBytes_AsString", POINTER, _follow(arguments, 0)), int64)
        call, limit = _parse(job, arguments + 1, none)
        with _team(job, call, limit):
            raised = _run(job, call)
        with when(raised):
            leave(POINTER(None))
        leave(ir.call("PyLong_FromLongLong", POINTER, call[_Call.STATUS]))


def _follow(record: Pointer, field: Index) -> Pointer:
    return Pointer.at(record[field], int64)


def _cycles(job: Pointer) -> Value:
    cycles = job[Header.CYCLES].view(float64)
    return ir.select(cycles < 2.0**62, cycles, 2.0**62).cast(int64)


def _api(name: str, *arguments: object) -> Value:
    """Call a function that returns an integer or a pointer."""
    return Value(ir.call(name, llvm_type(int64), *arguments), int64)


def _parse(job: Pointer, arguments: Pointer, none: Pointer) -> tuple[Pointer, Value]:
    """Convert the launch's Python arguments to words, and return the call's record and thread limit."""
    call = stack(int64, job[Header.WORDS] + _Call.WORDS)
    words = call + _Call.WORDS
    with loop(job[Header.WORDS]) as index:
        # Neither the stream nor the scratch becomes a word.
        argument = arguments[index + ir.select(index < Slot.SCRATCH, 1, 2)]
        with either(index < job[Header.INTEGERS]) as (integer, real):
            with integer:
                words[index] = _api("PyLong_AsUnsignedLongLongMask", argument)
            with real:
                words[index] = Value(ir.call("PyFloat_AsDouble", llvm_type(float64), argument), float64)
    call[_Call.JOB], call[_Call.STATUS] = job.address, 0
    float_mode.emit_save(call + _Call.FLOAT_MODE)
    limit = Variable(MAX_THREADS)
    with when(arguments[0].differs(none.address)):
        limit.value = _api("PyLong_AsUnsignedLongLongMask", arguments[0])
    with when(_api("PyErr_Occurred").differs(0)):
        leave(POINTER(None))
    return call, limit.value


@contextmanager
def _team(job: Pointer, call: Pointer, limit: Value) -> Iterator[None]:
    """Hold the pool around a block. A caller that finds it busy works alone, in memory of its own."""
    pool = _follow(job, Header.POOL)
    caller, workers = pool + RECORD_WORDS, pool + 2 * RECORD_WORDS
    holds_pool = (pool + Pool.BUSY).replace_shared(0, 1)
    helpers, memory = Variable(0), Variable(caller[Thread.WORKSPACE])
    call[_Call.OPENMP] = 0
    with either(holds_pool) as (shared, alone):
        with shared:
            most = ir.minimum(pool[Pool.LIMIT], ir.maximum(ir.maximum(limit, -limit), 1))
            useful = ir.minimum(job[Header.TASKS], ir.maximum(_cycles(job) // CYCLES_PER_THREAD, 1))
            wanted = helpers.value = ir.minimum(useful, most) - 1
            on_openmp = (
                (limit < 0) & pool[Pool.OPENMP_PARALLEL].differs(0) & (_cycles(job) <= _CYCLES_UNINTERRUPTED)
            )
            with either(on_openmp & (wanted > 0)) as (theirs, ours):
                with theirs:
                    call[_Call.OPENMP] = -limit
                with ours:
                    with loop(wanted, start=pool[Pool.WORKERS]):
                        _start_worker(pool, workers + pool[Pool.WORKERS] * RECORD_WORDS)
                    helpers.value = ir.minimum(wanted, pool[Pool.WORKERS])
        with alone:
            memory.value = _api("PyMem_RawMalloc", constant(THREAD_BYTES + CACHE_LINE))
            with when(memory.value.equals(0)):
                leave(ir.call("PyErr_NoMemory", POINTER))
    team = helpers.value + 1
    rounds = stack(int64, (team + 2) * RECORD_WORDS) + RECORD_WORDS
    call[_Call.TEAM], call[_Call.ROUNDS] = team, rounds.address
    call[_Call.GRAIN] = tasks = job[Header.TASKS]
    with when(team > 1):
        grain = ir.minimum(tasks * _CYCLES_PER_CLAIM // _cycles(job), tasks // team)
        call[_Call.GRAIN] = ir.maximum(grain, 1)
    call[_Call.WORKSPACE] = (memory.value + (CACHE_LINE - 1)) & -CACHE_LINE
    with when(job[Header.TASKS] > team * call[_Call.GRAIN]), loop(team) as rank:
        rounds[rank * RECORD_WORDS] = 1
    yield
    with either(holds_pool) as (shared, alone):
        with shared:
            (pool + Pool.BUSY).update_shared("xchg", 0)
        with alone:
            ir.call("PyMem_RawFree", None, memory.value)


@contextmanager
def _without_gil(condition: Value) -> Iterator[None]:
    state = Variable(0)
    with when(condition):
        state.value = _api("PyEval_SaveThread")
    yield
    with when(condition):
        ir.call("PyEval_RestoreThread", None, state.value)


def _run(job: Pointer, call: Pointer) -> Value:
    """Run the job to its end, and return whether a signal handler raised an exception.

    Handlers run only on the main thread, so there a stand-in leads a long job, if one can be started.
    """
    has_stand_in, raised = Variable(0), Variable(0)
    main_thread = _follow(job, Header.POOL)[Pool.MAIN_THREAD].cast(_THREAD_ID)
    with (
        when(_cycles(job) > _CYCLES_UNINTERRUPTED),
        when(_api("PyThread_get_thread_ident").cast(_THREAD_ID).equals(main_thread)),
    ):
        done = call[_Call.DONE] = _api("PyThread_allocate_lock")
        with when(done.differs(0)):
            _acquire(done)
            has_stand_in.value = _start_thread("stand_in", call)
            with when(has_stand_in.value.differs(0)):
                raised.value = _wait_handling_signals(call, done)
            ir.call("PyThread_release_lock", None, done)
            ir.call("PyThread_free_lock", None, done)
    with when(has_stand_in.value.equals(0)), _without_gil(_cycles(job) >= _CYCLES_WITH_GIL):
        ir.call("lead", None, call)
    return raised.value.differs(0)


def _wait_handling_signals(call: Pointer, done: Value) -> Value:
    """Wait for the stand-in, and return 1 if a handler raised. That stops the tasks, but not the wait."""
    waiting, raised = Variable(1), Variable(0)
    with while_(lambda: waiting.value.differs(0)):
        with _without_gil(constant(1, ir.MASK)):
            timeout, interruptible = constant(_SIGNAL_MICROSECONDS), constant(1, int32)
            outcome = _api("PyThread_acquire_lock_timed", done, timeout, interruptible).cast(int32)
        waiting.value = outcome.differs(cpython.LOCK_ACQUIRED).cast(int64)
        with when(raised.value.equals(0)), when(_api("PyErr_CheckSignals").cast(int32).differs(0)):
            raised.value = constant(1)
            (call + _Call.STATUS).update_shared("xchg", 1)
    return raised.value


def _stand_in(call: Pointer) -> None:
    float_mode.emit_load(call + _Call.FLOAT_MODE)
    ir.call("lead", None, call)
    ir.call("PyThread_release_lock", None, call[_Call.DONE])


def _lead(call: Pointer) -> None:
    """Offer the job to the team's workers, take part in it, and wait for them."""
    with when(call[_Call.OPENMP].differs(0)):
        _lead_openmp(call)
        leave()
    workers = _follow(_follow(call, _Call.JOB), Header.POOL) + 2 * RECORD_WORDS
    helpers, workspace = call[_Call.TEAM] - 1, _follow(call, _Call.WORKSPACE)
    with loop(helpers) as index:
        worker = workers + index * RECORD_WORDS
        with when(worker[Thread.CALL].differs(call.address)):  # a store would take the line from the worker
            worker[Thread.CALL] = call.address
        _announce(worker, _OFFERED, Thread.OFFERED)
    ir.call("drain", None, call, workspace, constant(0))
    with loop(helpers) as index:
        # An offer that was not taken up is withdrawn, so a worker that is slow to wake delays nobody.
        state = workers + index * RECORD_WORDS + Thread.STATE
        with when(state.load_shared().equals(_OFFERED)), when(state.replace_shared(_OFFERED, _IDLE)):
            ir.call("drain", None, call, workspace, index + 1)
    with loop(helpers) as index:
        _wait(workers + index * RECORD_WORDS, _RUNNING, Thread.FINISHED)


def _lead_openmp(call: Pointer) -> None:
    """Run the job in a parallel region. It has the caller's whole team, or the runtime would end the rest."""
    pool, member = _follow(_follow(call, _Call.JOB), Header.POOL), ir.builder.get().module.globals["member"]
    call[_Call.JOINED] = 0
    size, flags = call[_Call.OPENMP].cast(int32), constant(0, int32)
    call_address(ir.builder.get(), pool[Pool.OPENMP_PARALLEL].ref, [member, call.ref, size.ref, flags.ref])
    with loop(call[_Call.TEAM], start=call[_Call.JOINED]) as rank:  # a nested region gets fewer threads
        ir.call("drain", None, call, _follow(call, _Call.WORKSPACE), rank)


def _member(call: Pointer) -> None:
    """Take part in a job as a thread of an OpenMP team, whose own float mode is put back afterwards."""
    pool, own_mode = _follow(_follow(call, _Call.JOB), Header.POOL), stack(int64)
    rank = call_address(ir.builder.get(), pool[Pool.OPENMP_RANK].ref, [], llvm_type(int32))
    rank = Value(rank, int32).cast(int64)
    with when(rank < call[_Call.TEAM]):
        float_mode.emit_save(own_mode)
        float_mode.emit_load(call + _Call.FLOAT_MODE)
        ir.call("drain", None, call, _follow(pool + (rank + 1) * RECORD_WORDS, Thread.WORKSPACE), rank)
        float_mode.emit_load(own_mode)
        (call + _Call.JOINED).update_shared("add", 1)


def _start_thread(entry: str, argument: Pointer) -> Value:
    """Start a thread on a function of this module, and return 1, or 0 if the system refuses."""
    identity = _api("PyThread_start_new_thread", ir.builder.get().module.globals[entry], argument)
    return identity.cast(_THREAD_ID).differs(-1).cast(int64)


def _acquire(lock: Value, waits: bool = False) -> None:
    _api("PyThread_acquire_lock", lock, constant(waits, int32))


def _start_worker(pool: Pointer, worker: Pointer) -> None:
    """Start a worker. If the system refuses a thread, the job runs on those that there are."""
    worker[Thread.STATE], worker[Thread.RANK] = _IDLE, pool[Pool.WORKERS] + 1
    for lock in (Thread.OFFERED, Thread.FINISHED):
        with when(worker[lock].equals(0)):
            worker[lock] = _api("PyThread_allocate_lock")
    with when(worker[Thread.OFFERED].differs(0) & worker[Thread.FINISHED].differs(0)):
        for lock in (Thread.OFFERED, Thread.FINISHED):
            _acquire(worker[lock])
        pool[Pool.WORKERS] += _start_thread("work", worker)


def _work(thread: Pointer) -> None:
    with while_(lambda: constant(1, ir.MASK)):
        _wait(thread, _IDLE, Thread.OFFERED)
        prefetch_span(_follow(thread, Thread.CALL), RECORD_WORDS)
        with when((thread + Thread.STATE).replace_shared(_OFFERED, _RUNNING)):
            # Workers round and flush as their caller does, or the bits would depend on who ran a task.
            float_mode.emit_load(_follow(thread, Thread.CALL) + _Call.FLOAT_MODE)
            ir.call(
                "drain",
                None,
                _follow(thread, Thread.CALL),
                _follow(thread, Thread.WORKSPACE),
                thread[Thread.RANK],
            )
            _announce(thread, _IDLE, Thread.FINISHED)


def _wait(thread: Pointer, state: int, lock: int) -> None:
    ir.call("wait_while", None, thread + Thread.STATE, constant(state), thread[lock])


def _wait_while(state: Pointer, value: Value, lock: Value) -> None:
    with loop(_YIELDS):
        with loop(_SPINS):
            with when(state.load_shared().differs(value)):
                leave()
            if ir.target.get().is_x86:
                ir.call("llvm.x86.sse2.pause", None)
            elif ir.target.get().is_arm:
                ir.call("llvm.aarch64.isb", None, constant(15, int32))
        ir.call(YIELD, None)  # the thread that is waited for may need this very core
    with when(state.replace_shared(value, value | _ASLEEP)):
        _acquire(lock, waits=True)


def _announce(thread: Pointer, state: int, lock: int) -> None:
    with when(((thread + Thread.STATE).update_shared("xchg", state) & _ASLEEP).differs(0)):
        ir.call("PyThread_release_lock", None, thread[lock])


def _drain(call: Pointer, workspace: Pointer, rank: Value) -> None:
    """Run tasks until none is left.

    Claims are dealt out in turn, so a thread finds in its cache what it read in the last such product.
    One that has finished its own takes those that the others have not begun.
    """
    job, team, status = _follow(call, _Call.JOB), call[_Call.TEAM], call + _Call.STATUS
    claims = (job[Header.TASKS] - 1) // call[_Call.GRAIN] + 1
    ir.call("run_claim", None, call, workspace, rank)
    with loop(ir.select(claims > team, team, 0)) as turn:
        owner = (rank + turn) % team
        rounds = _follow(call, _Call.ROUNDS) + owner * RECORD_WORDS
        with while_(lambda: (rounds.load_shared() * team + owner < claims) & status.load_shared().equals(0)):
            ir.call("run_claim", None, call, workspace, rounds.update_shared("add", 1) * team + owner)


def _run_claim(call: Pointer, workspace: Pointer, claim: Value) -> None:
    job, given, status = _follow(call, _Call.JOB), call + _Call.WORDS, call + _Call.STATUS
    tasks, grain, views, axes = job[Header.TASKS], call[_Call.GRAIN], job[Header.VIEWS], job[Header.AXES]
    words, ranges = stack(int64, job[Header.WORDS]), stack(int64, 2 * axes)
    rows, row_words = job + Header.END, views + Row.JUMPS
    with loop(ir.minimum((claim + 1) * grain, tasks), start=claim * grain) as index:
        with when(status.load_shared().differs(0)):
            leave()
        with loop(job[Header.WORDS]) as word:
            words[word] = given[word]
        rest = Variable(index)
        with loop(axes) as axis:
            row, position = rows + axis * row_words, Variable(0)
            with when(row[Row.COUNT] > 1):
                position.value, rest.value = rest.value % row[Row.COUNT], rest.value // row[Row.COUNT]
                with loop(views) as view:
                    words[view] += position.value * row[view + Row.JUMPS]
            start = position.value * row[Row.STEP]
            ranges[2 * axis] = start
            ranges[2 * axis + 1] = ir.minimum(row[Row.STEP], row[Row.LENGTH] - start)
        arguments = (words, ranges, rows + axes * row_words, workspace, status)
        call_address(ir.builder.get(), job[Header.TASK].ref, [argument.ref for argument in arguments])
