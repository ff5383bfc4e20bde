"""What the primitive becomes in an XLA program: a custom call that launches a kernel, or XLA's product."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from anymul import api, backends, settings
from anymul.arrays import jax_private, xla
from anymul.arrays.base import Array, Library
from anymul.arrays.jax import JAX, LIBRARY
from anymul.backends.base import Device, Launch, Unavailable, require
from anymul.core import dtypes, forking
from anymul.core.options import Options
from anymul.core.problem import View, dense
from anymul.dispatch import selection, vendors
from anymul.dispatch.calls import Call, Variant
from anymul.dispatch.plan import Plan

# Multiplications of floats that XLA finishes in about the time that its call into Python takes.
_SMALL = {"cpu": 2**21, "cuda": 2**30}
_SLOWNESS = 16  # of XLA's integer products, beside its floats'
_PER_MATRIX = 2**14  # multiplications, in whose time XLA starts on one matrix of a stack


class Views(JAX):
    """Arrays while a program is compiled, when each is only its `View`."""

    signature = staticmethod(lambda view: (view.shape, view.strides))  # type: ignore[assignment]
    view_like, around, keeps_stream = Library.view_like, Library.around, Library.keeps_stream  # type: ignore[assignment]

    def view(self, array: View) -> View:
        return array

    def allocator(self, view: View, device: Device) -> Callable[[Array], Array]:
        return lambda like: view


def keeping_64_bits(options: Options) -> contextlib.AbstractContextManager[Any]:
    """Return the context for a rule. An epilogue's sums may have 64 bits while JAX's arrays have 32."""
    is_wide = dtypes.named(options.dtype).real.itemsize == 8
    return jax.enable_x64(True) if is_wide else contextlib.nullcontext()


def by_xla(a: Array, b: Array, *, options: Options) -> Array:
    """Return the product of two stacks in JAX's own operations, at full precision."""
    dtype = dtypes.named(options.dtype)
    with keeping_64_bits(options):
        if options.modulus or options.semiring:  # JAX has no exact product of this kind
            described = jax.ShapeDtypeStruct(_result_shape(a.shape, b.shape), dtype.numpy)
            on_the_host = partial(_on_the_host, **options._replace(casting="unsafe").keywords())
            return jax.pure_callback(on_the_host, described, a, b, vmap_method="sequential")
        if a.dtype != b.dtype or dtypes.parse(a.dtype) not in dtypes.HALVES or dtype.itemsize > 4:
            a, b = LIBRARY.cast(a, dtype), LIBRARY.cast(b, dtype)
        summed = dtype if dtype.is_exact else dtype.accumulator
        sums = jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST, preferred_element_type=summed.numpy)
        return LIBRARY.cast(sums, dtype)


def require_no_invariance(options: Options) -> None:
    require(not options.batch_invariant, "batch_invariant=True needs arrays on one device that has kernels")


def _on_the_host(a: Array, b: Array, **keywords: Any) -> np.ndarray:
    return api.matmul(np.asarray(a), np.asarray(b), **keywords)


