"""Breaks a contraction into steps on one or two operands, in the order that `opt_einsum` chooses."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from anymul.core.contractions.equations import LETTERS, Equation, Term
from anymul.core.symbolic import deferred, pin

T = TypeVar("T")
Path = tuple[tuple[int, ...], ...]


class PathStep(NamedTuple):
    """Takes the operands at these positions out of the list, and appends their contraction to it.

    In a pair no label is repeated, shared labels have one length, and no other is summed unless its length
    is 1. A step on one operand takes its diagonals and sums. The positions ascend.
    """

    positions: tuple[int, ...]
    equation: Equation

    def take(self, operands: list[T]) -> list[T]:
        """Remove the step's operands from the list, and return them."""
        taken = [operands[position] for position in self.positions]
        for position in sorted(self.positions, reverse=True):
            del operands[position]
        return taken


def checked(optimize: Any) -> Hashable:
    """Return `optimize=` as a strategy's name, a path, or one of `opt_einsum`'s optimisers."""
    if optimize is None or isinstance(optimize, bool):
        return "auto"
    if not isinstance(optimize, list | tuple):
        if not (isinstance(optimize, str) or callable(optimize)):
            raise TypeError(f"einsum: optimize must be a bool, a strategy or a path, not {optimize!r}")
        return optimize
    if optimize and optimize[0] == "einsum_path":
        optimize = optimize[1:]
    elif len(optimize) == 2 and isinstance(optimize[0], str):  # NumPy's form with a memory limit
        return optimize[0]
    return tuple(tuple(map(operator.index, positions)) for positions in optimize)


def steps(
    equation: Equation, shapes: Sequence[Sequence[int]], lengths: dict[int, int], optimize: Hashable
) -> tuple[PathStep, ...]:
    """Return the steps for operands of these shapes, which may be symbolic."""
    if len(shapes) == 1:
        return (PathStep((0,), equation),)
    # An axis that is broadcast gets a label of its own, so that it is simply summed over.
    unused = itertools.count(max(len(LETTERS), *lengths, 0) + 1)
    inputs = tuple(
        tuple(label if n == lengths[label] else next(unused) for label, n in zip(term, shape, strict=True))
        for term, shape in zip(equation.inputs, shapes, strict=True)
    )
    equation = Equation(inputs, equation.output)
    sizes = dict(zip(itertools.chain(*inputs), itertools.chain(*shapes), strict=True))
    if len(shapes) > 2:
        return pin(_for_class(equation, tuple(sizes), tuple(sizes.values()), optimize))
    # Only a length of 1 matters to a pair, and only where one operand alone has the label.
    lone = set(inputs[0]).symmetric_difference(inputs[1]).difference(equation.output)
    classes = tuple(1 if label in lone and n == 1 else 2 for label, n in sizes.items())
    return _steps(equation, tuple(sizes), classes, optimize)


@lru_cache(maxsize=1024)
def summing_last(pair: Equation, labels: Term) -> tuple[PathStep, ...]:
    """Return the steps of a pair whose product keeps these labels, for a sum of their own."""
    kept = labels + pair.output
    return PathStep((0, 1), Equation(pair.inputs, kept)), PathStep((0,), Equation((kept,), pair.output))


@deferred
def _for_class(equation: Equation, labels: Term, sizes: Sequence[int], optimize: Hashable) -> Any:
    """Return the steps for the sizes rounded down to three bits, so that one search serves many shapes."""
    sizes = [*map(operator.index, sizes)]  # under `torch.jit.trace` they are tensors
    dropped = [max(n.bit_length() - 3, 0) for n in sizes]
    rounded = map(operator.lshift, map(operator.rshift, sizes, dropped), dropped)
    return _steps(equation, labels, tuple(rounded), optimize)


@lru_cache(maxsize=4096)
def _steps(
    equation: Equation, labels: Term, sizes: Sequence[int], optimize: Hashable
) -> tuple[PathStep, ...]:
    lengths, found = dict(zip(labels, sizes, strict=True)), []
    terms = dict(enumerate(equation.inputs))  # those in the list, by a number that does not change
    numbers = itertools.count(len(terms))

    def needed(taken: Sequence[int]) -> Term:
        """Return the labels of these terms that the output or another term has."""
        if len(taken) == len(terms):
            return equation.output
        wanted = set(equation.output).union(*(terms[other] for other in terms if other not in taken))
        # The larger operand's axes go last, so that the result has long rows.
        by_size = sorted(
            (terms[each] for each in taken), key=lambda term: math.prod(map(lengths.__getitem__, term))
        )
        return tuple(dict.fromkeys(label for term in by_size for label in term if label in wanted))

    def contract(*given: int) -> int:
        taken = sorted(given)
        positions, output = tuple(map(list(terms).index, taken)), needed(taken)
        found.append(PathStep(positions, Equation(tuple(map(terms.pop, taken)), output)))
        terms[number := next(numbers)] = output
        return number

    def reduced(number: int) -> int:
        term, kept = terms[number], needed([number])
        is_ready = len(set(term)) == len(term) and all(x in kept or lengths[x] == 1 for x in term)
        return number if is_ready else contract(number)

    def follow(group: list[int], strategy: Hashable) -> int:
        """Contract the group's terms to one. A path's step on three or more is ordered in its turn."""
        part = Equation(tuple(map(terms.__getitem__, group)), needed(group))
        for positions in _path(part, lengths, strategy):
            taken = [group[position] for position in sorted(positions)]
            if len(taken) == 2:
                taken_to = contract(*taken)
            else:
                taken_to = taken[0] if len(taken) == 1 else follow(list(taken), "greedy")
            group = [*(number for number in group if number not in taken), taken_to]
        return group[0]

    follow([reduced(number) for number in list(terms)], optimize)
    return tuple(found)


def _path(equation: Equation, lengths: dict[int, int], strategy: Any) -> Path:
    count = len(equation.inputs)
    if isinstance(strategy, tuple):
        return _checked_path(strategy, count)
    if count == 2 and strategy in ("auto", "greedy", "optimal"):
        return ((0, 1),)
    from opt_einsum import get_symbol, paths  # only now, since it takes longer to load than a product

    try:
        search = paths.get_path_fn(strategy) if isinstance(strategy, str) else strategy
    except KeyError as error:
        raise ValueError(f"einsum: {error.args[0]}") from None
    *inputs, output = (frozenset(map(get_symbol, term)) for term in (*equation.inputs, equation.output))
    sizes = {get_symbol(label): n or 2 for label, n in lengths.items()}
    path = _checked_path(tuple(map(tuple, search(inputs, output, sizes, None))), count)
    return path if strategy != "greedy" or max(map(len, path)) <= 2 else ((0, 1),) * (count - 1)


def _checked_path(path: Path, count: int) -> Path:
    left = count
    for positions in path:
        if not positions or len(set(positions).intersection(range(left))) < len(positions):
            raise ValueError(f"einsum: the path's step {positions} does not name some of {left} operands")
        left -= len(positions) - 1
    if left != 1:
        raise ValueError(f"einsum: the path {list(path)} leaves {left} of {count} operands")
    return path
