"""CUDA's gathering programs in Triton's interpreter. test_cuda.py runs this file."""

import pytest
from cuda_backend.interpreter import InterpretedDevice
from cuda_backend.products import config_of

from anymul.bench.contractions import cases

from .kernels import FORMS, Contraction

DEVICE = InterpretedDevice()
PORTABLE, STREAMING = map(DEVICE.kernel, ("portable", "streaming"))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("dtype", "recipe", "changes"),
    [
        ("float32", "pairs", {}),
        ("float64", "native", {"splits": 2}),
        ("complex64", "pairs", {}),
        ("complex128", "native", {"pack": True}),
        ("int16", "digits", {}),
    ],
)
def test_tiles_gather_and_scatter(form, dtype, recipe, changes):
    case = Contraction(form, dtype)
    case.check(PORTABLE, config_of(PORTABLE, case.problem, recipe, **changes))


@pytest.mark.parametrize("gate", cases.gates("small")[:20:2], ids=lambda gate: gate.name)
def test_the_streaming_kernel_takes_gates(gate):
    case = Contraction(gate, "complex64", stacked=True)
    case.check(STREAMING, config_of(STREAMING, case.problem))


@pytest.mark.parametrize("form", ["aebfc,xefy->axbyc:3,a=5,c=70,y=2", "eafbg,gxfe->abx:2,b=37,g=3,a=9"])
def test_and_other_short_sums_over_several_axes(form):
    case = Contraction(form, "float32", stacked=True)
    for config in STREAMING.legal_configs(case.problem)[::2]:
        case.check(STREAMING, config)
