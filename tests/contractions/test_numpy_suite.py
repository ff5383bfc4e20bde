"""The tests of einsum and tensordot that ship in NumPy's wheel."""

import warnings

import numpy as np
import pytest

import anymul

with warnings.catch_warnings(action="ignore", category=pytest.PytestUnknownMarkWarning):
    from numpy._core.tests import test_einsum as suite
    from numpy._core.tests.test_numeric import TestTensordot  # noqa: F401


@pytest.fixture(autouse=True)
def replace_numpys_functions(monkeypatch):
    monkeypatch.setattr(np, "einsum", anymul.einsum)
    monkeypatch.setattr(np, "tensordot", anymul.tensordot)


class TestEinsum(suite.TestEinsum):
    @pytest.mark.parametrize("optimize", [True, False])
    def test_einsum_errors(self, optimize):
        """NumPy's is given its function when it is defined."""
        super().test_einsum_errors(optimize, anymul.einsum)


test_overlap = suite.test_overlap
test_einsum_chunking_precision = suite.test_einsum_chunking_precision


def test_spaces():
    suite.TestEinsumPath().test_spaces()
