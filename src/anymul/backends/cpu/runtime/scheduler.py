"""The generated scheduler, which spreads a grid of tasks over native threads.

Its entry is a Python builtin, since a call through ctypes costs as much as a small product. It gets threads,
locks and memory from Python's own C API, which is the same on every system.
"""

from __future__ import annotations

from enum import IntEnum

from llvmlite import ir as llvm

from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import either, function, leave, loop, when, while_
from anymul.backends.cpu.codegen.ir import POINTER, Index, Value, constant, llvm_type
from anymul.backends.cpu.codegen.memory import CACHE_LINE, Pointer, Variable, prefetch_span, stack
from anymul.core.dtypes import float64, int32, int64
from anymul.core.operands import Slot

WORKSPACE_BYTES = 8 << 20  # each thread's packing memory
RECORD_WORDS = 16  # two cache lines, so that neighbours in the pool do not disturb each other
_SPINS, _YIELDS = 256, 48  # a few hundred microseconds in all, after which a waiting thread sleeps

# A job is these words, then a row for each axis, then the task's constants.
Header = IntEnum(
    "Header", "TASK POOL NONE TASKS GRAIN THREADS KEEPS_GIL VIEWS INTEGERS WORDS AXES END", start=0
)
# An axis is cut into COUNT steps. From one to the next, each view's address jumps by a number of bytes.
Row = IntEnum("Row", "COUNT STEP LENGTH JUMPS", start=0)
# The pool is this record, then one for each thread. The first thread is whichever caller holds the pool.
Pool = IntEnum("Pool", "BUSY LIMIT WORKERS", start=0)
Thread = IntEnum("Thread", "STATE CALL RANK WORKSPACE OFFERED FINISHED", start=0)
# A call is a record on the caller's stack. ROUNDS leads to each thread's count of claims, a record apart.
_Call = IntEnum("_Call", "JOB TEAM ROUNDS FLOAT_MODE STATUS OWN_STATUS WORDS", start=0)
_IDLE, _OFFERED, _RUNNING, _ASLEEP = 0, 1, 2, 4

YIELD = "anymul_yield"  # a function that offers the core to another thread
PYTHON_API = (
    *("PyBytes_AsString", "PyErr_NoMemory", "PyErr_Occurred", "PyEval_RestoreThread", "PyEval_SaveThread"),
    *("PyFloat_AsDouble", "PyLong_AsUnsignedLongLongMask", "PyLong_FromLongLong"),
    *("PyMem_RawFree", "PyMem_RawMalloc", "PyThread_acquire_lock", "PyThread_allocate_lock"),
    *("PyThread_release_lock", "PyThread_start_new_thread"),
)


def generate(module: llvm.Module, name: str) -> None:
    """`name(job, arguments)`, a METH_FASTCALL function of a `Launch`'s arguments that returns the status.

    In place of the stream it takes None, or the address of the status word. Tasks stop once that is not 0.
    """
    with function(module, "run_claim", Pointer, Pointer, Value) as (call, workspace, claim):
        _run_claim(call, workspace, claim)
    with function(module, "drain", Pointer, Pointer, Value) as (call, workspace, rank):
        _drain(call, workspace, rank)
    with function(module, "wait_while", Pointer, Value, Value) as (state, value, lock):
        _wait_while(state, value, lock)
    with function(module, "work", Pointer) as (thread,):
        _work(thread)
    for internal in ("run_claim", "drain", "wait_while", "work"):
        module.globals[internal].linkage = "internal"
    with function(module, name, Pointer, Pointer, returns=POINTER) as (job_bytes, arguments):
        job = Pointer(ir.call("PyBytes_AsString", POINTER, job_bytes), int64)
        call = _parse(job, arguments)
        _run(job, call)
        leave(ir.call("PyLong_FromLongLong", POINTER, _follow(call, _Call.STATUS)[0]))


def _follow(record: Pointer, field: Index) -> Pointer:
    return Pointer.at(record[field], int64)


