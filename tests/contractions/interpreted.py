"""CUDA's gathering programs in Triton's interpreter. test_cuda.py runs this file."""

import pytest
from cuda_backend.interpreter import InterpretedDevice
from cuda_backend.products import config_of

from anymul.bench.contractions import cases

from .kernels import FORMS, Contraction

DEVICE = InterpretedDevice()
PORTABLE, STREAMING = map(DEVICE.kernel, ("portable", "streaming"))


@pytest.mark.parametrize(
    ("form", "dtype", "recipe", "changes"),
    [
        (FORMS[0], "float32", "pairs", {}),
        (FORMS[2], "float32", "native", {}),
        (FORMS[1], "float64", "native", {"splits": 2}),
        (FORMS[1], "complex64", "pairs", {}),
        (FORMS[0], "complex128", "native", {"pack": True}),
        (FORMS[0], "int16", "digits", {}),
    ],
)
def test_tiles_gather_and_scatter(form, dtype, recipe, changes):
    case = Contraction(form, dtype)
    case.check(DEVICE, PORTABLE, config_of(PORTABLE, case.problem, recipe, **changes))


@pytest.mark.parametrize("gate", cases.gates("small")[:20:4], ids=lambda gate: gate.name)
def test_the_streaming_kernel_takes_gates(gate):
    case = Contraction(gate, "complex64", stacked=True)
    case.check(DEVICE, STREAMING, config_of(STREAMING, case.problem))


@pytest.mark.parametrize("form", ["aebfc,xefy->axbyc:3,a=5,c=70,y=2", "eafbg,gxfe->abx:2,b=37,g=3,a=9"])
def test_and_other_short_sums_over_several_axes(form):
    case = Contraction(form, "float32", stacked=True)
    for config in STREAMING.legal_configs(case.problem)[::4]:
        case.check(DEVICE, STREAMING, config)
