"""The search for each row's one nearest of a few columns, as in a step of k-means.

It is the loop nest on the transposed product, so that each lane is a row of x. A lane keeps its two least
sums, and where the second is far enough behind, only the first needs its exact distance.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite.ir import Module

from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import loop, when
from anymul.backends.cpu.codegen.ir import Value
from anymul.backends.cpu.codegen.matrices import Matrix
from anymul.backends.cpu.codegen.memory import Variable
from anymul.backends.cpu.codegen.tasks import COLUMNS, ROWS, Signature
from anymul.backends.cpu.kernels.blocked import nests
from anymul.backends.cpu.kernels.refinement import elements, selection
from anymul.backends.cpu.kernels.refinement.heap import distance_of
from anymul.backends.refinement import index_type
from anymul.core.dtypes import int64

BLOCK = 192  # rows of x, which any tile's width divides. Their sums stay in the L1 cache


def generate(module: Module, name: str, signature: Signature, variant: selection.Variant) -> None:
    """Generate the task, whose A is y and whose B is x transposed."""
    with selection.define_search(module, name, signature, variant) as (product, points, _, allocate):
        dtype, rows = variant.threshold.dtype, variant.nest.rows
        lanes, integers = ir.target.get().vector_bytes // dtype.itemsize, index_type(dtype)
        sums = Matrix(allocate(variant.screen.dtype, rows * BLOCK), BLOCK)
        kept = least, second, nearest = [allocate(each, BLOCK) for each in (dtype, dtype, integers)]
        keys = allocate(integers, BLOCK)

        @contextmanager
        def row_of_tiles(row: Value, last_block: Value) -> Iterator[None]:
            block.c = sums.at(-row)
            yield
            with when(last_block), loop(count, lanes) as lane:
                low, next_low, column = (Variable((each + lane).load(lanes)) for each in kept)
                for i in range(rows):  # a NaN is a distance of NaN, and is passed over
                    values = ir.select(row + i < points.n, sums.at(i, lane).read(lanes).cast(dtype), math.inf)
                    is_less = values < low.value
                    next_low.value = ir.minimum(ir.maximum(low.value, values), next_low.value)
                    column.value = ir.select(is_less, (row + i).cast(integers).broadcast(lanes), column.value)
                    low.value = ir.minimum(values, low.value)
                for memory, variable in zip(kept, (low, next_low, column), strict=True):
                    (memory + lane).store(variable.value)

        with loop(points.m, BLOCK) as top:
            count, matrices = ir.minimum(points.m - top, BLOCK), (product.a, product.b.at(0, top), sums)
            with loop(count, lanes) as lane:
                for memory, start in ((least, math.inf), (second, math.inf), (nearest, 0)):
                    (memory + lane).store(ir.constant(start, memory.dtype, lanes))
            block = product.part(ROWS, points.n, matrices).part(COLUMNS, count, matrices)
            nest = nests.nest_for(block, variant.nest)
            nest.row_of_tiles = row_of_tiles
            nest.generate()
            with loop(count) as i:
                keys[i] = key = points.key(top + i, column := nearest[i].cast(int64))
                points.heap(top + i)[0] = key, (points.first + column).cast(integers)
            with loop(count, lanes) as lane:
                distances, d = distance_of((keys + lane).load(lanes)), points.d.cast(dtype)
                limits = elements.run(variant.threshold, distances, [d] * 3)
                is_open = ~((second + lane).load(lanes) >= limits) & second.mask(count - lane, lanes)
                with elements.each_bit(elements.bits_of(is_open)) as i:
                    points.heap(top + lane + i).clear()
                    with loop(points.n, elements.lanes_of(variant.formula)) as left:
                        points.offer_all(top + lane + i, left)
