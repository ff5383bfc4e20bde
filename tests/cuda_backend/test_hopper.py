"""Each path through the Hopper program, forced by its config. Gluon has no interpreter."""

from dataclasses import replace

import numpy as np
import pytest

import anymul
from anymul import backends
from anymul.accuracy import families
from anymul.core import dtypes

from .products import kernel_of, product

pytestmark = pytest.mark.gpu


def on_hopper(name):
    device = backends.find("cuda")
    if device.architecture != "sm_90":
        pytest.skip("needs a Hopper GPU")
    return kernel_of(device, name)


@pytest.fixture
def hopper():
    return on_hopper("hopper")


def configs(kernel, case, **wanted):
    """One candidate for each tile, among those with the wanted fields."""
    plain = {"cluster": 1, "turns": False} if kernel.name == "hopper" else {}
    wanted = plain | {"overlap": 0} | wanted
    found = {
        (config.rows, config.columns): config
        for config in kernel.legal_configs(case.problem)
        if all(
            test(getattr(config, name)) if callable(test) else getattr(config, name) == test
            for name, test in wanted.items()
        )
    }
    assert found
    return list(found.values())


def several(splits):
    return splits > 1


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
@pytest.mark.parametrize(("dtype", "into"), [("float16", "float32"), ("bfloat16", None), ("float64", None)])
def test_every_tile_in_every_layout(hopper, dtype, into, layout):
    case = product(dtype, 328, 264, 840, layout, into=into, batch=(2,))
    for config in configs(hopper, case, splits=1, swap=layout in ("nt", "tn")):
        case.check(hopper, config)


@pytest.mark.parametrize(
    "dtype", ["float16", "float32", "complex64", "int16", "int64", "bool", "float8_e4m3fn"]
)
@pytest.mark.parametrize(("layout", "splits"), [("nn", 1), ("tt", several)])
def test_odd_sizes_and_unaligned_pointers(hopper, dtype, layout, splits):
    case = product(dtype, 259, 261, 1301, layout, aligned=False)
    for config in configs(hopper, case, splits=splits, swap=False, columns=lambda n: n >= 128):
        case.check(hopper, config)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int8"])
@pytest.mark.parametrize("splits", [1, several])
@pytest.mark.parametrize("swap", [False, True])
def test_a_short_m(hopper, dtype, splits, swap):
    case = product(dtype, 5, 400, 2048, "nt")
    for config in configs(hopper, case, swap=swap, splits=splits)[-2:]:
        case.check(hopper, config)


@pytest.mark.parametrize(("dtype", "recipe"), [("float32", "inline"), ("float64", "native")])
@pytest.mark.parametrize(("layout", "splits"), [("nn", 1), ("tt", several)])
def test_an_unaligned_left_operand_is_gathered(hopper, dtype, recipe, layout, splits):
    case = product(dtype, 259, 43, 1301, layout, batch=(2,), aligned=False)
    for config in configs(hopper, case, recipe=recipe, pack=False, splits=splits, columns=lambda n: n >= 32):
        case.check(hopper, config)


def test_float64_stages_outlast_loads_that_queue_behind_another_block(hopper):
    case = product("float64", 1175, 1013, 367, family="integer_valued")
    (config,) = configs(hopper, case, rows=64, columns=64, splits=1, stages=3, pack=True)
    for _ in range(5):
        np.testing.assert_array_equal(case.run(hopper, config), case.a @ case.b)


def check_exactly(case, kernel, config):
    """For integer values, of which a float32 product on the host is a quick and exact reference."""
    a, b = (x.astype("c8" if x.dtype.kind == "c" else "f4") for x in (case.a, case.b))
    expected = (a @ b).astype(case.problem.c.dtype.numpy)
    np.testing.assert_array_equal(case.run(kernel, config), expected, str(config))


@pytest.mark.parametrize(("rows", "columns"), [(2, 1), (1, 2), (2, 2)])
@pytest.mark.parametrize(("layout", "splits"), [("nn", 1), ("tt", 1), ("nt", several), ("ns", 1)])
def test_clusters_over_an_odd_number_of_tiles(hopper, rows, columns, layout, splits):
    case = product("float16", 664, 664, 840, layout, "integer_valued", into="float32")
    shape = {"cluster": rows * columns, "cluster_rows": rows}
    for config in configs(hopper, case, **shape, splits=splits, swap=False, columns=lambda n: n > 64)[-3:]:
        check_exactly(case, hopper, config)


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize(
    ("dtype", "into", "wanted"),
    [
        ("bfloat16", "float32", {"tail": True}),
        ("bfloat16", "float32", {"turns": True}),
        ("float8_e4m3fn", "float32", {"splits": 1}),
        ("int8", "int32", {"splits": 1}),
    ],
    ids=str,
)
def test_clusters_over_several_waves(hopper, dtype, into, wanted, rows):
    case = product(dtype, 1160, 1384, 1040, "nt", "small" if dtype == "int8" else "one_hot", (3,), into)
    for config in configs(hopper, case, cluster=2, cluster_rows=rows, swap=False, **wanted)[:2]:
        check_exactly(case, hopper, config)


