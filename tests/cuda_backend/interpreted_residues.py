"""Residue arithmetic and its guard, in Triton's interpreter. test_interpreted.py runs this file."""

import importlib
from dataclasses import astuple, is_dataclass, replace

import numpy as np
import pytest
import triton.language as tl
from triton.runtime import interpreter

import anymul
from anymul.accuracy import families
from anymul.backends.cuda.kernels.residues.launches import ResidueSteps
from anymul.backends.cuda.kernels.residues.schemes import Scheme
from anymul.backends.cuda.steps import Arena
from anymul.core import dtypes

from .interpreter import InterpretedDevice
from .products import config_of, kernel_of, product
from .residue_cases import DIVISIONS, MODULI, at_the_limits, check_modulus, first_panel, unlike_operands


def _fma(self, x, y, z):
    """The interpreter's own rounds twice. Halves of a float64 have exact products in a long double."""
    high = (
        x.data.astype(np.float32).astype(np.longdouble) if x.data.dtype == np.float32 else _upper_half(x.data)
    )
    data = high * y.data + z.data + (x.data - high) * y.data
    return interpreter.TensorHandle(data.astype(z.data.dtype), z.dtype.scalar)


def _upper_half(x):
    return (x.view(np.int64) >> 26 << 26).view(np.float64).astype(np.longdouble)


def _add_weighted_bytes(word, weights, total):
    unsigned = np.ascontiguousarray(word.handle.data)[..., None].view(np.uint8)
    sums = (unsigned @ np.int32([weights]).view(np.int8).astype(np.int32)).astype(np.int32)
    return tl.tensor(interpreter.TensorHandle(sums, tl.int32), word.type) + total


def _mend_interpreter():
    interpreter.InterpreterBuilder.create_fma = _fma
    tl.core.block_type.layout = None
    names = [f"residues.device.{name}" for name in ("splitting", "guard", "reconstruction")] + [
        "modular.device"
    ]
    modules = [importlib.import_module(f"anymul.backends.cuda.kernels.{name}") for name in names]
    for module in modules:
        vars(module).update(
            {name: x.value for name, x in vars(module).items() if isinstance(x, tl.constexpr)}
        )
        module.gl = importlib.import_module("anymul.backends.cuda.common.device.layouts").gl
        module.as_values = lambda record, floats: (
            astuple(value) if is_dataclass(value := record._value) else value
        )
    modules[0]._add_weighted_bytes = _add_weighted_bytes


DEVICE = InterpretedDevice()
RESIDUES, MODULAR = (kernel_of(DEVICE, name) for name in ("residues", "modular"))
_mend_interpreter()


def check(case, **changes):
    """The verdict, and how many planes the guard gave to each square of the result."""
    config, buffers, allocate = config_of(RESIDUES, case.problem, **changes), [], DEVICE.allocate
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DEVICE, "allocate", lambda nbytes: buffers.append(allocate(nbytes)) or buffers[-1])
        verdict = case.check(RESIDUES, config)
    decisions = ResidueSteps(Scheme(case.problem), config, DEVICE.card, Arena()).decisions
    needs = np.empty((case.problem.count * decisions.down.value, decisions.across.value), np.int32)
    DEVICE.download(needs, buffers[-1].address + decisions.needs.offset)
    return verdict, needs


@pytest.mark.parametrize("kernel", [RESIDUES, MODULAR], ids=lambda kernel: kernel.name)
@pytest.mark.parametrize(("dtype", "into", "modulus"), MODULI)
def test_a_modulus_gives_what_pythons_integers_give(kernel, dtype, into, modulus):
    sizes = (9, 11, 64) if kernel is RESIDUES else (5, 4, 33)
    check_modulus(kernel, at_the_limits(dtype, into, modulus, *sizes, "nn" if modulus % 3 else "tt"))


@pytest.mark.parametrize(("sizes", "batch", "division"), DIVISIONS)
def test_each_division_of_a_product_with_a_modulus(sizes, batch, division):
    check_modulus(MODULAR, unlike_operands(sizes, batch), **division)


@pytest.mark.parametrize("modulus", [6, 65521])
def test_a_long_k_is_summed_in_stretches(modulus):
    case = product("int32", 3, 5, 300, "tn", batch=(2,), aligned=False, modulus=modulus)
    check_modulus(RESIDUES, case, stretch=128)


@pytest.mark.parametrize("kernel", [RESIDUES, MODULAR], ids=lambda kernel: kernel.name)
def test_broadcast_operands(kernel):
    case = product("int16", 3, 70, 9, batch=(2, 2), modulus=1009)
    case.a, case.b = np.broadcast_to(case.a[:, :1], case.a.shape), np.broadcast_to(case.b[:1], case.b.shape)
    a, b = replace(case.problem.a, strides=(54, 0, 9, 1)), replace(case.problem.b, strides=(0, 630, 70, 1))
    check_modulus(kernel, replace(case, problem=replace(case.problem, a=a, b=b)))


