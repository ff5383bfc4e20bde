"""A traced function gives what the plain one gives, for any numbers and in any order."""

import itertools
import math
import random
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest

from anymul.backends.base import ceil_div, power_of_two, round_bits, round_up
from anymul.core.symbolic import Traced, concrete, deferred, gcd, item, maximum, minimum, pin, truncate
from anymul.core.table import Table


@dataclass(frozen=True)
class Pair:
    first: int
    rest: tuple


@cache
def remembered(pair):
    return pair.first + sum(pair.rest)


def branching(x, y):
    if x == 1 or y % 4 == 0:
        return x - y, "even"
    return [ceil_div(x, 3) * y, round_up(y, 8)] if x < y <= 2 * x else -x


FUNCTIONS = {
    "branches": branching,
    "arithmetic": lambda x, y: (
        x**2 - (y >> 1),
        7 // (abs(x) + 1),
        divmod(x, 5),
        x & y | 2,
        0 * x,
        (-2) ** 3 * y,
    ),
    "floats": lambda x, y: (truncate(x * 0.3 + y / 7), x / 2 < y),
    "floors": lambda x, y: (x / 2 // 1, ceil_div(y * 0.3, 1), x // 1),
    "numpy": lambda x, y: (x == np.int64(3), np.float64(0.5) * y < 2, x * np.int64(3), np.int32(2) - y),
    "unguarded": lambda x, y: (minimum(x, y), maximum(x + 1, 4) * gcd(x, y, 12), item((x, y, 9), y % 3)),
    "bits": lambda x, y: (power_of_two(abs(x) + 1), round_bits(abs(y), 2)),
    "builtins": lambda x, y: (min(x, y), sorted([x, y, 3]), math.prod((x, y)), sum(n > 2 for n in (x, y))),
    "values": lambda x, y: (list(range(x % 3)), f"{y // 4}", {1: x}.get(y), math.gcd(x, 6), pin(x > 0) + y),
    "records": lambda x, y: (Pair(x, (y, 1)), concrete(Pair(x % 2, ())), deferred(remembered)(Pair(x, (y,)))),
    "caches": lambda x, y: remembered(Pair(x % 4, (y % 3,))) + x,
    "keywords": lambda x, y: deferred(sorted)([x, y], reverse=True),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_traced_function_equals_the_plain_one(function):
    traced = Traced(lambda numbers: function(*numbers))
    pairs = list(itertools.product(range(-3, 14), repeat=2)) * 2
    random.Random(0).shuffle(pairs)
    for pair in pairs:
        assert traced.run(pair) == function(*pair)


def test_each_path_is_traced_once():
    traces = []
    traced = Traced(lambda numbers: (traces.append(None), branching(*numbers)))
    for pair in itertools.product(range(1, 40), repeat=2):
        traced.run(pair)
    assert len(traces) == 5


def test_a_deferred_call_is_made_for_each_run_unless_nothing_uses_it():
    calls = []
    note = deferred(lambda x: calls.append(x) or x)
    traced = Traced(lambda numbers: (note(-numbers[0]), note(numbers[0]))[1])
    assert [traced.run((n,)) for n in (1, 2, 3)] == [1, 2, 3]
    assert calls == [-1, 1, 2, 3]


def test_an_error_names_the_values_and_spoils_nothing():
    def checked(numbers):
        if numbers[0] < 0:
            raise ValueError(f"{numbers[0]} is negative")
        return numbers[0] + 1

    traced = Traced(checked)
    for n in (-1, 1, -2, 2):
        if n < 0:
            with pytest.raises(ValueError, match=f"{n} is negative"):
                traced.run((n,))
        else:
            assert traced.run((n,)) == n + 1


def test_a_symbol_that_escapes_raises():
    escaped = Traced(lambda numbers: lambda: numbers[0] + 1).run((1,))
    with pytest.raises(RuntimeError, match="outlived its trace"):
        escaped()


def test_a_full_table_still_serves_most_of_a_longer_cycle():
    table, hits = Table(1000), 0
    for key in list(range(1050)) * 10:
        hits += key in table or not table.keep(key, True)
    assert len(table) == 1000
    assert hits > 0.85 * 9 * 1050
