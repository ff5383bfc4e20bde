"""The launches of a product by residue arithmetic, and the scratch memory that they share."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from anymul.backends.base import ceil_div
from anymul.backends.cuda.common import views
from anymul.backends.cuda.common.arguments import DIGIT_CELL, GUARD_CELL, WORD
from anymul.backends.cuda.common.tiled import Tiled
from anymul.backends.cuda.kernels.residues import guard, moduli, nesting
from anymul.backends.cuda.kernels.residues.guard import COUNTED, FALLBACK, RESIDUES, Ruling
from anymul.backends.cuda.kernels.residues.nesting import Nested
from anymul.backends.cuda.kernels.residues.packing import padded
from anymul.backends.cuda.kernels.residues.schemes import REDUCER_WORDS, Modulus, Scheme
from anymul.backends.cuda.runtime.cards import Card
from anymul.backends.cuda.steps import EXTRAS, A, Arena, B, C, Number, Pointer, Step
from anymul.core import dtypes

_CELLS = 512  # real numbers that a block rebuilds at a time
_MERGED = 4096  # bytes at a time
_CLEARED = 1024  # words to a block


@dataclass(frozen=True)
class Portions:
    """How much of the problem has its residues held at one time."""

    stretch: int  # of K
    strip: int  # of N, or 0 for all. Strips are only for one unsymmetric matrix, in one stretch


class Rebuilding(NamedTuple):
    """The residues of the sums, [matrix, plane, row, column], in blocks of `rows` by `columns`."""

    residues: Pointer
    plane_stride: Number
    pitch: Number
    first: Number  # the column of C at which they start
    down: Number
    across: Number
    total: Number
    ruling: Ruling | None
    modulus: Modulus | None
    slots: int
    rows: int
    columns: int
    run: int  # residues that a thread reads side by side
    vector: int  # real numbers that it stores side by side


class ResidueSteps:
    """C is made a strip of columns at a time, so that the planes of A serve all of B in little memory."""

    def __init__(self, scheme: Scheme, config: Portions, card: Card, arena: Arena) -> None:
        self.scheme, self.problem, self.config, self.card = scheme, scheme.problem, config, card
        self.slots, self.width = len(scheme.planes), config.strip or self.problem.n
        self.table = arena.reserve(WORD, self.slots * REDUCER_WORDS)
        self.ruling, self.flags = None, 0
        if not self.problem.modulus:
            self.ruling, self.flags = guard.reserve(self.problem, scheme.factors, self.slots, arena)
        self.borrowed = Arena()  # for the fallback, which is done before any plane is written
        self.borrowed.nbytes = arena.nbytes
        strip, line = scheme.strip(0, self.width), self.slots * padded(min(config.stretch, self.problem.k))
        self.planes = [arena.reserve(dtypes.int8, x.matrices * x.lines * line) for x in strip.factors]
        size = self.problem.count * self.slots * self.problem.m * strip.pitch
        self.residues = arena.reserve(dtypes.uint8, size)
        self.more = arena.reserve(dtypes.uint8, size * (config.stretch < self.problem.k))

    def preparing(self) -> Step:
        reducers = tuple(moduli.reducer(plane.modulus)[:REDUCER_WORDS] for plane in self.scheme.planes)
        flags = self.ruling.busy if self.ruling else self.table
        arguments = self.table, reducers, flags, Number(self.flags), _CLEARED
        return Step("kernels.residues.device.splitting.prepare", arguments, 1 + self.flags // _CLEARED)

    def guarding_floats(self, ruling: Ruling, fallback: Nested) -> Iterator[Step]:
        """Judge each cell, and compute those that residues do not take."""
        *packing, loop = fallback.steps(self.borrowed, ruling.gate(FALLBACK))
        yield from guard.grading(ruling, self.scheme.factors, self.scheme.rungs)
        yield guard.judgement(self.problem, ruling, self.scheme.rungs)
        for pack in packing:
            yield self._pass(
                "common.device.packing.pack_if_busy", pack.arguments[:1], pack.blocks, 8, FALLBACK, 5
            )
        yield loop

    def guarding_integers(self, ruling: Ruling, fallback: Nested, price: int) -> Iterator[Step]:
        """Splitting into digits counts them too, so small values pay for no other pass."""
        pack, count, loop = fallback.steps(self.borrowed, ruling.gate(FALLBACK))
        yield guard.glance(ruling, self.scheme.a, self.scheme.b)
        jobs, counted = pack.arguments[0], ruling.busy.advanced(COUNTED)
        blocks = max(job.total.value for job in jobs)
        yield replace(
            pack, program="common.device.packing.pack_if_busy", arguments=(jobs, counted), blocks=blocks
        )
        yield count
        a, b = (x._replace(grades=feed.counts) for x, feed in zip(ruling[:2], loop.arguments, strict=False))
        yield guard.judgement(self.problem, ruling._replace(a=a, b=b, price=Number(price)), self.scheme.rungs)
        yield loop

    def multiplying(self, kernels: tuple[Tiled, ...]) -> Iterator[Step]:
        problem, config = self.problem, self.config
        constants = dict(enumerate(map(self.table.advanced, range(REDUCER_WORDS)), EXTRAS))
        for first in range(0, problem.n, self.width):
            strip = self.scheme.strip(first, self.width)
            gate = self.ruling and self.ruling.gate(RESIDUES, first)
            for start in range(0, problem.k, config.stretch):
                depth = min(config.stretch, problem.k - start)
                yield self._splitting(strip, first, start, depth)
                (loop,) = nesting.fastest(kernels, strip.inner(depth)).steps(Arena(), gate)
                homes = {A: self.planes[0], B: self.planes[-1], C: self.more if start else self.residues}
                yield replace(loop, arguments=nesting.moved(loop.arguments, homes | constants))
                if start:
                    yield self._merging(strip)
            yield self._rebuilding(strip, first)

    def _merging(self, strip: Scheme) -> Step:
        """To read the residues so far in the products' epilogue would double their time."""
        size = self.problem.m * strip.pitch
        pieces = ceil_div(size, _MERGED)
        total = self.problem.count * self.slots * pieces
        sizes = Number(size, True, 16), Number(pieces, True), Number(total, True)
        arguments = self.residues, self.more, self.table, *sizes, self.slots, REDUCER_WORDS, _MERGED
        return self._pass("kernels.residues.device.splitting.merge", arguments, total, 8, RESIDUES, 8)

    def _splitting(self, strip: Scheme, first: int, start: int, depth: int) -> Step:
        jobs = []
        for factor in strip.factors[first > 0 :]:
            job = factor.job(start, depth, self.planes[factor.side], self.slots)
            if self.ruling:
                side = self.ruling.b if factor.side else self.ruling.a
                wanted = side.wanted.advanced(first // DIGIT_CELL)
                scales = side.scales and side.scales.advanced(first)
                job = job._replace(scales=scales, scales_pitch=side.pitch, wanted=wanted)
            jobs.append(job)
        arguments = tuple(jobs), strip.planes, strip.modulus if strip.reduces else None
        return self._pass(
            "kernels.residues.device.splitting.split",
            arguments,
            max(job.total.value for job in jobs),
            1,
            RESIDUES,
            4,
        )

    def _rebuilding(self, strip: Scheme, first: int) -> Step:
        scheme, problem, wide = self.scheme, self.problem, views.needs_wide_indices(self.problem)
        columns = GUARD_CELL if strip.pitch > 32 else 16
        rows = 8 if problem.m <= 16 and columns == 16 else _CELLS // (1 + scheme.is_complex) // columns
        down, across = ceil_div(problem.m, rows), ceil_div(strip.problem.n, columns)
        total, run = problem.count * down * across, rows * columns // 128
        job = Rebuilding(
            residues=self.residues,
            plane_stride=Number(problem.m * strip.pitch, True, 16),
            pitch=Number(strip.pitch, wide, 16),
            first=Number(first, wide, DIGIT_CELL),
            down=Number(down, wide),
            across=Number(across, wide),
            total=Number(total, wide),
            ruling=self.ruling,
            modulus=scheme.modulus,
            slots=self.slots,
            rows=rows,
            columns=columns,
            run=run,
            vector=2 if scheme.is_complex else min(run, views.vector_length(problem.c)),
        )
        arguments = job, scheme.rungs, views.result(problem, guard.mirrors(problem))
        each = 5 if scheme.is_complex or problem.modulus else 6 if problem.dtype.is_exact else 7
        return self._pass(
            "kernels.residues.device.reconstruction.rebuild", arguments, total, 4, RESIDUES, each
        )

    def _pass(
        self, name: str, arguments: tuple[Any, ...], items: int, share: int, tier: int, each: int
    ) -> Step:
        """A launch that ends at once if its tier is idle, with registers for `each` blocks to a processor.

        A block takes `share` items. Many blocks balance better, but for small integers an idle launch must be
        as cheap as one wave.
        """
        busy = self.ruling and self.ruling.busy.advanced(tier)
        if self.ruling and self.problem.dtype.is_exact:
            share = items
        blocks = min(items, max(items // share, each * self.card.processors), 2**30)
        return Step(name, (*arguments, busy), blocks, registers=64 // each * 8)