@pytest.mark.parametrize(("layout", "splits"), [("nn", 1), ("tt", 1), ("nt", several), ("ns", 1)])
@pytest.mark.parametrize("columns", [96, 160, 192])
def test_tiles_with_a_rim(hopper, layout, splits, columns):
    case = product("float16", 808, 808, 840, layout, into="float32")
    for config in configs(hopper, case, columns=columns, splits=splits):
        case.check(hopper, config)


@pytest.mark.parametrize(
    ("dtype", "into", "n", "k", "layout", "swap"),
    [
        ("bfloat16", None, 2608, 40, "nn", False),
        ("bfloat16", None, 2608, 456, "tt", True),
        ("float16", "float32", 2600, 456, "nt", False),
        ("int8", "int32", 2600, 400, "nn", False),
    ],
)
def test_warpgroups_that_take_turns(hopper, dtype, into, n, k, layout, swap):
    case = product(dtype, 3408, n, k, layout, "small" if dtype == "int8" else "integer_valued", into=into)
    for config in configs(hopper, case, turns=True, swap=swap):
        check_exactly(case, hopper, config)


@pytest.mark.parametrize(
    ("dtype", "recipe", "family"),
    [
        ("bool", "digits", "one_hot"),
        ("float32", "tf32", "integer_valued"),
        ("complex64", "tf32", "integer_valued"),
    ],
)
@pytest.mark.parametrize("turns", [False, True])
@pytest.mark.parametrize(("m", "n", "aligned"), [(400, 432, True), (9, 201, False)])
def test_the_config_of_a_large_product_serves_its_panels(hopper, dtype, recipe, family, turns, m, n, aligned):
    precision = "tf32" if recipe == "tf32" else "full"
    large = product(dtype, 2560, 2560, 16, "nt", family, precision=precision)
    config = configs(hopper, large, recipe=recipe, turns=turns, columns=192, splits=1, swap=False)[0]
    case = product(dtype, m, n, 400, "nt", family, aligned=aligned, precision=precision)
    check_exactly(case, hopper, replace(config, cluster_rows=2))


@pytest.mark.parametrize(
    ("dtype", "m", "n", "k", "wanted"),
    [
        ("bfloat16", 1800, 2312, 2048, {"tail": True}),
        ("bfloat16", 72, 1000, 4096, {"splits": several, "rows": 128}),
        ("float16", 200, 264, 4096, {"splits": several}),
    ],
)
def test_tiles_that_are_shifted_over_their_neighbours_give_the_same_bits_each_time(
    hopper, dtype, m, n, k, wanted
):
    case = product(dtype, m, n, k, "nt", into="float32")
    for config in configs(hopper, case, swap=False, **wanted)[:2]:
        case.check(hopper, config)
        first = case.run(hopper, config)
        assert all(np.array_equal(case.run(hopper, config), first) for _ in range(3))


@pytest.mark.parametrize("layout", ["nn", "tt"])
@pytest.mark.parametrize("conjugate", [False, True])
def test_a_complex128_b_is_read_in_place(hopper, layout, conjugate):
    case = product("complex128", 203, 101, 299, layout, batch=(2,))
    case.problem = replace(case.problem, b=replace(case.problem.b, conjugate=conjugate))
    for config in configs(hopper, case, splits=several if conjugate else 1, swap=False):
        case.check(hopper, config)


@pytest.mark.parametrize(("m", "n", "k"), [(70, 1, 300), (70, 40, 1), (3, 90, 9)])
@pytest.mark.parametrize("swap", [False, True])
def test_thin_complex128_products(hopper, m, n, k, swap):
    case = product("complex128", m, n, k)
    case.check(hopper, replace(configs(hopper, case, splits=1)[-1], swap=swap))


def test_the_last_wave_is_split(hopper):
    case = product("float16", 2176, 2304, 1088, "nt", "integer_valued", into="float32")
    for config in configs(hopper, case, tail=True):
        case.check(hopper, config)


@pytest.mark.parametrize("family", families(dtypes.float32))
@pytest.mark.parametrize("triples", [False, True])
def test_guarded_planes_meet_the_contract(hopper, family, triples):
    case = product("float32", 384, 520, 600, "nn", family, mirrored=triples)
    (config,) = configs(hopper, case, recipe="pairs", rows=128, columns=128, splits=1, swap=False)
    case.check(hopper, replace(config, triples=triples))


@pytest.mark.parametrize("family", families(dtypes.float32))
@pytest.mark.parametrize("mirrored", [False, True])
def test_planes_split_in_the_main_loop_meet_the_contract(hopper, family, mirrored):
    case = product("float32", 200, 72, 600, "tn" if mirrored else "nt", family, mirrored=mirrored)
    case.check(hopper, configs(hopper, case, recipe="inline", splits=1)[0])


