"""Gathering on CUDA: compiled and interpreted anywhere, and run where there is a GPU."""

from pathlib import Path

import pytest
from cuda_backend.processes import run_in_the_interpreter
from cuda_backend.products import config_of

from anymul import backends
from anymul.bench.contractions import cases
from anymul.core import dtypes
from anymul.dispatch import selection

from .kernels import FORMS, Contraction

pytest.importorskip("triton")


def test_programs_in_the_interpreter():
    run_in_the_interpreter(Path(__file__).with_name("interpreted.py"))


def chosen(case, dtype):
    device = backends.target("sm_90")
    ((_, arranged, problem),) = case.products(dtypes.named(dtype), device)
    return arranged, problem, *selection.choose(problem, device)[:2]


def test_no_float32_contraction_of_the_suite_is_copied():
    assert not any(any(chosen(case, "float32")[0].copies) for case in cases.contractions("cuda"))


def test_a_gate_streams_its_state_once():
    for case in cases.gates("cuda")[:90:7]:
        _, problem, kernel, config = chosen(case, "complex64")
        assert kernel.name == "streaming", case.name
        assert config.matrices * config.rows >= 4 and config.depth == problem.k == 4, case.name


def test_runs_of_whole_vectors_are_loaded_as_vectors():
    problem = Contraction("aebf,cedf->abcd:16", "float64").problem
    kernel = backends.target("sm_90").kernel("portable")
    ptx = kernel.source(problem, config_of(kernel, problem))
    assert "cp.async.cg" in ptx or "ld.global.v2" in ptx


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS[:2])
@pytest.mark.parametrize(
    ("name", "dtype", "recipe", "changes"),
    [
        ("hopper", "float32", "pairs", {}),
        ("hopper", "float64", "native", {"splits": 2}),
        ("hopper", "complex128", "native", {}),
        ("hopper", "float16", "narrow", {}),
        ("portable", "complex64", "native", {}),
        ("portable", "int16", "digits", {}),
    ],
)
def test_tiled_kernels_gather_and_scatter(form, name, dtype, recipe, changes):
    device, case = backends.find("cuda"), Contraction(form, dtype)
    if name == "hopper" and device.architecture != "sm_90":
        pytest.skip("it needs a Hopper GPU")
    case.check(device, device.kernel(name), config_of(device.kernel(name), case.problem, recipe, **changes))


@pytest.mark.gpu
@pytest.mark.parametrize("gate", cases.gates("small")[:20:5], ids=lambda gate: gate.name)
def test_the_streaming_kernel_takes_gates(gate):
    kernel, case = backends.find("cuda").kernel("streaming"), Contraction(gate, "complex64", stacked=True)
    case.check(kernel.device, kernel, config_of(kernel, case.problem))
