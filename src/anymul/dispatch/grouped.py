"""Plans grouped products: a stack of products, each of which has only its own run of M or of K.

ragged  a           b               result          group g computes
"m"     (rows, k)   (groups, k, n)  (rows, n)       a[run] @ b[g], into result[run]
"k"     (m, rows)   (rows, n)       (groups, m, n)  a[:, run] @ b[run], which is the gradient of b above
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from anymul import arrays, backends
from anymul.arrays import SIGNATURES
from anymul.arrays.base import Array, Library
from anymul.arrays.quantized import Quantized
from anymul.backends.base import Device, require
from anymul.core import dtypes, forking, front_ends, shapes
from anymul.core.dtypes import DType
from anymul.core.encoding import VALUE_TYPES
from anymul.core.epilogue.program import Program
from anymul.core.epilogue.tracing import Epilogue
from anymul.core.options import Options
from anymul.core.problem import Feature, Problem, View, dense
from anymul.core.symbolic import deferred
from anymul.dispatch import plan_cache
from anymul.dispatch.calls import Call, Planner, template_of
from anymul.dispatch.execution import Run
from anymul.dispatch.plan import Plan
from anymul.dispatch.quantized import QuantizedCall, QuantizedPlanner

_cache = plan_cache.PlanCache()
_FRONT_ENDS = {"PyTorch": "torch.grouped", "JAX": "jax.grouped", "Dask": "dask.grouped"}


class _Extras(NamedTuple):
    """What a run takes in the place of an epilogue: the epilogue's arrays, and then the offsets."""

    arrays: tuple[Array, ...]
    epilogue: Epilogue | None

    def scalars(self, program: Program) -> Sequence[Any]:
        return self.epilogue.scalars(program) if self.epilogue else ()


def multiply(
    ragged: str, a: Array, b: Array, offsets: Array, out: Array, epilogue: Epilogue | None, options: Options
) -> Array:
    """Compute a grouped product. The options have been `checked`."""
    extras = _Extras((*epilogue.arrays, offsets) if epilogue else (offsets,), epilogue)
    given = (a, b, *extras.arrays) if out is None else (a, b, *extras.arrays, out)
    arrays.register([x for x in given if type(x) not in SIGNATURES])
    key = (ragged, epilogue and epilogue.key, options), *[SIGNATURES[type(x)](x) for x in given]
    if not (run := _cache.runs.get(key) or _cache.for_new_shape(key)):
        library = arrays.library_of(*(stored := [_stored(x) for x in given]))
        if library.name in _FRONT_ENDS and library.front_end(stored):
            require(
                not isinstance(b, Quantized),
                "grouped_matmul cannot differentiate or trace a product with quantised weights",
            )
            front_end = front_ends.load(_FRONT_ENDS[library.name])
            return front_end.multiply(ragged, a, b, offsets, out, epilogue, options)
        with forking.postponed():
            inputs = _readable(library, (a, b, *extras.arrays), options)
            if any(x is not y for x, y in zip(inputs, given, strict=False)):
                epilogue = epilogue and epilogue.with_arrays(inputs[2:-1])
                return multiply(ragged, inputs[0], inputs[1], inputs[-1], out, epilogue, options)
            run = _cache.add_kind(key, _call(ragged, library, inputs, out, epilogue, options).trace)
    assert run, "what a kernel cannot address has been converted"
    return run(a, b, out, extras)  # type: ignore[arg-type]


def plan(
    ragged: str, a: Array, b: Array, offsets: Array, out: Array, epilogue: Epilogue | None, options: Options
) -> Plan:
    """Return the plan of a grouped product, whose run is not for callers."""
    inputs = a, b, *(epilogue.arrays if epilogue else ()), offsets
    library = arrays.library_of(*map(_stored, inputs))
    with library.describing(), forking.postponed():
        inputs = _readable(library, inputs, options)
        return plan_cache.plan_of(_call(ragged, library, inputs, out, epilogue, options), inputs, out)


def reads_through_index(device: Device) -> bool:
    return any(Feature.INDEXED_ROWS in kernel.features for kernel in device.kernels)


def multiply_indexed(a: Array, b: Array, index: Array, offsets: Array, options: Options) -> Array:
    """Compute the grouped product of `a[index]` on a device that `reads_through_index`, with no such copy.

    The arrays are plain ones that kernels can read. The index is contiguous, and lies within `a`.
    """
    given = a, b, index, offsets
    arrays.register([x for x in given if type(x) not in SIGNATURES])
    key = ("indexed", options), *[SIGNATURES[type(x)](x) for x in given]
    if not (run := _cache.runs.get(key) or _cache.for_new_shape(key)):
        with forking.postponed():
            run = _cache.add_kind(key, _indexed_call(given, None, options).trace)
    assert run, "kernels can read the arrays"
    return run(a, b, None, _Extras((index, offsets), None))  # type: ignore[arg-type]


