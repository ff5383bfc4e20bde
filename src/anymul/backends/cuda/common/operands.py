"""How an operand reaches a main loop: where it lies, or by way of the packing pass."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

from anymul.backends.base import ceil_div, power_of_two, round_up
from anymul.backends.cuda.common import views
from anymul.backends.cuda.common.arguments import DIGIT_CELL, GUARD_CELL, WORD, Feed, Matrix, Packing
from anymul.backends.cuda.common.views import numbers
from anymul.backends.cuda.steps import Arena, Number, Pointer, TensorMap
from anymul.core import dtypes
from anymul.core.dtypes import DType
from anymul.core.problem import ALIGNMENT, Problem, View, dense
from anymul.numerics import recipes
from anymul.numerics.recipes import Recipe

_BLOCK_BYTES = 16 << 10  # of the source, for one block of the packing pass


def is_mappable(view: View) -> bool:
    """Whether the copy engine can address the view, which must be row-major."""
    strides = [stride for n, stride in view.axes()[:-1] if n > 1]
    steps = all(stride >= 0 and stride * view.dtype.itemsize % ALIGNMENT == 0 for stride in strides)
    matrices = sum((n - 1) * place for n, place in zip(view.shape, _places(view)[1], strict=False))
    return (
        view.aligned
        and view.row_major
        and steps
        and (view.rows == 1 or view.row_stride > 0)
        and matrices < 2**31
    )


def _places(view: View) -> tuple[int, tuple[int, ...]]:
    """A stride that divides every batch stride, and these as multiples of it."""
    unit = math.gcd(*view.batch_strides) or ALIGNMENT
    return unit, tuple(stride // unit for stride in view.batch_strides)


def mapped(view: View, pointer: Pointer, block: tuple[int, int], rounds: bool = False) -> Feed:
    """A tensor map has one batch axis, on which those of the view are laid out by their strides."""
    unit, places = _places(view)
    matrices = 1 + sum((n - 1) * place for n, place in zip(view.shape, places, strict=False))
    row_stride = view.row_stride or round_up(view.columns, ALIGNMENT)
    shape = (matrices, view.rows, view.columns)
    return Feed(TensorMap(pointer, shape, (unit, row_stride), block, rounds), numbers(places))


@dataclass(frozen=True)
class Operand:
    """A or B.T, so that its rows are its lines and its columns run along K."""

    problem: Problem
    recipe: Recipe
    side: int
    slot: int

    @cached_property
    def view(self) -> View:
        view = self.problem.b.T if self.side else self.problem.a
        is_interleaved = self.side == 0 and view.dtype is self.problem.dtype and view.dtype.is_complex
        return views.as_reals(view) if is_interleaved and view.row_major and not view.conjugate else view

    @cached_property
    def read_as(self) -> DType:
        """The type that the elements are converted to before they are split or multiplied."""
        product, own = self.problem.dtype, recipes.operand_types(self.problem)[self.side]
        if product.is_complex:
            return product if self.view.columns == self.problem.k else product.real
        if product.is_exact or own is product or self.recipe.primitive in dtypes.FP8:
            return own
        return product if self.recipe.planes > 1 else self.recipe.primitive

    @cached_property
    def plane_type(self) -> DType:
        is_unconverted = self.recipe.primitive in dtypes.FP8 or self.recipe.inline
        return self.read_as.real if is_unconverted else self.recipe.primitive

    @cached_property
    def planes(self) -> int:
        """How many the packing pass writes."""
        return self.recipe.stored_planes * self.recipe.digits[self.side]

    @cached_property
    def lines(self) -> int:
        return self.view.rows * (2 if self.side and self.read_as.is_complex else 1)

    @cached_property
    def depth(self) -> int:
        return self.view.columns * (2 if self.read_as.is_complex else 1)

    @cached_property
    def distinct(self) -> tuple[int, ...]:
        return views.distinct(self.view)

    @cached_property
    def is_own_plane(self) -> bool:
        """Whether its bytes are what the multiply unit takes."""
        dtype = self.view.dtype
        is_int8 = self.plane_type is dtypes.int8 and dtype.is_exact and dtype.itemsize == 1
        return self.planes == 1 and not self.read_as.is_complex and (dtype is self.plane_type or is_int8)

    @cached_property
    def is_compact(self) -> bool:
        """Whether it is a complex B whose cells can become [[re, -im], [im, re]] on leaving shared memory."""
        return self.side == 1 and self.view.dtype is self.read_as is dtypes.complex128

    @cached_property
    def is_mappable(self) -> bool:
        # Of wgmma's types, only 16-bit floats may run along their lines.
        is_usable = self.is_own_plane or self.is_compact
        return is_usable and (is_mappable(self.view) or self.maps_transposed)

    @cached_property
    def maps_transposed(self) -> bool:
        takes_either = self.plane_type.itemsize in (2, 8) or self.recipe.inline
        return takes_either and not is_mappable(self.view) and is_mappable(self.view.T)

    @cached_property
    def vector(self) -> int:
        return views.vector_length(self.view)

    @cached_property
    def straddling(self) -> float:
        """The share of its runs that start off the boundaries of cache lines."""
        return 1 - math.gcd(max(map(abs, self.view.strides[-2:])) * self.view.dtype.itemsize, 128) / 128

    @cached_property
    def nbytes(self) -> int:
        return self.view.nbytes

    @cached_property
    def packed_bytes(self) -> int:
        return math.prod(self.distinct) * self.planes * self.lines * self.depth * self.plane_type.itemsize

    def matrix(self) -> Matrix:
        wide = views.needs_wide_indices(self.problem)
        return views.matrix(self.view, views.pointer_to(self.view, self.slot), wide)

    def gathered(self) -> Feed:
        """As a `Matrix` that runs along its rows. Its places count elements."""
        view = self.view.T if self._is_across_k else self.view
        matrix = views.matrix(view, views.pointer_to(view, self.slot), False)
        return Feed(matrix, matrix.batch_strides, transposed=self._is_across_k)

    def in_place(self, block: tuple[int, int] | None) -> Feed:
        """As a tensor map with this block of lines by K, or with None as a `Matrix`."""
        if block is None:
            transposed = self._is_across_k and not self.read_as.is_complex
            return Feed(self.matrix(), dtype=self.read_as, side=self.side, transposed=transposed)
        return self._mapped(self.view, Pointer(self.slot, self.plane_type), block, self.maps_transposed)

    def plane(self) -> View:
        """One packed plane: K-major, with lines padded to whole vectors, or long ones to cache lines."""
        size = self.plane_type.itemsize
        grain = (128 if self.depth * size > 512 else ALIGNMENT) // size
        return dense(self.plane_type, (self.lines, round_up(self.depth, grain)))

    def packing(self, arena: Arena, with_triples: bool) -> Packing:
        """The job that writes the planes."""
        matrices = math.prod(self.distinct)
        slots = recipes.BFLOAT_TRIPLES.planes if with_triples else self.planes
        plane, wide = self.plane(), views.needs_wide_indices(self.problem)
        rows, columns = self._block()
        blocks, chunks = ceil_div(plane.rows, rows), ceil_div(plane.columns, columns)
        pointer = arena.reserve(self.plane_type, matrices * slots * plane.rows * plane.columns)
        job = Packing(
            source=self.matrix(),
            batch=numbers(self.distinct, wide),
            target=views.matrix(plane, pointer, wide),
            plane_stride=Number(plane.rows * plane.columns, True, ALIGNMENT // self.plane_type.itemsize),
            blocks=Number(blocks),
            chunks=Number(chunks),
            total=Number(matrices * blocks * chunks),
            rows=rows,
            columns=columns,
            slots=slots,
            dtype=self.read_as,
            side=self.side,
            across_k=self._is_across_k,
            vector=1 if self.view.dtype.is_complex else self.vector,
            run=min(32 // self.read_as.real.itemsize, ALIGNMENT // self.plane_type.itemsize),
        )
        if self.planes > 1:
            job = job._replace(notes=arena.reserve(WORD, job.total.value))
        if self.recipe.digits[self.side] > 1:
            job = job._replace(counts=arena.reserve(WORD, matrices * ceil_div(self.lines, DIGIT_CELL)))
        if self.recipe.scaled:
            cells = ceil_div(self.lines, GUARD_CELL)
            job = job._replace(
                scales=arena.reserve(dtypes.bfloat16, matrices * chunks * cells * GUARD_CELL),
                scales_pitch=Number(cells * GUARD_CELL, divisor=16),
                wanted=arena.reserve(WORD, matrices * cells) if with_triples else None,
            )
        return job

    @property
    def _is_across_k(self) -> bool:
        return views.is_across_k(self.view)

    def _block(self) -> tuple[int, int]:
        if self.recipe.scaled:
            return 32, self.recipe.chunk
        in_vectors = self.vector * self.view.dtype.itemsize == ALIGNMENT
        cells = _BLOCK_BYTES // max(
            self.view.dtype.real.itemsize, self.read_as.real.itemsize, 2 if in_vectors else 4
        )
        longest = 64 if self._is_across_k else 128
        columns = min(longest, max(32, power_of_two(self.depth)))
        return cells // columns, columns

    def packed(self, job: Packing, block: tuple[int, int] | None, plane_type: DType) -> Feed:
        """The planes that `job` writes, as `in_place` would give them."""
        plane, pointer = self.plane(), replace(job.target.pointer, dtype=plane_type)
        places = views.places(self.distinct)
        if block is None:
            strides = (
                replace(job.plane_stride, value=job.plane_stride.value * job.slots * place)
                for place in places
            )
            feed = Feed(
                job.target._replace(pointer=pointer, dtype=plane_type, batch_strides=tuple(strides)),
                dtype=plane_type,
            )
        else:
            stack = (math.prod(self.distinct) * job.slots, job.plane_stride.value)
            feed = self._mapped(
                plane.with_axes([stack, plane.axes()[0], (self.depth, 1)]), pointer, block, False
            )
        return feed._replace(
            places=numbers(places),
            slots=job.slots,
            plane_stride=job.plane_stride,
            scales=job.scales,
            counts=job.counts,
            pitch=job.scales_pitch or Number(ceil_div(self.lines, DIGIT_CELL)),
        )

    def _mapped(self, view: View, pointer: Pointer, block: tuple[int, int], transposed: bool) -> Feed:
        view, (rows, columns) = (view.T, block[::-1]) if transposed else (view, block)
        if view.dtype.is_complex:
            feed = mapped(views.as_reals(view), pointer, (rows // 2, columns))
            feed = feed._replace(compact=True, conjugate=view.conjugate)
        else:
            feed = mapped(view, pointer, (rows, columns), rounds=self.recipe is recipes.TF32)
        return feed._replace(transposed=transposed)
