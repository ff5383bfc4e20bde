"""Semirings, distances and neighbours on each back end, against exact references."""

import numpy as np
import pytest
from conformance.targets import AVX2, BACK_ENDS, CUDA, NUMPY, OPENCL, on

import anymul
from anymul import ops
from anymul.accuracy.distances import FAMILIES, broadcast_product, cdist_fault, points

from .checks import FLOAT_METRICS, TROPICAL, check_cdist, check_nearest, check_semiring, operands

MAIN = NUMPY, OPENCL, CUDA


@on(*MAIN)
@pytest.mark.parametrize("semiring", [*TROPICAL, "log"])
def test_semirings_on_every_family(target, semiring):
    for family in FAMILIES:
        check_semiring(target, *operands(family, "float32", 37, 70, 45), semiring)


@on(*BACK_ENDS)
@pytest.mark.parametrize(
    ("semiring", "dtype"),
    [
        ("min_plus", "int8"),
        ("min_plus", "uint32"),
        ("min_plus", "float16"),
        ("max_plus", "int64"),
        ("max_min", "uint64"),
        ("log", "float64"),
    ],
)
def test_semirings_in_other_dtypes(target, semiring, dtype):
    for k in (3, 45):  # with few terms, many results saturate
        result = check_semiring(target, *operands("nan", dtype, 37, 70, k), semiring)
        assert result.dtype == dtype


@on(*MAIN)
def test_opposite_infinities_give_nan_and_the_largest_integer_is_no_path(target):
    a, b = operands("normal", "float32", 37, 70, 45)
    a[3, 44], b[44, 5], a[7] = np.inf, -np.inf, np.inf
    assert np.isnan(check_semiring(target, a, b, "min_plus")[3, 5])
    none = np.iinfo(np.uint32).max
    graph = np.array([[0, 5, none], [none, 0, 7], [none, none, 0]], np.uint32)
    assert target.matmul(graph, graph, semiring="min_plus").tolist() == [
        [0, 5, 12],
        [none, 0, 7],
        [none, none, 0],
    ]


@on(*MAIN)
def test_log_on_any_range(target):
    a, b = operands("normal", "float32", 37, 70, 45)
    for scale in (1e-3, 30, 1e4):
        check_semiring(target, a * scale, b * scale, "log")
    a[a < 1], b[b < 1], a[0] = -np.inf, -np.inf, -np.inf
    assert np.isneginf(check_semiring(target, a, b, "log")[0]).all()
    a[:], b[:], a[:, 0] = -50, 0, 0  # the sum is 1 and a little, which only `log1p` keeps
    assert check_semiring(target, a, b, "log")[0, 0] == pytest.approx(44 * np.exp(-50), rel=1e-5, abs=0)


@on(NUMPY, OPENCL)
@pytest.mark.parametrize("semiring", ["max_plus", "log"])
def test_semirings_take_matmuls_shapes_and_layouts(target, semiring, request):
    if (target, semiring) == (OPENCL, "log") and not request.config.getoption("--thorough"):
        pytest.skip("its passes are the CPU's, and take many compiles")
    a, b = operands("normal", "float32", 42, 70, 46)
    check_semiring(target, np.asfortranarray(a), np.asfortranarray(b), semiring)
    check_semiring(target, a[::-2, ::2], b[::2, ::-1], semiring)
    check_semiring(target, a.reshape(2, 1, 21, 46), np.stack([b, -b, b]), semiring)
    gram = check_semiring(target, a, a.T, semiring)
    np.testing.assert_array_equal(gram, gram.T)
    whole = check_semiring(target, a[:1], b, semiring)
    np.testing.assert_array_equal(target.matmul(a[0], b, semiring=semiring), whole[0])
    check_semiring(target, *operands("positive", "float32", 3, 5, 9000), semiring)  # K is split


@on(*MAIN)
@pytest.mark.parametrize("semiring", ["min_plus", "log"])
def test_semirings_take_epilogues(target, semiring):
    a, b = operands("normal", "float32", 37, 70, 45)
    left, right, bias = target.put(a, b, b[0])
    capped = anymul.epilogue(lambda acc, bias, cap: ops.minimum(acc + bias, cap))(bias, 4.0)
    result = target.get(anymul.matmul(left, right, semiring=semiring, epilogue=capped))
    np.testing.assert_array_equal(result, np.minimum(target.matmul(a, b, semiring=semiring) + b[0], 4))


@on(NUMPY)
def test_integers_keep_their_order_when_k_is_split(target):
    a, b = operands("normal", "uint32", 8, 8, 20000)
    np.testing.assert_array_equal(target.matmul(a, b, semiring="max_min"), broadcast_product(a, b, "max_min"))


