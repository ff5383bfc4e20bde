"""Races a call against the user's own way. Both are text, or `accelerate()` would leave them alone."""

from __future__ import annotations

import contextlib
import importlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import anymul
from anymul import timing
from anymul.accuracy.grouped import uneven_offsets
from anymul.backends.base import Device
from anymul.bench.functions.cases import Case
from anymul.core import dtypes

_MODULES = {"jax": "jax.numpy", "jit": "jax.numpy", "dask": "dask.array"}
_NEW_SHAPES = 24  # in a case with changing shapes, after as many others that are not timed

Operands = dict[str, Any]


class Result(NamedTuple):
    case: str
    plain_seconds: float
    seconds: float
    agrees: bool

    @property
    def speed(self) -> float:
        return self.plain_seconds / self.seconds


class Namespace:
    """Makes one library's arrays on a device, and waits for them."""

    def __init__(self, name: str, device: Device) -> None:
        self.name, self.device, self.is_jax = name, device, name in ("jax", "jit")
        self.xp: Any = importlib.import_module(_MODULES.get(name, name))
        self.names: dict[str, Any] = {"xp": self.xp, "anymul": anymul, "least": self._least}
        for module in ("scipy",) * (name == "numpy") + ("jax",) * self.is_jax:
            self.names[module] = importlib.import_module(module)
        self._pools: dict[tuple[str, int], Any] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Make the device the library's current one, and keep its floats at full precision."""
        with contextlib.ExitStack() as stack:
            if self.is_jax:
                jax = self.names["jax"]
                stack.enter_context(jax.default_device(jax.devices(self.device.kind)[self.device.index]))
                stack.enter_context(jax.default_matmul_precision("highest"))
                stack.enter_context(jax.enable_x64())
            elif self.name == "cupy":
                stack.enter_context(self.xp.cuda.Device(self.device.index))
            yield

    def put(self, host: np.ndarray, dtype: str) -> Any:
        if self.name == "torch":
            return self.xp.as_tensor(host, device=str(self.device)).to(getattr(self.xp, dtype))
        return (np if self.name == "dask" else self.xp).asarray(host).astype(dtypes.named(dtype).numpy)

    def drawn(self, index: int, shape: Sequence[int], dtype: str) -> Any:
        """Return the start of an array that is kept, since drawing one takes longer than multiplying it."""
        size = math.prod(shape)
        if len(self._pools.get((dtype, index), ())) < size:
            period = np.random.default_rng(index).standard_normal(min(size, 2**20 + 7), np.float32)
            tile = (np if self.name == "dask" else self.xp).tile
            self._pools[dtype, index] = tile(self.put(period * 2, dtype), (-(-size // len(period)),))
        array = self._pools[dtype, index][:size].reshape(tuple(shape))
        return self.xp.from_array(array, (-(-shape[0] // 2), *shape[1:])) if self.name == "dask" else array

    def host(self, array: Any) -> np.ndarray:
        if self.name == "torch":
            array = array.cpu() if array.is_complex() else array.double().cpu()
        return np.asarray(array.get() if self.name == "cupy" else array).astype(complex)

    def wait(self) -> None:
        if self.name == "cupy":
            self.xp.cuda.Device().synchronize()
        elif self.name == "torch" and self.device.kind == "cuda":
            self.xp.cuda.synchronize(self.device.index)

    def function(self, text: str, parameters: Sequence[str]) -> Callable[..., Any]:
        """Return the expression as a function. Its result is computed, though on a GPU maybe not yet."""
        function = eval(f"lambda {', '.join(parameters)}: {text}", self.names)
        if self.name == "dask":
            return lambda *operands: function(*operands).compute()
        function = self.names["jax"].jit(function) if self.name == "jit" else function
        return (lambda *operands: function(*operands).block_until_ready()) if self.is_jax else function

    def _least(self, values: Any, k: int) -> Any:
        """Return each row's k least values, by way of their indices, which a search must give too."""
        if k == 1:
            indices = values.argmin(1)[:, None]
        elif self.is_jax:
            return abs(self.names["jax"].lax.top_k(-values, k)[0])
        else:
            indices = values.argpartition(k, 1)[:, :k]
        return self.xp.sort(abs(self.xp.take_along_axis(values, indices, 1)), 1)


def _operands(case: Case, library: Namespace, m: int, shared: Operands) -> Operands:
    """Return the values of the expressions' names. `shared` holds those that do not depend on `m`."""
    race, lengths = case.race, case.lengths | {"m": m}
    found = {
        name: library.drawn(i, [lengths[x] for x in term], race.dtype)
        for i, (name, term) in enumerate(zip("abc", race.operands.split(","), strict=False))
    }
    if "int4" in race.ours and not shared:
        shared["int4"] = anymul.quantize(found["b"], "int4")
        shared["b"] = shared["int4"].dequantize()
    if "offsets" in race.ours:
        ends = uneven_offsets(lengths["g"], m)
        found |= {"offsets": library.put(ends, "int32"), "starts": [0, *ends.tolist()], "ends": ends.tolist()}
    return found | shared


def measure(case: Case, library: Namespace, budget: float) -> Result:
    """Check that the ways agree, and time them in about `budget` seconds."""
    most, shared = case.lengths["m"], dict[str, Any]()
    others_m = np.setdiff1d(np.arange(most // 8 + 1, max(most, most // 8 + 2 + 2 * _NEW_SHAPES)), most)
    rows = np.random.default_rng(0).permutation(others_m)[: 2 * _NEW_SHAPES]
    with library.active():
        first, *others = (
            _operands(case, library, m, shared) for m in [most, *rows.tolist() * case.is_changing]
        )
        texts = {"anymul": case.race.ours or case.theirs[0], **{text: text for text in case.theirs}}
        functions = {name: library.function(text, [*first]) for name, text in texts.items()}

        def timed(name: str, untimed: Sequence[Operands], counted: Sequence[Operands]) -> tuple[float, Any]:
            function, is_accelerated = functions[name], name == "anymul" and not case.race.ours
            with anymul.accelerate(library.name) if is_accelerated else contextlib.nullcontext():
                for operands in untimed:
                    function(*operands.values())
                library.wait()
                start = time.perf_counter()
                for operands in counted:
                    result = function(*operands.values())
                library.wait()
                return (time.perf_counter() - start) / len(counted), result

        ours, theirs = (_sample(library, timed(name, [], [first])[1]) for name in [*texts][:2])
        tolerance = 0.02 if case.race.dtype == "bfloat16" else 1e-3
        agrees = bool(abs(ours - theirs).max() <= tolerance * abs(theirs).max())
        pause = library.wait if library.device.kind == "cuda" else timing.wait_for_idle_threads
        if case.is_changing:
            half, seconds = len(others) // 2, {}
            for name in texts:
                pause()
                seconds[name] = timed(name, others[:half], others[half:])[0]
        else:

            def stopwatch(name: str, untimed: int, counted: int) -> float:
                return timed(name, [first] * untimed, [first] * counted)[0]

            seconds = timing.race({name: partial(stopwatch, name) for name in texts}, budget, pause)
    own = seconds.pop("anymul")
    return Result(str(case), min(seconds.values()), own, agrees)


def _sample(library: Namespace, result: Any) -> np.ndarray:
    flat = result.reshape(-1)
    return library.host(flat[:: 1 + len(flat) // 4099])
