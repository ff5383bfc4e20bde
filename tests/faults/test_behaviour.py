"""The manners of each function beyond the plain product: threads, forks, streams, memory and warnings."""

import multiprocessing
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from conformance.cases import assert_same_bits
from conformance.targets import CUDA, NUMPY, TORCH, on

import anymul
from anymul.backends.cpu.runtime.compiler import Code

from .ways import EVERY_WAY, each, peak_bytes

pytestmark = each(EVERY_WAY)


def operands(m=500, n=300, k=256):
    rng = np.random.default_rng(0)
    return rng.standard_normal((m, k), np.float32), rng.standard_normal((k, n), np.float32)


@on(NUMPY, CUDA)
def test_calls_from_many_threads(target, way):
    a, b = operands()
    given = [target.put(a[: 500 - 7 * i].copy(), b) for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda pair: target.get(way(*pair)), given * 2))
    for pair, result in zip(given * 2, results, strict=True):
        assert_same_bits(result, target.get(way(*pair)))


def test_the_bits_depend_on_neither_threads_nor_a_fork(way):
    a, b = operands()
    expected = way(a, b)

    def child():
        for count in (1, 3):
            anymul.set_num_threads(count)
            assert_same_bits(way(a, b), expected)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    with warnings.catch_warnings(action="ignore"):  # of forking beside threads
        process.start()
    process.join(120)
    assert process.exitcode == 0


def test_no_floating_point_warning_then_or_later(way):
    a, b = operands()
    a[::3], a[1::3] = np.finfo(np.float32).max, np.finfo(np.float32).smallest_subnormal
    with np.errstate(all="raise"), warnings.catch_warnings(action="error"):
        way(a, b)
        assert (np.eye(3) @ np.eye(3)).sum() == 3


@on(TORCH, CUDA)
def test_a_tensor_that_changed_in_place_is_seen_anew(target, way):
    a, b = (x.clone() for x in target.put(*operands(256, 256, 256)))
    way(a, b)
    for change in (a.t_, b.t_, a.neg_, lambda: a.resize_(100, 256), lambda: a.set_(b[:70].clone())):
        change()
        expected = target.get(way(a.contiguous().clone(), b.contiguous().clone()))
        np.testing.assert_allclose(target.get(way(a, b)), expected, 1e-4, 1e-4)


def test_memory_grows_only_as_the_operands_and_result_do(way):
    usual, larger = (peak_bytes(way, *operands(m, 100, 32)) for m in (2_000, 20_000))
    assert larger < 10 * usual + 2**20


@on(CUDA)
def test_a_side_stream_a_graph_and_many_runs(target, way):
    torch = target.torch
    a, b = target.put(*operands(1500, 1100, 1024))
    if way is EVERY_WAY["quantised"]:  # rounding a weight passes through the host
        weight = anymul.quantize(b.T, "int4")

        def way(a, _):
            return anymul.linear(a, weight)

    expected, late = way(a, b), torch.zeros_like(a)
    assert all(torch.equal(way(a, b), expected) for _ in range(1000))
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**7)
        assert torch.equal(way(late.copy_(a), b), expected)
    if way is not EVERY_WAY["grouped"]:  # whose offsets come from the host here
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = way(late, b)
        graph.replay()
        assert torch.equal(captured, expected)


@on(TORCH, CUDA)
def test_a_warm_call_under_pytorchs_modes(target, way):
    from torch.utils.flop_counter import FlopCounterMode

    torch, (a, b) = target.torch, target.put(*operands(256, 256, 256))
    expected = way(a, b)
    for mode in (
        torch.no_grad(),
        torch.inference_mode(),
        FlopCounterMode(display=False),
        torch.device("meta"),
    ):
        with mode:
            result = way(a, b)
        np.testing.assert_allclose(target.get(result), target.get(expected), 1e-4, 1e-4)


def test_any_number_of_rows_takes_a_handful_of_binaries(way, monkeypatch):
    (a, b), binaries = operands(2**14, 48, 64), set()
    monkeypatch.setattr(Code, "binary", lambda code, binary=Code.binary: binaries.add(code) or binary(code))
    for m in np.unique(np.geomspace(1, len(a), 60).astype(int)):
        way(a[:m], b)
    assert len(binaries) <= 8
