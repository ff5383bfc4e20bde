"""Takes each program through a pass from an empty cache and a pass from a full one."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from anymul.bench.processes import EMPTY, FULL, fresh_process
from anymul.bench.programs import child
from anymul.bench.programs.catalogue import PROGRAMS, Setup
from anymul.bench.programs.child import ACCELERATED, PLAIN, Pass

FIRST_STEPS = 4  # which a speed leaves out


@dataclass
class Result:
    """What became of a program."""

    name: str
    passes: dict[str, Pass] = field(default_factory=dict)  # by the state of the cache
    absent: dict[str, str] = field(default_factory=dict)  # why a contender did not run
    error: str | None = None

    @property
    def skipped(self) -> str | None:
        return self.absent.get(ACCELERATED)

    @property
    def compared(self) -> Pass | None:
        """The pass in which the other contenders ran too."""
        return next((each for each in self.passes.values() if PLAIN in each.seconds), None)

    def speed(self, state: str, peer: str = PLAIN) -> float | None:
        """Return the peer's total time over anymul's, for all steps after the first few."""
        if not (self.compared and state in self.passes):
            return None
        theirs, ours = self.compared.seconds[peer], self.passes[state].seconds[ACCELERATED]
        return sum(theirs[FIRST_STEPS:]) / sum(ours[FIRST_STEPS:])

    @property
    def added_seconds(self) -> float | None:
        """How much longer all the steps take from an empty cache than from a full one."""
        if {EMPTY, FULL} - self.passes.keys():
            return None
        return sum(self.passes[EMPTY].seconds[ACCELERATED]) - sum(self.passes[FULL].seconds[ACCELERATED])


def run(
    names: Sequence[str], setup: Setup, states: Sequence[str], jobs: int, timeout: float
) -> Iterator[tuple[str, Result]]:
    """Yield a cache state and a program's result whenever a pass ends, fails or is skipped.

    The processes of `jobs` programs start together, and their passes from an empty cache run together.
    A pass from the full cache has the machine to itself.
    """
    for first in range(0, len(names), jobs):
        results = [Result(name) for name in names[first : first + jobs]]
        for result in results:
            packages = ("torch", *PROGRAMS[result.name].packages)
            if missing := [package for package in packages if not importlib.util.find_spec(package)]:
                result.absent[ACCELERATED] = f"it needs {' and '.join(missing)}"
        # The processes end first on Ctrl-C, which frees the threads that wait for them.
        with ThreadPoolExecutor(len(states) * jobs) as threads, ExitStack() as stack:
            children = [
                stack.enter_context(_Child(result, state, setup, timeout, alone=state != states[-1]))
                for state in states
                for result in results
            ]
            list(threads.map(_Child.load, children))
            together = [threads.submit(each.measure) for each in children if each.state == EMPTY]
            yield from (future.result() for future in as_completed(together))
            yield from (each.measure() for each in children if each.state == FULL)


class _Child(ExitStack):
    """The process for one pass of one program. It starts at `load` and ends after `measure`."""

    def __init__(self, result: Result, state: str, setup: Setup, timeout: float, alone: bool) -> None:
        super().__init__()
        self.result, self.state, self._setup, self._timeout, self._alone = (
            result,
            state,
            setup,
            timeout,
            alone,
        )
        self._worker = self.enter_context(fresh_process(state))

    def load(self) -> None:
        self.result.absent.update(self._call(child.load, self.result.name, self._setup, self._alone) or {})

    def measure(self) -> tuple[str, Result]:
        # Taking turns from an empty cache would give compilers in the background time that is not counted.
        block = child.BLOCK if self.state == FULL else self._setup.steps
        if measured := self._call(child.measure, self._setup, block):
            self.result.passes[self.state] = measured
            tolerance = PROGRAMS[self.result.name].tolerance
            if (difference := measured.differences.get(ACCELERATED, 0)) > tolerance:
                self.result.error = f"the results differ by {difference:.1e}, more than {tolerance:.0e}"
        self.close()
        return self.state, self.result

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self.result.error or self.result.skipped:
            return None
        try:
            return self._worker.call(partial(function, *arguments), self._timeout)
        except ChildProcessError as error:
            self.result.error = f"with the cache {self.state}, {' '.join(str(error).split())}"
            return None
