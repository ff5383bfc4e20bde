"""The packed keys by which a repeated call on NumPy arrays finds its run."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import anymul
from anymul.arrays import numpy_keys
from anymul.arrays.numpy import LIBRARY
from anymul.core.options import Options
from anymul.dispatch import plan_cache


def test_keys_are_equal_only_where_signatures_are():
    square, pack = np.zeros((4, 4)), numpy_keys.packer()
    read_only = square.copy()
    read_only.flags.writeable = False
    arrays = [square, square.T, square[0], square[:1], square[:, :3], square[0, 0, ...], read_only, None]
    arrays += [square.astype(x) for x in (">f8", "i8", "u8", "c8", "f2", ml_dtypes.bfloat16, "?", "i1")]
    arrays.append(np.zeros(129, "u1")[1:].view("f8").reshape(4, 4))
    pairs = list(itertools.product(arrays, repeat=2))
    signatures = {tuple(x if x is None else LIBRARY.signature(x) for x in pair) for pair in pairs}
    assert len({pack(Options(), *pair) for pair in pairs}) == len(signatures) == len(pairs)
    assert pack(Options(), square, None) == pack(Options(), square + 1, None)


def test_other_calls_have_no_key():
    square, pack = np.zeros((4, 4)), numpy_keys.packer()
    assert all(pack(Options(**{name: "other"}), square) is None for name in Options._fields)
    for others in ([[[1.0]]], [np.ma.array(square)], [np.zeros((1,) * 64)], [square] * 30, [None] * 200):
        assert pack(Options(), square, *others) is None


def test_a_warm_call_sees_its_arrays_change_in_place(monkeypatch):
    monkeypatch.setattr(plan_cache, "_pack", plan_cache._pack_later)
    monkeypatch.setattr(plan_cache, "_numpy_calls", itertools.count(plan_cache._CALLS_BEFORE_PACKING))
    a, b = np.random.default_rng(0).integers(9, size=(2, 4, 4)).astype("f8")
    out, bias = np.empty((4, 4)), np.arange(4.0)
    for _ in range(3):
        np.testing.assert_array_equal(anymul.matmul(a, b, out), a @ b)
        np.testing.assert_array_equal(anymul.matmul(a, b), a @ b)
        np.testing.assert_array_equal(anymul.linear(a, b, -bias), a @ b.T - bias)
        np.testing.assert_array_equal(anymul.linear(a, b, -99 * bias, "relu"), (a @ b.T - 99 * bias).clip(0))
    assert plan_cache._packed_runs
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        anymul.matmul(a, b, out)
    a.resize(2, 2, 4)
    np.testing.assert_array_equal(anymul.matmul(a, b), a @ b, strict=True)
