"""The launches of a product by residue arithmetic, and the scratch memory that they share."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from anymul.backends.base import ceil_div
from anymul.backends.cuda.common import packing, views
from anymul.backends.cuda.common.arguments import GUARD_BLOCK, ROW_BLOCK, WORD
from anymul.backends.cuda.common.operands import padded
from anymul.backends.cuda.common.tiled import Tiled
from anymul.backends.cuda.kernels.residues import guard, moduli, nesting
from anymul.backends.cuda.kernels.residues.arguments import (
    COUNTED,
    FALLBACK,
    RESIDUES,
    Decisions,
    Reconstruction,
    ResidueConfig,
)
from anymul.backends.cuda.kernels.residues.nesting import Nested
from anymul.backends.cuda.kernels.residues.packing import residue_job
from anymul.backends.cuda.kernels.residues.schemes import REDUCER_WORDS, Scheme
from anymul.backends.cuda.runtime.cards import Card
from anymul.backends.cuda.steps import Arena, Number, Pointer, Step, relocated
from anymul.core import dtypes
from anymul.core.operands import Slot
from anymul.core.symbolic import maximum, minimum

_ELEMENTS = 512  # real numbers that a block rebuilds at a time
_MERGED = 4096  # bytes at a time
_CLEARED = 1024  # words to a block


class ResidueSteps:
    """Reserves a product's scratch memory, and makes its launches.

    C is computed a strip of columns at a time, so that the planes of A serve all of B in little memory.
    """

    def __init__(self, scheme: Scheme, config: ResidueConfig, card: Card, arena: Arena) -> None:
        self.scheme, self.problem, self.config, self.card = scheme, scheme.problem, config, card
        self.plane_count, self.width = len(scheme.planes), config.strip or self.problem.n
        self.table = arena.reserve(WORD, self.plane_count * REDUCER_WORDS)
        self.decisions, self.flags = None, 0
        if not self.problem.modulus:
            self.decisions, self.flags = guard.reserve(self.problem, scheme.operands, self.plane_count, arena)
        self.borrowed = Arena()  # for the fallback, which is done before any plane is written
        self.borrowed.nbytes = arena.nbytes
        strip, row = (
            scheme.strip(0, self.width),
            self.plane_count * padded(minimum(config.stretch, self.problem.k)),
        )
        self.planes = [arena.reserve(dtypes.int8, x.matrices * x.rows * row) for x in strip.operands]
        size = self.problem.count * self.plane_count * self.problem.m * strip.pitch
        self.residues = arena.reserve(dtypes.uint8, size)
        self.more = arena.reserve(dtypes.uint8, size * (config.stretch < self.problem.k))

    def preparing(self) -> Step:
        reducers = tuple(moduli.reducer(plane.modulus)[:REDUCER_WORDS] for plane in self.scheme.planes)
        flags = self.decisions.busy if self.decisions else self.table
        arguments = self.table, reducers, flags, Number(self.flags), _CLEARED
        return Step("kernels.residues.device.splitting.prepare", arguments, 1 + self.flags // _CLEARED)

    def guarding_floats(self, decisions: Decisions, fallback: Nested) -> Iterator[Step]:
        """Yield the launches that decide each block's level, and compute the fallback's blocks."""
        prepared = fallback.prepare(self.borrowed)
        yield from guard.grading(decisions, self.scheme.operands, self.scheme.crts)
        yield guard.decision_step(self.problem, decisions, self.scheme.crts)
        if jobs := prepared.jobs:
            grid = self._grid(packing.blocks(jobs), share=8, occupancy=5)
            yield packing.pack_if_busy_step(jobs, decisions.busy.advanced(FALLBACK), grid)
        yield fallback.kernel.multiply(prepared, decisions.predicate(FALLBACK))

    def guarding_integers(self, decisions: Decisions, fallback: Nested, price: int) -> Iterator[Step]:
        """Yield the same for integers. The fallback's packing counts their slices, which decide the level."""
        prepared = fallback.prepare(self.borrowed)
        assert prepared.a and prepared.b, "operands of several slices are always packed"
        yield guard.sample_widths(decisions, self.scheme.a, self.scheme.b)
        grid = maximum(prepared.jobs[0].total.value, prepared.jobs[-1].total.value)
        yield packing.pack_if_busy_step(prepared.jobs, decisions.busy.advanced(COUNTED), grid)
        yield from packing.count_steps(prepared.jobs)
        a, b = decisions.a._replace(grades=prepared.a.counts), decisions.b._replace(grades=prepared.b.counts)
        priced = decisions._replace(a=a, b=b, price=Number(price))
        yield guard.decision_step(self.problem, priced, self.scheme.crts)
        yield fallback.kernel.multiply(prepared, decisions.predicate(FALLBACK))

    def multiplying(self, kernels: tuple[Tiled[Any], ...]) -> Iterator[Step]:
        problem, config = self.problem, self.config
        constants = dict(enumerate(map(self.table.advanced, range(REDUCER_WORDS)), Slot.EXTRAS))
        for first in _starts(problem.n, self.width):
            strip = self.scheme.strip(first, self.width)
            predicate = self.decisions and self.decisions.predicate(RESIDUES, first)
            for start in _starts(problem.k, config.stretch):
                depth = minimum(config.stretch, problem.k - start)
                yield self._splitting(strip, first, start, depth)
                inner = nesting.fastest_inner(kernels, strip.inner(depth))
                loop = inner.kernel.multiply(inner.prepare(Arena()), predicate)
                homes: dict[int, Pointer] = {
                    Slot.A: self.planes[0],
                    Slot.B: self.planes[-1],
                    Slot.C: self.more if start else self.residues,
                }
                yield replace(loop, arguments=relocated(loop.arguments, homes | constants))
                if start:
                    yield self._merging(strip)
            yield self._reconstructing(strip, first)

    def _merging(self, strip: Scheme) -> Step:
        """Return the launch that adds a slice's residues. In the products' epilogue it would double their
        time.
        """
        size = self.problem.m * strip.pitch
        pieces = ceil_div(size, _MERGED)
        total = self.problem.count * self.plane_count * pieces
        sizes = Number(size, True, 16), Number(pieces, True), Number(total, True)
        arguments = self.residues, self.more, self.table, *sizes, self.plane_count, REDUCER_WORDS, _MERGED
        return self._pass("kernels.residues.device.splitting.merge", arguments, total, 8, 8)

    def _splitting(self, strip: Scheme, first: int, start: int, depth: int) -> Step:
        jobs = []
        for operand in strip.operands[first > 0 :]:
            job = residue_job(operand.k_slice(start, depth), self.planes[operand.side], self.plane_count)
            if self.decisions:
                side = self.decisions.b if operand.side else self.decisions.a
                wanted = side.wanted.advanced(first // ROW_BLOCK)
                scales = side.scales and side.scales.advanced(first)
                job = job._replace(scales=scales, scales_pitch=side.pitch, wanted=wanted)
            jobs.append(job)
        arguments = tuple(jobs), strip.planes, strip.modulus if strip.reduces else None
        return self._pass(
            "kernels.residues.device.splitting.split",
            arguments,
            maximum(jobs[0].total.value, jobs[-1].total.value),
            1,
            4,
        )

    def _reconstructing(self, strip: Scheme, first: int) -> Step:
        scheme, problem, wide = self.scheme, self.problem, views.needs_wide_indices(self.problem)
        columns = GUARD_BLOCK if strip.pitch > 32 else 16
        rows = 8 if problem.m <= 16 and columns == 16 else _ELEMENTS // (1 + scheme.is_complex) // columns
        down, across = ceil_div(problem.m, rows), ceil_div(strip.problem.n, columns)
        total, run = problem.count * down * across, rows * columns // 128
        job = Reconstruction(
            residues=self.residues,
            plane_stride=Number(problem.m * strip.pitch, True, 16),
            pitch=Number(strip.pitch, wide, 16),
            first=Number(first, wide, ROW_BLOCK),
            down=Number(down, wide),
            across=Number(across, wide),
            total=Number(total, wide),
            decisions=self.decisions,
            modulus=scheme.modulus,
            plane_count=self.plane_count,
            rows=rows,
            columns=columns,
            run=run,
            vector=2 if scheme.is_complex else min(run, views.vector_length(problem.c)),
        )
        arguments = job, scheme.crts, views.result(problem, guard.mirrors(problem))
        each = 5 if scheme.is_complex or problem.modulus else 6 if problem.dtype.is_exact else 7
        return self._pass("kernels.residues.device.reconstruction.reconstruct", arguments, total, 4, each)

    def _pass(self, name: str, arguments: tuple[Any, ...], items: int, share: int, occupancy: int) -> Step:
        """Return a launch that ends at once if no block takes residues, with registers for this occupancy."""
        busy = self.decisions and self.decisions.busy.advanced(RESIDUES)
        return Step(
            name, (*arguments, busy), self._grid(items, share, occupancy), registers=64 // occupancy * 8
        )

    def _grid(self, items: int, share: int, occupancy: int) -> int:
        """Return the thread blocks of a pass in which each takes `share` items.

        Many blocks balance better, but for small integers an idle launch must be as cheap as one wave.
        """
        if self.decisions and self.problem.dtype.is_exact:
            share = items
        return minimum(minimum(items, maximum(items // share, occupancy * self.card.sms)), 2**30)


def _starts(length: int, step: int) -> list[int]:
    """Return `range(0, length, step)`, with a guard only on how many there are."""
    return [index * step for index in range(ceil_div(length, step))]
