"""The rig for CUDA. Data, graphs and events come from PyTorch, and operands never leave the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch

from anymul.accuracy import cublas
from anymul.accuracy.data import kernel_span
from anymul.backends.base import Device, Unavailable, require
from anymul.bench import work
from anymul.bench.cases import Case
from anymul.bench.rigs import pytorch
from anymul.bench.rigs.base import Operands, Pair, Peer, Rig, laid_out
from anymul.core import dtypes
from anymul.timing import Call, Stopwatch, wall_clock

MOST_COPIES = 128  # each is captured for each contender, and a smaller product is all latency anyway
GRAPH_BELOW_SECONDS = 1e-3
LAUNCH_CYCLES = 100_000  # device cycles in which the host can surely launch one call


def as_cupy(tensor: Any) -> Any:
    import cupy

    return cupy.from_dlpack(tensor)


def cupy_matmul(case: Case, *operands: Any) -> Call:
    import cupy

    return partial(work.spelled_out(case, cupy, **case.own_options), *map(as_cupy, operands))


def as_jax(tensor: Any) -> Any:
    return work.start_jax().dlpack.from_dlpack(tensor.contiguous())


def jax_matmul(case: Case, *operands: Any) -> Call:
    return partial(work.jitted(case), *map(as_jax, operands))


def compiled_matmul(case: Case, a: Any, b: Any) -> Call:
    eager = pytorch.matmul(case, a, b)
    require(not case.into, "it is the peer for plain products")
    eager()  # what PyTorch cannot multiply fails here, not after a compile
    return partial(_compiled(case), a, b)


@cache
def _compiled(case: Case) -> Any:
    # After a few shapes of one function, PyTorch stops compiling it and runs it eagerly.
    torch.compiler.reset()
    return torch.compile(lambda a, b: a @ b, dynamic=False)


def flashlib_matmul(case: Case, a: Any, b: Any) -> Call:
    import flashlib

    require(case.dtype is dtypes.float32 and not (case.into or case.stack), "it splits float32 matrices")
    return partial(flashlib.gemm_fp16_x3_kahan, a, b)


def offloaded_matmul(case: Case, a: Any, b: Any) -> Call:
    require(case.arrays == "numpy", "it is the peer for host arrays")
    left, right = a.cpu(), b.cpu()
    return lambda: pytorch.matmul(case, left.cuda(), right.cuda())().cpu()  # type: ignore[attr-defined]


def _families(case: Case) -> dict[str, Callable[[], Pair]]:
    """Return functions that draw, on the device, those families of `accuracy` that the suites use."""
    dtype, shapes = case.dtype, ((*case.stack, case.m, case.k), (*case.stack, case.k, case.n))
    drawn = pytorch.torch_dtype(dtypes.float32 if dtype in dtypes.FP8 else dtype)

    def both(draw: Callable[..., Any], **options: Any) -> Any:
        return tuple(draw(shape, device="cuda", **options) for shape in shapes)

    def full_range() -> Any:
        size = dtype.itemsize
        raw = (torch.randint(256, (*s[:-1], s[-1] * size), dtype=torch.uint8, device="cuda") for s in shapes)
        return tuple(x.view(drawn) for x in raw)

    def relu() -> Pair:
        a, b = normal()
        return a.relu_(), b

    def lognormal(sigma: float) -> Any:
        return tuple((sigma * torch.randn_like(x)).exp_().copysign_(x) for x in normal())

    def scaled_inner() -> Pair:
        a, b = normal()
        scales = torch.randint(-30, 31, (case.k,), device="cuda").to(drawn).exp2_()
        return a * scales, b / scales[:, None]

    def kernel_matrix(shape: Sequence[int]) -> Any:
        x, y = (
            torch.rand(*shape[:-2], n, dtype=torch.float64, device="cuda").sort().values for n in shape[-2:]
        )
        return (kernel_span(dtype) * (x[..., None] - y[..., None, :])).square_().neg_().exp_()

    def nan_rows() -> Pair:
        a, b = normal()
        rows = torch.randperm(case.m, device="cuda")[: math.ceil(case.m / 100)]
        a[..., rows, torch.randint_like(rows, case.k)] = math.nan
        return a, b

    if dtype is dtypes.bool_:
        return {"normal": lambda: tuple(x < math.sqrt(0.7 / case.k) for x in both(torch.rand))}
    if dtype.is_exact:
        return {
            "normal": full_range,
            "small": partial(both, partial(torch.randint, -99 * (dtype.kind == "i"), 100)),
        }
    normal = partial(both, torch.randn, dtype=drawn)
    families: dict[str, Any] = {"normal": normal, "positive": partial(both, torch.rand, dtype=drawn)}
    if dtype in (dtypes.bfloat16, dtypes.float32, dtypes.float64):
        wide = {f"lognormal_{sigma}": partial(lognormal, sigma) for sigma in (1, 4, 10)}
        from_programs = {
            "gaussian_kernel": lambda: (kernel_matrix(shapes[0]), normal()[1]),
            "gaussian_kernels": lambda: tuple(map(kernel_matrix, shapes)),
            "sharp_softmax": lambda: ((8 * normal()[0]).softmax(-1), normal()[1]),
            "pixels": lambda: (torch.randint(256, shapes[0], device="cuda"), normal()[1]),
            "nan_rows": nan_rows,
        }
        return families | wide | from_programs | {"relu": relu, "scaled_inner": scaled_inner}
    return families


class CudaRig(Rig):
    budget, careful_budget = 0.025, 0.4
    peers = {  # noqa: RUF012
        "torch": Peer(pytorch.matmul, fuses=True),
        "torch.cast": Peer(pytorch.widened),
        "torch._int_mm": Peer(pytorch.int_mm),
        "torch._scaled_mm": Peer(pytorch.scaled_mm),
        "cupy": Peer(cupy_matmul, fuses=True),
        "torch.offload": Peer(offloaded_matmul),
        "torch.compile": Peer(compiled_matmul, usual=False),
        "flashlib": Peer(flashlib_matmul, usual=False),
        "jax": Peer(jax_matmul, fuses=True, usual=False),
    }
    libraries = {  # noqa: RUF012
        "torch": lambda tensor: tensor,
        "cupy": as_cupy,
        "jax": as_jax,
        "numpy": lambda tensor: tensor.cpu().numpy(),
    }

    def __init__(self, device: Device) -> None:
        if not torch.cuda.is_available():
            raise Unavailable("benchmarks on CUDA need a build of PyTorch with CUDA")
        super().__init__(device)
        torch.cuda.set_device(device.index)
        self._cache_bytes = torch.cuda.get_device_properties(device.index).L2_cache_size
        self._capturing = torch.cuda.Stream()
        # All graphs share a pool, to spare each the cost of fresh memory. It lasts while one of them does.
        self._pool = torch.cuda.graph_pool_handle()
        self._anchor = self._capture([partial(torch.ones, 1, device="cuda")])

    @cached_property
    def copy_bandwidth(self) -> float:
        source = torch.rand(min(2**28, self.device.memory // 32), device="cuda")
        stopwatch = _events(partial(torch.empty_like(source).copy_, source))
        return 2 * source.nbytes / min(stopwatch(1, 3) for _ in range(3))

    def notes(self) -> dict[str, str]:
        return {"torch": torch.__version__, "CUDA": torch.version.cuda}

    def pair(self, case: Case, seed: int) -> Pair:
        torch.cuda.manual_seed(seed)
        if draw := _families(case).get(case.data):
            a, b = (x.to(pytorch.torch_dtype(case.dtype)) for x in draw())
        else:
            a, b = (pytorch.from_numpy(x).cuda() for x in super().pair(case, seed))
        return laid_out(case, a, b, torch.Tensor.contiguous)

    def rotation(self, case: Case, *operands: Any) -> Sequence[Operands]:
        """Return enough copies that each has left the L2 cache before its next turn."""
        count = min(MOST_COPIES, math.ceil(2 * self._cache_bytes / case.nbytes))
        copies = [[x.clone() for x in operands] for _ in range(0 if _on_host_clock(case) else count - 1)]
        return [operands, *((a, a.mT if case.gram else b, *rest) for a, b, *rest in copies)]

    def options(self, case: Case) -> dict[str, Any]:
        return case.options | ({"device": str(self.device)} if case.arrays == "numpy" else {})

    def readable(self, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return array
        return pytorch.Readable(array if isinstance(array, torch.Tensor) else torch.from_dlpack(array))

    def native(self, case: Case, a: Any, b: Any) -> Call:
        def product() -> Any:
            if case.dtype not in dtypes.FP8:
                return pytorch.matmul(case, a, b)()
            left, right = a.bfloat16(), b.bfloat16()
            return left @ right if case.stack else cublas.on_fp8_units(left, right, a.dtype)

        return product

    def stopwatch(self, case: Case, name: str, calls: Sequence[Call]) -> Stopwatch:
        def one_pass() -> list[Any]:
            return [call() for call in calls]  # kept, so that the results rotate too

        if name == "jax" or (name == "anymul" and case.arrays == "jax"):  # JAX has a stream of its own
            return wall_clock(lambda: one_pass()[-1].block_until_ready())
        if _on_host_clock(case):
            return wall_clock(calls[0], torch.cuda.synchronize)
        if _events(calls[0])(0, 1) > GRAPH_BELOW_SECONDS:
            return _events(one_pass)
        if name == "cupy" or (name == "anymul" and case.arrays == "cupy"):
            return _events(one_pass, head_start=len(calls) * LAUNCH_CYCLES)  # CuPy refuses to capture cuBLAS
        with torch.cuda.stream(self._capturing):
            calls[0]()  # what a library keeps for each stream must not be made during a capture
        return _events(self._capture(calls).replay)

    def pause(self) -> None:
        torch.cuda.synchronize()

    def lost(self) -> bool:
        try:
            torch.rand(1, device="cuda").item()  # this also fails after a capture that was broken off
        except RuntimeError:
            return True
        return False

    def _capture(self, calls: Sequence[Call]) -> Any:
        # `torch.cuda.graph` would also collect garbage and empty the allocator, at more cost than the timing.
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._capturing):
            graph.capture_begin(pool=self._pool, capture_error_mode="relaxed")
            try:
                [call() for call in calls]
            finally:
                graph.capture_end()
        return graph


def _on_host_clock(case: Case) -> bool:
    return case.host_time or case.arrays == "numpy"


def _events(launch: Call, head_start: int = 0) -> Stopwatch:
    """Times on the device, which first idles `head_start` cycles a pass so that the host stays ahead."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def stopwatch(untimed: int, timed: int) -> float:
        if head_start:
            torch.cuda._sleep(head_start * (untimed + timed))
        for _ in range(untimed):
            launch()
        start.record()
        for _ in range(timed):
            launch()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / timed

    return stopwatch
