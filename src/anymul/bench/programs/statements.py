"""Statements in an array library, each raced against the same work done by anymul.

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
_MODULES = {"numpy": "numpy", "cupy": "cupy", "jax": "jax.numpy", "torch": "torch"}


class Statement(NamedTuple):
    """An expression of the random arrays `a` and `b`. `xp` is the library's module."""

    library: str
    text: str
    dtype: str
    shape: tuple[int, ...]
    rewritten: str = ""  # with anymul's functions, where the text is not simply accelerated
    shape_of_b: tuple[int, ...] = ()  # if it is not `a`'s


def _einsum(subscripts: str, *shapes: tuple[int, ...]) -> Statement:
    call = f"einsum({subscripts!r}, a, b)"
    return Statement("numpy", f"xp.{call}", "float64", shapes[0], f"anymul.{call}", shapes[-1])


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
    ("rewritten", "cpu"): {
        "column-dots": _einsum("ij,ij->j", (2000, 2000)),
        "tensor-vector": _einsum("ijk,j->ik", (160, 160, 160), (160,)),
        "trace": _einsum("ij,ji->", (2000, 2000)),
        "scaled-gram": Statement(
            "numpy", "0.5 * (a @ a.T)", "float64", (600, 10_000), "anymul.gemm(a, a.T, alpha=0.5)", (1,)
        ),
        "log": Statement(
            "numpy",
            "xp.log((a @ b) ** 2 + 1)",
            "float64",
            (256, 128),
            "anymul.matmul(a, b, epilogue=log_of_square)",
            (128, 128),
        ),
        "gelu": Statement(
            "torch",
            "xp.nn.functional.gelu(xp.nn.functional.linear(a, b))",
            "bfloat16",
            (256, 512),
            "anymul.linear(a, b, activation='gelu')",
            (1024, 512),
        ),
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


@anymul.epilogue
def _log_of_square(acc: Any) -> Any:
    return anymul.ops.log(acc * acc + 1)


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
    library, text, dtype, shape, rewritten, shape_of_b = statement
    shapes = [tuple(min(n, _SMALL_SIDE) if small else n for n in x) for x in (shape, shape_of_b or shape)]
    xp, generator = importlib.import_module(_MODULES[library]), np.random.default_rng(0)
    host = [generator.standard_normal(x, np.float32) * (4 if "int" in dtype else 1) for x in shapes]
    results, stopwatches = [], {}
    with _on(library, device):
        a, b = (xp.asarray(x, dtype=getattr(xp, dtype)) for x in host)
        shared = {"xp": xp, "a": a, "b": b, "anymul": anymul, "log_of_square": _log_of_square}
        for contender in ("plain", "anymul"):
            is_ours = contender == "anymul"
            names = shared | (_jitted(is_ours) if library == "jax" else {})
            context: Any = partial(anymul.accelerate, library)
            context = context if is_ours and library != "jax" and not rewritten else contextlib.nullcontext
            chosen = statement._replace(text=rewritten) if is_ours and rewritten else statement
            with context():
                result = eval(chosen.text, names)
            result = result.get() if library == "cupy" else result.double() if library == "torch" else result
            results.append(np.asarray(result, np.float64))
            stopwatches[contender] = _stopwatch(chosen, names, context)
        seconds = race(stopwatches, budget, wait_for_idle_threads)
    tolerance = 0 if "int" in dtype else float(xp.finfo(a.dtype).eps) ** 0.5
    agrees = bool(np.abs(results[1] - results[0]).max() <= tolerance * np.abs(results[0]).max())
    return Result(name, f"{text}, {dtype} {shapes[0]}", seconds["plain"], seconds["anymul"], agrees)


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
