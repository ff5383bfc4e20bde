"""The CPU's search: each screen on its own, the doubts, the slices, and other processors' code."""

import itertools

import numpy as np
import pytest
from conformance.targets import NUMPY

import anymul
from anymul.accuracy.distances import FAMILIES, points
from anymul.arrays.numpy import LIBRARY
from anymul.backends.cpu.device import CpuDevice
from anymul.backends.cpu.kernels.refinement import search
from anymul.backends.cpu.runtime.jobs import Job
from anymul.dispatch import plan_cache

from .checks import check_nearest


@pytest.fixture(autouse=True)
def _with_fresh_plans():
    plan_cache.forget()
    yield
    plan_cache.forget()


@pytest.fixture
def only_screens(monkeypatch):
    """Return a function that leaves a search some of its screens. The last of them is never abandoned."""
    usual = search._screens

    def keep(part):
        plan_cache.forget()
        monkeypatch.setattr(search, "_screens", lambda *given: usual(*given)[part])

    return keep


def assert_as_unscreened(only_screens, part, x, y, k, metric):
    only_screens(slice(0))
    expected = anymul.nearest(x, y, k, metric)
    only_screens(part)
    for found, wanted in zip(anymul.nearest(x, y, k, metric), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner"])
@pytest.mark.parametrize("screen", [0, 1])
def test_no_screen_changes_a_result(metric, screen, only_screens):
    for family in FAMILIES:
        for n, d, k in ((700, 5, 1), (5000, 45, 9), (300, 300, 40)):
            x, y = points(family, "float32", 31, n, d)
            assert_as_unscreened(only_screens, slice(screen, screen + 1), x, y, k, metric)


@pytest.mark.parametrize("dtype", ["float64", "int64", "uint8"])
def test_other_dtypes_are_quantised_too(dtype, only_screens):
    for family in FAMILIES if dtype == "float64" else ["normal"]:
        x, y = points(family, dtype, 31, 700, 45)
        assert_as_unscreened(only_screens, slice(1), x, y, 9, "euclidean")
    if dtype == "int64":  # so close that float64 rounds them to the same few values
        assert_as_unscreened(only_screens, slice(1), x % 700 + 2**62, y % 700 + 2**62, 9, "euclidean")


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner"])
@pytest.mark.parametrize("d", [128, 131, 4200])
def test_sums_of_aligned_points_do_not_overflow(metric, d, only_screens):
    """Each row has an equal and an opposite, whose products are the largest that the scaling allows."""
    random = np.random.default_rng(0)
    signs = random.choice(np.float32([-1, 1]), (32, d))
    x = signs * (random.random((32, d), np.float32) < np.linspace(0.02, 1, 32)[:, None])
    y = np.concatenate([0.9 * x, -0.9 * x, -x, x])
    for screen in (0, 1):
        assert_as_unscreened(only_screens, slice(screen, screen + 1), x, y, 1, metric)


@pytest.mark.parametrize(
    "family", ["normal", "tight_clusters", "far_to_near", "duplicates", "nan", "infinity"]
)
def test_doubts_slices_and_panels_change_no_result(family, only_screens, monkeypatch):
    monkeypatch.setattr(search, "_DOUBTING_BLOCKS", 0)
    monkeypatch.setattr(search, "_PANEL_BYTES", 0)
    monkeypatch.setattr(search, "useful_threads", lambda cycles: 6)
    monkeypatch.setattr(search.jobs, "BLOCK_BYTES", 64 << 10)
    x, y = points(family, "float32", 110, 7000, 64)
    for metric in ("euclidean", "inner"):
        assert_as_unscreened(only_screens, slice(1), x, y, 9, metric)
    assert_as_unscreened(only_screens, slice(None), x, y, 9, "euclidean")


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "cityblock"])
def test_a_row_alone_has_the_same_neighbours(metric):
    """Alone it meets several columns at a time and no screen."""
    for family, d in itertools.product(("normal", "duplicates", "scaled_rows", "nan"), (9, 100, 2200)):
        x, y = points(family, "float32", 30, 203, d)
        for alone, among in zip(*(anymul.nearest(rows, y, 7, metric) for rows in (x[:1], x)), strict=True):
            np.testing.assert_array_equal(alone, among[:1])


@pytest.mark.parametrize(
    ("metric", "dtype"), [("euclidean", "float32"), ("chebyshev", "float64"), ("bit_hamming", "uint8")]
)
def test_rows_as_lanes_find_the_same_centre(metric, dtype, only_screens):
    for family in FAMILIES if "float" in dtype else ["normal"]:
        for n, d in ((3, 1), (50, 3), (7, 1100)):
            x, y = points(family, dtype, 250, n, d)
            assert_as_unscreened(only_screens, slice(None), x, y, 1, metric)
            assert "transposed" in anymul.plan(x, y, k=1, metric=metric).recipe


@pytest.mark.parametrize("metric", ["chebyshev", "hamming", "bit_hamming"])
def test_ties_go_to_the_lower_index_across_blocks(metric, only_screens):
    random = np.random.default_rng(0)
    x, y = (random.integers(0, 3, (rows, 6), np.uint8) for rows in (13, 9000))
    if metric != "bit_hamming":
        x, y = x.astype(np.float32), y.astype(np.float32)
    for k in (1, 20):
        assert_as_unscreened(only_screens, slice(None), x, y, k, metric)


def test_a_screen_gives_way_only_where_it_spares_too_much(monkeypatch):
    tried, usual = [], search.NeighbourSearch._search_rows

    def recording(self, stream, untried, *rest):
        tried.append(untried[0])
        return usual(self, stream, untried, *rest)

    def screens_tried(x, y):
        tried.clear()
        check_nearest(NUMPY, x[:24], y, 3, "euclidean")
        return len(tried)

    monkeypatch.setattr(search.NeighbourSearch, "_search_rows", recording)
    for family in ("normal", "far_from_origin", "nan"):
        assert screens_tried(*points(family, "float32", 24, 2000, 32)) == 1, family
    x, y = points("normal", "float32", 24, 2000, 32)
    y[0] *= 1e9  # which is in the centre's sample
    assert screens_tried(x, y) == 1
    assert screens_tried(*points("tight_clusters", "float32", 24, 2000, 32)) > 1


@pytest.mark.parametrize(
    ("isa", "instructions"), [("avx512_bf16", ("vpdpbusd", "vpopcntd")), ("neon_dot", ("sdot", "cnt"))]
)
def test_searches_compile_for_other_processors(isa, instructions, monkeypatch):
    device, texts = CpuDevice(isa), []

    def launcher(job, lazy=False):
        if not lazy:
            texts.append(job.code.assembly())
        return lambda *given: 0

    monkeypatch.setattr(LIBRARY, "device", lambda array: device)
    monkeypatch.setattr(Job, "launcher", launcher)
    monkeypatch.setattr(search.jobs, "planners", search.jobs.planners.__wrapped__)  # which keeps launches
    anymul.nearest(*points("normal", "float32", 100, 300, 64))
    anymul.cdist(*points("normal", "uint8", 100, 300, 64), "bit_hamming")
    assert all(instruction in "".join(texts) for instruction in instructions)
