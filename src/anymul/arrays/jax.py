"""JAX arrays. Concrete ones go to anymul's kernels; traced or sharded ones go to `jnp.matmul`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from anymul import backends
from anymul.arrays import xla
from anymul.arrays.base import Array, ForeignDevice, Hosted, Library
from anymul.backends.base import Device, Launch
from anymul.core import dtypes, front_ends
from anymul.core.dtypes import DType
from anymul.core.problem import View, dense
from anymul.core.symbolic import deferred

_foreign = cache(ForeignDevice)


def _platform(array: Array) -> str | None:
    """The kind of device that holds the array, or None if it is traced or spread over several."""
    return None if isinstance(array, jax.core.Tracer) else _only_platform(array.sharding)


@lru_cache
def _only_platform(sharding: Any) -> str | None:
    place, *others = sharding.device_set
    return None if others else place.platform


def available(dtype: DType) -> np.dtype[Any]:
    """The dtype as JAX names it. JAX itself would put a 32-bit type in the place of one that it lacks."""
    if jax.dtypes.canonicalize_dtype(dtype.numpy) != dtype.numpy:
        raise TypeError(f"matmul: the result would be {dtype}, which JAX has only with jax_enable_x64")
    return dtype.numpy


class JAX(Library):
    name = "JAX"
    out_of_memory = jax.errors.JaxRuntimeError
    has_layouts = False

    @property
    def default_float(self) -> DType:  # type: ignore[override]
        return dtypes.parse(jnp.result_type(float))

    @staticmethod
    def signature(array: Array) -> Hashable:
        if not (platform := _platform(array)):
            return JAX.name
        # The layout is slow to read, and only the CPU's kernels meet an array in any but C order.
        order = array.format.layout.major_to_minor if platform == "cpu" else ()
        return array.dtype, array.sharding, jax.config.jax_enable_x64, array.shape, order

    @staticmethod
    def address(array: Array) -> int:
        """The array is waited for, since JAX computes ahead of the caller even on the CPU."""
        return array.block_until_ready().unsafe_buffer_pointer()

    def owns(self, array: object) -> bool:
        return isinstance(array, jax.Array)

    def front_end(self, arrays: Sequence[Array]) -> Callable[..., Array] | None:
        return None if all(_platform(array) for array in arrays if self.owns(array)) else self.unfused

    def device(self, array: Array) -> Device:
        (place,) = array.devices()
        if place.platform == "cpu":
            return backends.find("cpu")
        if "cuda" in place.client.platform_version.lower():
            return backends.find(f"cuda:{place.local_hardware_id}")
        return _foreign(place.platform, place.id)

    def view(self, array: Array) -> View:
        order = None if self.keeps_stream(self.device(array)) else array.format.layout.major_to_minor
        return dense(dtypes.parse(array.dtype), array.shape, order)

    def view_like(self, template: View, shape: tuple[int, ...], strides: Sequence[int]) -> View:
        """In the place of strides, the signature holds the order of the axes."""
        return dense(template.dtype, shape, tuple(strides))

    def adopt(self, array: object) -> Array:
        if hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray):
            return jnp.from_dlpack(array)
        return jnp.asarray(array, device=jax.devices("cpu")[0])

    @deferred
    def allocator(self, view: View, device: Device) -> Callable[[Array], Array]:
        shape, dtype = view.shape, available(view.dtype)
        maker = cache(lambda sharding: jax.jit(lambda: jnp.zeros(shape, dtype), out_shardings=sharding))
        return lambda like: maker(like.sharding)()

    def assign(self, out: Array, values: Array) -> None:
        assert values == 0, "`out` is refused, so only a new array is assigned to, and it starts as zeros"

    def keeps_stream(self, device: Device) -> bool:
        return device.kind == "cuda"

    def host(self, launch: Launch, result: View, scratch: int) -> Hosted:
        return xla.hosted(launch, jax.ShapeDtypeStruct(result.shape, available(result.dtype)), scratch)

    def around(self, run: Callable[..., Array], device: Device) -> Callable[..., Array]:
        def eagerly(*given: Any) -> Array:
            # Arrays may be concrete inside `jit`, where a new one would otherwise be traced.
            with jax.core.eval_context():
                return run(*given)

        return eagerly

    def cast(self, array: Array, dtype: DType) -> Array:
        if jnp.iscomplexobj(array) and dtype.kind not in "cb":
            array = array.real  # which `asarray` would take with a warning
        return jnp.asarray(array, jax.dtypes.canonicalize_dtype(dtype.numpy))

    def check_writable(self, out: Array) -> None:
        raise TypeError("matmul: JAX arrays cannot be changed, so there is no out= for them")

    def promote(self, a: DType, b: DType) -> DType:
        if a in dtypes.FP8 or b in dtypes.FP8:
            return dtypes.promote(a, b)
        return dtypes.parse(jnp.result_type(a.numpy, b.numpy))

    def multiplies(self, dtype: DType, device: Device) -> bool:
        return not device.kernels or not (dtype.is_exact or dtype in dtypes.FP8)

    def matmul(self, a: Array, b: Array) -> Array:
        return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)

    def unfused(self, *arguments: Any, **options: Any) -> Array:
        return front_ends.load("jax").matmul(*arguments, **options)


LIBRARY = JAX()
