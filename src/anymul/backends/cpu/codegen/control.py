"""Functions, loops and branches in generated code."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from llvmlite import ir as llvm

from anymul.backends.cpu.codegen.ir import POINTER, Index, Value, builder, lift, llvm_type
from anymul.backends.cpu.codegen.memory import Pointer
from anymul.core.dtypes import int64


@contextmanager
def function(
    module: llvm.Module, name: str, *parameters: type, returns: llvm.Type | None = None
) -> Iterator[list[Any]]:
    """Define a function. Each parameter is a `Pointer` to words or a `Value` of one."""
    kinds = [POINTER if kind is Pointer else llvm_type(int64) for kind in parameters]
    defined = llvm.Function(module, llvm.FunctionType(returns or llvm.VoidType(), kinds), name)
    defined.attributes.add("nounwind")
    # The entry block is kept for stack slots, which LLVM turns into registers only there.
    entry, body = defined.append_basic_block(), defined.append_basic_block()
    llvm.IRBuilder(entry).branch(body)
    token = builder.set(llvm.IRBuilder(body))
    try:
        yield [kind(argument, int64) for kind, argument in zip(parameters, defined.args, strict=True)]
        if not builder.get().block.is_terminated:
            leave()
    finally:
        builder.reset(token)


def leave(result: Any = None) -> None:
    """Return from the function."""
    if result is None:
        builder.get().ret_void()
    else:
        builder.get().ret(result)


@contextmanager
def loop(stop: Index, step: Index = 1, start: Index = 0) -> Iterator[Value]:
    """`for index in range(start, stop, step)`, for a positive step."""
    emit, first = builder.get(), lift(start)
    before, body, after = emit.block, emit.append_basic_block(), emit.append_basic_block()
    emit.cbranch((first < stop).ref, body, after)
    emit.position_at_end(body)
    index = Value(emit.phi(first.ref.type), int64)
    yield index
    following = index.like(emit.add(index.ref, lift(step).ref, flags=["nsw"]))
    index.ref.add_incoming(first.ref, before)
    index.ref.add_incoming(following.ref, emit.block)
    emit.cbranch((following < stop).ref, body, after)
    emit.position_at_end(after)


def each(stop: Index, step: int = 1) -> Iterator[Index]:
    """A `range` for a `for` statement: unrolled if `stop` is an int, and else a generated loop."""
    if isinstance(stop, int):
        yield from range(0, stop, step)
    else:
        with loop(stop, step) as index:
            yield index


@contextmanager
def while_(condition: Callable[[], Value]) -> Iterator[None]:
    emit = builder.get()
    test = emit.append_basic_block()
    emit.branch(test)
    emit.position_at_end(test)
    with when(condition()):
        yield
        emit.branch(test)


def when(condition: Value) -> AbstractContextManager[Any]:
    return builder.get().if_then(condition.ref)


def either(condition: Value) -> AbstractContextManager[Any]:
    """`with either(condition) as (then, otherwise)`, each of which is entered in turn."""
    return builder.get().if_else(condition.ref)


def first_of(cases: Sequence[tuple[Value, Callable[[], None]]], otherwise: Callable[[], None]) -> None:
    """Generate `if`, `elif` and `else`, from each case's condition and the generator of its body."""
    if not cases:
        return otherwise()
    with either(cases[0][0]) as (yes, no):
        with yes:
            cases[0][1]()
        with no:
            first_of(cases[1:], otherwise)


def choose(condition: Value, yes: Callable[[], Value], no: Callable[[], Value]) -> Value:
    """`yes() if condition else no()`."""
    emit, outcomes = builder.get(), []
    with either(condition) as branches:
        for branch, compute in zip(branches, (yes, no), strict=True):
            with branch:
                outcomes.append((compute(), emit.block))
    merged = emit.phi(outcomes[0][0].ref.type)
    for value, block in outcomes:
        merged.add_incoming(value.ref, block)
    return outcomes[0][0].like(merged)
