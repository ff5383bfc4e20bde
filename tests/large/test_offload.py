"""Host arrays streamed through a device. The CPU stands in for one, beside the real devices."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anymul
from anymul import accuracy
from anymul.backends.cpu.device import CpuDevice
from anymul.core import dtypes
from anymul.large.offload import pipeline


@pytest.fixture(
    params=[
        "stand-in",
        pytest.param("opencl", marks=pytest.mark.opencl),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def device(request):
    return CpuDevice() if request.param == "stand-in" else anymul.backends.find(request.param)


@pytest.fixture
def allocations(device, monkeypatch):
    """The sizes asked of the device. It refuses any above `allocations.room`."""

    class Sizes(list):
        room = float("inf")

    def allocate(nbytes):
        sizes.append(nbytes)
        if nbytes > sizes.room:
            raise MemoryError("full")
        return original(nbytes)

    sizes, original = Sizes(), device.allocate
    monkeypatch.setattr(device, "allocate", allocate)
    monkeypatch.setattr(pipeline, "_kept", {})
    return sizes


def whole_numbers(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).integers(-9, 10, shape).astype(dtype)


@anymul.epilogue
def shifted(acc, rows, cells, scale):
    return acc * scale + rows - cells


OPERANDS = {
    "plain": lambda: (whole_numbers(1100, 200), whole_numbers(200, 1300)),
    "columns": lambda: (whole_numbers(200, 1100).T, whole_numbers(1300, 200).T),
    "reversed": lambda: (whole_numbers(1100, 400)[::-1, ::2], whole_numbers(200, 1300)[:, ::-1]),
    "stacks": lambda: (whole_numbers(5, 1, 300, 100), whole_numbers(3, 100, 280)),
    "broadcast": lambda: (np.broadcast_to(whole_numbers(200), (1100, 200)), whole_numbers(200, 1300)),
    "vector": lambda: (whole_numbers(200), whole_numbers(200, 9000)),
    "long": lambda: (whole_numbers(7, 150_000), whole_numbers(150_000, 5)),
    "empty sum": lambda: (whole_numbers(1100, 0), whole_numbers(0, 1300)),
}


@pytest.mark.parametrize("name", OPERANDS)
def test_right_within_a_small_limit(device, allocations, set_environment, name):
    set_environment(ANYMUL_DEVICE_MEMORY="2MB")
    a, b = OPERANDS[name]()
    np.testing.assert_array_equal(anymul.matmul(a, b, device=device), a @ b, strict=True)
    assert 0 < max(allocations) <= 2_000_000


@pytest.mark.parametrize("name", ["plain", "long"])
def test_epilogue_into_a_strided_out(device, set_environment, name):
    set_environment(ANYMUL_DEVICE_MEMORY="3MB")
    a, b = OPERANDS[name]()
    rows, cells = whole_numbers(len(a), 1), whole_numbers(len(a), b.shape[1])
    memory = np.full((b.shape[1], 2 * len(a)), np.nan, np.float32)
    anymul.matmul(a, b, memory.T[::2], epilogue=shifted(rows, cells, 2), device=device)
    np.testing.assert_array_equal(memory.T[::2], 2 * (a @ b) + rows - cells)
    assert np.isnan(memory.T[1::2]).all()


def test_threads_copy_large_panels_in_pieces(device, monkeypatch, set_environment):
    set_environment(ANYMUL_DEVICE_MEMORY="3MB")
    pipeline.transfers_of(device)  # with buffers of the usual size
    monkeypatch.setattr(pipeline, "PIECE_BYTES", 50_000)
    for name in ("columns", "stacks", "long"):
        a, b = OPERANDS[name]()
        np.testing.assert_array_equal(anymul.matmul(a, b, device=device), a @ b)


def test_symmetric_in_panels(device, set_environment):
    set_environment(ANYMUL_DEVICE_MEMORY="2MB")
    a, _ = accuracy.operands("normal", dtypes.float32, 900, 1, 130)
    product = anymul.matmul(a, a.T, device=device)
    np.testing.assert_array_equal(product, product.T)
    assert accuracy.Reference(a, a.T).judge(product).passed


def test_slices_of_k_are_summed_in_float32(device, set_environment):
    set_environment(ANYMUL_DEVICE_MEMORY="200kB")
    a, b = np.zeros((2, 60_000), np.float16), np.ones((60_000, 2), np.float16)
    a[:, 0], a[:, 5000::7000] = 2048, 1
    assert "slices" in anymul.plan(a, b, device=device).reason
    np.testing.assert_array_equal(
        anymul.matmul(a, b, device=device), np.full((2, 2), 2056, np.float16), strict=True
    )


def test_short_memory_changes_no_bits_and_none_is_an_error(device, allocations, set_environment):
    set_environment(ANYMUL_DEVICE_MEMORY="1GB")
    a, b = accuracy.operands("normal", dtypes.float32, 1100, 1300, 200)
    out = np.zeros((1100, 1300), np.float32)
    allocations.room = 0
    with pytest.raises(MemoryError, match="too little memory"):
        anymul.matmul(a, b, out, device=device)
    assert not out.any()
    allocations.room = 3_000_000
    anymul.matmul(a, b, out, device=device)
    allocations.room = float("inf")
    np.testing.assert_array_equal(anymul.matmul(a, b, device=device), out)


def test_concurrent_callers(device):
    a, b = whole_numbers(300, 200), whole_numbers(200, 250)
    with ThreadPoolExecutor(4) as threads:
        products = list(threads.map(lambda n: anymul.matmul(a * n, b, device=device), range(12)))
    np.testing.assert_array_equal(products, [n * (a @ b) for n in range(12)])


@pytest.mark.gpu
def test_panels_of_a_product_whose_last_wave_would_be_split(set_environment):
    a = np.random.default_rng(0).integers(0, 2, (2176, 2040)).astype("f2")
    b = np.random.default_rng(1).integers(0, 2, (2040, 2048)).astype("f2")
    set_environment(ANYMUL_DEVICE_MEMORY="12MiB")
    np.testing.assert_array_equal(anymul.matmul(a, b, device="cuda"), a.astype("f4") @ b.astype("f4"))
