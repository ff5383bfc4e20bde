"""`cdist`, `nearest` and semirings on each library's arrays, and their errors."""

import numpy as np
import pytest
from conformance.targets import CUPY, TORCH, on

import anymul
from anymul.accuracy.distances import cdist_fault, nearest_fault, points, semiring_fault
from anymul.core import symbolic
from anymul.core.semirings import METRICS

from .checks import check_cdist, check_nearest, check_semiring

X, Y = points("tight_clusters", "float32", 21, 150, 45)
B = np.ascontiguousarray(Y.T)


def check_all(x, y, b, get=np.asarray, **options):
    assert not cdist_fault(get(anymul.cdist(x, y, **options)), X, Y, "euclidean")
    for metric in ("euclidean", "inner"):
        assert not nearest_fault(*map(get, anymul.nearest(x, y, 9, metric, **options)), X, Y, metric)
    assert not semiring_fault(get(anymul.matmul(x, b, semiring="min_plus", **options)), X, B, "min_plus")


@on(TORCH, CUPY)
def test_each_adapter(target):
    check_cdist(target, X, Y, "cosine")
    check_nearest(target, X, Y, 9, "inner")
    check_semiring(target, X, B, "log")
    assert [tuple(each.shape) for each in anymul.nearest(*target.put(X[:0], Y), 9)] == [(0, 9)] * 2


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_jax(platform):
    jax = pytest.importorskip("jax")
    x, y, b = jax.device_put((X, Y, B), jax.devices(platform)[0])
    check_all(x, y, b)
    assert isinstance(anymul.nearest(x, y)[1], jax.Array)
    assert not cdist_fault(np.asarray(jax.jit(anymul.cdist)(x, y)), X, Y, "euclidean")
    found = jax.jit(lambda x, y: anymul.nearest(x, y, 9))(x, y)
    assert not nearest_fault(*map(np.asarray, found), X, Y, "euclidean")
    traced = jax.jit(lambda x, b: anymul.matmul(x, b, semiring="min_plus"))(x, b)
    assert not semiring_fault(np.asarray(traced), X, B, "min_plus")


@pytest.mark.parametrize("name", ["min_plus", "max_min", "log", "euclidean", "cosine", "chebyshev", "inner"])
def test_jax_has_the_derivatives_that_pytorch_has(name):
    jax, torch = pytest.importorskip("jax"), pytest.importorskip("torch")
    x, y = points("normal", "float32", 6, 9, 4)

    def loss(x, y):
        total = (anymul.matmul(x.reshape(2, 3, 4), y.T, semiring=name) ** 2).sum()
        return total + anymul.nearest(x, y, 2, name)[0].sum() if name in METRICS else total

    leaves = [torch.tensor(each, requires_grad=True) for each in (x, y)]
    expected = torch.autograd.grad(loss(*leaves), leaves)
    for found, wanted in zip(jax.jit(jax.grad(loss, (0, 1)))(x, y), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)


def test_jax_differentiates_beside_integers_forward_and_twice():
    jax = pytest.importorskip("jax")
    x, y = jax.numpy.array([[3.0, 4.0]]), jax.numpy.array([[0, 0], [3, 4]])
    assert jax.jacfwd(anymul.cdist)(x, y).ravel().tolist() == pytest.approx([0.6, 0.8, 0, 0])
    curvature = jax.hessian(lambda x: anymul.nearest(x, y, 2, "sqeuclidean")[0].sum())(x)
    assert curvature.ravel().tolist() == [4, 0, 0, 4]


def test_dask():
    da = pytest.importorskip("dask.array")
    check_all(da.from_array(X, (11, 20)), da.from_array(Y, (7, 30)), da.from_array(B, (16, 80)))
    check_all(X, da.from_array(Y, 80), da.from_array(B, 80))