def plan_indexed(a: Array, b: Array, index: Array, offsets: Array, epilogue: Epilogue | None) -> Plan:
    """Return the plan of `multiply_indexed`, whose launch takes the index after the epilogue's arrays."""
    inputs = a, b, *(epilogue.arrays if epilogue else ()), index, offsets
    with forking.postponed():
        return plan_cache.plan_of(_indexed_call(inputs, epilogue, Options()), inputs, None)


def _indexed_call(inputs: Sequence[Array], epilogue: Epilogue | None, options: Options) -> GroupedCall:
    library, device = arrays.library_of(*inputs), plan_cache.common_device(inputs)
    return _IndexedCall("m", library, device, inputs, None, epilogue, options)


def _stored(array: Array) -> Array:
    return array.data if isinstance(array, Quantized) else array


def _readable(library: Library, inputs: Sequence[Array], options: Options) -> tuple[Array, ...]:
    """Return the arrays as kernels can read them. Offsets may be a list, or in the host's memory."""
    require(not library.is_lazy, f"a grouped product of {library.name} arrays has no one plan")
    if isinstance(weight := inputs[1], Quantized):
        is_decoded = weight.is_transposed and weight.order is None and library.owns(weight.data)
        require(
            is_decoded, "grouped_matmul takes quantised weights as weight.T, in a's library, with no g_idx"
        )
        a, _, *others = _readable(
            library, (inputs[0], weight.data, *inputs[2:]), options._replace(dtype=None)
        )
        return a, weight, *others
    *operands, offsets = inputs
    if not library.owns(offsets) and isinstance(offsets, list | tuple | range | np.ndarray):
        offsets = np.asarray(offsets)
        check_offsets_type(dtypes.parse(offsets.dtype))
        if library.name != "NumPy":
            raise TypeError(
                f"grouped_matmul: offsets must be a {library.name} array, on the operands' device"
            )
    a, b, *others = (
        x if library.owns(x) and library.addressable(x) else library.adopt(x) for x in (*operands, offsets)
    )
    require(not library.front_end((a, b, *others)), "grouped_matmul takes plain arrays of anymul's dtypes")
    if options.dtype is not None:  # kernels convert only upward
        product = dtypes.parse(options.dtype)
        types = [library.view(x).dtype for x in (a, b)]
        dtypes.check_casts(*types, product, product, product, options.casting)
        a, b = (
            library.cast(x, product) if dtype.rank > product.rank else x
            for x, dtype in zip((a, b), types, strict=True)
        )
    return a, b, *others


def check_offsets_type(dtype: DType) -> None:
    if dtype not in (dtypes.int32, dtypes.int64):
        raise TypeError(f"grouped_matmul: offsets must be int32 or int64, not {dtype}")


def check_offsets(offsets: np.ndarray, length: int) -> None:
    if offsets[0] < 0 or (offsets[1:] < offsets[:-1]).any():
        group = int(np.argmax(offsets < np.append(0, offsets[:-1])))
        raise ValueError(f"grouped_matmul: offsets must rise from 0, but fall to {offsets[group]} at {group}")
    if offsets[-1] > length:
        raise ValueError(f"grouped_matmul: the last offset, {offsets[-1]}, is past the {length} rows")


def result_shape(ragged: str, a: Sequence[int], b: Sequence[int], offsets: Sequence[int]) -> tuple[int, ...]:
    """Return the result's shape. Raises if the arrays' shapes do not fit together."""
    if (len(a), len(b), len(offsets)) != (2, 3 if ragged == "m" else 2, 1):
        raise ValueError(
            "grouped_matmul: a must be (rows, k), b (groups, k, n) and offsets (groups,), "
            f"not {tuple(a)}, {tuple(b)} and {tuple(offsets)}"
        )
    if a[1] != b[-2]:
        raise ValueError(f"grouped_matmul: mismatch in the core dimension of {tuple(a)} @ {tuple(b)}")
    if ragged == "m" and offsets[0] != b[0]:
        raise ValueError(f"grouped_matmul: {offsets[0]} offsets for {b[0]} groups; each is a group's end row")
    if offsets[0] == 0:
        raise ValueError("grouped_matmul: there must be at least one group")
    return (a[0], b[2]) if ragged == "m" else (offsets[0], a[0], b[1])


