"""The tests of products that ship in NumPy's wheel, under `accelerate()` with no thresholds."""

import warnings

import pytest

with warnings.catch_warnings(action="ignore", category=pytest.PytestUnknownMarkWarning):
    from numpy._core.tests import test_einsum, test_multiarray, test_numeric
    from numpy.linalg.tests import test_linalg

pytestmark = pytest.mark.usefixtures("everything")

TestMatmul = test_multiarray.TestMatmul
TestMatmulOperator = test_multiarray.TestMatmulOperator
TestMatmulInplace = test_multiarray.TestMatmulInplace
test_matmul_axes = test_multiarray.test_matmul_axes
TestTensordot = test_numeric.TestTensordot
TestEinsum = test_einsum.TestEinsum
TestMatrixPower = test_linalg.TestMatrixPower
TestMultiDot = test_linalg.TestMultiDot


class TestDot(test_multiarray.TestDot):
    test_huge_vectordot = None  # which takes 18 GB


class TestDotMethod:
    test_dot = test_multiarray.TestMethods.test_dot
    test_dot_out_mem_overlap = test_multiarray.TestMethods.test_dot_out_mem_overlap
    test_dot_matmul_out = test_multiarray.TestMethods.test_dot_matmul_out
    test_dot_type_mismatch = test_multiarray.TestMethods.test_dot_type_mismatch
