"""Statements in NumPy, CuPy and JAX, each raced against itself without anymul.

They are text for `timeit`, since `accelerate()` leaves alone the calls that anymul's own modules make.
"""

from __future__ import annotations

import contextlib
import importlib
import timeit
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import anymul
from anymul.backends.base import Device
from anymul.bench.report import duration
from anymul.timing import Stopwatch, race, wait_for_idle_threads

HEADINGS = ("name", "plain", "anymul", "speed", "statement")
WIDTHS = (16, 8, 8, 7, 0)
_SMALL_SIDE = 48
_MODULES = {"numpy": "numpy", "cupy": "cupy", "jax": "jax.numpy"}


class Statement(NamedTuple):
    """An expression of the random arrays `a` and `b`. `xp` is the library's module."""

    library: str
    text: str
    dtype: str
    shape: tuple[int, ...]


_STEP = "gradient_step(a, b)"
_EINSUM = "xp.einsum('ij,jk->ik', a, b)"
_TENSORDOT = "xp.tensordot(a, b[0, 0], (1, 0))"
TABLES = {
    ("accelerate", "cpu"): {
        "matrix-power": Statement("numpy", "xp.linalg.matrix_power(a, 4)", "int64", (700, 700)),
        "wrapping-power": Statement("numpy", "xp.linalg.matrix_power(a, 100)", "int64", (400, 400)),
        "half-dot": Statement("numpy", "xp.dot(a, b)", "float16", (300, 300)),
        "einsum": Statement("numpy", _EINSUM, "float64", (400, 400)),
        "row-dots": Statement("numpy", "xp.einsum('ij,ij->i', a, b)", "float64", (20_000, 64)),
        "tensordot": Statement("numpy", _TENSORDOT, "float64", (48, 48, 48, 48)),
        "stacks": Statement("numpy", "a @ b", "float64", (100_000, 4, 4)),
        "small": Statement("numpy", "a @ b", "float64", (6, 6)),
        "small-dot": Statement("numpy", "a.dot(b)", "float64", (6, 6)),
        "small-einsum": Statement("numpy", _EINSUM, "float64", (6, 6)),
        "with-lapack": Statement("numpy", "xp.linalg.qr(a @ b).R", "float64", (800, 800)),
    },
    ("accelerate", "cuda"): {
        "float32": Statement("cupy", "a @ b", "float32", (4096, 4096)),
        "dot": Statement("cupy", "xp.dot(a, b.T)", "float32", (4096, 4096)),
        "tensordot": Statement("cupy", _TENSORDOT, "float32", (64, 64, 64, 64)),
        "small": Statement("cupy", "a @ b", "float32", (6, 6)),
    },
    ("jit", "cpu"): {
        "gradient": Statement("jax", _STEP, "float32", (1024, 1024)),
        "integers": Statement("jax", "product(a, b)", "int32", (512, 512)),
        "stacks": Statement("jax", "mapped(a, b)", "float32", (100_000, 4, 4)),
        "small": Statement("jax", _STEP, "float32", (16, 16)),
    },
    ("jit", "cuda"): {
        "gradient": Statement("jax", _STEP, "float32", (4096, 4096)),
        "small": Statement("jax", _STEP, "float32", (128, 128)),
    },
}


class Result(NamedTuple):
    name: str
    statement: str
    plain_seconds: float
    seconds: float
    agrees: bool

    def row(self) -> list[str]:
        speed = f"{self.plain_seconds / self.seconds:.2f}x" if self.agrees else "WRONG"
        return [self.name, duration(self.plain_seconds), duration(self.seconds), speed, self.statement]


def measure(name: str, statement: Statement, device: Device, budget: float, small: bool) -> Result:
    """Check that both ways give one result, and time them in about `budget` seconds."""
    library, text, dtype, shape = statement
    shape = tuple(min(n, _SMALL_SIDE) for n in shape) if small else shape
    xp, generator = importlib.import_module(_MODULES[library]), np.random.default_rng(0)
    host = generator.standard_normal((2, *shape), np.float32) * (4 if "int" in dtype else 1)
    results, stopwatches = [], {}
    with _on(library, device):
        shared = {"xp": xp, "a": xp.asarray(host[0].astype(dtype)), "b": xp.asarray(host[1].astype(dtype))}
        for contender in ("plain", "anymul"):
            is_ours = contender == "anymul"
            names = shared | (_jitted(is_ours) if library == "jax" else {})
            context: Any = partial(anymul.accelerate, library)
            context = context if is_ours and library != "jax" else contextlib.nullcontext
            with context():
                result = eval(text, names)
            results.append(np.asarray(result.get() if library == "cupy" else result, np.float64))
            stopwatches[contender] = _stopwatch(statement, names, context)
        seconds = race(stopwatches, budget, wait_for_idle_threads)
    tolerance = 0 if "int" in dtype else np.finfo(dtype).eps ** 0.5
    agrees = bool(np.abs(results[1] - results[0]).max() <= tolerance * np.abs(results[0]).max())
    return Result(name, f"{text}, {dtype} {shape}", seconds["plain"], seconds["anymul"], agrees)


def _on(library: str, device: Device) -> Any:
    """Return a context in which the library works on the device."""
    module = importlib.import_module(library)
    if library == "jax":
        return module.default_device(module.devices(device.kind)[device.index])
    return module.cuda.Device(device.index) if library == "cupy" else contextlib.nullcontext()


def _stopwatch(statement: Statement, names: dict[str, Any], context: Any) -> Stopwatch:
    text = f"{statement.text}.block_until_ready()" if statement.library == "jax" else statement.text
    timer = timeit.Timer(text, globals=names)
    wait = names["xp"].cuda.Device().synchronize if statement.library == "cupy" else lambda: None

    def stopwatch(untimed: int, timed: int) -> float:
        with context():
            timer.timeit(untimed)
            wait()
            start = timeit.default_timer()
            timer.timeit(timed)
            wait()
            return (timeit.default_timer() - start) / timed

    return stopwatch


def _jitted(is_ours: bool) -> dict[str, Any]:
    """Return the functions of JAX's statements, on anymul's product or on JAX's at full precision."""
    import jax

    product = anymul.matmul if is_ours else partial(jax.numpy.matmul, precision="highest")

    def loss(x: Any, weight: Any) -> Any:
        return jax.numpy.square(product(x, weight)).mean()

    def gradient_step(x: Any, weight: Any) -> Any:
        """Return a mix of both gradients, which takes one product forward and two backward."""
        by_x, by_weight = jax.grad(loss, (0, 1))(x, weight)
        return by_x - by_weight

    functions = {"gradient_step": gradient_step, "product": product, "mapped": jax.vmap(product)}
    return {name: jax.jit(function) for name, function in functions.items()}
