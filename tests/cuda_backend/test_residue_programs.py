"""The passes of residue arithmetic compile for old and new cards, and keep their values in registers."""

import pytest

from anymul.backends import cuda
from anymul.backends.cuda.kernels.residues.packing import residue_job
from anymul.backends.cuda.kernels.residues.schemes import Scheme
from anymul.backends.cuda.steps import Arena
from anymul.backends.cuda.toolchain import cache as cubins
from anymul.backends.cuda.toolchain.installation import triton_version

from .binaries import MOST_SPILLED, spilled_bytes
from .products import config_of, kernel_of, product, shaped


@pytest.mark.parametrize(
    ("architecture", "dtype", "layout", "modulus"),
    [
        ("sm_90", "float64", "nn", None),
        ("sm_80", "complex128", "ns", None),
        ("sm_80", "int64", "ts", None),
        ("sm_90", "int64", "ns", 2**61 - 1),
        ("sm_80", "int8", "tn", 3),
    ],
)
def test_no_pass_spills(architecture, dtype, layout, modulus):
    kernel = kernel_of(cuda.target(architecture), "residues")
    problem = product(dtype, 256, 256, 256, layout, modulus=modulus).problem
    steps = kernel.steps(problem, config_of(kernel, problem), Arena())
    # The limits on registers are tuned to 3.6, and later releases need a few more in the survey.
    allowed = 0 if triton_version().startswith("3.6.") else MOST_SPILLED
    for binary in cubins.binaries(steps, kernel.card.capability):
        assert spilled_bytes(binary) <= (MOST_SPILLED if binary.name == "multiply" else allowed), binary.name


@pytest.mark.parametrize(
    ("architecture", "dtype", "sizes"),
    [("sm_80", "int64", (8, 4096, 1024)), ("sm_90", "int32", (4, 4, 2**20)), ("sm_90", "bool", (3, 3, 3))],
)
def test_thin_products_with_a_modulus_keep_their_sums_in_registers(architecture, dtype, sizes):
    kernel = kernel_of(cuda.target(architecture), "modular")
    problem = shaped(dtype, *sizes, into="int64", modulus=2**31 - 1)
    assert not any(map(spilled_bytes, kernel.binaries(problem, config_of(kernel, problem))))


def test_the_products_read_each_plane_where_it_was_written():
    scheme = Scheme(shaped("float64", 4100, 1500, 3000))
    inner = scheme.inner(3000)
    for operand, view in ((scheme.a, inner.a), (scheme.b, inner.b)):
        job = residue_job(operand, Arena().reserve(view.dtype, 1), len(scheme.planes))
        assert view.batch_strides == (job.plane_stride.value,)
