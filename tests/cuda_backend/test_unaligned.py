"""Each path through the program that reads unaligned operands in place. Gluon has no interpreter."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from anymul.accuracy import families
from anymul.core import dtypes
from anymul.dispatch import panels

from .products import product, view_of
from .test_hopper import configs, on_hopper, scaled_silu, several

pytestmark = pytest.mark.gpu


@pytest.fixture
def unaligned():
    return on_hopper("unaligned")


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_every_tile_in_every_layout(unaligned, dtype, layout):
    case = product(dtype, 259, 333, 331, layout, batch=(3,))
    for config in configs(unaligned, case, splits=1, overlap=lambda n: (n > 0) == (layout in ("nn", "tt"))):
        case.check(unaligned, config)


@pytest.mark.parametrize(("dtype", "into"), [("float16", None), ("float16", "float32"), ("float32", None)])
@pytest.mark.parametrize("layout", ["nn", "tt"])
def test_every_shift_of_every_line(unaligned, dtype, into, layout):
    for size in (9, 10, *range(63, 72), *range(111, 116), *range(119, 123)):
        case = product(dtype, size + 3, size, size + 1, layout, "integer_valued", into=into)
        case.problem = replace(case.problem, c=replace(case.problem.c, aligned=size % 3 > 0))
        for config in unaligned.candidates(case.problem):
            if (config.rows, config.columns, config.splits) == (64, 32 if size < 63 else 64, 1):
                case.check(unaligned, config)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_blocks_take_several_tiles(unaligned, dtype):
    case = product(dtype, 1501, 1403, 75, family="integer_valued", into="float32")
    (config,) = configs(unaligned, case, splits=1, rows=64, columns=64, overlap=8)
    np.testing.assert_array_equal(case.run(unaligned, config), case.a.astype("f4") @ case.b.astype("f4"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("layout", ["nt", "tn"])
def test_split_k(unaligned, dtype, layout):
    case = product(dtype, 131, 67, 2501, layout)
    case.check(unaligned, configs(unaligned, case, splits=several, rows=128, columns=64)[0])


@pytest.mark.parametrize("family", families(dtypes.float32))
@pytest.mark.parametrize("mirrored", [False, True])
def test_planes_meet_the_contract(unaligned, family, mirrored):
    case = product("float32", 201, 73, 601, "tn" if mirrored else "nt", family, mirrored=mirrored)
    case.check(unaligned, configs(unaligned, case, splits=1, rows=128, columns=64)[0])


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("layout", ["nt", "tn"])
def test_nans_between_the_lines_of_a_view_stay_out(unaligned, dtype, layout):
    case = product(dtype, 75, 75, 75, layout, batch=(2,))
    for x in (case.a, case.b):
        x[:, 70:] = x[:, :, 70:] = np.nan
    a, b, c = case.a[:, :70, :70], case.b[:, :70, :70], product(dtype, 70, 70, 70, batch=(2,)).problem.c
    case = replace(case, a=a, b=b, problem=replace(case.problem, a=view_of(a), b=view_of(b), c=c))
    case.check(unaligned, configs(unaligned, case, splits=1, rows=64, columns=64)[0])


@pytest.mark.parametrize("splits", [1, several])
def test_epilogues(unaligned, splits):
    rows, columns = np.linspace(0, 1e-2, 201, dtype="f4")[:, None], np.linspace(-1, 1, 167, dtype="f4")
    case = product("float32", 201, 167, 301).with_epilogue(scaled_silu(rows, columns, 0.5))
    x = 0.5 * (case.a.astype("f8") @ case.b) * rows + columns
    result = case.run(unaligned, configs(unaligned, case, splits=splits, overlap=8 * (splits == 1))[-1])
    np.testing.assert_allclose(result, x * (1 + np.tanh(x / 2)) / 2, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("strides", [(300, 2), (1, 71), (-141, 1)])
def test_other_layouts_of_the_result(unaligned, strides):
    case = product("float32", 70, 141, 50)
    case.problem = replace(case.problem, c=replace(case.problem.c, strides=strides))
    case.check(unaligned, configs(unaligned, case, splits=1, overlap=8 * (strides[1] == 1))[-1])


@pytest.mark.parametrize("layout", ["nt", "tn"])
@pytest.mark.parametrize(("m", "n"), [(257, 513), (259, 264)])
def test_panels_of_any_size_change_no_bits(unaligned, layout, m, n):
    case = product("float32", m, n, 1001, layout)
    (config,) = configs(unaligned, case, splits=several, rows=128, columns=128)
    whole = case.run(unaligned, config)
    for rows, columns in itertools.product(*panels.slices((m, n), (256, 256))):
        a, b = case.a[rows], case.b[:, columns]
        problem = panels.resized(case.problem, (a.shape[0], b.shape[1]))
        np.testing.assert_array_equal(
            replace(case, a=a, b=b, problem=problem).run(unaligned, config), whole[rows, columns]
        )
