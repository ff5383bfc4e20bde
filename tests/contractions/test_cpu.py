"""The CPU's kernels on matrices whose sides span several axes."""

import numpy as np
import pytest
from conformance.targets import AVX2, NUMPY, on
from cuda_backend.products import config_of

import anymul
from anymul import backends
from anymul.accuracy import Reference
from anymul.backends.cpu.runtime import threads as cpu_threads
from anymul.bench.contractions import cases
from anymul.core import dtypes, table

from . import drawn
from .kernels import FORMS, Contraction


def check(target, case, **changes):
    kernel = target.device.kernel("blocked")
    case.check(target.device, kernel, config_of(kernel, case.problem, **changes))


@on(NUMPY, AVX2)
@pytest.mark.parametrize(
    ("form", "dtype"),
    list(
        zip(FORMS * 4, ["bool", "uint8", "int16", "int64", "float16", "bfloat16", "complex64"], strict=False)
    ),
)
def test_types_that_packing_converts_or_groups(target, form, dtype):
    check(target, Contraction(form, dtype))


@on(NUMPY, AVX2)
@pytest.mark.parametrize("gate", [0, 1, 5, 9, 12, 17, 44])
def test_gates_whose_vectors_have_gaps(target, gate):
    check(target, Contraction(cases.gates("small")[gate], "complex64"))


@on(NUMPY, AVX2)
@pytest.mark.parametrize(
    ("form", "changes"),
    [
        ("aebf,dfce->bdac:3,e=30,f=41,c=11", {"depth": 64, "chain": 64}),  # blocks of K
        ("aebf,dfce->bdac:3,e=30,f=41,c=11", {"split": 256}),
        ("aebf,dfce->bdac:3,e=30,f=41,c=11", {"transposed": True}),
        ("aeb,ced->acbd:3,a=250,b=150", {}),  # more rows than a table holds
        ("aeb,ced->acbd:3,c=150,d=101", {}),
        ("aeb,ed->abd:2,a=300,b=250,e=130,d=5", {"split": 64}),
        ("adb,cd->cba:8,a=96,b=70", {}),  # contiguous along one axis of M in A, and another in C
    ],
)
def test_blocks_slices_and_long_sides(target, form, changes):
    check(target, Contraction(form, "float32"), **changes)


@on(NUMPY, AVX2)
@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        ("ef,fe->:e=310,f=170", "float64"),
        ("abecf,gfe->cgab:5,e=24,f=40,g=2", "float32"),
        ("gaebf,gfe->gba:2,a=200,b=90,e=5,f=7", "int8"),
    ],
)
def test_matrix_vector_products(target, form, dtype):
    kernel, case = target.device.kernel("dot"), Contraction(form, dtype)
    for config in kernel.legal_configs(case.problem, kernel.defaults):
        case.check(target.device, kernel, config)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("subscripts", "shapes", "dtype"),
    [
        ("aibj,ij->ab", [(3, 2, 10923, 32), (2, 32)], "float32"),  # a last task narrower than its tile
        ("imj,ijn->mn", [(1400, 80, 100), (1400, 100, 32)], "bool"),  # 32 of K to a k-step
        ("aibj,ijn->abn", [(1000, 4, 100, 10), (4, 10, 32)], "float32"),  # one task could take every row
    ],
)
def test_no_side_overruns_its_table(monkeypatch, subscripts, shapes, dtype, threads):
    monkeypatch.setattr(cpu_threads, "most_threads", lambda: threads)
    rng, before = np.random.default_rng(0), anymul.get_num_threads()
    a, b = (
        rng.integers(400, size=shape) == 0 if dtype == "bool" else drawn.values(rng, shape, dtype)
        for shape in shapes
    )
    table.forget()
    try:
        anymul.set_num_threads(threads)
        result = anymul.einsum(subscripts, a, b)
    finally:
        anymul.set_num_threads(before)
        table.forget()
    expected = np.einsum(subscripts, a.astype("f"), b.astype("f"), optimize=True)
    np.testing.assert_array_equal(result, expected.astype(dtype))


@pytest.mark.parametrize("architecture", ["avx512", "neon"])
def test_it_compiles_for_other_processors(architecture):
    kernel, case = backends.target(architecture).kernel("blocked"), Contraction(FORMS[0], "float32")
    assert "fm" in kernel.source(case.problem, config_of(kernel, case.problem))  # a fused multiply-add


