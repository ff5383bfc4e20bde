"""Programs on neural networks that are written in plain PyTorch."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from anymul.bench.programs.catalogue import Setup, Step

_KEPT_ROWS = 256  # of a step's result, for the comparison


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def _feed_forward(width: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


def experts(setup: Setup) -> Step:
    """Each token goes to two of eight experts, so that every expert's M is new on every step."""
    width, hidden, depth = setup.pick((1024, 4096, 2), (256, 1024, 1), (32, 64, 1))
    count, chosen = 8, 2
    routers = nn.ModuleList(nn.Linear(width, count, bias=False) for _ in range(depth))
    layers = nn.ModuleList(
        nn.ModuleList(_feed_forward(width, hidden) for _ in range(count)) for _ in range(depth)
    )
    optimizer = torch.optim.SGD([*routers.parameters(), *layers.parameters()], lr=1e-2)
    tokens = setup.sizes(*setup.pick((6000, 10000), (500, 1500), (60, 120)))

    def mix(x: Tensor, router: nn.Module, layer: Any) -> Tensor:
        weights, choices = router(x).softmax(-1).topk(chosen)
        order = choices.flatten().argsort(stable=True)
        counts = torch.bincount(choices.flatten(), minlength=count).tolist()
        rows = order // chosen
        outputs = torch.cat([expert(part) for expert, part in zip(layer, x[rows].split(counts), strict=True)])
        return x.index_add(0, rows, outputs * weights.flatten()[order, None])

    def step() -> Tensor:
        x = given = torch.randn(next(tokens), width, device=setup.device)
        for router, layer in zip(routers, layers, strict=True):
            x = mix(x, router, layer)
        descend(optimizer, functional.mse_loss(x, given.roll(1, 1)))
        return (x.detach() - given)[:, :16].clone()

    return step


def graphsage(setup: Setup) -> Step:
    """Three layers with mean aggregation, at the widths usual for the ogbn-products graph."""
    widths, degree = (100, 256, 256, 47), 3
    pairs = list(itertools.pairwise(widths))
    own = nn.ModuleList(nn.Linear(*pair, bias=False) for pair in pairs)
    neighbours = nn.ModuleList(nn.Linear(*pair) for pair in pairs)
    optimizer = torch.optim.SGD([*own.parameters(), *neighbours.parameters()], lr=1e-2)
    seeds, sizes = (
        setup.pick(1024, 256, 16),
        setup.sizes(*setup.pick((60000, 120000), (3000, 6000), (90, 200))),
    )

    def step() -> Tensor:
        nodes = next(sizes)
        x = torch.randn(nodes, widths[0], device=setup.device)
        sources, targets = torch.randint(nodes, (2, degree * nodes), device=setup.device)
        degrees = x.new_zeros(nodes).index_add_(0, targets, x.new_ones(len(targets))).clamp_(min=1)
        for i, (of_self, of_mean) in enumerate(zip(own, neighbours, strict=True)):
            x = x.relu() if i else x
            mean = torch.zeros_like(x).index_add_(0, targets, x.index_select(0, sources)) / degrees[:, None]
            x = of_self(x) + of_mean(mean)
        labels = torch.randint(widths[-1], (seeds,), device=setup.device)
        descend(optimizer, functional.cross_entropy(x[:seeds], labels))
        return x.detach()[:_KEPT_ROWS].clone()

    return step


def pinn(setup: Setup) -> Step:
    """A physics-informed network learns Burgers' equation. The host bounds its tiny products."""
    widths = (2, 64, 64, 64, 64)
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.Tanh())]
    model = nn.Sequential(*layers, nn.Linear(widths[-1], 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    sizes = setup.sizes(*setup.pick((1000, 4000), (200, 1000), (20, 90)))

    def derivatives(values: Tensor, points: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(values.sum(), points, create_graph=True)[0].unbind(1)

    def step() -> Tensor:
        for _ in range(setup.pick(4, 4, 1)):
            points = torch.rand(next(sizes), 2, device=setup.device, requires_grad=True)
            u = model(points)[:, 0]
            u_t, u_x = derivatives(u, points)
            residual = u_t + u * u_x - 0.01 / math.pi * derivatives(u_x, points)[1]
            misfit = u + torch.sin(math.pi * points[:, 1])
            descend(optimizer, residual.square().mean() + misfit.square().mean())
        return torch.stack([u, residual]).detach()

    return step


def compiled(setup: Setup) -> Step:
    """The compiler's own work falls in the untimed step. The small scale leaves out Inductor."""
    width, depth = setup.pick((1024, 8), (384, 4), (32, 1))
    blocks = [nn.Sequential(nn.LayerNorm(width), _feed_forward(width, 4 * width)) for _ in range(depth)]
    tokens = setup.sizes(*setup.pick((1000, 8000), (100, 1000), (20, 90)))

    @torch.compile(backend=setup.pick("inductor", "inductor", "aot_eager"), fullgraph=True)
    def residual(block: nn.Module, x: Tensor) -> Tensor:
        return x + block(x)

    @torch.no_grad()
    def step() -> Tensor:
        x = torch.randn(next(tokens), width, device=setup.device)
        for block in blocks:
            torch._dynamo.mark_dynamic(x, 0)
            x = residual(block, x)
        return x[-_KEPT_ROWS:].clone()

    return step
