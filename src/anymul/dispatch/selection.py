"""Chooses a kernel and its config for a problem, without timing anything."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from anymul import records, settings
from anymul.backends.base import Device, Kernel, Unsupported, require
from anymul.core.problem import Problem
from anymul.dispatch import panels
from anymul.records import journal

LIBRARY = "library"
_LARGE = 2**28  # operations


class Choice(NamedTuple):
    kernel: Kernel[Any] | None  # None stands for the operands' own library
    config: Any
    reason: str


class Offer(NamedTuple):
    estimate: float  # seconds, by the cost model
    kernel: Kernel[Any]
    config: Any


def ranked(problem: Problem, kernel: Kernel[Any]) -> list[tuple[float, Any]]:
    """A kernel's estimates and configs, fastest first. Raises `Unsupported` if it has none."""
    pairs = [(kernel.estimate(problem, config), config) for config in kernel.legal_configs(problem)]
    return sorted(pairs, key=lambda pair: pair[0])


def fits(problem: Problem, offer: Offer) -> bool:
    """Whether it can run within the scratch limit. That is slow to find out, so few offers are asked."""
    return panels.panel_shape(problem, offer.kernel, offer.config, settings.scratch_limit()) is not None


def offers(problem: Problem, device: Device, kernels: Iterable[Kernel[Any]]) -> list[Offer]:
    """Every config of these kernels, fastest first by the cost model."""
    found, refusals = [], []
    for kernel in kernels:
        try:
            found += [Offer(seconds, kernel, config) for seconds, config in ranked(problem, kernel)]
        except Unsupported as error:
            refusals.append(f"kernel {kernel.name!r} cannot take it: {error}")
    if not found:
        raise Unsupported(f"nothing on {device} ({device.name}) takes {problem}; " + "; ".join(refusals))
    return sorted(found, key=lambda offer: offer.estimate)


def preferred(
    problem: Problem, device: Device, candidates: Sequence[Offer]
) -> tuple[Offer, str, records.Record]:
    """The offer that a record names, or else the cost model's; the reason; and that record, if any.

    A record whose config is not on offer is stale, or is for a neighbouring shape, and is passed over.
    """
    for path, record in records.find(device, problem):
        named = [offer for offer in candidates if records.names(record, offer.kernel.name, offer.config)]
        for offer in sorted(named, key=lambda offer: records.departures(record, offer.config)):
            if fits(problem, offer):
                owner = "a shipped" if path.is_relative_to(records.SHIPPED) else "your"
                return offer, f"{owner} tuning record, in {path}", record
    for offer in candidates:
        if fits(problem, offer):
            return offer, f"the cost model, which expects {offer.estimate * 1e6:.1f} us", {}
    raise Unsupported(
        f"{problem} does not fit within {settings.scratch_limit()} bytes of scratch on {device}"
    )


def choose(
    problem: Problem,
    device: Device,
    forced: str | None = None,
    library: str | None = None,
    copied: bool = False,
) -> Choice:
    """`library` names the operands' own library, if that does this product natively.

    With `copied`, the config must serve panels that are copied to the device.
    """
    if forced == LIBRARY:
        refusal = f"kernel {LIBRARY!r} cannot take {problem}"
        require(settings.library_allowed(), f"{refusal}: ANYMUL_LIBRARY=0 removes it")
        require(library, f"{refusal}: the operands' library has no such product")
        return Choice(None, None, "kernel= asked for it")
    library_may = library and not forced and settings.library_allowed()
    if library_may and not device.kernels:
        return Choice(None, None, f"anymul has no kernels for {device.name}")
    require(
        device.kernels, f"anymul has no kernels for {device.name}, and the library may not take this call"
    )

    kernels = device.kernels if forced is None else [device.kernel(forced)]
    candidates = offers(problem, device, kernels)
    if copied:
        candidates = [offer for offer in candidates if offer.kernel.serves_panels(offer.config, copied)]
        require(candidates, f"kernel {forced!r} cannot take arrays that stream from the host")
    offer, reason, record = preferred(problem, device, candidates)
    if path := settings.journal():
        journal.append(path, device, problem)
    if library_may and record.get("library") == library:
        return Choice(None, None, reason)
    is_measured = device.measured and problem.dtype not in device.unused_units
    if library_may and not (record or is_measured) and _is_large_and_aligned(problem, device):
        reason = f"a large aligned product, and anymul was not measured on {device.name} in {problem.dtype}"
        return Choice(None, None, reason)
    return Choice(offer.kernel, offer.config, f"kernel=, and then {reason}" if forced else reason)


def _is_large_and_aligned(problem: Problem, device: Device) -> bool:
    sides = all(n >= device.large_side and n % 8 == 0 for n in (problem.m, problem.n, problem.k))
    plain = all(view.aligned and (view.row_major or view.column_major) for view in problem.views)
    return sides and plain and problem.operations >= _LARGE
