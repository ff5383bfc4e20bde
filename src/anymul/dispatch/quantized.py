"""Plans `matmul(x, weight.T)` for a `Quantized` weight.

Kernels decode a right operand that is quantised along K, and some multiply two operands of block-scaled fp8.
Every other use is the plain product with a dequantised copy, which lasts for that call.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from anymul import arrays, backends
from anymul.arrays import SIGNATURES, tensors
from anymul.arrays.base import Array, Library
from anymul.arrays.quantized import Quantized, storage
from anymul.backends.base import Device, Unsupported
from anymul.compile import background
from anymul.core import dtypes, front_ends, shapes
from anymul.core.dtypes import DType
from anymul.core.encoding import UNIT, VALUE_TYPES, Scheme
from anymul.core.epilogue.program import Program, Step
from anymul.core.epilogue.tracing import Epilogue
from anymul.core.options import Options
from anymul.core.problem import Feature, Problem, View, dense
from anymul.core.symbolic import deferred, gcd, present
from anymul.dispatch import plan_cache, selection
from anymul.dispatch.calls import Call, Planner
from anymul.dispatch.execution import Run
from anymul.dispatch.plan import Plan
from anymul.dispatch.plan_cache import Conversion, lookup
from anymul.dispatch.promotion import resolve_types
from anymul.numerics.quantized.rows import Header

# The epilogue that only rounds float32 sums to a narrower result.
_ROUNDING = Program(dtypes.float32, (Step("sum", (0,)),), outputs=(0,), scalars=0)
_NO_ARGUMENTS = Epilogue(lambda acc: acc)
USUAL_ROWS = (1, 2, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)  # which between them meet each tile
_FP8_INTERVAL = 128  # of K, after which the fp8 units' sums are scaled


def signature(weight: Quantized) -> Hashable:
    """Return the signature of the weight's bytes, after what else decides a call."""
    data = weight.data
    if type(data) not in SIGNATURES:
        arrays.register([data])
    own, inner = (weight.header, weight.is_transposed, weight.order is None), SIGNATURES[type(data)](data)
    return (own, *inner) if type(inner) is tuple else frozenset([(own, inner)])  # only a tuple has sizes


def types(
    values: DType,
    library: Library,
    inputs: Sequence[DType],
    out: DType | None,
    epilogue: Epilogue | None,
    options: Options,
    k: int = 2**30,
) -> tuple[DType, Program | None, DType]:
    """Return `resolve_types` for a B that decodes to `values`, which never widens a 16-bit A's result."""
    x, _, *extras = inputs
    product, program, result = resolve_types(library, [x, values, *extras], out, epilogue, options, k)
    if x in dtypes.HALVES and product is not x and options.dtype is None and out in (None, x):
        _, program, result = resolve_types(library, [x, x, *extras], out, epilogue, options, k)
        return product, program or _ROUNDING, result
    return product, program, result


class QuantizedCall(Call):
    """A call whose B is given to the kernel as the bytes of its rows."""

    alignment = 4  # of each row, in bytes, on any device but the CPU

    def __init__(self, header: Header, *arguments: Any) -> None:
        self.header = header
        super().__init__(*arguments)

    def resolve_types(self, *arguments: Any) -> Any:
        return types(self.header.encoding.decoded, *arguments)

    def signature(self, array: Array) -> Hashable:
        return super().signature(array.data if isinstance(array, Quantized) else array)

    def planner(self, *arguments: Any) -> Planner:
        return QuantizedPlanner(self, *self._with_weights(*arguments))

    def _with_weights(
        self, numbers: Any, variant: Any, inputs: Sequence[View], *rest: Any
    ) -> tuple[Any, ...]:
        """Return a planner's arguments, with B's bytes viewed as weights."""
        a, rows, *extras = inputs
        b = self._as_weights(rows, self.header).T
        return numbers, variant._replace(may_use_library=False), (a, b, *extras), *rest

    def _as_weights(self, rows: View, header: Header) -> View:
        _, encoding, k = header
        *outer, (size, stride) = rows.axes() or [(0, 0)]
        steps = gcd(self.alignment, *rows.strides[:-1])
        is_aligned = self.device.kind == "cpu" or (rows.aligned and steps == self.alignment)
        if rows.dtype is not dtypes.uint8 or not outer or size != encoding.row_bytes(k) or stride != 1:
            raise ValueError(
                f"matmul: the data of a quantised weight must be rows of {encoding.row_bytes(k)} bytes"
            )
        if not is_aligned:
            raise ValueError("matmul: the data of a quantised weight must be aligned on its device: copy it")
        return View(encoding, (), (), rows.aligned).with_axes([*outer, (k, 1)])


