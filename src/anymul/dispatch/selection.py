"""Selects a kernel and its config for a problem, without timing anything. The sizes may be symbolic."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from anymul import records, settings
from anymul.backends.base import Device, Kernel, Scope, Unsupported, require
from anymul.core import table
from anymul.core.problem import Feature, Problem
from anymul.core.symbolic import attribute, concrete, deferred, item, pin
from anymul.dispatch import panels
from anymul.dispatch.shape_classes import Family, classify
from anymul.records import journal

LIBRARY = "library"
_LARGE = 2**28  # operations

Code = tuple[Kernel[Any], Any]  # a kernel, and a config with None for its run-time fields


class Choice(NamedTuple):
    kernel: Kernel[Any] | None  # None stands for the operands' own library
    config: Any
    reason: str


class Candidate(NamedTuple):
    estimate: float  # seconds, by the cost model
    kernel: Kernel[Any]
    config: Any


class _Policy(NamedTuple):
    """Which of a kernel's lists of configs a scope ranks. The `further` ones cost more binaries."""

    first: tuple[str, ...]
    further: tuple[str, ...]
    least_gain: float  # seconds, by which one of those must win
    hidden_share: float  # of the device's `hidden_seconds`, below which a faster product gains nothing


_POLICIES = {
    Scope.KERNEL: _Policy(("defaults",), ("specialisations",), 0.5e-6, 0),
    Scope.CALL: _Policy(("essentials",), ("defaults", "specialisations"), 3e-6, 0.5),
    Scope.PROGRAM: _Policy(("essentials",), ("specialisations",), 50e-6, 1),
}


class Request(NamedTuple):
    """What a caller asks of the choice, beside the problem."""

    device: Device
    kernels: tuple[Kernel[Any], ...]
    copied: bool = False  # the config must serve panels that are copied to the device
    scope: Scope = Scope.KERNEL


def ranked(problem: Problem, kernel: Kernel[Any]) -> list[tuple[float, Any]]:
    """Return all of a kernel's estimates and configs, fastest first. Raises `Unsupported` if it has none."""
    pairs = [(kernel.estimate(problem, config), config) for config in kernel.legal_configs(problem)]
    return sorted(pairs, key=lambda pair: pair[0])


def candidates(problem: Problem, device: Device, kernels: Iterable[Kernel[Any]]) -> list[Candidate]:
    """Return every config of these kernels, fastest first by the cost model."""
    found, refusals = [], []
    for kernel in kernels:
        try:
            found += [Candidate(seconds, kernel, config) for seconds, config in ranked(problem, kernel)]
        except Unsupported as error:
            refusals.append(f"kernel {kernel.name!r} cannot take it: {error}")
    if not found:
        raise Unsupported(f"nothing on {device} ({device.name}) takes {problem}; " + "; ".join(refusals))
    return sorted(found, key=lambda candidate: candidate.estimate)


def fits(problem: Problem, candidate: Candidate) -> bool:
    """Return whether the candidate can run within the scratch limit, whole or in panels."""
    return panels.fits(problem, candidate.kernel, candidate.config, settings.scratch_limit())


def choose(
    problem: Problem,
    device: Device,
    forced: str | None = None,
    library: str | None = None,
    copied: bool = False,
    scope: Scope = Scope.KERNEL,
) -> Choice:
    """Choose what runs the problem: a record's config, else the cost model's, else the library's product.

    `library` names the operands' own library, if that does this product natively.
    """
    if forced == LIBRARY:
        if not (settings.library_allowed() and library):
            cause = "the operands' library has no such product" if settings.library_allowed() else ""
            raise Unsupported(
                f"kernel {LIBRARY!r} cannot take {problem}: {cause or 'ANYMUL_LIBRARY=0 removes it'}"
            )
        return Choice(None, None, "kernel= asked for it")
    library_may = library and not forced and settings.library_allowed()
    if library_may and not device.has_kernels():
        return Choice(None, None, f"anymul has no kernels for {device.name}")
    if scope is Scope.CALL and not device.is_brief(problem):
        scope = Scope.KERNEL
    request = Request(device, allowed_kernels(device, forced), copied, scope)
    candidate, reason, record = preferred(problem, request)
    if (path := settings.journal()) and not problem.features & (Feature.GATHER | Feature.GROUPS):
        journal.append(path, device, concrete(problem))
    if library_may and record.get("library") == library:
        return Choice(None, None, reason)
    is_measured = device.measured and problem.dtype not in device.unused_units
    if library_may and not (record or is_measured) and _is_large_and_aligned(problem, device):
        reason = f"a large aligned product, and anymul was not measured on {device.name} in {problem.dtype}"
        return Choice(None, None, reason)
    reason = deferred("kernel=, and then {}".format)(reason) if forced else reason
    return Choice(candidate.kernel, candidate.config, reason)


