"""Grouped and batch-invariant products on CUDA: compiled and interpreted anywhere, and run on a GPU."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from cuda_backend.binaries import MOST_SPILLED, spilled_bytes
from cuda_backend.processes import run_in_the_interpreter
from cuda_backend.products import laid_out, shaped

import anymul
from anymul import backends
from anymul.accuracy import Reference, families, is_exact, operands
from anymul.core import dtypes
from anymul.dispatch import selection

from .kernels import Grouped, assert_meets_the_contract, bits, check_quantised_experts, drawn, invariant, run

pytest.importorskip("triton")
LARGE = (300, 0, 1, 129, 0, 640, 33, 64, 2500)  # enough rows for the Hopper kernel to take runs of K
SHORT = (3, 0, 1, 40, 0, 16, 5, 17)
FLOATS = [name for name, dtype in dtypes.BY_NAME.items() if not dtype.is_exact]


def test_programs_in_the_interpreter():
    run_in_the_interpreter(Path(__file__).with_name("interpreted.py"))


@pytest.mark.parametrize(("ragged", "layout"), [("m", "nt"), ("k", "tn")])
def test_hoppers_grouped_programs_compile(ragged, layout):
    problem = Grouped(ragged, "bfloat16", 512, 1024, layout, LARGE).problem
    kernel, config, _ = selection.choose(problem, backends.target("sm_90"))
    assert kernel.name == "hopper"
    assert all(spilled_bytes(binary) <= MOST_SPILLED for binary in kernel.binaries(problem, config))


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_120"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_m_has_one_kernel_one_recipe_and_one_cut_of_k(architecture, dtype):
    device, orders = backends.target(architecture), set()
    for m, layout in ((1, "nt"), (40, "nn"), (3001, "tn"), (8192, "nt")):
        problem = replace(shaped(dtype, m, 1000, 40_000, layout), batch_invariant=True)
        for _, kernel, config in selection.candidates(problem, device, device.kernels):
            product = kernel.product(problem, config)
            orders.add((kernel.name, product.recipe))
            assert product.scheduler.splits == 1 or product.scheduler.k_per_split == product.recipe.span
    assert len(orders) == 1


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_one_row_has_a_default_tile_of_eight_columns(dtype):
    problem = replace(shaped(dtype, 1, 4096, 4096, "nt"), batch_invariant=True)
    assert any(x.swap and x.columns == 8 for x in backends.target("sm_90").kernel("hopper").defaults(problem))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ragged", "dtype", "layout", "name", "bias"),
    [
        ("m", "bfloat16", "nt", "hopper", False),
        ("m", "float32", "nn", "hopper", True),
        ("k", "bfloat16", "tn", "hopper", False),
        ("k", "float32", "tn", "hopper", False),
        ("m", "int8", "tn", "hopper", False),
        ("m", "float64", "nt", "portable", False),
        ("k", "float16", "nn", "portable", False),
    ],
)
def test_groups(ragged, dtype, layout, name, bias):
    device = backends.find("cuda")
    kernel = device.kernel(name if device.architecture == "sm_90" else "portable")
    Grouped(ragged, dtype, 136, 200, layout, LARGE, bias).check(device, kernel)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "n", "k", "tiles"),
    [
        ("bfloat16", 1056, 8400, [(128, 256, False, 1), (64, 8, True, 2)]),
        ("bfloat16", 264, 4200, [(64, 64, False, 1), (64, 8, False, 1)]),
        ("float32", 200, 4200, [(128, 64, False, 1), (64, 16, True, 2)]),
        ("float32", 264, 4200, [(128, 128, True, 1), (64, 8, True, 2)]),
    ],
)
def test_hoppers_tiles_agree_bit_for_bit(dtype, n, k, tiles):
    """Each tile has a row alone, or among rows that send float32's tile to native arithmetic."""
    kernel = backends.find("cuda").kernel("hopper")
    if kernel.device.architecture != "sm_90":
        pytest.skip("it needs a Hopper GPU")
    a, b = drawn(dtype, 200, k), laid_out(drawn(dtype, k, n), "t")
    a[190, ::7], a[191] = np.inf, a[191] * 1e30
    results = []
    for rows, tile in zip((a, a[-1:]), tiles, strict=True):
        product = invariant(rows, b)
        configs = kernel.legal_configs(product.problem)
        config = next(x for x in configs if (x.rows, x.columns, x.swap, x.splits) == tile)
        results.append(run(kernel.device, kernel, config, product))
    np.testing.assert_array_equal(bits(results[0][-1:]), bits(results[1]))
    assert_meets_the_contract(results[0][180:], a[180:], b)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "m"), [("float32", 200), ("float32", 264), ("complex64", 72), ("complex128", 72)]
)
def test_a_gram_matrix_is_symmetric_and_invariant(dtype, m):
    a = drawn(dtype, m, 4200)
    a[5, 7], a[9, ::2] = 1e-20, 1e25 * a[9, ::2] * (dtype != "complex64")
    a[9] *= 1e-8
    gram, row = (anymul.matmul(x, a.T, device="cuda", batch_invariant=True) for x in (a, a[9:10]))
    np.testing.assert_array_equal(bits(gram), bits(gram.T))
    np.testing.assert_array_equal(bits(row), bits(gram[9:10]))