class _PairCall(QuantizedCall):
    """A call whose A is given as the bytes of its rows too."""

    alignment = UNIT

    def __init__(self, left: Header, right: Header, *arguments: Any) -> None:
        self.left = left
        super().__init__(right, *arguments)

    def resolve_types(self, library: Library, inputs: Sequence[DType], *others: Any) -> Any:
        return super().resolve_types(library, [self.left.encoding.decoded, *inputs[1:]], *others)

    def _with_weights(
        self, numbers: Any, variant: Any, inputs: Sequence[View], *rest: Any
    ) -> tuple[Any, ...]:
        return super()._with_weights(
            numbers, variant, (self._as_weights(inputs[0], self.left), *inputs[1:]), *rest
        )


class QuantizedPlanner(Planner):
    def _may_be_symmetric(self) -> bool:
        return False

    def _folded(self, problem: Problem) -> tuple[Problem, bool]:
        folded, swapped = shapes.fold(problem)
        return folded.transposed() if swapped else folded, False

    def _expected(self, problem: Problem) -> background.Jobs:
        """Return the same layer's products for other numbers of rows, where a compile takes seconds."""
        from anymul.compile.workers import CompileJob

        problem, device = present(problem), self.device
        is_layer = problem.a.row_major and not (problem.batch or Feature.FP8_PAIR in problem.features)
        if device.kind != "cuda" or not is_layer or self.options.kernel:
            return ()
        jobs = []
        for other in (_with_rows(problem, m) for m in USUAL_ROWS):
            with contextlib.suppress(Unsupported):
                kernel, config, _ = selection.choose(other, device)
                assert kernel, "only the library's product has no kernel"
                jobs.append(CompileJob(kernel.name, other, config))
        return tuple(jobs)

    def plan(self) -> Plan | None:
        plan = super().plan()
        return plan and replace(plan, run=_on_rows(plan.run))


def _with_rows(problem: Problem, m: int) -> Problem:
    """Return the layer's product for a contiguous x of so many rows."""
    a, c = (dense(view.dtype, (m, view.columns)) for view in (problem.a, problem.c))
    extras = tuple(view.resized(-2, m) for view in problem.extras)
    return replace(problem, a=a.with_axes(a.axes()), c=c.with_axes(c.axes()), extras=extras)


@deferred
def _on_rows(inner: Run) -> Run:
    def run(a: Array, b: Array, out: Array, epilogue: Epilogue | None) -> Array:
        # The run of another variant is called from within the first, which has taken the rows already.
        a, b = a.data if type(a) is Quantized else a, b.data if type(b) is Quantized else b
        return inner(a, b, out, epilogue or _NO_ARGUMENTS)

    return run


def resolve(
    a: Array, b: Array, out: Array, epilogue: Epilogue | None, options: Options
) -> Call | Plan | Conversion:
    """Check a call that has a quantised operand, and return who takes it."""
    if not isinstance(a, Quantized) and _is_traced_by_jax(a, b.data):
        run = partial(front_ends.load("jax.quantized").matmul, options)
        return Plan(run, selection.LIBRARY, "these arrays need JAX itself")
    if options.semiring:
        return _by_a_copy(options, "kernels decode only for the plain product")
    is_pair = _is_block_fp8(a, False) and _is_block_fp8(b, True) and _may_round_sums(options)
    if options.axes or not (is_pair or (not isinstance(a, Quantized) and b.is_transposed)):
        return _by_a_copy(options, "kernels decode only the right operand, along K")
    inputs = a.data if is_pair else a, b.data, *(epilogue.arrays if epilogue else ())
    given = inputs if out is None else (*inputs, out)
    library = arrays.library_of(*given)
    has_operators = library.name == "PyTorch" and not is_pair
    if not has_operators and (library.front_end(given) or library.front_end_for(options.dtype)):
        return _by_a_copy(options, f"these arrays need {library.name} itself")
    if not all(map(library.owns, inputs)):
        return Conversion(partial(_adopted, library), options, extras=True)
    if out is not None and not library.owns(out):
        raise TypeError(f"matmul: out must be a {library.name} array, not {type(out).__name__}")
    if library.front_end(given):
        run = partial(front_ends.load("torch.quantized").matmul, options)
        return Plan(run, selection.LIBRARY, "these arrays need PyTorch itself")
    if not all(map(library.addressable, inputs)):
        return Conversion(partial(_adopted, library), options, extras=True)

    device = plan_cache.common_device(given)
    if options.device is not None and backends.find(options.device) is not device:
        return _by_a_copy(options, "the weight is not on that device")
    if (
        not _takes(device, Feature.FP8_PAIR if is_pair else Feature.QUANTIZED)
        or options.kernel == selection.LIBRARY
    ):
        return _by_a_copy(options, f"no kernel on {device.name} decodes it")
    arguments = b.header, library.between_its_operations(), device, inputs, out, epilogue, options
    call = _PairCall(a.header, *arguments) if is_pair else QuantizedCall(*arguments)
    if call.types()[0] not in VALUE_TYPES or call.dtypes[0].is_complex:
        return _by_a_copy(options, "kernels decode only for products of float32, bfloat16 or float16")
    if b.order is not None:
        plan = plan_cache.plan_of(call, inputs, out)
        reason = f"{plan.reason}; x is first gathered into the order of g_idx"
        return replace(plan, run=partial(_reordered, options), reason=reason)
    return call


