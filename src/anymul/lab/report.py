"""What the lab found, as text and as a page."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from anymul.backends.base import Device
from anymul.bench import page
from anymul.bench.cases import by_group
from anymul.bench.report import duration, figure, line
from anymul.lab.declaration import KernelVariant
from anymul.lab.kernel import UserKernel
from anymul.lab.measuring import ANYMUL, CPU_THREAD, VENDORS, Measurement


@dataclass
class KernelReport:
    """What the lab found about one kernel."""

    kernel: UserKernel
    variants: list[KernelVariant]
    verified: dict[KernelVariant, int] = field(default_factory=dict)  # on how many awkward shapes
    faults: dict[KernelVariant, str] = field(default_factory=dict)
    measurements: list[Measurement] = field(default_factory=list)  # of the best variant on each shape
    notes: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)  # what no sanitizer looked for, and why
    sanitized: list[str] = field(default_factory=list)  # what one looked for, in every verified variant

    def reject(self, variant: KernelVariant, fault: str) -> None:
        self.verified.pop(variant, None)
        self.faults[variant] = fault
        self.measurements = [m for m in self.measurements if m.variant != variant]

    def findings(self) -> Iterator[str]:
        """Yield each fault once, after the variants that have it, and then the notes."""
        failed = sorted(self.faults, key=self.variants.index)  # parallel compiles end in any order
        for fault, variants in by_group((self.faults[v], str(v)) for v in failed).items():
            which = variants[0] + f" and {len(variants) - 1} more" * (len(variants) > 1)
            yield f"FAILED {which}: {fault}" if which else f"FAILED {fault}"
        yield from (f"NOT CHECKED {gap}" for gap in self.unchecked)
        yield from self.notes
        yield from dict.fromkeys(f"no {x}: {why}" for m in self.measurements for x, why in m.absent.items())


@dataclass
class Report:
    device: Device
    entries: Sequence[KernelReport]
    only_compiled: bool = False

    @property
    def passed(self) -> bool:
        return not any(result.faults for result in self.entries)

    def facts(self) -> dict[str, str]:
        if self.only_compiled:
            return {"compiled for": self.device.architecture}
        return page.device_facts(self.device, [result.kernel.case(1, 1, 1).dtype for result in self.entries])

    def verdicts(self) -> list[tuple[str, str]]:
        """Return a heading and the findings for each kernel."""
        verdicts = []
        for result in self.entries:
            count = len(result.variants)
            if self.only_compiled:
                outcome = f"{count - len(result.faults)} of {count} variants compiled"
            else:
                outcome = f"{len(result.verified)} of {count} variants verified"
                outcome += f" on {min(result.verified.values())} awkward shapes" if result.verified else ""
                if result.verified and result.sanitized:
                    outcome += f", and checked for {' and '.join(result.sanitized)}"
            verdicts.append((f"{result.kernel.name}: {outcome}", "\n".join(result.findings())))
        return verdicts

    def tables(self) -> list[page.Table]:
        """Return the speeds and the details, which one table would make too wide for a terminal."""
        timed = [(result.kernel.name, m) for result in self.entries for m in result.measurements]
        timed.sort(key=lambda pair: pair[1].case.problem.operations)
        peers = (CPU_THREAD, VENDORS[self.device.kind][0], ANYMUL)
        speeds, details = [], []
        for name, m in timed:
            rates = (m.case.problem.operations / m.seconds / 1e9, m.case.nbytes / m.seconds / 1e9)
            ratios = [f"{figure(m.peers[x] / m.seconds)}x" if x in m.peers else "-" for x in peers]
            speeds.append([name, m.case.shape, duration(m.seconds), *map(figure, rates), *ratios])
            registers, shared = m.resources
            costs = (duration(m.upload), duration(m.download), f"{registers or '-'}", f"{shared}")
            details.append([name, m.case.shape, str(m.variant) or "-", *costs, f"{m.score:.1f}"])
        speed = ("kernel time", "GFLOP/s", "GB/s", *(f"over {peer}" for peer in peers))
        detail = ("best variant", "upload", "download", "registers", "shared bytes", "error score")
        tables = [
            page.Table("Speed", ("kernel", "MxNxK", *speed), speeds),
            page.Table("Details", ("kernel", "MxNxK", *detail), details),
        ]
        return tables if timed else []

    def summary(self) -> str:
        lines = [f"{name}: {fact}" for name, fact in self.facts().items()]
        return "\n".join(lines + [text for verdict in self.verdicts() for text in verdict if text])

    def __str__(self) -> str:
        rows = [row for table in self.tables() for row in (table.headings, *table.rows)]
        return "\n".join([self.summary(), *map(line, rows)])

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained page, with a roofline plot and speed against size. It needs matplotlib."""
        ours = [page.Point(e.kernel.name, m.case, m.seconds) for e in self.entries for m in e.measurements]
        peers = {
            (name, m.case.shape, m.case.dtype): page.Point(name, m.case, seconds, is_peer=True)
            for result in self.entries
            for m in result.measurements
            for name, seconds in m.peers.items()
        }
        points = [*ours, *peers.values()]
        page.write(
            Path(path), "anymul lab", self.device, self.facts(), points, self.tables(), self.verdicts()
        )
