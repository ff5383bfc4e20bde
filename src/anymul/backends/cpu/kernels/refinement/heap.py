"""Each row's nearest columns so far."""

from __future__ import annotations

from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import loop, when, while_
from anymul.backends.cpu.codegen.ir import Index, Value
from anymul.backends.cpu.codegen.matrices import Matrix
from anymul.backends.cpu.codegen.memory import Variable
from anymul.backends.refinement import index_type
from anymul.core.dtypes import float32, float64, int32, int64

Neighbour = tuple[Value, Value]  # a distance's key, and an index


def key_of(distance: Value) -> Value:
    """Return an integer that is in the order of the distances. Zeros are equal, and NaN is the largest."""
    bits = distance.view(index_type(distance.dtype))
    largest = bits.dtype.limits.max
    return ir.select(distance.differs(distance), largest, ir.select(bits < 0, -(bits & largest), bits))


def distance_of(key: Value) -> Value:
    bits = ir.select(key < 0, -key | key.dtype.limits.min, key)
    return bits.view(float32 if key.dtype is int32 else float64)


def _ranks_after(first: Neighbour, second: Neighbour) -> Value:
    """Return whether the first is farther, or as far with a higher index."""
    if first[0].dtype is int32:
        x, y = (
            key.cast(int64) << 32 | index.view(ir.unsigned(4)).cast(int64) for key, index in (first, second)
        )
        return x > y
    (x, i), (y, j) = first, second
    return (x > y) | (x.equals(y) & (i > j))


class Heap:
    """A binary heap of k neighbours, with the farthest on top. It lies in the first rows of two matrices."""

    def __init__(self, keys: Matrix, indices: Matrix, k: Value) -> None:
        self.keys, self.indices, self.k = keys.start, indices.start, k
        self._nobody = ir.constant(self.keys.dtype.limits.max, self.keys.dtype)

    def __getitem__(self, place: Index) -> Neighbour:
        return self.keys[place], self.indices[place]

    def __setitem__(self, place: Index, neighbour: Neighbour) -> None:
        self.keys[place], self.indices[place] = neighbour

    @property
    def farthest(self) -> Value:
        """The k-th distance, which is NaN until there are k numbers."""
        return distance_of(self.keys[0])

    @property
    def is_full(self) -> Value:
        return self.indices[0].differs(self._nobody)

    def clear(self) -> None:
        with loop(self.k) as place:
            self[place] = self._nobody, self._nobody

    def offer(self, new: Neighbour) -> Value:
        """Replace the farthest neighbour by `new` if that is nearer, and return whether it was."""
        is_nearer = _ranks_after(self[0], new)
        with when(is_nearer):
            self._replace_top(new, self.k)
        return is_nearer

    def _replace_top(self, new: Neighbour, size: Value) -> None:
        hole, child = Variable(0), Variable(1)
        with while_(lambda: child.value < size):
            left, right = child.value, ir.minimum(child.value + 1, size - 1)
            farther = left + _ranks_after(self[right], self[left]).cast(
                int64
            )  # a branch would be a coin toss
            child.value = size
            with when(_ranks_after(self[farther], new)):
                self[hole.value] = self[farther]
                hole.value, child.value = farther, 2 * farther + 1
        self[hole.value] = new

    def sort(self) -> None:
        with loop(self.k, start=1) as done:
            last, top = self[self.k - done], self[0]
            self[self.k - done] = top
            self._replace_top(last, self.k - done)
