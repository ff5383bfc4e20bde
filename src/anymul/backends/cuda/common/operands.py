"""The operands of a tiled or residue GEMM, and how a main loop reads each: in place, or from planes."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

from anymul.backends.base import ceil_div, round_up
from anymul.backends.cuda.common import views
from anymul.backends.cuda.common.arguments import ROW_BLOCK, Matrix, OperandDescriptor, Packing
from anymul.backends.cuda.common.views import numbers
from anymul.backends.cuda.steps import Number, Pointer, TensorMap
from anymul.core import dtypes
from anymul.core.dtypes import DType
from anymul.core.operands import Operand, Slot, operands
from anymul.core.problem import ALIGNMENT, Problem, TensorView, View, dense
from anymul.core.symbolic import gcd
from anymul.numerics import recipes
from anymul.numerics.recipes import InlineBf16x6, InlineFp16x3, Int8Residues, Recipe, Tf32

LEAST_WINDOWED_BYTES = 128 << 10  # drivers mistake the extent of a smaller array whose map overlaps itself


def padded(length: int) -> int:
    """Round a row's bytes up to whole vectors, or if it is long, to whole cache lines."""
    grain = 128 if length > 512 else ALIGNMENT
    return round_up(length, grain)


def is_mappable(view: View) -> bool:
    """Whether TMA can address the view, which must be row-major."""
    strides = [stride for n, stride in view.axes()[:-1] if n > 1]
    steps = all(stride >= 0 and stride * view.dtype.itemsize % ALIGNMENT == 0 for stride in strides)
    matrices = sum((n - 1) * place for n, place in zip(view.shape, _places(view)[1], strict=False))
    return (
        view.aligned
        and not isinstance(view, TensorView)
        and view.row_major
        and steps
        and (view.rows == 1 or view.row_stride > 0)
        and matrices < 2**31
    )


