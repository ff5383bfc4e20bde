"""Chooses a kernel and its config for a problem, without timing anything."""

from __future__ import annotations

from typing import Any, NamedTuple

from anymul import panels, settings
from anymul.backends.base import Device, Kernel, Unsupported, require
from anymul.problem import Problem

LIBRARY = "library"
_LARGE = 1024  # from this size up, vendor libraries run aligned products near the hardware's limit


class Choice(NamedTuple):
    kernel: Kernel[Any] | None  # None stands for the operands' own library
    config: Any
    reason: str


def ranked(problem: Problem, kernel: Kernel[Any]) -> list[tuple[float, Any]]:
    """A kernel's estimates and configs, fastest first. Raises `Unsupported` if it has none."""
    limit = settings.scratch_limit()
    configs = [
        config
        for config in kernel.candidates(problem)
        if kernel.scratch(problem, config) <= limit or panels.panel_shape(problem, kernel, config, limit)
    ]
    require(configs, f"none of its configs fits the problem within {limit} bytes of scratch")
    return sorted(
        ((kernel.estimate(problem, config), config) for config in configs), key=lambda pair: pair[0]
    )


def choose(problem: Problem, device: Device, forced: str | None, library_can: bool) -> Choice:
    """`library_can` says whether the operands' own library does this product natively."""
    if forced is not None:
        return _force(problem, device, forced, library_can)
    if library_can and settings.library_allowed():
        if not device.kernels:
            return Choice(None, None, f"anymul has no kernels for {device.name}")
        if not device.measured and _is_large_and_aligned(problem):
            return Choice(
                None, None, f"a large aligned product, and anymul was not measured on {device.name}"
            )
    offers, refusals = [], []
    for kernel in device.kernels:
        try:
            offers.append((*ranked(problem, kernel)[0], kernel))
        except Unsupported as error:
            refusals.append(f"{kernel.name}: {error}")
    if not offers:
        raise Unsupported(f"no kernel on {device} ({device.name}) takes {problem}. " + "; ".join(refusals))
    seconds, config, kernel = min(offers, key=lambda offer: offer[0])
    return Choice(kernel, config, f"the cost model, which expects {seconds * 1e6:.1f} us")


def _force(problem: Problem, device: Device, name: str, library_can: bool) -> Choice:
    kernels = {kernel.name: kernel for kernel in device.kernels}
    if name not in (*kernels, LIBRARY):
        raise ValueError(f"{device} has no kernel {name!r}; it has {', '.join([*kernels, LIBRARY])}")
    try:
        if name == LIBRARY:
            require(settings.library_allowed(), "ANYMUL_LIBRARY=0 removes it")
            require(library_can, "the operands' library has no such product")
            return Choice(None, None, "kernel= asked for it")
        return Choice(kernels[name], ranked(problem, kernels[name])[0][1], "kernel= asked for it")
    except Unsupported as error:
        raise Unsupported(f"kernel {name!r} cannot take {problem}: {error}") from None


def _is_large_and_aligned(problem: Problem) -> bool:
    sizes = (problem.m, problem.n, problem.k)
    plain = all(view.aligned and (view.row_major or view.column_major) for view in problem.views)
    return plain and all(size >= _LARGE and size % 8 == 0 for size in sizes)
