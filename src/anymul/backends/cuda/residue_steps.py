"""The launches of a product by residue arithmetic, and the scratch memory that they share."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from anymul import dtypes
from anymul.backends.cuda import moduli, nesting, records, rulings
from anymul.backends.cuda.cards import Card
from anymul.backends.cuda.factors import padded
from anymul.backends.cuda.nesting import Nested
from anymul.backends.cuda.operands import cdiv
from anymul.backends.cuda.records import WORD
from anymul.backends.cuda.rulings import COUNTED, FALLBACK, RESIDUES, Ruling
from anymul.backends.cuda.schemes import REDUCER_WORDS, Modulus, Scheme
from anymul.backends.cuda.steps import EXTRAS, A, Arena, B, C, Number, Pointer, Step
from anymul.backends.cuda.tiled import Tiled

_CELLS = 512  # real numbers that a block rebuilds at a time
_CLEARED = 1024  # words to a block


class Rebuilding(NamedTuple):
    """The residues of the sums, [matrix, plane, row, column], in blocks of `rows` by `columns`."""

    residues: Pointer
    plane_stride: Number
    pitch: Number
    down: Number
    across: Number
    total: Number
    ruling: Ruling | None
    modulus: Modulus | None
    slots: int
    rows: int
    columns: int


class ResidueSteps:
    def __init__(self, scheme: Scheme, stretch: int, card: Card, arena: Arena) -> None:
        self.scheme, self.problem, self.stretch, self.card = scheme, scheme.problem, stretch, card
        self.slots, self.pitch = len(scheme.planes), padded(scheme.b.lines)
        self.table = arena.reserve(WORD, self.slots * REDUCER_WORDS)
        self.ruling, self.flags = None, 0
        if not self.problem.modulus:
            self.ruling, self.flags = rulings.reserve(self.problem, scheme.factors, self.slots, arena)
        self.borrowed = Arena()  # for the fallback, which is done before any plane is written
        self.borrowed.nbytes = arena.nbytes
        line = self.slots * padded(min(stretch, self.problem.k))
        self.planes = [arena.reserve(dtypes.int8, x.matrices * x.lines * line) for x in scheme.factors]
        rows = self.problem.count * self.slots * self.problem.m
        self.residues = arena.reserve(dtypes.uint8, rows * self.pitch)

    def preparing(self) -> Step:
        reducers = tuple(moduli.reducer(plane.modulus)[:REDUCER_WORDS] for plane in self.scheme.planes)
        flags = self.ruling.busy if self.ruling else self.table
        arguments = self.table, reducers, flags, Number(self.flags), _CLEARED
        return Step("residues.prepare", arguments, 1 + self.flags // _CLEARED)

    def guarding_floats(self, ruling: Ruling, fallback: Nested) -> Iterator[Step]:
        """Judge each cell, and compute those that residues do not take."""
        *packing, loop = fallback.steps(self.borrowed, ruling.gate(FALLBACK))
        yield from rulings.grading(ruling, self.scheme.factors, self.scheme.rungs)
        yield rulings.judgement(self.problem, ruling, self.scheme.rungs)
        for pack in packing:
            yield self._pass("packing.pack_if_busy", pack.arguments[:1], pack.blocks, FALLBACK, 5)
        yield loop

    def guarding_integers(self, ruling: Ruling, fallback: Nested, price: int) -> Iterator[Step]:
        """Splitting into digits counts them too, so small values pay for no other pass."""
        pack, count, loop = fallback.steps(self.borrowed, ruling.gate(FALLBACK))
        yield rulings.glance(ruling, self.scheme.a, self.scheme.b)
        jobs, counted = pack.arguments[0], ruling.busy.advanced(COUNTED)
        blocks = max(job.total.value for job in jobs)
        yield replace(pack, program="packing.pack_if_busy", arguments=(jobs, counted), blocks=blocks)
        yield count
        a, b = (x._replace(grades=feed.counts) for x, feed in zip(ruling[:2], loop.arguments, strict=False))
        yield rulings.judgement(
            self.problem, ruling._replace(a=a, b=b, price=Number(price)), self.scheme.rungs
        )
        yield loop

    def multiplying(self, kernels: tuple[Tiled, ...]) -> Iterator[Step]:
        extras = dict(enumerate([*map(self.table.advanced, range(REDUCER_WORDS)), self.residues], EXTRAS))
        homes = {A: self.planes[0], B: self.planes[-1], C: self.residues} | extras
        gate = self.ruling and self.ruling.gate(RESIDUES)
        for start in range(0, self.problem.k, self.stretch):
            depth = min(self.stretch, self.problem.k - start)
            yield self._splitting(start, depth)
            (loop,) = nesting.fastest(kernels, self.scheme.inner(depth, start > 0)).steps(Arena(), gate)
            yield replace(loop, arguments=nesting.moved(loop.arguments, homes))

    def _splitting(self, start: int, depth: int) -> Step:
        scheme = self.scheme
        jobs = [
            x.job(start, depth, to, self.slots) for x, to in zip(scheme.factors, self.planes, strict=True)
        ]
        if self.ruling:
            jobs = [
                job._replace(scales=side.scales, scales_pitch=side.pitch, wanted=side.wanted)
                for job, side in zip(jobs, self.ruling[:2], strict=False)
            ]
        arguments = tuple(jobs), scheme.planes, scheme.modulus if scheme.reduces else None
        return self._pass("residues.split", arguments, max(job.total.value for job in jobs), RESIDUES, 4)

    def rebuilding(self) -> Step:
        scheme, problem, wide = self.scheme, self.problem, records.needs_wide_indices(self.problem)
        columns = records.GUARD_CELL if self.pitch > 32 else 16
        rows = 8 if problem.m <= 16 and columns == 16 else _CELLS // (1 + scheme.is_complex) // columns
        down, across = cdiv(problem.m, rows), cdiv(problem.n, columns)
        total = problem.count * down * across
        job = Rebuilding(
            residues=self.residues,
            plane_stride=Number(problem.m * self.pitch, True, 16),
            pitch=Number(self.pitch, wide, 16),
            down=Number(down, wide),
            across=Number(across, wide),
            total=Number(total, wide),
            ruling=self.ruling,
            modulus=scheme.modulus,
            slots=self.slots,
            rows=rows,
            columns=columns,
        )
        arguments = job, scheme.rungs, records.result(problem, rulings.mirrors(problem))
        each = 5 if scheme.is_complex or problem.modulus else 6
        return self._pass("rebuilding.rebuild", arguments, total, RESIDUES, each)

    def _pass(self, name: str, arguments: tuple[Any, ...], items: int, tier: int, each: int) -> Step:
        """It ends at once if its tier is idle. Its blocks, `each` to a processor, share the items."""
        busy = self.ruling and self.ruling.busy.advanced(tier)
        return Step(
            name, (*arguments, busy), min(items, each * self.card.processors), registers=64 // each * 8
        )
