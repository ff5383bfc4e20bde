"""The portable programs' results, in Triton's interpreter. test_interpreted.py runs this file."""

from dataclasses import replace

import numpy as np
import pytest

import anymul
from anymul.accuracy import families
from anymul.backends.cuda.toolchain import builtins
from anymul.core import dtypes

from .interpreter import InterpretedDevice
from .products import config_of, kernel_of, product

DEVICE = InterpretedDevice()
PORTABLE, GENERAL = (kernel_of(DEVICE, name) for name in ("portable", "general"))
TILE = {"rows": 64, "columns": 64, "splits": 1}


def check(case, kernel=PORTABLE, recipe=None, **changes):
    return case.check(kernel, config_of(kernel, case.problem, recipe, **changes))


@pytest.mark.parametrize("dtype", dtypes.BY_NAME)
def test_the_general_kernel_takes_every_dtype(dtype):
    check(product(dtype, 35, 33, 37, "tn", aligned=False), GENERAL)


@pytest.mark.parametrize("dtype", dtypes.BY_NAME)
@pytest.mark.parametrize(("layout", "pack"), [("nn", True), ("tt", False)])
def test_every_dtype_on_tensor_cores(dtype, layout, pack):
    check(product(dtype, 70, 33, 141, layout), pack=pack, **TILE)


@pytest.mark.parametrize("family", families(dtypes.float32))
@pytest.mark.parametrize("triples", [False, True])
def test_guarded_planes_meet_the_contract(family, triples):
    case = product("float32", 130, 100, 200, "nn" if triples else "tt", family, mirrored=triples)
    check(case, recipe="pairs", rows=128, columns=128, splits=1, triples=triples)


@pytest.mark.parametrize("family", ["normal", "scaled_outer", "lognormal_10"])
@pytest.mark.parametrize("splits", [1, 2])
def test_blackwells_form_of_the_main_loop_gives_the_same_bits(family, splits, monkeypatch):
    case = product("float32", 40, 30, 400, family=family)
    config = config_of(PORTABLE, case.problem, "pairs", rows=64, columns=64, splits=splits, triples=True)
    expected = case.run(PORTABLE, config)
    monkeypatch.setattr(builtins, "has_tensor_memory", lambda: True)
    np.testing.assert_array_equal(case.run(PORTABLE, config), expected)


@pytest.mark.parametrize("family", ["normal", "nearly_real", "identity", "lognormal_10", "infinity"])
@pytest.mark.parametrize("layout", ["nn", "tt"])
def test_complex_planes(family, layout):
    check(product("complex64", 66, 70, 90, layout, family), recipe="pairs", triples=True, **TILE)


@pytest.mark.parametrize("conjugates", [(True, False), (False, True)])
@pytest.mark.parametrize("pack", [False, True])
def test_conjugate_views(conjugates, pack):
    case = product("complex128", 20, 20, 20)
    a, b = (replace(view, conjugate=flag) for view, flag in zip(case.problem.views, conjugates, strict=False))
    check(replace(case, problem=replace(case.problem, a=a, b=b)), pack=pack)


@pytest.mark.parametrize(
    ("dtype", "into"),
    [
        ("int8", "int64"),
        ("uint8", "int32"),
        ("int16", "int64"),
        ("uint32", "uint64"),
        ("int64", "int16"),
        ("int64", "int64"),
    ],
)
@pytest.mark.parametrize("family", ["extremes", "small", "one_large"])
def test_digits(dtype, into, family):
    check(
        product(dtype, 260, 20, 70, "nn", family, into=into), recipe="digits", rows=128, columns=32, splits=1
    )


@pytest.mark.parametrize(
    ("dtype", "recipe"),
    [("bfloat16", None), ("float32", "pairs"), ("int64", None), ("bool", None), ("complex128", None)],
)
@pytest.mark.parametrize("splits", [3, 11])
def test_uneven_splits_of_k(dtype, recipe, splits):
    check(product(dtype, 17, 18, 1400, "nt", batch=(2,)), recipe=recipe, rows=32, columns=64, splits=splits)


@pytest.mark.parametrize("size", [60, 128, 150])
@pytest.mark.parametrize(
    ("dtype", "recipe", "splits"), [("float32", "pairs", 1), ("float64", None, 2), ("complex64", "native", 1)]
)
def test_one_triangle_is_mirrored(size, dtype, recipe, splits):
    case = product(dtype, size, size, 140, "ts")
    check(case, recipe=recipe, rows=64, columns=64, splits=splits, triangle=True, triples=recipe == "pairs")


@pytest.mark.parametrize(("dtype", "recipe"), [("float32", "pairs"), ("int32", "digits")])
def test_broadcast_batches_are_packed_once(dtype, recipe):
    case = product(dtype, 20, 20, 40, batch=(2, 3))
    case.a, case.b = np.broadcast_to(case.a[:, :1], case.a.shape), np.broadcast_to(case.b[:1], case.b.shape)
    a, b = replace(case.problem.a, strides=(2400, 0, 40, 1)), replace(case.problem.b, strides=(0, 800, 20, 1))
    check(replace(case, problem=replace(case.problem, a=a, b=b)), recipe=recipe, triples=recipe == "pairs")


@anymul.epilogue
def affine_relu(acc, bias, alpha):
    return anymul.ops.relu(alpha * acc + bias)


@anymul.epilogue
def affine(acc, bias, alpha):
    return alpha * acc + bias


@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize(
    ("dtype", "function", "bias", "alpha"),
    [
        ("float32", affine_relu, np.arange(20, dtype="f4"), 0.5),
        ("int32", affine_relu, np.arange(24, dtype="f4")[:, None], 2),
        ("complex64", affine, np.arange(480, dtype="c8").reshape(24, 20) * 1j, 2 - 1j),
        ("float32", affine, np.ones((), "f4"), 1j),
    ],
)
def test_epilogues(dtype, function, bias, alpha, splits):
    case = product(dtype, 24, 20, 300, family="small" if dtype == "int32" else "normal")
    case = case.with_epilogue(function(bias, alpha))
    result = case.run(PORTABLE, config_of(PORTABLE, case.problem, splits=splits))
    expected = alpha * (case.a @ case.b) + bias
    np.testing.assert_allclose(
        result, np.maximum(expected, 0) if function is affine_relu else expected, 1e-5, 1e-4
    )