def _call(
    ragged: str,
    library: Library,
    inputs: Sequence[Array],
    out: Array,
    epilogue: Epilogue | None,
    options: Options,
) -> GroupedCall:
    if out is not None and not library.owns(out):
        raise TypeError(f"grouped_matmul: out must be a {library.name} array, not {type(out).__name__}")
    library, stored = library.between_its_operations(), [*map(_stored, inputs)]
    device = plan_cache.common_device(stored if out is None else (*stored, out))
    target = device if options.device is None else backends.find(options.device)
    if target is not device and device.kind != "cpu":
        raise ValueError(f"grouped_matmul: the operands are on {device}, but device= names {target}")
    if not isinstance(inputs[1], Quantized):
        plain = GroupedCall(ragged, library, device, inputs, out, epilogue, options)
        plain.target = target
        return plain
    require(target is device, "a product with quantised weights runs on the device that holds them")
    call = _QuantizedCall(inputs[1].header, ragged, library, device, stored, out, epilogue, options)
    is_decoded = call.types()[0] in VALUE_TYPES and not call.dtypes[0].is_complex
    require(is_decoded, "kernels decode weights only for products of float32, bfloat16 or float16")
    return call


class GroupedCall(Call):
    """The grouped products that differ only in their shapes and strides."""

    is_indexed = False

    def __init__(
        self, ragged: str, library: Library, device: Device, inputs: Sequence[Array], *rest: Any
    ) -> None:
        """`inputs` are A, B and the epilogue's arrays; then any index, and the offsets."""
        count = len(inputs) - 1 - self.is_indexed
        super().__init__(library, device, inputs[:count], *rest)  # only those have a say in the dtypes
        self.ragged = ragged
        for integers in reversed(inputs[count:]):
            self._templates.insert(count, template := template_of(library, integers))
            check_offsets_type(template[0].dtype)

    def planner(self, *arguments: Any) -> Planner:
        return _GroupedPlanner(self, *arguments)


class _IndexedCall(GroupedCall):
    is_indexed = True


class _Shapes(shapes.Shapes):
    """The operands as stacks with a matrix for each group, against which the epilogue's arrays broadcast."""

    def as_matrices(self, view: View) -> View:
        return shapes.broadcast(view, (self.a.shape[0], self.a.rows, self.b.columns))


class _GroupedPlanner(Planner):
    call: GroupedCall

    def __init__(self, call: Any, numbers: Any, variant: Any, inputs: Sequence[View], *rest: Any) -> None:
        *operands, self.offsets = inputs
        if index := call.is_indexed and operands.pop():
            operands[0] = operands[0].resized(0, index.shape[0])
        super().__init__(call, numbers, variant, operands, *rest)
        self.inputs = inputs  # `out` must not overlap the offsets either
        ((count, stride),) = self.offsets.axes()
        _, m, n = self.shapes.as_matrices(self.fresh).shape
        if index:
            self.extras += (index.with_axes([(count, 0), (m, 1), (n, 0)]),)
        self.extras += (self.offsets.with_axes([(count, stride), (m, 0), (n, 0)]),)

    def _arrange(self) -> int:
        a, b = self.inputs[:2]
        self.result = result_shape(self.call.ragged, a.shape, b.shape, self.offsets.shape)
        if self.out and self.out.shape != self.result:
            raise ValueError(f"grouped_matmul: out has shape {self.out.shape}, and the result {self.result}")
        a, b = (shapes.broadcast(view, (*self.offsets.shape, *view.shape[-2:])) for view in (a, b))
        self.shapes = _Shapes(a, b, (True, True), (0, 1, 2))
        return a.columns

    def _fresh(self, dtype: DType) -> View:
        return dense(dtype, self.result)

    def _may_be_symmetric(self) -> bool:
        return False

    def _folded(self, problem: Problem) -> tuple[Problem, bool]:
        return replace(problem, ragged=self.call.ragged, indexed=self.call.is_indexed), False

    def plan(self) -> Plan | None:
        plan, library = super().plan(), self.library
        if plan is None or self.device.kind != "cpu" or self.variant.scratch_limit is not None:
            return plan
        length = self.shapes.a.rows if self.call.ragged == "m" else self.shapes.a.columns
        return replace(plan, run=_checking_offsets(plan.run, library.name == "PyTorch", length))


class _QuantizedCall(QuantizedCall, GroupedCall):
    def planner(self, *arguments: Any) -> Planner:
        return _QuantizedPlanner(self, *self._with_weights(*arguments))


class _QuantizedPlanner(_GroupedPlanner, QuantizedPlanner):
    """Plans by groups, and gives the kernel the weight's bytes."""


@deferred
def _checking_offsets(inner: Run, is_tensor: bool, length: int) -> Run:
    """Return a run that first checks offsets which are in the host's memory."""

    def run(a: Array, b: Array, out: Array, extras: Any) -> Array:
        check_offsets(extras.arrays[-1].numpy() if is_tensor else np.asarray(extras.arrays[-1]), length)
        return inner(a, b, out, extras)

    return run
