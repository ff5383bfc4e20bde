"""Programs that are linear algebra in PyTorch, with no network."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from anymul.bench.programs.catalogue import Setup, Step


def gaussian_process(setup: Setup) -> Step:
    """Each step adds observations, and finds the posterior's mean and covariance at new candidates."""
    least, most, candidates = setup.pick((1000, 4000, 4096), (200, 1000, 512), (30, 90, 40))
    points = 12 * torch.rand(most, 3) - 6  # so far apart that many of the kernel's entries underflow
    values = points.sin().sum(1, keepdim=True)
    counts = (least + (most - least) * i // setup.steps for i in itertools.count())

    def kernel(x: Tensor, y: Tensor) -> Tensor:
        return (2 * x @ y.T - x.square().sum(1)[:, None] - y.square().sum(1)).exp()

    def step() -> Tensor:
        n = next(counts)
        x, new = points[:n], 12 * torch.rand(candidates, 3, device=setup.device) - 6
        factor = torch.linalg.cholesky(kernel(x, x) + 0.1 * torch.eye(n, device=setup.device))
        cross = kernel(x, new)
        mean = cross.T @ torch.cholesky_solve(values[:n], factor)
        whitened = torch.linalg.solve_triangular(factor, cross, upper=False)
        covariance = kernel(new, new) - whitened.T @ whitened
        return torch.cat([mean, covariance[:, :16]], 1)

    return step


def tensor_network(setup: Setup) -> Step:
    """Each step applies one two-site effective Hamiltonian a few times, as DMRG's eigensolver does."""
    bonds, spin, channels = setup.sizes(*setup.pick((400, 1200), (60, 200), (6, 30))), 2, 5

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.float64, device=setup.device)

    operator = draw(channels, channels, spin, spin)

    def step() -> Tensor:
        m, n = next(bonds), next(bonds)
        left, right, state = draw(m, channels, m), draw(n, channels, n), draw(m, spin, spin, n)
        for _ in range(4):
            x = torch.einsum("awb,bstc->awstc", left, state)
            x = torch.einsum("awstc,wvps->avptc", x, operator)
            x = torch.einsum("avptc,vuqt->aupqc", x, operator)
            state = torch.einsum("aupqc,duc->apqd", x, right)
            state = state / state.norm()
        return state[-16:].clone()

    return step


def growing_keys(setup: Setup) -> Step:
    """Attention by hand while decoding: each token meets one key more than the last."""
    heads, width, most = 8, 64, setup.pick(1100, 1100, 24)
    keys, values = torch.randn(2, heads, most, width)
    queries = torch.randn(most, heads, 1, width) / width**0.5
    tokens, positions = max(1, most // (setup.steps + 1)), itertools.cycle(range(most))

    def attend(i: int) -> Tensor:
        return (queries[i] @ keys[:, : i + 1].mT).softmax(-1) @ values[:, : i + 1]

    return lambda: torch.cat([attend(next(positions)) for _ in range(tokens)])