def test_no_contraction_of_the_suite_and_no_gate_is_copied():
    for case in cases.contractions("cpu") + cases.gates("cpu")[::9]:
        ((_, arranged, _),) = case.products(dtypes.float32, backends.find("cpu"))
        assert not any(arranged.copies), case.name


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_a_long_sum_meets_the_contract_with_any_threads(dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.random(shape).astype(dtype) for shape in ((9, 130, 5, 140), (140, 33, 130)))
    result, threads = anymul.einsum("aebf,fce->abc", a, b), anymul.get_num_threads()
    left, right = a.transpose(0, 2, 1, 3).reshape(45, -1), b.transpose(2, 0, 1).reshape(-1, 33)
    assert Reference(left, right).judge(result.reshape(45, 33)).passed
    try:
        anymul.set_num_threads(1)
        np.testing.assert_array_equal(anymul.einsum("aebf,fce->abc", a, b), result)
    finally:
        anymul.set_num_threads(threads)


def test_a_batch_is_cut_to_keep_within_the_scratch_limit(set_environment):
    a, b = (drawn.values(np.random.default_rng(0), shape, "float32") for shape in [(64, 70, 9, 70)] * 2)
    set_environment(ANYMUL_SCRATCH_LIMIT="8KiB")
    np.testing.assert_array_equal(anymul.einsum("geaf,gfbe->gab", a, b), np.einsum("geaf,gfbe->gab", a, b))


@pytest.mark.parametrize("dtype", ["float32", "int16"])
@pytest.mark.parametrize(
    "form",
    [
        "ij,ij->j:i=700,j=90",
        "ijk,j->ik:i=90,j=30,k=21",
        "bcx,c->bcx:b=5,c=7,x=83",
        "ij,ji->:i=300,j=130",
        "bcx,bcx->c:b=9,c=50,x=83",
        "ijk,ik->j:i=9,j=50,k=83",
        "ijk->j:i=20,j=70,k=100",
        "iij->j:i=3,j=50000",
        "ij,jk->i:i=5,j=400,k=400",
    ],
)
def test_forms_with_little_or_no_matrix_product(form, dtype):
    rng, case = np.random.default_rng(0), cases.from_text(form)
    operands = [drawn.values(rng, shape, dtype) for shape in case.shapes]
    result, expected = (each(str(case.equation), *operands) for each in (anymul.einsum, np.einsum))
    np.testing.assert_array_equal(result, expected, strict=True)


def test_a_sum_in_two_steps_meets_the_contract():
    a, b = np.random.default_rng(0).random((2, 5000, 3, 64), np.float32)
    rows, columns = (x.transpose(1, 0, 2).reshape(3, 1, -1) for x in (a, b))
    assert Reference(rows, columns.mT).judge(anymul.einsum("bcx,bcx->c", a, b)[:, None, None]).passed


@on(NUMPY, AVX2)
@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        ("xyab,najb->nxjy:2,n=640", "complex64"),  # both axes among the lanes
        ("xyab,ianb->ixny:2,i=3,n=704", "complex128"),  # one, and one far away
        ("xyzabc,ncba->nzyx:2,n=1040", "float32"),  # the gate is on the right once it is arranged
        ("xa,naj->nxj:x=3,a=5,n=70,j=64", "float16"),
        ("gxa,gnaj->gnxj:g=3,x=3,a=3,n=1120,j=2", "int8"),
    ],
)
def test_the_gate_kernel(target, form, dtype):
    kernel, case = target.device.kernel("gate"), Contraction(form, dtype)
    case.check(target.device, kernel, *kernel.legal_configs(case.problem))


@pytest.mark.parametrize("offset", [0, 1])  # the second is too ill aligned for non-temporal stores
def test_a_gate_on_a_state_that_fits_no_cache(offset):
    rng, shape = np.random.default_rng(0), (2, 1100, 1024, 2)
    gate, state = drawn.values(rng, (2,) * 4, "complex64"), drawn.values(rng, shape, "complex64")
    memory = np.full(state.size + 2, np.nan, np.complex64)
    out = memory[offset:][: state.size].reshape(shape)
    anymul.einsum("xyab,aijb->xijy", gate, state, out=out, kernel="gate")
    np.testing.assert_array_equal(out, np.einsum("xyab,aijb->xijy", gate, state, optimize=True))
    assert np.isnan(memory).sum() == 2


def test_a_gate_leaves_axes_that_are_not_whole_vectors_to_another_kernel():
    rng = np.random.default_rng(0)
    for length in (16, 15, 3):  # one class of shapes, or nearly
        gate, state = (
            drawn.values(rng, shape, "complex64") for shape in ((4, 4), (4800 // length, 4, length))
        )
        expected = np.einsum("xa,naj->nxj", gate, state)
        np.testing.assert_array_equal(anymul.einsum("xa,naj->nxj", gate, state), expected)


@pytest.mark.parametrize(
    "form",
    [
        "adb,cd->cba:a=90,b=70,c=7,d=110",  # B's next block is another task's
        "dac,bcd->ab:a=70,b=50,c=90,d=110",  # and here the next of K, beside A's next rows
    ],
)
def test_operands_so_large_that_they_are_prefetched(form):
    check(NUMPY, Contraction(form, "float32"))