@pytest.mark.parametrize("value", [2.0**70, 2.0**-120, np.inf])
@pytest.mark.parametrize("splits", [1, several])
def test_one_outlier_sends_only_its_tiles_to_another_tier(hopper, value, splits):
    case = product("float32", 384, 520, 600)
    (config,) = configs(hopper, case, recipe="pairs", rows=128, columns=128, splits=splits, swap=False)
    before = case.run(hopper, config := replace(config, triples=True))
    case.a[200] *= value
    case.check(hopper, config)
    np.testing.assert_array_equal(case.run(hopper, config)[:128], before[:128])


@pytest.mark.parametrize(
    ("dtype", "into"), [("int8", "int32"), ("int8", "int64"), ("uint8", "int32"), ("int32", "int32")]
)
@pytest.mark.parametrize("family", ["extremes", "small", "one_large"])
def test_digits(hopper, dtype, into, family):
    case = product(dtype, 520, 272, 400, "nn", family, into=into)
    case.check(hopper, configs(hopper, case, splits=1)[0])


@pytest.mark.parametrize("into", ["int32", "int64"])
def test_int8_sums_past_32_bits(hopper, into):
    case = product("int8", 2, 2, 200_000, "nt", into=into)
    case.a[...] = case.b[...] = -128
    case.check(hopper, configs(hopper, case, splits=1)[0])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("triangle", [False, True])
@pytest.mark.parametrize("layout", ["ns", "ts"])
def test_symmetric_products(hopper, dtype, triangle, layout):
    case = product(dtype, 328, 328, 1000, layout, into="float32")
    for config in configs(hopper, case, triangle=triangle, splits=1)[:2]:
        case.check(hopper, config)


@pytest.mark.parametrize("layout", ["nt", "tn"])
def test_tf32_rounds_its_operands(hopper, layout):
    case = product("float32", 256, 256, 512, layout, "positive", precision="tf32")
    result = case.run(hopper, configs(hopper, case, recipe="tf32", splits=1)[0])
    # Truncated operands would make every cell too small, by about 7e-4.
    np.testing.assert_allclose(result, case.a.astype("f8") @ case.b, rtol=1e-4)


@anymul.epilogue
def scaled_silu(acc, rows, columns, alpha):
    return anymul.ops.silu(alpha * acc * rows + columns)


@anymul.epilogue
def affine(acc, bias, alpha):
    return alpha * acc + bias


@pytest.mark.parametrize(("dtype", "into"), [("float16", "float32"), ("int8", "int32"), ("float32", None)])
@pytest.mark.parametrize("splits", [1, several])
def test_epilogues(hopper, dtype, into, splits):
    rows, columns = np.linspace(0, 1e-2, 200, dtype="f4")[:, None], np.linspace(-1, 1, 264, dtype="f4")
    case = product(dtype, 200, 264, 1200, into=into).with_epilogue(scaled_silu(rows, columns, 0.5))
    x = 0.5 * (case.a.astype("f8") @ case.b) * rows + columns
    result = case.run(hopper, configs(hopper, case, splits=splits, swap=False)[0])
    np.testing.assert_allclose(result, x * (1 + np.tanh(x / 2)) / 2, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("wanted", [{"turns": True}, {"columns": 160}], ids=str)
def test_epilogues_of_many_tiles(hopper, wanted):
    rows, columns = np.linspace(0, 0.1, 2504, dtype="f4")[:, None], np.linspace(-1, 1, 2608, dtype="f4")
    case = product("float16", 2504, 2608, 200, into="float32").with_epilogue(scaled_silu(rows, columns, 0.5))
    x = 0.5 * (case.a.astype("f8") @ case.b.astype("f8")) * rows + columns
    for config in configs(hopper, case, **wanted, splits=1, swap=False):
        np.testing.assert_allclose(case.run(hopper, config), x / (1 + np.exp(-x)), rtol=1e-5, atol=1e-5)


def test_a_complex_epilogue(hopper):
    bias = np.arange(100, dtype="c8") * (1 + 2j)
    case = product("complex64", 200, 100, 300).with_epilogue(affine(bias, 2 - 1j))
    result = case.run(hopper, configs(hopper, case, splits=1)[0])
    np.testing.assert_allclose(result, (2 - 1j) * (case.a @ case.b) + bias, atol=1e-3)


@pytest.mark.parametrize(
    ("dtype", "into"), [("bfloat16", None), ("float16", "float32"), ("int8", "int32"), ("bool", None)]
)
@pytest.mark.parametrize("overlaps", [False, True])
def test_rows_of_the_result_that_start_anywhere(hopper, dtype, into, overlaps):
    case = product(dtype, 1409, 3049, 80, "nt", into=into)
    wanted = {"overlap": lambda n: (n > 0) == overlaps, "columns": lambda n: n >= 128}
    for config in configs(hopper, case, splits=1, swap=False, rows=lambda n: n > 64, **wanted):
        case.check(hopper, config)


def test_a_complex128_a_that_runs_along_m_takes_the_place_of_b(hopper):
    case = product("complex128", 403, 37, 299, "tn", "lognormal_4")
    for config in configs(hopper, case, swap=True, splits=1, columns=lambda n: n in (32, 128)):
        np.testing.assert_allclose(case.run(hopper, config), case.a @ case.b, rtol=1e-9)
