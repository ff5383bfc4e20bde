"""From a call of `einsum` or `tensordot` to the function that runs it, through a plan cache like `matmul`'s.

A contraction that is one pairwise step on plain arrays runs as a planned product. Any other is a list of
steps, and each of its pairs comes back here.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from anymul import arrays, backends
from anymul.arrays import SIGNATURES, tensors
from anymul.arrays.base import Array, Library
from anymul.backends.base import Scope, Unsupported
from anymul.core import dtypes, forking, front_ends, shapes
from anymul.core.contractions import equations, ordering
from anymul.core.contractions.equations import Axes, Equation
from anymul.core.contractions.ordering import PathStep
from anymul.core.dtypes import DType
from anymul.core.options import Options
from anymul.dispatch import pairwise, plan_cache
from anymul.dispatch.calls import Numbers

# run(*operands, out, None): the last argument makes that of a pair a product's `Run`.
Run = Callable[..., Array]
_CASTINGS = ("no", "equiv", "safe", "same_kind", "unsafe")
_LEAST_SUMMED = 2**17  # elements; the library sums fewer before a product with ones has started


class EinsumRequest(NamedTuple):
    """Everything about a call but its arrays. Warm calls pass a plain tuple of these fields."""

    subscripts: str | Axes | Equation
    optimize: Any = "auto"
    dtype: Any = None
    casting: str | None = None
    order: str | None = "K"
    precision: str = "full"
    device: Any = None
    kernel: str | None = None


_cache = plan_cache.PlanCache()
_known_run = _cache.runs.get


def contract(request: tuple[Any, ...], operands: Sequence[Array], out: Array) -> Array:
    """Return the contraction of the operands."""
    try:
        if len(operands) == 2:
            a, b = operands
            key: Any = request, SIGNATURES[type(a)](a), SIGNATURES[type(b)](b)
        else:
            key = (request, *[SIGNATURES[type(x)](x) for x in operands])
        if out is not None:
            key += (None, SIGNATURES[type(out)](out))  # so that it cannot be taken for an operand
        run = _known_run(key)
    except (KeyError, TypeError, AttributeError):  # a new type, or a path that is a list
        return _mended(EinsumRequest(*request), operands, out)
    run = run or _cache.for_new_shape(key) or _first_of_its_kind(key, EinsumRequest(*request), operands, out)
    return run(*operands, out, None)  # type: ignore[call-arg]


def _mended(request: EinsumRequest, operands: Sequence[Array], out: Array) -> Array:
    unseen = [x for x in (*operands, out) if type(x) not in SIGNATURES]
    arrays.register(unseen)
    if isinstance(request.optimize, list | tuple):
        path = ordering.checked(request.optimize)
        if path != request.optimize:
            return contract(request._replace(optimize=path), operands, out)
    if unseen:
        return contract(request, operands, out)
    way = resolve(request, operands, out)
    return (way.run if isinstance(way, Contraction) else way)(*operands, out, None)


@forking.postponed()
def _first_of_its_kind(key: Any, request: EinsumRequest, operands: Sequence[Array], out: Array) -> Run:
    way = resolve(request, operands, out)
    if not isinstance(way, Contraction):
        return _cache.runs.keep(key, way)
    if not way.is_plain:
        return _cache.runs.keep(key, _by_dtypes(way.library, request))
    # Most steps of a tensor network come in one shape, so a kind is traced only for its second.
    run = _cache.add_kind(key, way.trace, trace_now=False)
    assert run, "`resolve` converts what a kernel cannot address"
    return run


def _by_dtypes(library: Library, request: EinsumRequest) -> Run:
    """Return the run for arrays that are not plain, whose signatures may give neither dtypes nor shapes."""
    known: dict[tuple[Any, ...], Contraction] = {}

    def run(*given: Array) -> Array:
        types = tuple(None if x is None else x.dtype for x in given)
        if types not in known:
            known[types] = Contraction(library, request, given[:-2], given[-2], is_plain=False)
        return known[types].run(*given)

    return run


def resolve(request: EinsumRequest, operands: Sequence[Array], out: Array) -> Contraction | Run:
    """Check what does not depend on sizes. Return the contraction, or a run that converts or hands over."""
    given = operands if out is None else (*operands, out)
    library = arrays.library_of(*given)
    if out is not None and not library.owns(out):
        raise TypeError(f"einsum: out must be a {library.name} array, not {type(out).__name__}")
    is_plain = not (library.front_end(given) if library.name != "NumPy" else _needs_numpy(given, request))
    if not is_plain and library.name == "NumPy":
        return functools.partial(_by_numpy, request)

    def readable(array: Array) -> bool:
        return library.owns(array) and (not is_plain or library.addressable(array))

    def converting(*given: Any) -> Array:
        return contract(request, [x if readable(x) else operations.adopt(x) for x in given[:-2]], given[-2])

    def as_the_operands(*given: Any) -> Array:
        order = "F" if all(map(operations.is_fortran, given[:-2])) else "C"
        return contract(request._replace(order=order), given[:-2], given[-2])

    operations = tensors.of(library)
    if not all(map(readable, operands)):
        return converting
    if request.order in ("A", "a"):
        return as_the_operands
    return Contraction(library, request, operands, out, is_plain)


def _needs_numpy(given: Sequence[Array], request: EinsumRequest) -> bool:
    library = arrays.library_of()
    others = [x for x in given if not isinstance(x, np.generic)]
    if any(type(x) not in (np.ndarray, np.memmap) and hasattr(x, "__array_ufunc__") for x in others):
        return True
    return bool(library.front_end(others) or library.front_end_for(request.dtype))


def _by_numpy(request: EinsumRequest, *given: Array) -> Array:
    """Call NumPy's own function, for object and long double arrays and for types that override it."""
    *operands, out, _ = given
    if request.device is not None or request.kernel is not None:
        raise Unsupported("device= and kernel= need plain arrays of anymul's dtypes")
    if isinstance(request.subscripts, Axes):
        if out is not None or request.dtype is not None:
            raise Unsupported("tensordot: out= and dtype= need plain arrays of anymul's dtypes")
        return tensors.numpy_tensordot(*operands, request.subscripts)  # type: ignore[call-overload]
    optimize = request.optimize
    if optimize == "auto":
        optimize = len(operands) > 2 and all(np.asarray(x).dtype.kind in "biufc" for x in operands)
    elif isinstance(optimize, tuple) and not isinstance(optimize[0], str):
        optimize = ["einsum_path", *optimize]
    options = {"dtype": request.dtype, "casting": request.casting, "order": request.order, "out": out}
    options = {name: value for name, value in options.items() if value is not None}
    return tensors.numpy_einsum(str(request.subscripts), *operands, optimize=optimize, **options)


