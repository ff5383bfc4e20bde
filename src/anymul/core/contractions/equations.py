"""NumPy's rules for `einsum`'s subscripts and `tensordot`'s axes, which both give an `Equation`."""

from __future__ import annotations

import operator
import string
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from numpy.lib.array_utils import normalize_axis_tuple

LETTERS = string.ascii_uppercase + string.ascii_lowercase  # in the order of NumPy's integer labels

# A label for each axis. A letter's is its place in LETTERS; larger ones have no name.
Term = tuple[int, ...]


class Equation(NamedTuple):
    """A contraction with every axis labelled and the output explicit."""

    inputs: tuple[Term, ...]
    output: Term

    @lru_cache(maxsize=1024)  # noqa: B019 (it is a small tuple)
    def __str__(self) -> str:
        """Return the subscripts. Labels with no name get letters that are free."""
        labels = dict.fromkeys(label for term in self.inputs for label in term)
        free = [letter for label, letter in enumerate(LETTERS) if label not in labels]
        if len(labels) > len(LETTERS):
            free += map(chr, range(0x100, 0x100 + len(labels)))
        spare = iter(free)
        names = {label: LETTERS[label] if label < len(LETTERS) else next(spare) for label in labels}
        *inputs, output = ("".join(map(names.__getitem__, term)) for term in (*self.inputs, self.output))
        return f"{','.join(inputs)}->{output}"

    def equation(self, ranks: Sequence[int]) -> Equation:
        return self

    def lengths(self, shapes: Sequence[Sequence[int]], broadcast: bool = True) -> dict[int, int]:
        """Return each label's length, which may be symbolic. Raises if two axes disagree."""
        lengths: dict[int, int] = {}
        for index, (term, shape) in enumerate(zip(self.inputs, shapes, strict=True)):
            own: dict[int, int] = {}
            for label, n in zip(term, shape, strict=True):
                if own.setdefault(label, n) != n:
                    raise ValueError(
                        f"einsum: dimensions in operand {index} for collapsing index {_name(label)} "
                        f"don't match ({own[label]} != {n})"
                    )
                if (known := lengths.setdefault(label, n)) == n:
                    continue
                if not broadcast:
                    raise ValueError(f"tensordot: shape-mismatch for sum: {known} is not {n}, in {shapes}")
                if known == 1:
                    lengths[label] = n
                elif n != 1:
                    raise ValueError(
                        f"einsum: operands could not be broadcast together: {_name(label)} has length "
                        f"{n} in operand {index} and {known} before it, in {shapes}"
                    )
        return lengths


def _name(label: int) -> str:
    return repr(LETTERS[label]) if label < len(LETTERS) else "an axis of '...'"


class Axes(NamedTuple):
    """`tensordot`'s axes, in a hashable form."""

    a: tuple[int, ...]
    b: tuple[int, ...]

    @staticmethod
    def of(axes: Any) -> Axes:
        if not _is_sequence(axes):
            count = operator.index(axes)
            return Axes(tuple(range(-count, 0)), tuple(range(count)))
        a, b = (tuple(map(operator.index, side if _is_sequence(side) else (side,))) for side in axes)
        return Axes(a, b)

    def equation(self, ranks: Sequence[int]) -> Equation:
        if len(self.a) != len(self.b):
            raise ValueError(f"tensordot: shape-mismatch for sum over the axes {self.a} and {self.b}")
        a, b = (normalize_axis_tuple(axes, rank, "axes") for axes, rank in zip(self, ranks, strict=True))
        shared = dict(zip(b, a, strict=True))
        left, right = range(ranks[0]), [shared.get(axis, ranks[0] + axis) for axis in range(ranks[1])]
        return Equation((tuple(left), tuple(right)), tuple(x for x in (*left, *right) if x not in a))


def _is_sequence(value: Any) -> bool:
    if type(value) in (int, list, tuple):  # at a tenth of the cost
        return type(value) is not int
    return isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0


def from_sublists(arguments: Sequence[Any]) -> tuple[str, tuple[Any, ...]]:
    """Return the subscripts and operands of `einsum(a, [0, 1], b, [1, 2], [0, 2])`."""
    if len(arguments) < 2:
        raise ValueError("einsum: give subscripts and operands, or each operand and then a list of labels")
    subscripts = ",".join(map(_letters, arguments[1::2]))
    if len(arguments) % 2:
        return f"{subscripts}->{_letters(arguments[-1])}", tuple(arguments[:-1:2])
    return subscripts, tuple(arguments[::2])


def _letters(labels: Any) -> str:
    def letter(label: Any) -> str:
        if label is ...:
            return "..."
        if not 0 <= operator.index(label) < len(LETTERS):
            raise ValueError(f"einsum: subscript {label} is not within the valid range [0, {len(LETTERS)})")
        return LETTERS[label]

    if not _is_sequence(labels):
        raise TypeError(f"einsum: the subscripts for each operand must be a list or a tuple, not {labels!r}")
    return "".join(map(letter, labels))


def parse(subscripts: str, ranks: Sequence[int]) -> Equation:
    """Return the equation for operands with these numbers of axes."""
    left, arrow, right = subscripts.partition("->")
    terms = [_labels(term) for term in left.split(",")]
    if len(terms) != len(ranks):
        raise ValueError(f"einsum: {subscripts!r} is for {len(terms)} operands, but there are {len(ranks)}")
    widths = [rank - len(term) + (None in term) for term, rank in zip(terms, ranks, strict=True)]
    for index, (term, width) in enumerate(zip(terms, widths, strict=True)):
        if width < 0 or (width and None not in term):
            raise ValueError(
                f"einsum: {subscripts!r} has too {'many' if width < 0 else 'few'} subscripts for operand "
                f"{index}, which has {ranks[index]} dimensions"
            )
    counts, widest = Counter(label for term in terms for label in term if label is not None), max(widths)
    once = sorted(label for label, count in counts.items() if count == 1)
    output = _labels(right) if arrow else [None, *once]
    for label in output:
        if label is not None and not (label in counts and output.count(label) == 1):
            fault = "is repeated" if label in counts else "never appeared in an input"
            raise ValueError(f"einsum: the output's subscript {_name(label)} {fault}, in {subscripts!r}")
    if widest and None not in output:
        raise ValueError(f"einsum: the output of {subscripts!r} needs '...' for the operands' extra axes")
    return Equation(tuple(map(_expanded, terms, widths)), _expanded(output, widest))


def _labels(term: str) -> list[int | None]:
    """Return a term's labels, with None for its ellipsis."""
    before, ellipsis, after = term.partition("...")
    for character in before + after:
        if character not in LETTERS + " ":
            raise ValueError(
                f"einsum: invalid subscript {character!r} in {term!r}: use letters and at most one '...'"
            )
    first, last = ([LETTERS.index(letter) for letter in part if letter != " "] for part in (before, after))
    return [*first, *[None] * bool(ellipsis), *last]


def _expanded(term: Sequence[int | None], width: int) -> Term:
    """Return the term with its ellipsis spelt out. As in broadcasting, those axes count from the last."""
    unnamed = range(len(LETTERS), len(LETTERS) + width)[::-1]
    return tuple(each for label in term for each in (unnamed if label is None else (label,)))