def _is_block_fp8(x: Array, is_transposed: bool) -> bool:
    """Return whether this operand lies as the fp8 units need it: along K, in rows of whole vectors."""
    if not isinstance(x, Quantized) or x.is_transposed != is_transposed or x.order is not None:
        return False
    _, encoding, k = x.header
    scheme = encoding.scheme
    is_plain = scheme == Scheme("e4m3", scheme.values, "float32", scheme.group)
    return is_plain and scheme.group % _FP8_INTERVAL == 0 and encoding.row_bytes(k) % UNIT == 0


def _may_round_sums(options: Options) -> bool:
    """Return whether the caller asked for nothing that the fp8 units' short sums, or split-K, would break."""
    return options.precision != "native" and not options.batch_invariant


def _takes(device: Device, feature: Feature) -> bool:
    return device.has_kernels() and any(feature in kernel.features for kernel in device.kernels)


def _is_traced_by_jax(*given: Array) -> bool:
    library = arrays.library_of(*given)
    return library.name == "JAX" and library.front_end(given) is not None


def _adopted(library: Library, x: Array) -> Array:
    if isinstance(x, Quantized):
        order = None if x.order is None else _adopted(library, x.order)
        return Quantized(x.header, _adopted(library, x.data), order, x.is_transposed)
    return x if library.owns(x) and library.addressable(x) else library.adopt(x)


def in_stored_order(x: Array, weight: Quantized) -> tuple[Array, Quantized]:
    """Return operands with the same product, of which the weight has no `order`."""
    if weight.order is None:
        return x, weight
    if tuple(x.shape[-1:]) != (weight.header.k,):
        raise ValueError(f"matmul: mismatch in the core dimension of {tuple(x.shape)} @ {weight.shape}")
    return storage.of(x).take(x, weight.order), Quantized(weight.header, weight.data, None, True)


def _reordered(options: Options, a: Array, b: Quantized, out: Array, epilogue: Epilogue | None) -> Array:
    a, b = in_stored_order(a, b)
    return lookup(a, b, out, epilogue, options)(a, b, out, epilogue)


def _by_a_copy(options: Options, reason: str) -> Plan:
    return Plan(
        partial(with_a_copy, Quantized.dequantize, options), "dequantize", reason, recipe="a plain product"
    )


def with_a_copy(
    dequantize: Callable[[Quantized], Array],
    options: Options,
    a: Array,
    b: Array,
    out: Array,
    epilogue: Epilogue | None,
) -> Array:
    """Return the plain product with dequantised operands, in the dtype that `types` gives."""
    left, right = (dequantize(x) if isinstance(x, Quantized) else x for x in (a, b))
    result = lookup(left, right, out, epilogue, options)(left, right, out, epilogue)
    x, values = (right, left) if isinstance(a, Quantized) else (left, right)
    if out is not None or not str(getattr(x, "dtype", "")).endswith("float16"):
        return result
    library, extras = arrays.library_of(result), epilogue.arrays if epilogue else ()
    operations = tensors.of(library)
    inputs = [
        dtypes.parse(getattr(y, "dtype", None) or operations.adopt(y).dtype) for y in (x, values, *extras)
    ]
    return operations.cast(result, types(inputs[1], library, inputs, None, epilogue, options)[2])
