"""What only a card can show: streams, graphs, races, and offsets past 32 bits."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import anymul
from anymul.accuracy import Reference
from anymul.core import dtypes

from . import cases
from .cases import SHAPES, assert_same_bits
from .targets import CUDA, CUPY

pytestmark = pytest.mark.gpu

DELAY = 50_000_000  # clock cycles: long enough that a launch on the wrong stream would run first


@pytest.fixture
def torch():
    yield CUDA.torch
    CUDA.torch.cuda.empty_cache()


def warmed(dtype, shape, target=CUDA):
    a, b = target.put(*cases.operands("normal", dtype, SHAPES[shape]))
    return a, b, anymul.matmul(a, b)


@pytest.mark.parametrize("shape", ["large", "tiny", "deep"])
def test_work_follows_its_producer_on_a_side_stream(torch, shape):
    a, b, expected = warmed(dtypes.float32, shape)
    late = torch.zeros_like(a)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY)
        late.copy_(a)
        assert torch.equal(anymul.matmul(late, b), expected)


def test_work_follows_its_producer_on_a_cupy_stream(torch):
    a, b, expected = warmed(dtypes.float32, "small", CUPY)
    late = CUPY.cupy.zeros(a.shape, a.dtype)
    torch.cuda.synchronize()
    with CUPY.cupy.cuda.Stream(non_blocking=True) as stream:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(DELAY)
        late.data.copy_from_device_async(a.data, a.nbytes, stream)
        assert_same_bits(anymul.matmul(late, b).get(), expected.get())


def test_another_librarys_array_is_waited_for_through_dlpack(torch):
    """DLPack numbers the default stream 1, where PyTorch says 0."""
    a, b, expected = warmed(dtypes.float32, "small")
    source = CUPY.cupy.from_dlpack(a)
    late = CUPY.cupy.zeros(source.shape, source.dtype)
    anymul.matmul(late, b)
    torch.cuda.synchronize()
    with CUPY.cupy.cuda.Stream(non_blocking=True) as stream:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(DELAY)
        late.data.copy_from_device_async(source.data, source.nbytes, stream)
        assert torch.equal(anymul.matmul(late, b), expected)


@pytest.mark.parametrize("shape", ["large", "deep"])
def test_threads_on_their_own_streams_share_no_scratch(torch, shape):
    a, b, expected = warmed(dtypes.float32, shape)
    torch.cuda.synchronize()

    def agrees(scale):
        with torch.cuda.stream(torch.cuda.Stream()):
            scaled = a * scale
            results = [anymul.matmul(scaled, b) for _ in range(20)]
            return all(torch.equal(result, expected * scale) for result in results)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, (1, 2, 4, 8)))


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [*((dtype, "large") for dtype in cases.MAIN_DTYPES), (dtypes.float32, "deep")],
    ids=str,
)
def test_a_graph_replays_on_data_that_needs_another_recipe(torch, dtype, shape):
    a, b = CUDA.put(*cases.operands("small" if dtype.is_exact else "normal", dtype, SHAPES[shape]))
    anymul.matmul(a, b)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = anymul.matmul(a, b)
    for family in ("normal", "extremes" if dtype.is_exact else "scaled_inner"):
        x, y = CUDA.put(*cases.operands(family, dtype, SHAPES[shape], seed=1))
        a.copy_(x), b.copy_(y)
        graph.replay()
        assert torch.equal(result, anymul.matmul(x, y))


@pytest.mark.parametrize("dtype", [dtypes.bfloat16, dtypes.float32], ids=str)
@pytest.mark.parametrize("shape", ["large", "aligned", "stack", "skinny", "deep"])
def test_a_thousand_runs_on_a_busy_card_give_the_same_bits(torch, dtype, shape):
    a, b, expected = warmed(dtype, shape)
    noise, side = torch.ones(2**22, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())  # `noise` may lie in the first product's scratch
    differs = torch.zeros_like(expected, dtype=torch.bool)
    for _ in range(1000):
        with torch.cuda.stream(side):
            noise.neg_()
        differs |= anymul.matmul(a, b) != expected
    torch.cuda.synchronize()
    assert not differs.any()


@pytest.mark.xdist_group("huge")
@pytest.mark.parametrize(
    ("dtype", "left", "right"),
    [
        ("float32", (8209, 512, 1), (8209, 1, 512)),
        ("float32", (46341, 64), (64, 46341)),
        ("bfloat16", (65544, 64), (64, 65544)),
        ("bfloat16", (2**26 + 8, 64), (64, 8)),
        ("float32", (2**28 + 1, 3, 3), (2**28 + 1, 3, 1)),
        ("float32", (4096, 256, 1, 100), (256, 100, 100)),
    ],
    ids=str,
)
def test_past_32_bit_offsets(torch, dtype, left, right):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free memory on the card")
    a, b = (
        torch.empty(shape, dtype=getattr(torch, dtype), device="cuda").random_(-2, 3)
        for shape in (left, right)
    )
    result = torch.full((*left[:-1], right[-1]), torch.nan, dtype=a.dtype, device="cuda")
    anymul.matmul(a, b, out=result)
    assert not result.amax().isnan()
    reference = Reference(a, b, host=CUDA.get)
    verdict = reference.judge(result, exactly=True)
    assert verdict.passed, verdict
