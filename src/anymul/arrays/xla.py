"""Launches from inside an XLA program, the one place where JAX lends out its stream and fresh memory."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import jax

from anymul.arrays.base import Array, Hosted
from anymul.arrays.jax_private import buffer_address, buffer_callback
from anymul.backends.base import Launch


def hosted(launch: Launch, result: jax.ShapeDtypeStruct, scratch: int) -> Hosted:
    """Return the launch as an XLA program, which hands it every array aligned and in C order."""
    outputs = [result, jax.ShapeDtypeStruct((scratch,), "uint8")] if scratch else [result]
    # Numbers cannot be the program's arguments, which would put them on the device.
    waiting: list[Sequence[float]] = []
    one_at_a_time = threading.Lock()

    def callback(context: Any, written: list[Any], a: Any, b: Any, *extras: Any) -> None:
        left, right, product = map(buffer_address, (a, b, written[0]))
        rest = (*map(buffer_address, extras), *(waiting.pop() if waiting else ()))
        launch(context.stream, left, right, product, buffer_address(written[1]) if scratch else None, *rest)

    program = jax.jit(lambda *arrays: buffer_callback(callback, outputs)(*arrays)[0])

    def run(arrays: Sequence[Array], scalars: Sequence[float]) -> Array:
        if not scalars:
            return program(*arrays)
        with one_at_a_time:
            waiting[:] = [scalars]
            product = program(*arrays)
            # XLA usually calls back before it returns. If not, these numbers must stay until it has.
            return product.block_until_ready() if waiting else product

    return run