EVEN = {"normal", "positive", "cancelling", "scaled_outer", "zero_rows", "lognormal_1"}
WHOLE = {"integer_valued", "wide_integers"}
HOPELESS = {
    "lognormal_10",
    "scaled_inner",
    "identity",
    "one_hot",
    "nan",
    "infinity",
    "near_overflow",
    "subnormal",
}


@pytest.mark.parametrize(
    ("dtype", "family"),
    [("float64", family) for family in families(dtypes.float64)]
    + [("complex128", family) for family in ("normal", "nearly_real", "one_hot", "integer_valued", "nan")],
)
def test_the_guard_keeps_the_contract(dtype, family):
    mirrored = len(family) % 2 == 1
    verdict, needs = check(product(dtype, 13, 16, 250, "nt" if mirrored else "tn", family, mirrored=mirrored))
    if family in EVEN | WHOLE:
        assert needs.all() and verdict.score < 3
    if family in HOPELESS:
        assert not needs.any()


def test_small_integers_take_few_moduli():
    case = product("float64", 8, 8, 128)
    case.a, case.b, case.exactly = np.rint(case.a * 9), np.rint(case.b * 9) / 4, True
    assert check(case)[1] == 4


def test_the_bound_is_met_where_it_is_tight():
    """Large entries meet only small ones, and all the entries of a size are rounded the same way."""
    case, scores = product("float64", 16, 16, 128, "nt"), []
    sizes = 1 + np.random.default_rng(0).random((2, 16, 1)) / 64
    for ratio in 2 ** -np.arange(7.5, 11.5, 0.5):
        case.a[...], case.b.T[...] = sizes * [np.tile([[1, ratio]], 64), np.tile([[ratio, 1]], 64)]
        verdict, needs = check(case)
        scores.append(verdict.score if needs.all() else None)
    assert 4 < max(filter(None, scores)) <= 8 + 3 and scores[-1] is None


def test_a_bad_line_changes_no_bit_of_another_panel():
    case = product("float64", 258, 4, 48, family="positive")
    case.a[257, 0] = np.inf
    config = config_of(RESIDUES, case.problem)
    whole, panel = (x.run(RESIDUES, config) for x in (case, first_panel(case, 256, 4)))
    np.testing.assert_array_equal(whole[:256], panel)
    np.testing.assert_allclose(whole, case.a @ case.b, rtol=1e-14)


def test_a_complex_fallback_takes_its_own_columns():
    case = product("complex128", 2, 260, 40, family="positive")
    case.b[0, 258] = 1e200
    assert check(case)[1].tolist() == [[32, 32, 0]]


def test_strips_of_columns_share_the_planes_of_a():
    case = product("float64", 3, 513, 48, "nt", "positive")
    case.b[:, 256:512] = np.rint(case.b[:, 256:512] * 9)
    case.b[:, 512:] *= 2.0**30
    assert check(case, strip=256)[1].tolist() == [[15, 15, 10, 10, 15]]


def test_a_gram_matrix_is_mirrored():
    case = product("float64", 258, 258, 48, "ns", "positive")
    needs = check(case)[1]
    assert needs[0].all() and not needs[2, :2].any()


def test_stretches_of_a_batch_of_conjugates():
    case = product("complex128", 4, 5, 150, "tn", batch=(2,))
    conjugate = replace(case.problem, b=replace(case.problem.b, conjugate=True))
    assert check(replace(case, problem=conjugate), stretch=128)[1].all()


@pytest.mark.parametrize(
    ("dtype", "family", "shift", "planes"),
    [
        ("int64", "normal", 0, 18),
        ("uint64", "normal", 0, 18),
        ("int64", "extremes", 0, 18),
        ("int64", "extremes", 17, 13),
        ("int64", "small", 0, 0),
    ],
)
def test_integers_take_digits_or_residues_by_their_size(dtype, family, shift, planes):
    case = product(dtype, 9, 16, 128, "nn", family)
    case.a[0] = case.b[:, 0] = case.a.min()
    case.a, case.b = case.a >> shift, case.b >> shift
    assert check(case)[1] == planes


@anymul.epilogue
def affine(acc, bias, alpha):
    return alpha * acc + bias


@pytest.mark.parametrize(("dtype", "alpha"), [("float64", 0.5), ("complex128", 2 - 1j), ("int64", 3)])
def test_epilogues(dtype, alpha):
    bias = np.arange(7, dtype=dtype)
    case = product(dtype, 6, 7, 128).with_epilogue(affine(bias, alpha))
    result = case.run(RESIDUES, config_of(RESIDUES, case.problem))
    np.testing.assert_allclose(result, alpha * (case.a @ case.b) + bias, rtol=0, atol=1e-12)