def _api(name: str, *arguments: object) -> Value:
    """Call a function that returns an integer or a pointer."""
    return Value(ir.call(name, llvm_type(int64), *arguments), int64)


def _parse(job: Pointer, arguments: Pointer) -> Pointer:
    """Convert the launch's Python arguments to words, and return the call's record."""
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
    call[_Call.JOB], call[_Call.OWN_STATUS] = job.address, 0
    call[_Call.STATUS] = (call + _Call.OWN_STATUS).address
    with when(arguments[0].differs(job[Header.NONE])):
        call[_Call.STATUS] = _api("PyLong_AsUnsignedLongLongMask", arguments[0])
    with when(_api("PyErr_Occurred").differs(0)):
        leave(POINTER(None))
    return call


def _run(job: Pointer, call: Pointer) -> None:
    """Generate the caller's side of a job. One that finds the pool busy works alone, in memory of its own."""
    pool = _follow(job, Header.POOL)
    caller, workers = pool + RECORD_WORDS, pool + 2 * RECORD_WORDS
    holds_pool = (pool + Pool.BUSY).replace_shared(0, 1)
    helpers, memory, interpreter = Variable(0), Variable(caller[Thread.WORKSPACE]), Variable(0)
    with either(holds_pool) as (shared, alone):
        with shared:
            wanted = ir.minimum(job[Header.THREADS], pool[Pool.LIMIT]) - 1
            with loop(wanted, start=pool[Pool.WORKERS]):
                _start_worker(pool, workers + pool[Pool.WORKERS] * RECORD_WORDS)
            helpers.value = ir.minimum(wanted, pool[Pool.WORKERS])
        with alone:
            memory.value = _api("PyMem_RawMalloc", constant(WORKSPACE_BYTES + CACHE_LINE))
            with when(memory.value.equals(0)):
                leave(ir.call("PyErr_NoMemory", POINTER))
    team = helpers.value + 1
    rounds = stack(int64, (team + 2) * RECORD_WORDS) + RECORD_WORDS
    call[_Call.TEAM], call[_Call.ROUNDS] = team, rounds.address
    with when(job[Header.TASKS] > team * job[Header.GRAIN]), loop(team) as rank:
        rounds[rank * RECORD_WORDS] = 1
    _save_float_mode(call + _Call.FLOAT_MODE)
    with loop(helpers.value) as index:
        worker = workers + index * RECORD_WORDS
        with when(worker[Thread.CALL].differs(call.address)):  # a store would take the line from the worker
            worker[Thread.CALL] = call.address
        _announce(worker, _OFFERED, Thread.OFFERED)
    with when(job[Header.KEEPS_GIL].equals(0)):
        interpreter.value = _api("PyEval_SaveThread")
    workspace = Pointer.at((memory.value + (CACHE_LINE - 1)) & -CACHE_LINE, int64)
    ir.call("drain", None, call, workspace, constant(0))
    with loop(helpers.value) as index:
        # An offer that was not taken up is withdrawn, so a worker that is slow to wake delays nobody.
        worker = workers + index * RECORD_WORDS
        state = worker + Thread.STATE
        with when(state.load_shared().equals(_OFFERED)), when(state.replace_shared(_OFFERED, _IDLE)):
            ir.call("drain", None, call, workspace, index + 1)
    with loop(helpers.value) as index:
        _wait(workers + index * RECORD_WORDS, _RUNNING, Thread.FINISHED)
    with either(holds_pool) as (shared, alone):
        with shared:
            (pool + Pool.BUSY).update_shared("xchg", 0)
        with alone:
            ir.call("PyMem_RawFree", None, memory.value)
    with when(interpreter.value.differs(0)):
        ir.call("PyEval_RestoreThread", None, interpreter.value)