def allowed_kernels(device: Device, forced: str | None) -> tuple[Kernel[Any], ...]:
    """Return the kernel that is named, or else all the device's. Raises if that leaves none."""
    require(
        device.kernels, f"anymul has no kernels for {device.name}, and the library may not take this call"
    )
    return tuple(device.kernels) if forced is None else (device.kernel(forced),)


def preferred(problem: Problem, request: Request) -> tuple[Candidate, str, records.Record]:
    """Return the candidate that a record names, or else the cost model's; the reason; and that record."""
    family, numbers = classify(problem, request.device, request.scope)
    key = request, family
    if (classes := _families.get(key)) is None:
        classes = _families.keep(key, _ShapeClasses(request, family))
    shape_class = item(classes, numbers)

    for path, record in records.find(request.device, problem):
        for candidate in _recorded(problem, request, pin(shape_class), record):
            if fits(problem, candidate):
                owner = "a shipped" if path.is_relative_to(records.SHIPPED) else "your"
                return candidate, f"{owner} tuning record, in {path}", record
    for candidate in _modelled(problem, request, shape_class):
        if fits(problem, candidate):
            return candidate, _by_the_model(candidate.estimate), {}
    raise Unsupported(
        f"{problem} does not fit within {settings.scratch_limit()} bytes of scratch on {request.device}"
    )


class _Ranked(NamedTuple):
    """A candidate in the form that lets classes share a traced path: only `code` is guarded on."""

    code: Code | None
    candidate: Any


class _ShapeClass:
    """One class of shapes, and the cost model's ranking of the default configs for its representative."""

    def __init__(self, request: Request, representative: Problem, codes: dict[Code, Code]) -> None:
        self.request, self.representative, self._codes = request, representative, codes
        self._hidden_seconds = request.device.hidden_seconds * _POLICIES[request.scope].hidden_share

    @cached_property
    def ranking(self) -> list[_Ranked]:
        """Fastest first. An entry with no code ends it."""
        first, further, gain, _ = _POLICIES[self.request.scope]
        problem, (device, kernels, *_) = self.representative, self.request
        found = [pair for kernel in kernels for pair in self._scored(kernel, first, 0)]
        best = min((score for score, _ in found), default=math.inf)
        floor = max(device.least_seconds(problem), self._hidden_seconds)
        for kernel in kernels:
            if best - (needed := gain + kernel.least_gain(problem)) > floor:
                found += self._scored(kernel, further, needed)
        found.sort(key=lambda pair: pair[0])
        return [*(_Ranked(self._code(candidate), candidate) for _, candidate in found), _Ranked(None, None)]

    def _scored(
        self, kernel: Kernel[Any], sources: Sequence[str], gain: float
    ) -> list[tuple[float, Candidate]]:
        """Return the configs from these lists, each with what it costs the caller plus `gain`."""
        problem, copied, found = self.representative, self.request.copied, []
        for source in sources:
            with contextlib.suppress(Unsupported):
                for config in kernel.legal_configs(problem, getattr(kernel, source)):
                    if not copied or kernel.serves_panels(config, copied):
                        candidate = Candidate(kernel.estimate(problem, config), kernel, config)
                        found.append((self._seconds(candidate) + gain, candidate))
        return found

    def _seconds(self, candidate: Candidate) -> float:
        """Return the caller's wait. A product hides its own call's host time, but not a program's."""
        (estimate, kernel, config), scope = candidate, self.request.scope
        if scope is Scope.KERNEL:
            return estimate
        host = kernel.host_seconds(self.representative, config)
        return max(estimate + host * (scope is Scope.PROGRAM), self._hidden_seconds + host)

    def _code(self, candidate: Candidate) -> Code:
        kernel, config, blanks = candidate.kernel, candidate.config, candidate.kernel.runtime_fields
        code = kernel, replace(config, **dict.fromkeys(blanks)) if blanks else config
        return self._codes.setdefault(code, code)  # equal codes are one object, which is quick to compare


