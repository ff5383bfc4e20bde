"""Every use of JAX's experimental and unstable API. `tests/frameworks/test_jax.py` pins what is assumed."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from anymul.backends.base import Unavailable

try:
    from jax.experimental.buffer_callback import buffer_callback
    from jax.experimental.layout import Format  # noqa: F401 (`Array.format` came with it)
except ImportError as error:
    raise Unavailable(
        f"anymul needs JAX 0.7 or newer, for buffer_callback, and this is {jax.__version__}: "
        "pip install --upgrade jax"
    ) from error

__all__ = ["Tracer", "address", "axis_order", "buffer_address", "buffer_callback", "outside_any_trace"]

Tracer = jax.core.Tracer
outside_any_trace = jax.core.eval_context  # a context in which operations run at once, even inside `jit`

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_DLTensor = ctypes.c_uint64 * 6  # the first word is the data pointer, and the last an offset in bytes


def address(array: jax.Array) -> int:
    """Wait for the array, since JAX computes ahead of the caller even on the CPU, and return its address."""
    return array.block_until_ready().unsafe_buffer_pointer()


def axis_order(array: Any) -> tuple[int, ...]:
    """Return the array's axes in memory, outermost first."""
    return array.format.layout.major_to_minor


def buffer_address(buffer: Any) -> int:
    """Return the address of a callback's buffer, by DLPack: the CUDA array interface has no name for fp8."""
    capsule = buffer.__dlpack__()
    words = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    return words[0] + words[5]


Rule = Callable[..., Any]


def primitive(
    name: str, *, eagerly: Rule | None = None, abstract: Rule, batched: Rule, lower: Rule, results: int = 1
) -> Any:
    """Return a primitive with these rules, and no derivative. By default an eager call is jitted."""
    made = Primitive(name)
    made.multiple_results = results > 1

    @lru_cache(256)
    def compiled(**named: Any) -> Rule:
        return jax.disable_jit(False)(jax.jit(partial(made.bind, **named)))

    made.def_impl(eagerly or (lambda *arrays, **named: compiled(**named)(*arrays)))
    made.def_abstract_eval(abstract)
    mlir.register_lowering(made, lower, cacheable=False)  # so that the rule sees its real operands
    batching.primitive_batchers[made] = batched
    return made


def bilinear_primitive(name: str, *, by_left: Rule, by_right: Rule, integers: int = 0, **rules: Any) -> Any:
    """Return a primitive that is linear in each of its first two operands. So many `integers` follow them.

    `by_left` and `by_right` transpose it.
    """
    made = primitive(name, **rules)
    ad.defjvp(
        made,
        lambda tangent, _, *others, **named: made.bind(tangent, *others, **named),
        lambda tangent, a, _, *others, **named: made.bind(a, tangent, *others, **named),
        *[None] * integers,
    )

    def transposed(cotangent: Any, a: Any, b: Any, *others: Any, **named: Any) -> list[Any]:
        side = 0 if ad.is_undefined_primal(a) else 1
        cotangents = [None] * (2 + integers)
        if type(cotangent) is not ad.Zero:
            cotangents[side] = (by_left, by_right)[side](cotangent, a, b, *others, **named)
        return cotangents

    ad.primitive_transposes[made] = transposed
    return made


def only_platform(context: Any) -> str | None:
    """Return the platform of a program that is being lowered to run on one device of this process."""
    module = context.module_context
    platform, *others = context.platforms or module.platforms
    on_one = isinstance(module.axis_context, mlir.ShardingContext) and module.axis_context.num_devices == 1
    return platform if on_one and not (others or module.lowering_parameters.for_export) else None


def before_transposes(value: Any, kind: Any) -> tuple[Any, Any, tuple[int, ...]]:
    """Return the MLIR value of which this one is a transpose, its abstract value, and the permutation."""
    order = tuple(range(kind.ndim))
    while (
        getattr(operation := getattr(value.owner, "operation", None), "name", None) == "stablehlo.transpose"
    ):
        permutation = list(mlir.ir.DenseI64ArrayAttr(operation.attributes["permutation"]))  # type: ignore[union-attr]
        value, order = operation.operands[0], tuple(permutation[axis] for axis in order)  # type: ignore[union-attr]
    return value, kind.update(shape=tuple(kind.shape[order.index(x)] for x in range(kind.ndim))), order


def lowered(function: Rule, context: Any, values: Sequence[Any], kinds: Sequence[Any]) -> Any:
    """Trace a function of MLIR values with these abstract values, and add it to the program."""
    rule = mlir.lower_fun(function, multiple_results=len(context.avals_out) > 1)
    return rule(context.replace(avals_in=kinds), *values)
