"""The cases of each device, and the peers' calls for them."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from anymul.arrays.base import Array

Call = Callable[[], Any]
_TORCH_PAIRS = 2**29  # of one matrix of scores, in PyTorch's search
_QUERY_SHARE = 10  # one in so many of a file's points is a query
_KMEANS = "flashlib.primitives.kmeans"
_P = {"euclidean": 2, "cityblock": 1}


class Case(NamedTuple):
    function: str  # nearest, cdist or matmul
    metric: str  # or semiring
    m: int
    n: int
    d: int
    k: int = 1
    dtype: str = "float32"
    data: str = "normal"  # or "tight_clusters", or a .npy file of points

    def __str__(self) -> str:
        sizes = f"{self.m}x{self.n}x{self.d}" + f" k={self.k}" * (self.function == "nearest")
        return f"{self.function} {self.metric} {sizes} {self.dtype} {self.data}"

    def small(self) -> Case:
        return self._replace(m=min(self.m, 40), n=min(self.n, 300), d=min(self.d, 48))


_search = partial(Case, "nearest", "euclidean")
_ON_CPU = (
    _search(100_000, 1024, 128, 1),
    _search(1000, 100_000, 128, 10),
    _search(500, 100_000, 768, 10),
    _search(1000, 100_000, 128, 10, data="tight_clusters"),
    _search(1, 500_000, 128, 10),
    Case("nearest", "bit_hamming", 1000, 200_000, 128, 10, "uint8"),
    Case("cdist", "cityblock", 2000, 2000, 256),
    Case("cdist", "euclidean", 2000, 2000, 256),
    Case("matmul", "min_plus", 1024, 1024, 1024),
    Case("matmul", "log", 512, 512, 512),
)
_GPU_SEARCHES = (
    (10**6, 1024, 128, 1),
    (10_000, 500_000, 128, 10),
    (4096, 500_000, 768, 10),
    (200_000, 20_000, 3, 16),
)
_ON_CUDA = (
    *(_search(*sizes, dtype) for dtype in ("float32", "bfloat16") for sizes in _GPU_SEARCHES),
    _search(10_000, 500_000, 128, 10, data="tight_clusters"),
    _search(10_000, 500_000, 128, 100),
    _search(1, 4_000_000, 128, 10),
    _search(32, 4_000_000, 128, 10),
    Case("cdist", "euclidean", 8192, 8192, 512),
    Case("cdist", "cityblock", 8192, 8192, 512),
    Case("matmul", "min_plus", 2048, 2048, 2048),
    Case("matmul", "log", 2048, 2048, 2048),
)


def cases(kind: str) -> tuple[Case, ...]:
    return _ON_CUDA if kind == "cuda" else _ON_CPU


def of_file(path: str) -> tuple[Case, ...]:
    """Return the search of a .npy file's rows for some of them, and the same search of normal points."""
    shape = np.load(path, mmap_mode="r").shape
    if len(shape) != 2 or shape[0] < _QUERY_SHARE:
        raise ValueError(f"{path} must hold a matrix of at least {_QUERY_SHARE} points, not shape {shape}")
    m = shape[0] // _QUERY_SHARE
    case = _search(m, shape[0] - m, shape[1], min(10, shape[0] - m))
    return case._replace(data=path), case


def host_peers(case: Case, x: np.ndarray, y: np.ndarray) -> Iterator[tuple[str, Callable[[], Call]]]:
    """Yield each peer's name, and a function that imports it and returns its call. `matmul` gets B as `y`."""
    module = importlib.import_module
    if case.metric == "bit_hamming":
        yield "FAISS", lambda: partial(module("faiss").knn_hamming, x, y, case.k)
    elif case.function == "nearest":
        yield "FAISS", lambda: partial(module("faiss").knn, x, y, case.k)

        def scikit_learn() -> Call:
            index = module("sklearn.neighbors").NearestNeighbors(n_neighbors=case.k, algorithm="brute")
            return partial(index.fit(y).kneighbors, x)

        yield "scikit-learn", scikit_learn
    elif case.function == "cdist":
        name = "METRIC_L1" if case.metric == "cityblock" else "METRIC_L2"
        yield (
            "FAISS",
            lambda: partial(module("faiss").pairwise_distances, x, y, getattr(module("faiss"), name)),
        )
    elif case.metric == "min_plus":
        yield "tropical-gemm", lambda: partial(module("tropical_gemm").minplus_matmul, x, y)


def cuda_peers(case: Case, x: Array, y: Array) -> Iterator[tuple[str, Callable[[], Call]]]:
    import torch

    def search() -> list[Any]:
        norms, rows = (y * y).sum(1), max(1, _TORCH_PAIRS // len(y))
        return [torch.addmm(norms, part, y.T, alpha=-2).topk(case.k, largest=False) for part in x.split(rows)]

    def broadcast(a: Array, b: Array) -> Array:
        terms = a[:, :, None] + b
        return terms.amin(1) if case.metric == "min_plus" else terms.logsumexp(1)

    if case.function == "nearest":
        yield "PyTorch", lambda: search
        yield "FlashLib", lambda: partial(importlib.import_module("flashlib").flash_knn, x, y, case.k)
        if case.k == 1:  # its step of k-means, which gives no distances
            yield (
                "FlashLib's k-means",
                lambda: partial(importlib.import_module(_KMEANS).euclid_assign_triton, x[None], y[None]),
            )
    elif case.function == "cdist":
        yield "PyTorch", lambda: partial(torch.cdist, x, y, _P[case.metric])
    else:
        yield "torch.compile", lambda: partial(torch.compile(broadcast), x, y)
