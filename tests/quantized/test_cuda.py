"""CUDA's decoding without a GPU: its results in Triton's interpreter, and its compiled code."""

from pathlib import Path

import pytest
from cuda_backend.processes import run_in_the_interpreter

from anymul.core import dtypes
from anymul.core.problem import Problem, View, dense
from anymul.dispatch import selection
from quantized import weights

pytest.importorskip("triton")


def test_results_in_the_interpreter():
    run_in_the_interpreter(Path(__file__).with_name("interpreted.py"))


@pytest.mark.parametrize(
    ("architecture", "format", "m", "name"),
    [
        ("sm_90", "int4", 16, "decoding"),
        ("sm_80", "Q6_K", 1, "decoding"),
        ("sm_90", "nf4", 2048, "unpacking"),
    ],
)
def test_the_default_choice_compiles_and_does_not_spill(architecture, format, m, name):
    from cuda_backend.binaries import MOST_SPILLED, spilled_bytes

    from anymul.backends import cuda

    encoding, half = weights.weight(format, 1, 256, weights.BF16).header.encoding, dtypes.bfloat16
    b = View(encoding, (4096, 4096), (1, encoding.row_bytes(4096)), aligned=True)
    problem = Problem(dense(half, (m, 4096)), b, dense(half, (m, 4096)), half)
    kernel, config, _ = selection.choose(problem, cuda.target(architecture))
    assert kernel.name == name
    assert spilled_bytes(kernel.binaries(problem, config)[0]) <= MOST_SPILLED
