"""The guard's own code, in Triton's interpreter, against a NumPy model of the recipes."""

import numpy as np
import pytest

from anymul.accuracy import families, is_exact
from anymul.backends.cuda.common.arguments import BF16X6_LEVEL, FP16X3_LEVEL, GUARD_BLOCK, NATIVE_LEVEL
from anymul.backends.cuda.steps import Arena
from anymul.core import dtypes

from . import plane_model
from .interpreter import InterpretedDevice, interpret
from .products import config_of, kernel_of, product

PORTABLE = kernel_of(InterpretedDevice(), "portable")


def fallback_levels(case):
    """The tier of each cell of the result."""
    config = config_of(PORTABLE, case.problem, "pairs", triples=True)
    pack, judge, *_ = PORTABLE.steps(case.problem, config, arena := Arena())
    scratch = np.zeros(arena.nbytes // 4, np.int32)
    interpret([pack, judge], case.a.ctypes.data, case.b.ctypes.data, 0, scratch.ctypes.data)
    predicate = judge.arguments[0]
    levels = scratch[predicate.levels.offset // 4 :][: judge.blocks].reshape(predicate.down.value, -1)
    return np.kron(levels, np.ones((GUARD_BLOCK, GUARD_BLOCK), int))[: case.problem.m, : case.problem.n]


def check(case, bound=8):
    levels = fallback_levels(case)
    for level, model in ((FP16X3_LEVEL, plane_model.pairs), (BF16X6_LEVEL, plane_model.triples)):
        assert plane_model.scores(model, case.a, case.b)[levels == level].max(initial=0) <= bound
    return levels


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("family", families(dtypes.float32))
def test_what_the_guard_admits_is_within_its_bound(family, mirrored):
    case = product("float32", 40, 30, 200, family=family, mirrored=mirrored)
    check(case, 0 if is_exact(family, dtypes.float32) else 8)


@pytest.mark.parametrize(
    ("family", "level"),
    [
        *(
            (family, FP16X3_LEVEL)
            for family in ("normal", "positive", "relu", "triangular", "sparse", "zero_rows", "nan", "pixels")
        ),
        *(
            (family, BF16X6_LEVEL)
            for family in ("scaled_inner", "identity", "gaussian_kernels", "wide_integers")
        ),
        *((family, NATIVE_LEVEL) for family in ("subnormal", "infinity", "near_overflow")),
    ],
)
def test_each_kind_of_data_gets_the_fastest_safe_tier(family, level):
    assert (fallback_levels(product("float32", 40, 30, 200, family=family)) == level).all()


def test_two_planes_alone_would_fail():
    case = product("float32", 40, 30, 200, family="scaled_inner")
    assert plane_model.scores(plane_model.pairs, case.a, case.b).max() > 1000


def test_the_worst_significands_nearly_reach_the_bound():
    case = product("float32", 32, 32, 128)
    case.a[...] = case.b[...] = 1 + 4093 * 2.0**-23
    assert (check(case) == FP16X3_LEVEL).all()
    assert plane_model.scores(plane_model.pairs, case.a, case.b).max() > 7.9


@pytest.mark.parametrize("seed", range(30))
def test_faint_entries_against_thinning_partners(seed):
    """From dense partners, which cover a faint entry's error, to ones that meet nothing else."""
    random = np.random.default_rng(seed)
    case = product("float32", 32, 32, 128)
    faint = random.random(128) < random.choice([0.02, 0.1, 0.3])
    case.a[:, faint] *= 2.0 ** -random.integers(24, 50)
    case.b[~faint & (random.random(128) < seed / 27)] *= random.choice([0, 2.0**-25])
    check(case)


def test_one_faint_entry_in_dense_data_keeps_two_planes():
    case = product("float32", 40, 30, 200, family="relu")
    case.a[3, 5] = 1e-20
    assert (check(case) == FP16X3_LEVEL).all()


@pytest.mark.parametrize("factor", [1, -1, 8])
def test_a_scaled_selection_keeps_every_bit(factor):
    case = product("float32", 40, 30, 200, family="one_hot")
    case.b[...] *= factor
    assert (check(case, 0) == BF16X6_LEVEL).all()


def test_subnormal_entries_split_exactly():
    case = product("float32", 40, 30, 200, family="identity")
    case.a[...] *= 2.0**-135
    assert (check(case, 0) == BF16X6_LEVEL).all()


def test_an_outlier_moves_only_its_own_cells():
    case = product("float32", 260, 130, 128)
    case.a[130, 0], case.b[5, 129] = 1e10, np.inf
    assert fallback_levels(case)[::GUARD_BLOCK, ::GUARD_BLOCK].tolist() == [
        [FP16X3_LEVEL, NATIVE_LEVEL],
        [BF16X6_LEVEL, NATIVE_LEVEL],
        [FP16X3_LEVEL, NATIVE_LEVEL],
    ]