@pytest.mark.parametrize(
    "device", [pytest.param("opencl", marks=pytest.mark.opencl), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_host_arrays_on_another_device(device, set_environment):
    check_all(X, Y, B, device=device)
    set_environment(ANYMUL_DEVICE_MEMORY="400KB")  # less than y
    x, y = points("duplicates", "float32", 21, 3000, 45)
    assert not nearest_fault(*anymul.nearest(x, y, 9, device=device), x, y, "euclidean")


def test_lists_frames_and_mapped_files(tmp_path):
    assert anymul.cdist([[0, 0]], [[3, 4]]).tolist() == [[5]]
    frame = pytest.importorskip("pandas").DataFrame({"a": [9.0, 3.0], "b": [9.0, 4.0]})
    assert [each.tolist() for each in anymul.nearest([[0.0, 0.0]], frame)] == [[[5]], [[1]]]
    np.save(tmp_path / "y.npy", Y)
    check_all(X.astype(">f4"), np.load(tmp_path / "y.npy", mmap_mode="r"), B)


def test_empty_sizes_out_and_epilogues():
    assert anymul.cdist(X[:0], Y).shape == (0, 150)
    assert not anymul.cdist(X[:, :0], Y[:, :0]).any()
    assert not anymul.cdist(*[np.ones((2, 0), np.uint8)] * 2, "bit_hamming").any()
    for metric in ("hamming", "cosine"):  # as in SciPy
        assert np.isnan(anymul.cdist(X[:, :0], Y[:, :0], metric)).all()
    out = np.empty((150, 21), np.float32).T
    assert anymul.cdist(X, Y, out=out) is out
    assert not cdist_fault(out, X, Y, "euclidean")
    near = anymul.cdist(X, Y, epilogue=anymul.epilogue(lambda distance, radius: distance * radius)(2.0))
    np.testing.assert_array_equal(near, 2 * out)
    flags = X > 0
    np.testing.assert_array_equal(anymul.matmul(flags, flags.T, semiring="max_min"), flags @ flags.T)


def test_a_known_kind_of_call_is_still_checked_and_laid_out_anew():
    anymul.nearest(X, Y)
    with pytest.raises(ValueError, match="from 1 to the 3 rows"):
        anymul.nearest(X, Y[:3], 4)
    with pytest.raises(ValueError, match="must be matrices"):
        anymul.nearest(X[0], Y)
    x, y = X[::-2, ::3], np.asfortranarray(Y[:, ::3])
    assert not nearest_fault(*anymul.nearest(x, y, 5), x, y, "euclidean")


def test_a_plan_names_the_route():
    assert "guard objects" in anymul.plan(X, Y.T, semiring="euclidean").recipe
    assert anymul.plan(X, B, semiring="min_plus").kernel == "blocked"


def test_a_plan_of_a_search_describes_it_and_runs_it():
    plan = anymul.plan(np.resize(X, (50, 45)), Y, k=9, metric="cosine")
    assert "quantised points" in str(plan)
    assert plan.scratch
    alone = anymul.tune(X[:1], Y, k=9)
    assert "every pair" in alone.recipe
    assert not nearest_fault(*alone(X[1:2], Y), X[1:2], Y, "euclidean")
    with pytest.raises(ValueError, match="this plan is for"):
        alone(X, Y)


def test_new_shapes_replay_their_planning(monkeypatch):
    x, y = points("normal", "float32", 250, 250, 45)
    traces, trace = [], symbolic._trace
    monkeypatch.setattr(symbolic, "_trace", lambda *given: traces.append(None) or trace(*given))
    for size in range(130, 250):
        anymul.nearest(x[:size], y[: 379 - size], 3)
        anymul.cdist(x[:size], y[: 379 - size])
    assert len(traces) < 30


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: anymul.cdist(X, Y[:, 1:]), ValueError, "45 elements, and those of y 44"),
        (lambda: anymul.nearest(X, Y[:, 1:]), ValueError, "45 elements, and those of y 44"),
        (lambda: anymul.cdist(X[0], Y), ValueError, "a point in each row"),
        (lambda: anymul.nearest(X[None], Y), ValueError, "must be matrices"),
        (lambda: anymul.nearest(X, Y, 0), ValueError, "from 1 to the 150 rows of y, not 0"),
        (lambda: anymul.nearest(X, Y, 151), ValueError, "from 1 to the 150 rows of y, not 151"),
        (lambda: anymul.nearest(X, Y, 2.0), TypeError, "k must be an integer"),
        (lambda: anymul.nearest(X, Y, 1, "l2"), ValueError, "metric must be one of"),
        (lambda: anymul.plan(X, Y, k=151), ValueError, "from 1 to the 150 rows of y, not 151"),
        (lambda: anymul.plan(X, Y, k=1, modulus=7), TypeError, "nearest has no option 'modulus'"),
        (lambda: anymul.cdist(X, Y, "min_plus"), ValueError, "metric must be one of"),
        (lambda: anymul.cdist(X, Y, "bit_hamming"), TypeError, "uint8 or int8"),
        (lambda: anymul.nearest(X + 0j, Y), TypeError, "real numbers"),
        (lambda: anymul.cdist(X, Y, dtype="int32"), TypeError, "float32 or float64"),
        (lambda: anymul.nearest(np.ma.masked_array(X), Y), TypeError, "plain arrays"),
        (lambda: anymul.cdist(np.ones((1, 1), "i8"), np.ones((1, 1), "u8")), TypeError, "holds both"),
        (lambda: anymul.plan(X, B, semiring="log").source(), ValueError, "several programs"),
        (lambda: anymul.matmul(X, B, semiring="tropical"), ValueError, "semiring must be one of"),
        (lambda: anymul.matmul(X > 0, B > 0, semiring="min_plus"), TypeError, "not bool"),
        (lambda: anymul.matmul(X[:, :0], B[:0], semiring="max_plus"), ValueError, "at least 1"),
        (lambda: anymul.matmul(X, B, semiring="log", modulus=7), ValueError, "cannot be combined"),
        (lambda: anymul.matmul(X, B, semiring="min_plus", kernel="dot"), ValueError, "takes no semiring"),
        (lambda: anymul.matmul(X, B, semiring="log", kernel="library"), ValueError, "'library' cannot take"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