class Contraction:
    """The checked calls that differ only in their shapes and strides. It keeps no array."""

    def __init__(
        self, library: Library, request: EinsumRequest, operands: Sequence[Array], out: Array, is_plain: bool
    ) -> None:
        """Arrays that are not plain are those that their library must see: to differentiate, say."""
        self.library, self.request, self.is_plain = library, request, is_plain
        self.tensors, self.optimize = tensors.of(library), ordering.checked(request.optimize)
        self.options = Options(
            None, "unsafe", request.order, None, request.precision, None, request.device, request.kernel
        ).checked()
        self.types = [dtypes.parse(x.dtype) for x in operands]
        self.dtype = self._product_type(None if out is None else dtypes.parse(out.dtype))
        # A dtype that the operands imply is not passed on, so that autocast may lower it.
        implied = len(set(self.types)) == 1 or len(operands) == 2
        if not (request.dtype is None and implied and self.dtype is self._promoted(self.types)):
            self.options = self.options._replace(dtype=self.dtype.name)
        self._call: pairwise.PairwiseCall | None = None
        self._sums_by_product = self._may_sum_last = False
        if not is_plain:
            return
        given = operands if out is None else (*operands, out)
        device = plan_cache.common_device(given)
        target = device if request.device is None else backends.find(request.device)
        if target is not device and device.kind != "cpu":
            raise ValueError(f"einsum: the operands are on {device}, but device= names {target}")
        if out is not None:
            library.check_writable(out)
        # Narrower floats would be rounded on the way, and a complex infinity times one is not a number.
        keeps_sums = self.dtype.is_exact or self.dtype in (dtypes.float32, dtypes.float64)
        is_on_cpu = target.kind == "cpu" and request.kernel is None
        self._sums_by_product = keeps_sums and is_on_cpu and self.tensors.has_ones
        self._may_sum_last = self._sums_by_product or (
            keeps_sums and target.kind == "cuda" and request.kernel is None
        )
        self._counts = [tuple(map(len, library.signature(x)[-2:])) for x in given]  # type: ignore[index]
        self.equation = self._equation([x.ndim for x in operands])
        if len(operands) == 2 and all(dtype.rank <= self.dtype.rank for dtype in self.types):
            self._call = pairwise.PairwiseCall(library, device, operands, out, None, self.options, Scope.CALL)
            self._call.equation, self._call.target = self.equation, target

    def _equation(self, ranks: Sequence[int]) -> Equation:
        return equation_of(self.request.subscripts, tuple(ranks))

    def _promoted(self, types: Sequence[DType]) -> DType:
        return functools.reduce(self.library.promote, types)

    def _product_type(self, out: DType | None) -> DType:
        """Return the dtype of every step, and check the casts to it and from it."""
        request, casting = self.request, "safe" if self.request.casting is None else self.request.casting
        if casting not in _CASTINGS:
            raise ValueError(f"casting must be one of {_CASTINGS}, not {casting!r}")
        # Asked to optimise, NumPy assigns to `out`. Otherwise `out` takes part in the promotion.
        if request.optimize not in ("auto", False, None) and request.casting is None:
            out = None
        if request.dtype is not None:
            dtype = dtypes.parse(request.dtype)
        else:
            dtype = self._promoted([*self.types, *filter(None, [out])])
        implied = request.casting is None and request.dtype is None  # the library's promotion is allowed
        casts = [] if implied else [(source, dtype) for source in self.types]
        for source, target in [*casts, (dtype, out or dtype)]:
            if not _can_cast(source, target, casting):
                raise TypeError(f"einsum: cannot cast from {source} to {target} with the rule {casting!r}")
        return dtype

    def _steps(self, operands: Sequence[Sequence[int]], out: Sequence[int] | None) -> tuple[Any, bool]:
        """Return the steps for arrays of these shapes, and whether the last can write `out`."""
        equation = self._equation([*map(len, operands)])
        lengths = equation.lengths(operands, broadcast=not isinstance(self.request.subscripts, Axes))
        result = tuple(lengths[label] for label in equation.output)
        fits = out is None or tuple(out) == result
        if not (fits or (len(out or ()) == len(result) and shapes.broadcasts(result, tuple(out or ())))):
            raise ValueError(f"einsum: non-broadcastable out of shape {out} for a result of {result}")
        return ordering.steps(equation, operands, lengths, self.optimize), fits

    def _shapes(self, numbers: Numbers) -> tuple[Sequence[Numbers], Numbers | None]:
        found, start = [], 0
        for rank, strides in self._counts:
            found.append(tuple(numbers[start : start + rank]))
            start += rank + strides
        return found[: len(self.types)], found[-1] if len(found) > len(self.types) else None

    def _is_one_product(self, steps: Sequence[PathStep], fits: bool) -> bool:
        return self._call is not None and fits and steps == (PathStep((0, 1), self.equation),)

    def trace(self, numbers: Numbers) -> Run | None:
        """Return the run for plain arrays with these sizes, which may be symbolic."""
        steps, fits = self._steps(*self._shapes(numbers))
        if not (self._call and self._is_one_product(steps, fits)):
            return self._in_steps(steps, fits)
        if self._may_sum_last and (labels := self._call.summed_last(numbers)):
            return self._in_steps(ordering.summing_last(self.equation, labels), fits)
        return self._call.trace(numbers)

    def run(self, *given: Array) -> Array:
        """Run a call whose signatures do not give its shapes."""
        *operands, out, _ = given
        steps, fits = self._steps([x.shape for x in operands], None if out is None else out.shape)
        return self._in_steps(steps, fits)(*given)

    @functools.cached_property
    def _in_steps(self) -> Callable[[Sequence[PathStep], bool], Run]:
        return functools.lru_cache(maxsize=64)(self._chained)

    def _chained(self, steps: Sequence[PathStep], fits: bool) -> Run:
        *earlier, (_, last) = zip(steps, self._runs(steps), strict=True)
        if fits and not earlier:
            return last
        assign, pops = self.tensors.assign, [(x.positions, run) for x, run in earlier]

        def run(*given: Array) -> Array:
            *operands, out, _ = given
            for positions, run_step in pops:
                if len(positions) == 1:
                    operands.append(run_step(operands.pop(positions[0]), None, None))
                else:
                    second = operands.pop(positions[1])
                    operands.append(run_step(operands.pop(positions[0]), second, None, None))
            if fits:
                return last(*operands, out, None)
            assign(out, last(*operands, None, None))
            return out

        return run

    def _request(self, equation: Equation, is_last: bool) -> EinsumRequest:
        options = self.options
        order = options.order if is_last else "K"
        return EinsumRequest(equation, True, options.dtype, "unsafe", order, *self.request[-3:])

    def _runs(self, steps: Sequence[PathStep]) -> list[Run]:
        return [
            (self._pair if len(step.positions) == 2 else self._unary)(step.equation, step is steps[-1])
            for step in steps
        ]

    def _narrowed(self, array: Array) -> Array:
        """Return the array cast down if need be, since kernels convert only upward."""
        lower = dtypes.parse(array.dtype).rank > self.dtype.rank
        return self.tensors.cast(array, self.dtype) if lower else array

    def _pair(self, equation: Equation, is_last: bool) -> Run:
        request = self._request(equation, is_last)._replace(dtype=self.dtype.name)
        if not self.is_plain:
            run = pairwise.by_matmul(self.library, equation, self.options._replace(order=request.order))
            is_torch = self.library.name == "PyTorch"
            return front_ends.load("torch.contractions").differentiable(request, run) if is_torch else run
        if all(dtype.rank <= self.dtype.rank for dtype in self.types):
            return lambda a, b, out, _: contract(request, (a, b), out)
        return lambda a, b, out, _: contract(request, (self._narrowed(a), self._narrowed(b)), out)

    def _unary(self, equation: Equation, is_last: bool) -> Run:
        operations, ((term,), output) = self.tensors, equation
        summed = tuple(dict.fromkeys(label for label in term if label not in output))
        order = (self.options.order or "K").upper() if is_last and summed else "K"
        dtype = self.dtype if self.options.dtype or (summed and len(self.types) > 1) else None
        unary, is_ordered = operations.unary(equation, dtype), order in "CF" and output

        def by_library(array: Array, out: Array, _: None) -> Array:
            result = unary(array)
            if out is None:
                return operations.copy(result, order) if is_ordered else result
            operations.assign(out, result if summed else operations.unshared(result))
            return out

        if not summed or (operations.has_sums and not self._sums_by_product):
            return by_library
        diagonal = operations.unary(Equation((term,), output + summed), None)
        product = self._pair(Equation((output + summed, summed), output), is_last)
        # A sum that ends a pair's contraction must be as accurate as a product.
        ends_pair, places = is_last and len(self.types) > 1, [*map(term.index, summed)]
        least = _LEAST_SUMMED if operations.has_sums and not ends_pair else 0
        others = [*map(term.index, output)]

        def with_ones(array: Array, out: Array, _: None) -> Array:
            shape = array.shape
            if math.prod(shape) < least or math.prod(shape[axis] for axis in places + others) < least:
                return by_library(array, out, None)
            ones = operations.ones(array, tuple(shape[axis] for axis in places))
            return product(diagonal(array), ones, out, None)

        return with_ones


@functools.lru_cache(maxsize=1024)
def equation_of(subscripts: str | Axes | Equation, ranks: tuple[int, ...]) -> Equation:
    """Return the equation for operands with these numbers of axes."""
    return equations.parse(subscripts, ranks) if isinstance(subscripts, str) else subscripts.equation(ranks)


def _can_cast(source: DType, target: DType, casting: Any) -> bool:
    if source is target:
        return True
    with contextlib.suppress(TypeError):
        dtypes.check_casts(source, source, target, target, target, casting)
        return True
    return False
