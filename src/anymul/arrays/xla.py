"""Launches from inside an XLA program, the one place where JAX lends out its stream and fresh memory."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax

from anymul.arrays.base import Array, Hosted
from anymul.arrays.jax_private import buffer_address, buffer_callback
from anymul.backends.base import Launch
from anymul.core.operands import arguments


def custom_call(
    start: Callable[..., object], result: jax.ShapeDtypeStruct, scratch: int
) -> Callable[..., Array]:
    """Return a function to trace, for which XLA runs `start(context, result's buffer, *addresses)`.

    The addresses are those of a launch. XLA hands over every array aligned and in C order.
    """
    outputs = [result, jax.ShapeDtypeStruct((scratch,), "uint8")] if scratch else [result]

    def callback(context: Any, written: list[Any], a: Any, b: Any, *extras: Any) -> None:
        addresses = [*map(buffer_address, (a, b, written[0], *extras))]
        start(context, written[0], *arguments(addresses, buffer_address(written[1]) if scratch else None))

    return lambda *arrays: buffer_callback(callback, outputs)(*arrays)[0]


def hosted(launch: Launch, result: jax.ShapeDtypeStruct, scratch: int) -> Hosted:
    """Return the launch as an XLA program of its own."""
    # Numbers cannot be the program's arguments, which would put them on the device.
    waiting: list[Sequence[float]] = []
    one_at_a_time = threading.Lock()

    def start(context: Any, _: Any, *addresses: int | None) -> None:
        launch(context.stream, *addresses, *(waiting.pop() if waiting else ()))

    program = jax.jit(custom_call(start, result, scratch))

    def run(arrays: Sequence[Array], scalars: Sequence[float]) -> Array:
        if not scalars:
            return program(*arrays)
        with one_at_a_time:
            waiting[:] = [scalars]
            product = program(*arrays)
            # XLA usually calls back before it returns. If not, these numbers must stay until it has.
            return product.block_until_ready() if waiting else product

    return run