@pytest.mark.gpu
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("family", families(dtypes.float32))
def test_the_element_guard_keeps_the_contract_and_the_rows_apart(family, mirrored):
    a, b = operands(family, dtypes.float32, 136, 264, 320, mirrored=mirrored)
    whole, part = (anymul.matmul(x, b, device="cuda", batch_invariant=True) for x in (a, a[3:]))
    grouped = anymul.grouped_matmul(a, np.stack([b, b]), np.array([70, 136]), device="cuda")
    np.testing.assert_array_equal(part, whole[3:])
    for result in (whole, grouped):
        verdict = Reference(a, b).judge(result, exactly=is_exact(family, dtypes.float32))
        assert verdict.passed, str(verdict)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", dtypes.BY_NAME)
def test_any_groups_of_every_dtype(dtype):
    device, rng = backends.find("cuda"), np.random.default_rng(0)
    case = Grouped("m", dtype, 80, 48, "nt", (1,) * 139 + (1500,))
    for filled in (140, 20, 2):
        case.offsets[:] = np.sort(rng.integers(0, 1640, filled)).repeat(140 // filled)
        case.check(device)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
def test_any_rows_of_every_dtype_keep_their_bits(dtype):
    device, rng = backends.find("cuda"), np.random.default_rng(0)
    a, b = drawn(dtype, 300, 2304), laid_out(drawn(dtype, 2304, 272), "t")

    def multiply(rows):
        product = invariant(rows, b)
        return run(device, *selection.choose(product.problem, device)[:2], product)

    whole = multiply(a)
    assert_meets_the_contract(whole[:4], a[:4], b)
    for rows in (rng.permutation(300)[:count] for count in (1, 1, 299)):
        np.testing.assert_array_equal(bits(multiply(a[rows])), bits(whole[rows]))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["nn", "nt"])
def test_short_float32_groups_are_swapped(layout):
    device, case = (
        backends.find("cuda"),
        Grouped("m", "float32", 136, 200, layout, SHORT, bias=layout == "nn"),
    )
    if device.architecture != "sm_90":
        pytest.skip("it needs a Hopper GPU")
    kernel = device.kernel("hopper")
    case.check(device, kernel, next(x for x in kernel.defaults(case.problem) if x.swap and x.columns == 16))


@pytest.mark.gpu
@pytest.mark.parametrize("splits", [1, 5])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_one_long_run_of_positive_values_among_short_ones(dtype, splits):
    case = Grouped("k", dtype, 64, 64, "tn", (0,) * 40 + (3, 100_000), into="float32")
    np.abs(case.a, out=case.a), np.abs(case.b, out=case.b)
    device = backends.find("cuda")
    kernel, config, _ = selection.choose(case.problem, device)
    case.check(device, kernel, replace(config, splits=splits))


@pytest.mark.gpu
def test_quantised_experts():
    check_quantised_experts(backends.find("cuda"), "bfloat16")