def _result_shape(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    return (*jnp.broadcast_shapes(tuple(a[:-2]), tuple(b[:-2])), a[-2], b[-1])


@forking.postponed()
def lower(context: Any, a: Any, b: Any, *, options: Options) -> Any:
    """Lower the primitive. `a` and `b` are MLIR's values."""
    with keeping_64_bits(options):
        device = device_of(jax_private.only_platform(context))
        if device and options.kernel != selection.LIBRARY and all(x.size for x in context.avals_in):
            values, types, (left, right) = in_place(context, a, b)
            variant = Variant(symmetric=values[0] == values[1])
            if call := _custom_call(device, left, right, options, variant):
                return jax_private.lowered(call, context, values, types)
        require(
            options.kernel in (None, selection.LIBRARY), "kernel= needs arrays on one device that has kernels"
        )
        if all(x.size for x in context.avals_in):
            require_no_invariance(options)
        return jax_private.lowered(partial(by_xla, options=options), context, (a, b), context.avals_in)


def in_place(context: Any, *given: Any) -> tuple[Sequence[Any], Sequence[Any], list[View]]:
    """Return the values of which the operands are transposes, their types, and the operands' views."""
    operands = [jax_private.before_transposes(*pair) for pair in zip(given, context.avals_in, strict=True)]
    values, types, orders = zip(*operands, strict=True)
    views = [dense(dtypes.parse(x.dtype), x.shape).permuted(y) for x, y in zip(types, orders, strict=True)]
    return values, types, views


def device_of(platform: str | None) -> Device | None:
    """Return the platform's first device, if anymul has kernels for it here."""
    with contextlib.suppress(Unavailable, RuntimeError):  # a program may be lowered for an absent platform
        if platform in _SMALL:
            index = jax.local_devices(backend=platform)[0].local_hardware_id
            device = backends.find("cpu" if platform == "cpu" else f"cuda:{index}")
            return device if device.has_kernels() else None
    return None


def _custom_call(
    device: Device, a: View, b: View, options: Options, variant: Variant
) -> Callable[[Array, Array], Array] | None:
    """Return the product as a function to trace, or None if XLA's own is as fast."""
    may_leave = settings.library_allowed() and not (
        options.kernel or options.modulus or options.semiring or options.batch_invariant
    )
    if may_leave and _xla_is_as_fast(device, a, b, options):
        return None
    result = jax.ShapeDtypeStruct(_result_shape(a.shape, b.shape), dtypes.named(options.dtype).numpy)
    return launching(partial(_plan, a, b, options), device, variant, result)


def launching(
    plan_on: Callable[[Device, Variant], Plan | None], device: Device, variant: Variant, result: Any
) -> Callable[..., Array] | None:
    """Return a plan's launch as a function to trace, or None if it has none."""
    plan = plan_on(device, variant)
    if not (plan and plan.launch):
        return None

    @cache
    def launch_on(index: int) -> tuple[Launch, bool]:
        """Return the launch for the GPU that runs the program, within the scratch that was compiled in."""
        other = backends.find(f"cuda:{index}") if device.kind == "cuda" else device
        chosen: Plan | None = plan
        if other is not device:
            chosen = plan_on(other, variant._replace(may_use_library=False, scratch_limit=plan.scratch))
        if not (chosen and chosen.launch):
            raise Unavailable(f"this program was compiled for {device.name}, and cannot run on {other.name}")
        return chosen.launch, chosen.swapped

    float_mode = _float_mode(device)

    def start(context: Any, result: Any, left: int, right: int, *rest: int | None) -> None:
        launch, swapped = launch_on(result.__dlpack_device__()[1])
        stream = context.stream if device.kind == "cuda" else None
        with float_mode():
            launch(stream, *((right, left) if swapped else (left, right)), *rest)

    return xla.custom_call(start, result, plan.scratch)


def _float_mode(device: Device) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Return what makes a launch's context. XLA's threads flush subnormals, and kernels would follow them."""
    if device.kind != "cpu":
        return contextlib.nullcontext
    from anymul.backends.cpu.runtime import float_mode

    return float_mode.default


def _plan(a: View, b: View, options: Options, device: Device, variant: Variant) -> Plan | None:
    call = Call(Views(), device, (a, b), None, None, options._replace(casting="unsafe"))
    return call.plan((*a.shape, *a.strides, *b.shape, *b.strides), variant)


def _xla_is_as_fast(device: Device, a: View, b: View, options: Options) -> bool:
    dtype, shape = dtypes.named(options.dtype), _result_shape(a.shape, b.shape)
    work = math.prod(shape) * a.columns * (_SLOWNESS if dtype.is_exact else 4 if dtype.is_complex else 1)
    if work + _PER_MATRIX * math.prod(shape[:-2]) < _SMALL[device.kind]:
        return True
    return device.kind == "cuda" and a.dtype is b.dtype and vendors.cublas_is_as_fast(device, a, b)
