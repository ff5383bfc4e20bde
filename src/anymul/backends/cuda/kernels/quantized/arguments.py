"""Describes a quantised B to the programs, and the plain operand that it decodes to."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

from anymul.backends.cuda.common import views
from anymul.backends.cuda.common.arguments import QuantizedMatrix, Section
from anymul.backends.cuda.common.operands import padded
from anymul.backends.cuda.steps import Number, Pointer
from anymul.core import dtypes
from anymul.core.encoding import UNIT, Encoding
from anymul.core.operands import Slot
from anymul.core.problem import Problem, View, dense, per_problem
from anymul.core.symbolic import gcd


def decodes_in_halves(encoding: Encoding) -> bool:
    """Return whether the weights are 4-bit integers or e2m1, times scales of their own 16-bit dtype."""
    scheme = encoding.scheme
    has_no_table = scheme.levels == "int4" or (scheme.levels, scheme.values) == ("e2m1", "bfloat16")
    is_exact = scheme.levels == "uint4" or (has_no_table and not scheme.zeros)
    has_one_scale_a_unit = scheme.group % (2 * UNIT) == 0 and not scheme.block_scales
    return is_exact and has_one_scale_a_unit and scheme.scales == scheme.values != "float32"


def quantized_matrix(problem: Problem, depth: int) -> QuantizedMatrix:
    """Describe B for tiles of this depth."""
    view, wide = problem.b.T, views.needs_wide_indices(problem)
    encoding = cast(Encoding, view.dtype)
    starts = encoding.offsets(problem.k)
    vector = UNIT if gcd(UNIT, *view.strides[:-1]) == UNIT else 4
    sections = {
        name: Section(Number(starts[name], wide, dtype.itemsize), dtype, span)
        for name, dtype, span in encoding.fields.values()
    }
    return QuantizedMatrix(
        Pointer(Slot.B, dtypes.uint8, view.aligned),
        Number(view.rows, wide),
        Number(view.columns, wide, UNIT if view.columns % UNIT == 0 else 1),
        Number(view.row_stride, True, vector),
        tuple(Number(stride, True, vector) for stride in view.batch_strides),
        has_whole_tiles=view.columns % depth == 0,
        encoding=encoding,
        in_halves=decodes_in_halves(encoding),
        high_bits=Number(starts["high_bits"], wide, UNIT) if "high_bits" in starts else None,
        **sections,
    )


def decoded_stack(problem: Problem) -> View:
    """Return the layout of B.T's distinct matrices once they are decoded, with their rows padded."""
    values = problem.b.dtype.decoded
    dtype = values if problem.dtype.holds(values) else problem.dtype
    length = padded(problem.k * dtype.itemsize) // dtype.itemsize
    return dense(dtype, (*views.distinct(problem.b), problem.n, length))


@per_problem
def with_b_decoded(problem: Problem) -> Problem:
    """Return the plain product whose B is the `decoded_stack`."""
    stack = decoded_stack(problem)
    strides = [stride for _, stride in stack.with_axes(stack.axes()).axes()]
    b = stack.with_axes(list(zip((*problem.batch, problem.n, problem.k), strides, strict=True)))
    return replace(problem, b=b.T)


@per_problem
def as_plain(problem: Problem) -> Problem:
    """Return a plain product with the same sizes and result, to plan the tiles by."""
    plain = with_b_decoded(problem)
    if not isinstance(problem.a.dtype, Encoding):
        return plain
    return replace(
        plain, a=replace(plain.a, dtype=dtypes.bfloat16), b=replace(plain.b, dtype=dtypes.bfloat16)
    )