def _start_worker(pool: Pointer, worker: Pointer) -> None:
    """Start a worker. If the system refuses a thread, the job runs on those that there are."""
    worker[Thread.STATE], worker[Thread.RANK] = _IDLE, pool[Pool.WORKERS] + 1
    for lock in (Thread.OFFERED, Thread.FINISHED):
        with when(worker[lock].equals(0)):
            worker[lock] = _api("PyThread_allocate_lock")
    with when(worker[Thread.OFFERED].differs(0) & worker[Thread.FINISHED].differs(0)):
        for lock in (Thread.OFFERED, Thread.FINISHED):
            _api("PyThread_acquire_lock", worker[lock], constant(0, int32))
        entry = ir.builder.get().module.globals["work"]
        started = _api("PyThread_start_new_thread", entry, worker).cast(int32).differs(-1)
        pool[Pool.WORKERS] += started.cast(int64)


def _work(thread: Pointer) -> None:
    with while_(lambda: constant(1, ir.MASK)):
        _wait(thread, _IDLE, Thread.OFFERED)
        prefetch_span(_follow(thread, Thread.CALL), RECORD_WORDS)
        with when((thread + Thread.STATE).replace_shared(_OFFERED, _RUNNING)):
            _load_float_mode(_follow(thread, Thread.CALL) + _Call.FLOAT_MODE)
            ir.call(
                "drain",
                None,
                _follow(thread, Thread.CALL),
                _follow(thread, Thread.WORKSPACE),
                thread[Thread.RANK],
            )
            _announce(thread, _IDLE, Thread.FINISHED)


def _save_float_mode(word: Pointer) -> None:
    """Save the caller's rounding and flushing modes for the workers, or bits would depend on the thread."""
    if ir.target.get().is_x86:
        ir.call("llvm.x86.sse.stmxcsr", None, word)
    elif ir.target.get().is_arm:
        word[0] = _api("llvm.aarch64.get.fpcr")


def _load_float_mode(word: Pointer) -> None:
    if ir.target.get().is_x86:
        ir.call("llvm.x86.sse.ldmxcsr", None, word)
    elif ir.target.get().is_arm:
        ir.call("llvm.aarch64.set.fpcr", None, word[0])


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
        _api("PyThread_acquire_lock", lock, constant(1, int32))


def _announce(thread: Pointer, state: int, lock: int) -> None:
    with when(((thread + Thread.STATE).update_shared("xchg", state) & _ASLEEP).differs(0)):
        ir.call("PyThread_release_lock", None, thread[lock])


def _drain(call: Pointer, workspace: Pointer, rank: Value) -> None:
    """Run tasks until none is left.

    Claims are dealt out in turn, so a thread finds in its cache what it read in the last such product.
    One that has finished its own takes those that the others have not begun.
    """
    job, team, status = _follow(call, _Call.JOB), call[_Call.TEAM], _follow(call, _Call.STATUS)
    claims = (job[Header.TASKS] - 1) // job[Header.GRAIN] + 1
    ir.call("run_claim", None, call, workspace, rank)
    with loop(ir.select(claims > team, team, 0)) as turn:
        owner = (rank + turn) % team
        rounds = _follow(call, _Call.ROUNDS) + owner * RECORD_WORDS
        with while_(lambda: (rounds.load_shared() * team + owner < claims) & status.load_shared().equals(0)):
            ir.call("run_claim", None, call, workspace, rounds.update_shared("add", 1) * team + owner)


def _run_claim(call: Pointer, workspace: Pointer, claim: Value) -> None:
    job, given, status = _follow(call, _Call.JOB), call + _Call.WORDS, _follow(call, _Call.STATUS)
    tasks, grain, views, axes = (
        job[field] for field in (Header.TASKS, Header.GRAIN, Header.VIEWS, Header.AXES)
    )
    words, ranges = stack(int64, job[Header.WORDS]), stack(int64, 2 * axes)
    rows, row_words = job + Header.END, views + Row.JUMPS
    signature = llvm.FunctionType(llvm.VoidType(), [POINTER] * 5)
    task = ir.builder.get().inttoptr(job[Header.TASK].ref, llvm.PointerType(signature))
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
        ir.builder.get().call(task, [argument.ref for argument in arguments])
