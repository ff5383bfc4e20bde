"""The inputs on which matrix libraries have gone wrong, given to each way of asking for a product."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
from conformance.cases import counting
from conformance.targets import CUDA, CUPY, NUMPY, TORCH, on
from conformance.test_host import big_endian, misaligned, read_only
from numpy.testing import assert_array_equal

import anymul
from anymul.accuracy.distances import broadcast_product

from .ways import EVERY_WAY, PRODUCTS, each, nearest, peak_bytes


def run(target, way, *hosts, **options):
    return target.get(way(*target.put(*hosts), **options))


@on(NUMPY, CUDA)
@each(PRODUCTS)
def test_integers_neither_pass_through_floats_nor_saturate(target, way):
    assert run(target, way, np.uint16([[51307]]), np.uint16([[327]])).item() == 173
    a, b = np.random.default_rng(0).integers(2**64, size=(2, 40, 40), dtype=np.uint64)
    assert_array_equal(run(target, way, a, b), a @ b, strict=True)
    for value in (-128, 127):
        a = np.full((5, 200_000), value, np.int8)
        assert_array_equal(run(target, way, a, a.T.copy(), dtype="int64"), value**2 * 200_000)


@on(NUMPY, CUDA)
@each(PRODUCTS)
def test_bools_are_not_counted(target, way):
    assert_array_equal(run(target, way, np.ones((40, 256), bool), np.ones((256, 40), bool)).view(np.uint8), 1)


@on(NUMPY, CUDA)
@each(PRODUCTS)
def test_precision_is_not_lowered(target, way):
    scaled = 2049 * np.eye(1024 if target.kind == "cuda" else 128, dtype=np.float32)
    assert_array_equal(run(target, way, scaled, scaled.copy()), scaled * 2049)
    ones = np.ones((64, 14336), ml_dtypes.bfloat16)
    assert_array_equal(run(target, way, ones, ones.T.copy()).astype(float), 14336)


@on(NUMPY, CUDA)
@each(PRODUCTS)
def test_zero_times_infinity_is_nan_and_every_k_is_summed_once(target, way):
    a, b = np.ones((17, 65_537), np.float32), (np.arange(65_537 * 9).reshape(-1, 9) % 127).astype(np.float32)
    a[3, -1], b[-1, 5] = 0, np.inf
    with np.errstate(invalid="ignore"):
        expected = (a[:, :, None] * b).sum(1, dtype=float)
    assert_array_equal(run(target, way, a, b), expected)


@on(NUMPY, CUDA)
@each(PRODUCTS)
@pytest.mark.parametrize("sizes", [(4, 0, 4), (0, 7, 9), (5, 7, 0)])
def test_empty_arrays(target, way, sizes):
    a, b = np.ones(sizes[:2], np.float32), np.ones(sizes[1:], np.float32)
    assert_array_equal(run(target, way, a, b), a @ b, strict=True)


@on(NUMPY, CUDA)
@each(EVERY_WAY)
def test_alignment_and_strides_are_seen_after_a_warm_call(target, way):
    memory, b = counting(2 * 96 * 128 + 1), counting(64, 64)
    whole, shifted = memory[:-1].reshape(192, 128), memory[1:].reshape(192, 128)
    for a in (whole[:96, :64], shifted[:96, :64], whole[::2, ::2], whole[:64, :96].T):
        assert_array_equal(run(target, way, a, b), run(target, way, a.copy(), b))


@on(NUMPY, CUDA)
@each({name: way for name, way in EVERY_WAY.items() if name != "nearest"})
def test_out_may_be_an_operand(target, way):
    (a,) = target.put(counting(320, 320))
    b = a.clone() if hasattr(a, "clone") else a.copy()
    expected = target.get(way(a, b))
    assert way(a, b, out=a) is a
    assert_array_equal(target.get(a), expected)


@on(NUMPY, CUDA)
@each(EVERY_WAY)
def test_more_rows_than_a_grid_has_blocks(target, way):
    a, b = counting(70_000 * (128 if target.kind == "cuda" else 1), 3), counting(3, 3)
    np.testing.assert_allclose(run(target, way, a, b)[-70:], run(target, way, a[-70:].copy(), b), 1e-6, 1e-6)


@on(NUMPY, CUDA)
def test_a_batch_past_the_limits_of_a_grid(target):
    a, b = counting(100_000, 3, 4), counting(100_000, 4, 2)
    left, right = target.put(a, b)
    assert_array_equal(target.get(anymul.einsum("bik,bkj->jbi", left, right)), (a @ b).transpose(2, 0, 1))
    least = anymul.matmul(left, right, semiring="min_plus")
    assert_array_equal(target.get(least), broadcast_product(a, b, "min_plus"))
    squares = ((a[..., None] - b[:, None]) ** 2).sum(2)
    np.testing.assert_allclose(target.get(anymul.cdist(left, right.mT)), np.sqrt(squares), 1e-6)
    (offsets,) = target.put(np.arange(3, 300_001, 3))
    assert_array_equal(
        target.get(anymul.grouped_matmul(left.reshape(-1, 4), right, offsets)), (a @ b).reshape(-1, 2)
    )


@each(EVERY_WAY)
def test_numpys_odder_arrays(way):
    a, b = counting(40, 64), counting(64, 48)
    for convert in (misaligned, read_only, big_endian):
        assert_array_equal(way(convert(a), convert(b)), way(a, b), strict=True)


@on(TORCH, CUDA)
@each(EVERY_WAY)
def test_pytorchs_lazy_negation_and_conjugation(target, way):
    a, b = target.put(counting(40, 64, dtype=np.complex64), counting(64, 48))
    negated = a.conj().imag
    assert negated.is_neg() and way(a.imag, b) is not None
    assert_array_equal(target.get(way(negated, b)), target.get(way(negated.resolve_neg(), b)))
    if way in PRODUCTS.values():
        b = b.to(a.dtype)
        assert_array_equal(target.get(way(a, b)).conj(), target.get(way(a.conj(), b)))


@on(TORCH, CUDA)
@each(EVERY_WAY)
def test_offsets_past_32_bits(target, way):
    """Rows lie so far apart that the last is past 2^31 elements. A host commits only the pages in use."""
    a, b = target.put(counting(130, 128), counting(128, 128))
    try:
        memory = a.new_empty(130, 2**24)
    except RuntimeError:
        pytest.skip("it needs 9 GB of addresses")
    expected, (left, right, out) = target.get(way(a, b)), memory[:, :384].split(128, 1)
    for operands in ((left.copy_(a), b), (a, right[2:].copy_(b)), (a, out[2:].copy_(b.T).T)):
        np.testing.assert_allclose(target.get(way(*operands)), expected, 1e-5, 1e-4)
    if way is not nearest:
        np.testing.assert_allclose(target.get(way(a, b, out=out)), expected, 1e-5, 1e-4)


@on(NUMPY, CUDA)
@each(PRODUCTS)
def test_dtype_sets_where_integers_wrap(target, way):
    a, b = np.full((1, 4), 100, np.int8), np.full((4, 1), 100, np.int8)
    assert run(target, way, a, b).item() == 64
    assert run(target, way, a, b, dtype="int32").item() == 40_000
    (out,) = target.put(np.zeros((1, 1), np.int32))
    # As in NumPy, `einsum` alone lets `out` take part in the promotion, and `tensordot` follows it.
    is_promoted = way in (PRODUCTS["einsum"], PRODUCTS["tensordot"])
    assert run(target, way, a, b, out=out).item() == (40_000 if is_promoted else 64)


@on(NUMPY, CUDA)
@each({name: way for name, way in EVERY_WAY.items() if name not in PRODUCTS})
def test_no_rows(target, way):
    assert run(target, way, counting(0, 64), counting(64, 9)).shape == (0, 2 if way is nearest else 9)


@on(NUMPY, CUPY)
@each(EVERY_WAY)
def test_backward_strides_and_a_matrix_with_its_own_transpose(target, way):
    a, b = counting(128, 128), counting(128, 128)[1:]
    for left, right in ((a[::-2, ::-2], b[::-2, ::-2]), (a[:64, :64], a[:64, :64].T)):
        expected = run(target, way, left.copy(), right.copy())
        np.testing.assert_allclose(run(target, way, left, right), expected, 1e-5, 1e-4)
        room = np.full((128, 128), np.nan, np.float32)
        for out in target.put(room[::-2, ::-2], room[:64, :64].copy("F")) * (way is not nearest):
            np.testing.assert_allclose(run(target, way, left, right, out=out), expected, 1e-5, 1e-4)


@each({name: EVERY_WAY[name] for name in ("einsum", "tensordot", "invariant", "min_plus", "log")})
def test_lists(way):
    a, b = counting(4, 6, dtype=float), counting(6, 5, dtype=float)
    assert_array_equal(way(a.tolist(), b.tolist()), way(a, b), strict=True)


STACKED = {name: EVERY_WAY[name] for name in ("invariant", "min_plus", "log")} | {
    "einsum": partial(anymul.einsum, "...ik,...kj->...ij"),
    "cdist": lambda a, b: anymul.cdist(a, b.mT),
    "grouped": lambda a, b: anymul.grouped_matmul(a[:, 0, 0], b[:, 0], np.arange(len(a)) + 1),
}


@each(STACKED)
def test_a_broadcast_operand_is_not_expanded(way):
    a, b = counting(64, 16, 1, 100), np.broadcast_to(counting(16, 100, 100), (64, 16, 100, 100))
    assert peak_bytes(way, a, b) < 4 * b[0].nbytes
    np.testing.assert_allclose(way(a, b)[:2], way(a[:2], b[:2].copy()), 1e-5)