@on(*MAIN)
@pytest.mark.parametrize("metric", FLOAT_METRICS)
def test_every_metric_on_every_family(target, metric):
    for family in FAMILIES:
        x, y = points(family, "float32", 21, 150, 45)
        assert check_cdist(target, x, y, metric).dtype == np.float32, family
        for k in (9, 1) if target is NUMPY else (9,):
            check_nearest(target, x, y, k, metric)


@on(*BACK_ENDS)
@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "uint8", "int64"])
def test_euclidean_in_other_dtypes(target, dtype):
    for family in FAMILIES if "float" in dtype else ["normal"]:
        x, y = points(family, dtype, 21, 150, 45)
        check_cdist(target, x, y, "euclidean")
        check_nearest(target, x, y, 9, "euclidean")


@on(NUMPY)
@pytest.mark.parametrize(
    ("metric", "dtype"),
    [
        ("cityblock", "uint64"),
        ("hamming", "int64"),
        ("hamming", "bool"),
        ("chebyshev", "int32"),
        ("sqeuclidean", "int16"),
        ("cosine", "int8"),
        ("cosine", "float16"),
        ("inner", "uint16"),
    ],
)
def test_other_metrics_in_other_dtypes(target, metric, dtype):
    x, y = points("normal", dtype, 21, 150, 45)
    check_cdist(target, x, y, metric)
    check_nearest(target, x, y, 9, metric)


@on(*BACK_ENDS)
def test_bit_hamming(target):
    for m, d in ((21, 45), (1, 45), (21, 301)):
        x, y = points("normal", "uint8", m, 150, d)
        y[1] = ~x[0]  # every bit differs, which fills any narrow counter
        assert check_cdist(target, x, y, "bit_hamming").dtype == np.int32
        assert check_nearest(target, x, y, 9, "bit_hamming")[0].dtype == np.int32


@on(*MAIN)
def test_points_that_the_usual_expansion_cannot_tell_apart(target):
    x, y = np.float32([[512695]]), np.float32([[512804]])
    assert check_cdist(target, x, y, "euclidean").item() == 109
    assert check_nearest(target, x, y, 1, "euclidean")[0].item() == 109


@on(*MAIN)
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "cityblock"])
def test_a_set_against_itself_is_symmetric_with_a_zero_diagonal(target, metric):
    x, _ = points("tight_clusters", "float32", 150, 10, 45)
    result = check_cdist(target, x, x, metric)
    np.testing.assert_array_equal(result, result.T)
    assert not result.diagonal().any()


@on(NUMPY, AVX2, OPENCL, CUDA)
@pytest.mark.parametrize(
    ("m", "n", "d", "k"), [(1, 5000, 45, 9), (9, 5000, 3, 1), (5, 600, 45, 600), (6, 40, 4096, 9)]
)
def test_nearest_at_other_sizes(target, m, n, d, k):
    for family in ("normal", "far_to_near", "duplicates"):
        check_nearest(target, *points(family, "float32", m, n, d), k, "euclidean")


@on(*MAIN)
def test_neighbours_do_not_depend_on_the_panels(target, set_environment):
    x, y = points("tight_clusters", "float32", 300, 2000, 45)
    whole = [target.get(each) for each in anymul.nearest(*target.put(x, y), 70)]
    set_environment(ANYMUL_SCRATCH_LIMIT="100KB")
    for expected, part in zip(whole, anymul.nearest(*target.put(x, y), 70), strict=True):
        np.testing.assert_array_equal(target.get(part), expected)


@on(NUMPY)
def test_distances_in_panels_stacks_and_strides(target, set_environment):
    x, y = points("normal", "float32", 24, 150, 46)
    check_cdist(target, x.reshape(2, 1, 12, 46), y.reshape(3, 50, 46), "cosine")
    check_cdist(target, np.asfortranarray(x), y[::-2], "euclidean")
    check_nearest(target, np.asfortranarray(x[:, ::2]), y[::-2, ::2], 3, "euclidean")
    a, b = operands("normal", "float32", 600, 520, 8)
    whole = target.matmul(a, b, semiring="log")
    set_environment(ANYMUL_SCRATCH_LIMIT="56KB")
    np.testing.assert_array_equal(target.matmul(a, b, semiring="log"), whole)


@on(CUDA)
@pytest.mark.parametrize("family", ["normal", "positive", "tight_clusters", "far_from_origin", "nan"])
def test_euclidean_distances_through_the_tensor_cores(target, family):
    x, y = points(family, "float32", 2048, 2048, 128)
    left, right = target.put(x, y)
    assert anymul.plan(left, right.T, semiring="euclidean").config.route == "expansion"
    assert not cdist_fault(target.get(anymul.cdist(left, right))[::64], x[::64], y, "euclidean")
    own = target.get(anymul.cdist(left, left))
    np.testing.assert_array_equal(own, own.T)
    assert not cdist_fault(own[::64], x[::64], x, "euclidean")