def _places(view: View) -> tuple[int, tuple[int, ...]]:
    """Return a stride that divides every batch stride, and these as multiples of it."""
    if len(strides := view.batch_strides) == 1 and strides[0] > 0:
        return strides[0], (1,)
    unit = gcd(*strides) or ALIGNMENT
    return unit, tuple(stride // unit for stride in view.batch_strides)


def mapped(view: View, pointer: Pointer, block: tuple[int, int], rounds: bool = False) -> OperandDescriptor:
    """Describe a view by a tensor map, on whose one batch axis the view's are laid out by their strides."""
    unit, places = _places(view)
    matrices = 1 + sum((n - 1) * place for n, place in zip(view.shape, places, strict=False))
    row_stride = view.row_stride or round_up(view.columns, ALIGNMENT)
    shape = (matrices, view.rows, view.columns)
    return OperandDescriptor(TensorMap(pointer, shape, (unit, row_stride), block, rounds), numbers(places))


@dataclass(frozen=True)
class GemmOperand(Operand):
    """A or B.T under a recipe: its rows are rows of A or columns of B, and its columns run along K."""

    problem: Problem
    recipe: Recipe
    side: int  # 0 for A and 1 for B
    offset: int = 0  # elements, from the address in the slot
    access: int | None = None  # the elements in a load, where that is neither one nor a vector

    @classmethod
    def of(cls, problem: Problem, recipe: Recipe, side: int, slot: int) -> GemmOperand:
        """Return one side of the problem. A complex A whose parts alternate along K is viewed as real."""
        view = problem.b.T if side else problem.a
        is_interleaved = side == 0 and view.dtype is problem.dtype and view.dtype.is_complex
        if (
            is_interleaved
            and views.has_real_rows(view)
            and not view.conjugate
            and not isinstance(recipe, Int8Residues)
        ):
            view = views.as_reals(view)
        return cls(view, slot, problem, recipe, side)

    def k_slice(self, start: int, depth: int) -> GemmOperand:
        """Return `depth` columns of the operand, from `start` on."""
        offset = self.offset + start * self.view.column_stride
        return replace(self, view=self.view.resized(-1, depth), offset=offset)

    @property
    def is_residues(self) -> bool:
        return isinstance(self.recipe, Int8Residues)

    @property
    def is_expanded(self) -> bool:
        """Whether it is complex and multiplied in its real form, which doubles K and the rows of B."""
        return self.read_as.is_complex and not self.is_residues

    @cached_property
    def read_as(self) -> DType:
        """The type that the elements are converted to before they are split or multiplied."""
        product, own = self.problem.dtype, recipes.operand_types(self.problem)[self.side]
        if self.problem.modulus:
            return self.view.dtype
        if self.is_residues:
            return own if product.is_exact else product
        if product.is_complex:
            return product if self.view.columns == self.problem.k else product.real
        if product.is_exact or own is product or self.recipe.primitive in dtypes.FP8:
            return own
        return product if self.recipe.terms > 1 else self.recipe.primitive

    @cached_property
    def is_split_inline(self) -> bool:
        """Whether the main loop reads it as float32, and splits it into terms itself."""
        return isinstance(self.recipe, InlineBf16x6) or (
            isinstance(self.recipe, InlineFp16x3) and not self.side
        )

    @cached_property
    def plane_type(self) -> DType:
        is_unconverted = self.recipe.primitive in dtypes.FP8 or self.is_split_inline
        return self.read_as.real if is_unconverted else self.recipe.primitive

    @cached_property
    def planes(self) -> int:
        """How many planes the packing pass writes of it."""
        return (self.recipe.stored_terms if self.side else self.recipe.left_terms) * self.recipe.slices[
            self.side
        ]

    @cached_property
    def rows(self) -> int:
        """The rows of a plane. Many rows of residues are padded, so that their product stores vectors."""
        if self.is_residues and self.view.rows > 64:
            return round_up(self.view.rows, ALIGNMENT)
        return self.view.rows * (2 if self.side and self.is_expanded else 1)

    @cached_property
    def depth(self) -> int:
        return self.view.columns * (2 if self.is_expanded else 1)

    @cached_property
    def distinct(self) -> tuple[int, ...]:
        return views.distinct(self.view)

    @cached_property
    def matrices(self) -> int:
        """How many distinct matrices it has."""
        return math.prod(self.distinct)

    @cached_property
    def places(self) -> tuple[int, ...]:
        return views.places(self.distinct)

    @cached_property
    def is_own_plane(self) -> bool:
        """Whether its bytes are what the multiply unit takes."""
        dtype = self.view.dtype
        is_int8 = self.plane_type is dtypes.int8 and dtype.is_exact and dtype.itemsize == 1
        return self.planes == 1 and not self.read_as.is_complex and (dtype is self.plane_type or is_int8)

    @cached_property
    def is_compact(self) -> bool:
        """Whether it is a complex B that is expanded to its real form on leaving shared memory."""
        return self.side == 1 and self.view.dtype is self.read_as is dtypes.complex128

    @property
    def is_indexed(self) -> bool:
        return self.problem.indexed and self.slot == Slot.A

    @cached_property
    def is_mappable(self) -> bool:
        # Of wgmma's types, only 16-bit floats may run along their rows.
        is_usable = (self.is_own_plane or self.is_compact) and not self.is_indexed
        return is_usable and (is_mappable(self.view) or self.maps_transposed)

    @cached_property
    def maps_transposed(self) -> bool:
        takes_either = self.plane_type.itemsize in (2, 8) or self.is_split_inline
        if self.problem.ragged == "mn"[self.side]:
            return False  # a box must start on a vector, and a group starts on any row
        return takes_either and not is_mappable(self.view) and is_mappable(self.view.T)

    @cached_property
    def vector(self) -> int:
        return self.access or views.vector_length(self.view)

    @cached_property
    def straddling(self) -> float:
        """The share of its runs that start off the boundaries of cache lines."""
        return 1 - math.gcd(max(map(abs, self.view.strides[-2:])) * self.view.dtype.itemsize, 128) / 128

    @cached_property
    def nbytes(self) -> int:
        return self.view.nbytes

    @cached_property
    def packed_bytes(self) -> int:
        return self.matrices * self.planes * self.rows * self.depth * self.plane_type.itemsize

    def matrix(self) -> Matrix:
        wide = views.needs_wide_indices(self.problem)
        pointer = views.pointer_to(self).advanced(self.offset * (1 + self.view.dtype.is_complex))
        matrix = views.matrix(self.view, pointer, wide, self.access)
        if not self.is_indexed:
            return matrix
        index = operands(self.problem)[-2]
        return matrix._replace(row_index=Pointer(index.slot, index.view.dtype, aligned=False))

    def gathered(self) -> OperandDescriptor:
        """Describe it as a `Matrix` whose rows are contiguous. Its places count elements."""
        view = self.view.T if self.is_across_k else self.view
        matrix = self.matrix() if self.is_indexed else views.matrix(view, views.pointer_to(self), False)
        return OperandDescriptor(matrix, matrix.batch_strides, transposed=self.is_across_k)

    def in_place(self, block: tuple[int, int] | None) -> OperandDescriptor:
        """Describe it where it lies: by a tensor map with this box, or with None as a `Matrix`."""
        if block is None:
            transposed = self.is_across_k and not self.read_as.is_complex
            return OperandDescriptor(self.matrix(), dtype=self.read_as, side=self.side, transposed=transposed)
        return self._mapped(self.view, Pointer(self.slot, self.plane_type), block, self.maps_transposed)

    def plane(self) -> View:
        """Return the view of one packed plane, which is K-major with `padded` rows."""
        size = self.plane_type.itemsize
        return dense(self.plane_type, (self.rows, padded(self.depth * size) // size))

    @property
    def is_across_k(self) -> bool:
        return views.is_across_k(self.view)

    def packed(self, job: Packing, block: tuple[int, int] | None, plane_type: DType) -> OperandDescriptor:
        """Describe the planes that `job` writes, as `in_place` does the operand."""
        plane, pointer = self.plane(), replace(job.target.pointer, dtype=plane_type)
        places = self.places
        if block is None:
            strides = (
                replace(job.plane_stride, value=job.plane_stride.value * job.plane_count * place)
                for place in places
            )
            descriptor = OperandDescriptor(
                job.target._replace(pointer=pointer, dtype=plane_type, batch_strides=tuple(strides)),
                dtype=plane_type,
            )
        else:
            stack = (self.matrices * job.plane_count, job.plane_stride.value)
            descriptor = self._mapped(
                plane.with_axes([stack, plane.axes()[0], (self.depth, 1)]), pointer, block, False
            )
        if block and job.plane_count == 1:  # a plain copy takes the binary of an operand that lies that way
            return descriptor._replace(places=numbers(places))
        return descriptor._replace(
            places=numbers(places),
            plane_count=job.plane_count,
            plane_stride=job.plane_stride,
            scales=job.scales,
            counts=job.counts,
            pitch=job.scales_pitch or Number(ceil_div(self.rows, ROW_BLOCK)),
        )

    def _mapped(
        self, view: View, pointer: Pointer, block: tuple[int, int], transposed: bool
    ) -> OperandDescriptor:
        view, (rows, columns) = (view.T, block[::-1]) if transposed else (view, block)
        if view.dtype.is_complex:
            descriptor = mapped(views.as_reals(view), pointer, (rows // 2, columns))
            descriptor = descriptor._replace(compact=True, conjugate=view.conjugate)
        else:
            descriptor = mapped(view, pointer, (rows, columns), rounds=isinstance(self.recipe, Tf32))
        return descriptor._replace(transposed=transposed)