class _ShapeClasses(table.Table[tuple[int, ...], _ShapeClass]):
    """A family's classes, by their numbers."""

    def __init__(self, request: Request, family: Family) -> None:
        super().__init__(_MAX_CLASSES)
        self.request, self.family = request, family
        self._codes: dict[Code, Code] = {}

    def __missing__(self, numbers: tuple[int, ...]) -> _ShapeClass:
        representative = self.family.representative(numbers)
        return self.keep(numbers, _ShapeClass(self.request, representative, self._codes))


_MAX_FAMILIES, _MAX_CLASSES = 1024, 4096
_families: table.Table[tuple[Request, Family], _ShapeClasses] = table.forgettable(_MAX_FAMILIES)


def _modelled(problem: Problem, request: Request, shape_class: _ShapeClass) -> Iterator[Candidate]:
    """Yield the class's candidates that accept this member, and then every candidate of the member itself."""
    ranking, place = attribute(shape_class, "ranking"), 0
    while code := pin(attribute(entry := item(ranking, place), "code")):
        kernel, config = code
        estimate, whole = (attribute(attribute(entry, "candidate"), name) for name in ("estimate", "config"))
        if kernel.runtime_fields:
            config = replace(config, **{name: attribute(whole, name) for name in kernel.runtime_fields})
        if kernel.accepts(problem, config):
            yield Candidate(estimate, kernel, config)
        place += 1
    exact = candidates(concrete(problem), request.device, request.kernels)
    usable = [x for x in exact if not request.copied or x.kernel.serves_panels(x.config, copied=True)]
    require(usable, f"kernel {exact[0].kernel.name!r} cannot take arrays that stream from the host")
    yield from usable


def _recorded(
    problem: Problem, request: Request, shape_class: _ShapeClass, record: records.Record
) -> Iterator[Candidate]:
    """Yield the configs that a record names. It has none if it is stale, or is for a neighbouring shape."""
    for kernel in request.kernels:
        if kernel.name == record.get("kernel"):
            for config in _named(shape_class.representative, kernel, record, request.copied):
                if kernel.accepts(problem, config):
                    yield Candidate(kernel.estimate(shape_class.representative, config), kernel, config)
            for config in pin(deferred(_named)(problem, kernel, record, request.copied)):
                yield Candidate(deferred(kernel.estimate)(problem, config), kernel, config)


def _named(problem: Problem, kernel: Kernel[Any], record: records.Record, copied: bool) -> Sequence[Any]:
    try:
        configs = kernel.legal_configs(problem)
    except Unsupported:
        return ()
    named = [x for x in configs if records.names(record, kernel.name, x)]
    usable = [config for config in named if not copied or kernel.serves_panels(config, copied)]
    return tuple(sorted(usable, key=lambda config: records.departures(record, config)))


@deferred
def _by_the_model(estimate: float) -> str:
    return f"the cost model, which expects {estimate * 1e6:.1f} us"


def _is_large_and_aligned(problem: Problem, device: Device) -> bool:
    sides = all(n >= device.large_side and n % 8 == 0 for n in (problem.m, problem.n, problem.k))
    plain = all(view.aligned and (view.row_major or view.column_major) for view in problem.views)
    return sides and plain and problem.operations >= _LARGE
