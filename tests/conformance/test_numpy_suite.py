"""The matmul tests that ship in NumPy's wheel."""

import warnings

import numpy as np
import pytest

import anymul

with warnings.catch_warnings(action="ignore", category=pytest.PytestUnknownMarkWarning):
    from numpy._core.tests import test_multiarray as suite


@pytest.fixture(autouse=True)
def replace_numpys_matmul(monkeypatch):
    monkeypatch.setattr(np, "matmul", anymul.matmul)


class TestMatmul(suite.TestMatmul):
    matmul = staticmethod(anymul.matmul)


test_matmul_axes = suite.test_matmul_axes
