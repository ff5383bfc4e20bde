"""Seeded random contractions, on small whole numbers, which every dtype and order sums exactly."""

import math

import numpy as np


def strided(rng, shape, dtype, negative=True):
    """Return an array whose axes are nested in a random order, some with gaps and some reversed."""
    steps = rng.choice(
        [1, 2, -1] if negative else [1, 2], len(shape), p=[0.8, 0.1, 0.1] if negative else [0.9, 0.1]
    )
    order = rng.permutation(len(shape)) if rng.random() < 0.5 else np.arange(len(shape))
    memory = values(rng, [shape[axis] * abs(steps[axis]) for axis in order], dtype)
    return memory.transpose(np.argsort(order))[(*(slice(None, None, step) for step in steps), ...)]


def values(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array(rng.random(shape) < 0.2)
    real, imaginary = (np.array(rng.integers(-2, 3, shape)) for _ in range(2))
    return np.array(real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def any_subscripts(rng):
    """Return subscripts and shapes, with repeated labels, sums, ellipses, broadcasting and empty axes."""
    letters = list("abcXY")
    lengths = {x: rng.choice([0, 1, 2, 3, 5], p=[0.02, 0.13, 0.3, 0.35, 0.2]) for x in [*letters, -1, -2]}
    terms, shapes = [], []
    for _ in range(rng.choice([1, 2, 2, 2, 3, 4])):
        term = list(rng.choice(letters, rng.integers(5), replace=rng.random() < 0.3))
        own = {x: 1 if rng.random() < 0.1 else n for x, n in lengths.items()}
        shape = [own[x] for x in term]
        if rng.random() < 0.2:
            place = rng.integers(len(term) + 1)
            term.insert(place, "...")
            shape[place:place] = [own[axis] for axis in range(-rng.integers(3), 0)]
        terms.append(term)
        shapes.append(shape)
    used = sorted({x for term in terms for x in term})
    output = [x for x in rng.permutation(used) if x == "..." or rng.random() < 0.6]
    inputs = ",".join(map("".join, terms))
    return (inputs if rng.random() < 0.2 else f"{inputs}->{''.join(output)}"), shapes


def pair(rng, lengths=(2, 2, 3, 4, 5, 8, 13, 16, 24, 37), work=(2**16, 2**21)):
    """Return the subscripts and shapes of a product whose M, N and K span several axes."""
    while True:
        letters = iter("abcdefghijklmnop")
        batch, m, n, k = ([next(letters) for _ in range(rng.integers(most))] for most in (2, 5, 5, 4))
        sizes = {x: int(rng.choice(lengths)) for x in batch + m + n + k}
        terms = [rng.permutation(batch + x + y) for x, y in ((m, k), (k, n), (m, n))]
        shapes = [[sizes[x] for x in term] for term in terms]
        if work[0] <= math.prod(sizes.values()) <= work[1] and max(map(math.prod, shapes)) <= 2**17:
            return "{},{}->{}".format(*map("".join, terms)), shapes[:2]
