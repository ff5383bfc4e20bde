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
from anymul.lab.declaration import Variant
from anymul.lab.kernel import UserKernel
from anymul.lab.measuring import ANYMUL, CPU_THREAD, VENDORS, Measurement


@dataclass
class Entry:
    """One kernel's fate."""

    kernel: UserKernel
    variants: list[Variant]
    verified: dict[Variant, int] = field(default_factory=dict)  # on how many awkward shapes
    faults: dict[Variant, str] = field(default_factory=dict)
    measurements: list[Measurement] = field(default_factory=list)  # of the best variant on each shape
    notes: list[str] = field(default_factory=list)

    def reject(self, variant: Variant, fault: str) -> None:
        self.verified.pop(variant, None)
        self.faults[variant] = fault
        self.measurements = [m for m in self.measurements if m.variant != variant]

    def findings(self) -> Iterator[str]:
        """Each fault once, after the variants that have it."""
        for fault, variants in by_group((fault, str(v)) for v, fault in self.faults.items()).items():
            which = variants[0] + f" and {len(variants) - 1} more" * (len(variants) > 1)
            yield f"FAILED {which}: {fault}" if which else f"FAILED {fault}"
        yield from self.notes
        yield from dict.fromkeys(f"no {x}: {why}" for m in self.measurements for x, why in m.absent.items())


@dataclass
class Report:
    device: Device
    entries: Sequence[Entry]
    only_compiled: bool = False

    @property
    def passed(self) -> bool:
        return not any(entry.faults for entry in self.entries)

    def facts(self) -> dict[str, str]:
        if self.only_compiled:
            return {"compiled for": self.device.architecture}
        return page.device_facts(self.device, [entry.kernel.case(1, 1, 1).dtype for entry in self.entries])

    def verdicts(self) -> list[tuple[str, str]]:
        """A heading for each kernel, and what there is to say of it."""
        verdicts = []
        for entry in self.entries:
            count = len(entry.variants)
            if self.only_compiled:
                outcome = f"{count - len(entry.faults)} of {count} variants compiled"
            else:
                outcome = f"{len(entry.verified)} of {count} variants verified"
                outcome += f" on {min(entry.verified.values())} awkward shapes" if entry.verified else ""
            verdicts.append((f"{entry.kernel.name}: {outcome}", "\n".join(entry.findings())))
        return verdicts

    def tables(self) -> list[page.Table]:
        """Two tables, since one would be too wide for a terminal."""
        timed = [(entry.kernel.name, m) for entry in self.entries for m in entry.measurements]
        timed.sort(key=lambda pair: pair[1].case.problem.operations)
        rivals = (CPU_THREAD, VENDORS[self.device.kind][0], ANYMUL)
        speeds, details = [], []
        for name, m in timed:
            rates = (m.case.problem.operations / m.seconds / 1e9, m.case.nbytes / m.seconds / 1e9)
            ratios = [f"{figure(m.rivals[x] / m.seconds)}x" if x in m.rivals else "-" for x in rivals]
            speeds.append([name, m.case.shape, duration(m.seconds), *map(figure, rates), *ratios])
            registers, shared = m.resources
            costs = (duration(m.upload), duration(m.download), f"{registers or '-'}", f"{shared}")
            details.append([name, m.case.shape, str(m.variant) or "-", *costs, f"{m.score:.1f}"])
        speed = ("kernel time", "GFLOP/s", "GB/s", *(f"over {rival}" for rival in rivals))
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
        """One self-contained page, with a roofline plot and speed against size. It needs matplotlib."""
        ours = [page.Point(e.kernel.name, m.case, m.seconds) for e in self.entries for m in e.measurements]
        rivals = {
            (name, m.case.shape, m.case.dtype): page.Point(name, m.case, seconds, is_peer=True)
            for entry in self.entries
            for m in entry.measurements
            for name, seconds in m.rivals.items()
        }
        points = [*ours, *rivals.values()]
        page.write(
            Path(path), "anymul lab", self.device, self.facts(), points, self.tables(), self.verdicts()
        )
