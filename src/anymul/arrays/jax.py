"""JAX arrays. Concrete ones go to anymul's kernels; traced or sharded ones go to `anymul.jax`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, get_abstract_mesh

from anymul import backends
from anymul.arrays import jax_private, xla
from anymul.arrays.base import Array, ForeignDevice, Hosted, Library
from anymul.backends.base import Device, Launch
from anymul.core import dtypes, front_ends
from anymul.core.dtypes import DType
from anymul.core.problem import View, dense
from anymul.core.symbolic import deferred

_foreign = cache(ForeignDevice)


def _platform(array: Array) -> str | None:
    """Return the kind of device that holds the array, or None if a kernel cannot take it as it is.

    That is so if it is traced or weakly typed, or if JAX would give its product a sharding.
    """
    if isinstance(array, jax_private.Tracer) or array.weak_type or get_abstract_mesh().size > 1:
        return None
    return _only_platform(array.sharding)


@lru_cache
def _only_platform(sharding: Any) -> str | None:
    place, *others = sharding.device_set
    is_typed = isinstance(sharding, NamedSharding) and AxisType.Explicit in sharding.mesh.axis_types
    return None if others or (is_typed and any(sharding.spec)) else place.platform


def available(dtype: DType) -> np.dtype[Any]:
    """Return the dtype as JAX names it. Raises for a 64-bit type that JAX would silently narrow."""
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
        order = jax_private.axis_order(array) if platform == "cpu" else ()
        return array.dtype, array.sharding, jax.config.jax_enable_x64, array.shape, order

    address = staticmethod(jax_private.address)

    def owns(self, array: object) -> bool:
        return isinstance(array, jax.Array)

    def front_end(self, arrays: Sequence[Array]) -> Callable[..., Array] | None:
        ours = [*filter(self.owns, arrays)]
        # Of arrays on two devices, JAX moves those that are not committed, and refuses the others.
        in_one_place = all(map(_platform, ours)) and len(set().union(*(x.devices() for x in ours))) == 1
        return None if in_one_place else self.unfused

    def device(self, array: Array) -> Device:
        (place,) = array.devices()
        if place.platform == "cpu":
            return backends.find("cpu")
        if "cuda" in place.client.platform_version.lower():
            return backends.find(f"cuda:{place.local_hardware_id}")
        return _foreign(place.platform, place.id)

    def view(self, array: Array) -> View:
        order = None if self.keeps_stream(self.device(array)) else jax_private.axis_order(array)
        return dense(dtypes.parse(array.dtype), array.shape, order)

    def view_like(self, template: View, shape: tuple[int, ...], strides: Sequence[int]) -> View:
        """In the place of strides, the signature holds the order of the axes."""
        return dense(template.dtype, shape, tuple(strides))

    def adopt(self, array: object) -> Array:
        if hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray):
            return jnp.from_dlpack(array)
        with jax.default_device(jax.devices("cpu")[0]):  # `device=` would commit it, and so the result
            return jnp.asarray(array)

    @deferred
    def allocator(self, view: View, device: Device) -> Callable[[Array], Array]:
        shape, dtype = view.shape, available(view.dtype)
        # The operand is an argument so that the result takes its device and commitment.
        return jax.jit(lambda like: jnp.zeros(shape, dtype), keep_unused=True)

    def assign(self, out: Array, values: Array) -> None:
        assert values == 0, "`out` is refused, so only a new array is assigned to, and it starts as zeros"

    def keeps_stream(self, device: Device) -> bool:
        return device.kind == "cuda"

    def host(self, launch: Launch, result: View, scratch: int) -> Hosted:
        return xla.hosted(launch, jax.ShapeDtypeStruct(result.shape, available(result.dtype)), scratch)

    def around(self, run: Callable[..., Array], device: Device) -> Callable[..., Array]:
        def placed(a: Array, b: Array, out: Array, epilogue: Any) -> Array:
            """Run at once, even inside `jit`, for a result that is committed only if an input is."""
            (place,) = a.devices()
            with jax_private.outside_any_trace(), jax.default_device(place):
                result = run(a, b, out, epilogue)
                if not result.committed and any(
                    x.committed for x in (b, *(epilogue.arrays if epilogue else ()))
                ):
                    return jax.device_put(result, place)
                return result

        return placed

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
