"""Random cases of every function beyond the plain product, through every array library.

`--cases` says how many for each function and library, and `--first-case` where in their sequence to start.
"""

import pytest
from conformance.targets import AVX2, LIBRARIES

from .drawing import JAX, Case, Dask
from .functions import functions_for

_GPU = ("cuda", (pytest.mark.gpu,))
TARGETS = (
    *LIBRARIES,
    AVX2,
    JAX("jax"),
    JAX("jit", jitted=True),
    JAX("jax-cuda", *_GPU),
    JAX("jit-cuda", *_GPU, jitted=True),
    Dask("dask"),
)
_SHOWN_FAULTS = 10


def faults(target, function, numbers):
    """Yield a line for each case that fails."""
    for number in numbers:
        case = Case(target, number)
        try:
            function(case)
        except Exception as error:
            yield f"{case}: {type(error).__name__}: {error}"


@pytest.mark.parametrize(
    ("target", "function"),
    [
        pytest.param(target, function, marks=target.marks, id=f"{target}-{function.__name__}")
        for target in TARGETS
        for function in functions_for(target)
    ],
    indirect=["target"],
)
def test_random_cases(target, function, pytestconfig):
    usual = 30 if target.name == "numpy" else 2
    first = pytestconfig.getoption("first_case")
    found = [*faults(target, function, range(first, first + (pytestconfig.getoption("cases") or usual)))]
    assert not found, "\n".join([f"{len(found)} failed", *found[:_SHOWN_FAULTS]])
