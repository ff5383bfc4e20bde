"""Products by residue arithmetic: split into residues, multiply in int8, rebuild. See docs/residues.md."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from anymul import dtypes, recipes, settings
from anymul.backends.base import require
from anymul.backends.cuda import costs, moduli, nesting, records, rulings
from anymul.backends.cuda.factors import padded
from anymul.backends.cuda.kernel import CudaKernel
from anymul.backends.cuda.operands import cdiv
from anymul.backends.cuda.records import WORD
from anymul.backends.cuda.rulings import FALLBACK, RESIDUES, Ruling
from anymul.backends.cuda.schemes import REDUCER_WORDS, Modulus, Scheme
from anymul.backends.cuda.steps import EXTRAS, A, Arena, B, C, Number, Pointer, Step
from anymul.problem import Problem

_LOOPS = ("hopper", "portable")
_MOST_TERMS = 2**19  # past this, even normal floats need more bits than two words hold
_STRETCHES = (2**16, 2**14, 2**13, 2**12, 2**11, 2**8)
_DEAREST = 160  # price at which full-range integers still take residues, once the kernel has been chosen
_CELLS = 1024  # real numbers that a block rebuilds at a time
_CLEARED = 1024  # words to a block


@dataclass(frozen=True)
class Stretching:
    stretch: int  # of K, whose residues are held at one time
    fallback: str = ""  # the kernel for the cells that the guard rejects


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


class Memory:
    """What a launch keeps in scratch memory."""

    def __init__(self, scheme: Scheme, config: Stretching, arena: Arena) -> None:
        problem, slots = scheme.problem, len(scheme.planes)
        self.table = arena.reserve(WORD, slots * REDUCER_WORDS)
        self.ruling, self.flags = None, 0
        if not problem.modulus:
            self.ruling, self.flags = rulings.reserve(problem, scheme.factors, slots, arena)
        depth = padded(min(config.stretch, problem.k))
        self.planes = [
            arena.reserve(dtypes.int8, x.matrices * slots * x.lines * depth) for x in scheme.factors
        ]
        self.residues = arena.reserve(
            dtypes.uint8, problem.count * slots * problem.m * padded(scheme.b.lines)
        )
        self.borrowed = Arena()  # for the fallback, which is done before any plane is written
        self.borrowed.nbytes = self.planes[0].offset

    @property
    def busy(self) -> Pointer | None:
        """Says whether any cell takes residues."""
        return self.ruling and self.ruling.busy.advanced(RESIDUES)

    @property
    def homes(self) -> dict[int, Pointer]:
        """Where each array of `Scheme.inner` lies."""
        extras = [*map(self.table.advanced, range(REDUCER_WORDS)), self.residues]
        return {A: self.planes[0], B: self.planes[-1], C: self.residues} | dict(enumerate(extras, EXTRAS))


class Residues(CudaKernel[Stretching]):
    name = "residues"

    def candidates(self, problem: Problem) -> Iterator[Stretching]:
        fallback = ""
        if not problem.modulus:
            require(
                problem.dtype.real.itemsize == 8, "it is for 64-bit types, and for products with a modulus"
            )
            require(problem.dtype.is_exact or problem.precision != "native", "it is not native arithmetic")
            require(rulings.terms(problem) <= _MOST_TERMS, "K is too long")
            require(not records.needs_wide_indices(problem), "a size needs 64-bit indices")
            if problem.dtype.is_exact:
                require(
                    min(recipes.int8_digits(problem).digits) >= 4, "digits are faster for a narrow operand"
                )
            elif problem.dtype.is_complex:
                require(problem.a.dtype.is_complex and problem.b.dtype.is_complex, "an operand is real")
            fallback = self._nested(problem).kernel.name
        longest = moduli.longest_sum(Scheme(problem).moduli)
        evened = {cdiv(problem.k, cdiv(problem.k, min(most, longest)) * 128) * 128 for most in _STRETCHES}
        for stretch in sorted(evened, reverse=True):
            if problem.k <= 256 * stretch or stretch == max(evened):
                yield Stretching(stretch, fallback)

    def recipe(self, problem: Problem, config: Stretching) -> str:
        count = len(Scheme(problem).moduli)
        if problem.modulus:
            return f"int8 residues for {count} {'moduli' if count > 1 else 'modulus'}"
        otherwise = "that is faster, int8 digits" if problem.dtype.is_exact else "the guard objects, float64"
        return f"int8 residues for as many of {count} moduli as the values need; where {otherwise}"

    def scratch(self, problem: Problem, config: Stretching) -> int:
        memory = Memory(Scheme(problem), config, arena := Arena())
        if config.fallback:
            self._nested(problem, config.fallback).steps(memory.borrowed, None)
        return max(arena.nbytes, memory.borrowed.nbytes)

    def steps(self, problem: Problem, config: Stretching, arena: Arena) -> list[Step]:
        scheme = Scheme(problem)
        memory = Memory(scheme, config, arena)
        ruling, reducers = (
            memory.ruling,
            tuple(moduli.reducer(x.modulus)[:REDUCER_WORDS] for x in scheme.planes),
        )
        arguments = (
            memory.table,
            reducers,
            ruling.busy if ruling else memory.table,
            Number(memory.flags),
            _CLEARED,
        )
        steps = [Step("residues.prepare", arguments, 1 + memory.flags // _CLEARED)]
        if ruling:
            steps += self._guarding(scheme, config, ruling, memory.borrowed)
        for start in range(0, problem.k, config.stretch):
            depth = min(config.stretch, problem.k - start)
            (loop,) = self._nested(scheme.inner(depth, start > 0)).steps(
                arena, ruling and ruling.gate(RESIDUES)
            )
            steps.append(self._splitting(scheme, memory, start, depth))
            steps.append(replace(loop, arguments=nesting.moved(loop.arguments, memory.homes)))
        return [*steps, self._rebuilding(scheme, memory)]

    def _nested(self, problem: Problem, name: str = "") -> nesting.Nested:
        return nesting.fastest(tuple(map(self.device.kernel, [name] if name else _LOOPS)), problem)

    def _guarding(self, scheme: Scheme, config: Stretching, ruling: Ruling, arena: Arena) -> list[Step]:
        """Judge each cell, and compute those that residues do not take."""
        problem, fallback = scheme.problem, self._nested(scheme.problem, config.fallback)
        *packing, loop = fallback.steps(arena, ruling.gate(FALLBACK))
        if not problem.dtype.is_exact:
            busy = ruling.busy.advanced(FALLBACK)
            return [
                *rulings.grading(ruling, scheme.factors, scheme.rungs),
                rulings.judgement(problem, ruling, scheme.rungs),
                *(self._pass("packing.pack_if_busy", x.arguments[:1], x.blocks, busy, 5) for x in packing),
                loop,
            ]
        # Splitting into digits counts them too, so small values pay for no other pass.
        a, b = (x._replace(grades=feed.counts) for x, feed in zip(ruling[:2], loop.arguments, strict=False))
        digit = fallback.seconds / recipes.int8_digits(problem).products
        residue = self._seconds(scheme, config) / scheme.usual_planes
        ruling = ruling._replace(a=a, b=b, price=Number(min(round(100 * residue / digit), _DEAREST)))
        return [*packing, rulings.judgement(problem, ruling, scheme.rungs), loop]

    def _splitting(self, scheme: Scheme, memory: Memory, start: int, depth: int) -> Step:
        slots, ruling = len(scheme.planes), memory.ruling
        jobs = [x.job(start, depth, to, slots) for x, to in zip(scheme.factors, memory.planes, strict=True)]
        if ruling:
            jobs = [
                job._replace(scales=side.scales, scales_pitch=side.pitch, wanted=side.wanted)
                for job, side in zip(jobs, (ruling.a, ruling.b), strict=False)
            ]
        arguments = tuple(jobs), scheme.planes, scheme.modulus if scheme.reduces else None
        return self._pass("residues.split", arguments, max(job.total.value for job in jobs), memory.busy, 4)

    def _rebuilding(self, scheme: Scheme, memory: Memory) -> Step:
        problem, pitch = scheme.problem, padded(scheme.b.lines)
        wide, columns = records.needs_wide_indices(problem), records.GUARD_CELL if pitch > 32 else 16
        cells = _CELLS if problem.dtype is dtypes.float64 else _CELLS // 2
        rows = 8 if problem.m <= 16 and pitch <= 32 else cells // columns
        down, across = cdiv(problem.m, rows), cdiv(problem.n, columns)
        total = problem.count * down * across
        job = Rebuilding(
            residues=memory.residues,
            plane_stride=Number(problem.m * pitch, True, 16),
            pitch=Number(pitch, wide, 16),
            down=Number(down, wide),
            across=Number(across, wide),
            total=Number(total, wide),
            ruling=memory.ruling,
            modulus=scheme.modulus,
            slots=len(scheme.planes),
            rows=rows,
            columns=columns,
        )
        result = records.result(problem, rulings.mirrors(problem))
        return self._pass(
            "rebuilding.rebuild",
            (job, scheme.rungs, result),
            total,
            memory.busy,
            4 if problem.dtype.is_exact else 3,
        )

    def _pass(
        self, name: str, arguments: tuple[Any, ...], items: int, busy: Pointer | None, each: int
    ) -> Step:
        """A pass whose blocks stay, `each` to a processor, and share the items."""
        blocks = min(items, each * self.card.processors)
        return Step(name, (*arguments, busy), blocks, registers=64 // each * 8)

    def _seconds(self, scheme: Scheme, config: Stretching) -> float:
        """From the first split to the rebuilt sums, for normal floats or full-range integers."""
        problem, card, planes = scheme.problem, self.card, scheme.usual_planes
        stretch, stretches = min(config.stretch, problem.k), cdiv(problem.k, config.stretch)
        down, across = cdiv(problem.m, 128), cdiv(problem.n, 256)
        tiles = (
            problem.count * planes * (down * (across + 1) // 2 if rulings.mirrors(problem) else down * across)
        )
        rate = card.rate(dtypes.int8) * (0.8 if card.capability == 90 else 0.55)
        tile = 128 * 256 * problem.k / rate + (2 * stretches - 1) * 1.5e-6
        # Square panels of this side fill the scratch memory, and each splits its own lines again.
        room = settings.parse_size(settings.DEFAULT_SCRATCH_LIMIT) / len(scheme.planes)
        fits = (problem.m + problem.n) * stretch + problem.m * problem.n <= room
        side = math.inf if fits else math.sqrt(stretch**2 + room) - stretch
        moved = problem.c.nbytes + problem.count * problem.m * problem.n * planes
        for x, others in zip(scheme.factors, (problem.n, problem.m), strict=False):
            source = x.view.nbytes * (1 if problem.dtype.is_exact else 2)
            moved += (source + x.matrices * x.lines * problem.k * planes) * max(1, math.ceil(others / side))
        passes = moved / (card.bandwidth * costs.MEMORY_SHARE) + (8 + 4 * stretches) * costs.LAUNCH
        return cdiv(tiles, card.processors) * tile + passes

    def estimate(self, problem: Problem, config: Stretching) -> float:
        if not problem.modulus:
            return math.inf
        return self._seconds(Scheme(problem), config)
