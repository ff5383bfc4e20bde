"""Derivatives, transforms, compilation and `accelerate()` in PyTorch."""

from functools import partial

import pytest

import anymul

torch = pytest.importorskip("torch")

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def leaves(*shapes, dtype=torch.float64, device="cpu"):
    random = torch.Generator().manual_seed(0)
    return [torch.randn(shape, dtype=dtype, generator=random).to(device).requires_grad_() for shape in shapes]


@pytest.mark.parametrize(
    "semiring",
    [
        "min_plus",
        "max_plus",
        "max_min",
        "log",
        "euclidean",
        "sqeuclidean",
        "cosine",
        "cityblock",
        "chebyshev",
        "inner",
    ],
)
def test_derivatives_match_differences(semiring):
    product, inputs = partial(anymul.matmul, semiring=semiring), leaves((2, 3, 4), (4, 3))
    assert torch.autograd.gradcheck(product, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(product, inputs, fast_mode=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine"])
def test_float32_gradients_far_from_the_origin(metric, device):
    x, y = (
        each.detach() + (1e4 if "euclid" in metric else 0)
        for each in leaves((9, 5), (7, 5), dtype=torch.float32, device=device)
    )
    y[0] = x[0]
    gradients = []
    for dtype in (torch.float32, torch.float64):
        inputs = [each.to(dtype).clone().requires_grad_() for each in (x, y)]
        gradients.append(torch.autograd.grad(anymul.cdist(*inputs, metric).sum(), inputs))
    torch.testing.assert_close(*gradients, check_dtype=False, rtol=1e-5, atol=1e-5)


def test_gradients_of_the_log_semiring_on_a_wide_range():
    a, b, weights = leaves((2, 40, 50), (50, 30), (2, 40, 30))
    expected = torch.logsumexp(500 * a[..., None] + 500 * b, -2)
    found = anymul.matmul(500 * a, 500 * b, semiring="log")
    torch.testing.assert_close(*(torch.autograd.grad(each, (a, b), weights) for each in (found, expected)))


def test_ties_and_empty_sums_have_finite_gradients():
    a, b = torch.zeros(2, 4, requires_grad=True), torch.zeros(4, 3)
    anymul.matmul(a, b, semiring="min_plus").sum().backward()
    assert a.grad.tolist() == [[0.75] * 4] * 2
    b[:, 0], a.grad = -torch.inf, None
    anymul.matmul(a, b, semiring="log").exp().sum().backward()
    assert a.grad.tolist() == [[pytest.approx(2)] * 4] * 2


@pytest.mark.parametrize("metric", ["euclidean", "inner"])
def test_the_neighbours_distances_have_gradients(metric):
    inputs = leaves((4, 3), (9, 3))
    assert torch.autograd.gradcheck(lambda x, y: anymul.nearest(x, y, 2, metric)[0], inputs, fast_mode=True)


def test_transforms_autocast_and_compilation():
    x, y = leaves((2, 5, 4), (9, 4), dtype=torch.float32)
    expected = anymul.cdist(x, y)
    torch.testing.assert_close(torch.vmap(anymul.cdist, (0, None))(x, y), expected)
    with torch.autocast("cpu"):
        assert torch.equal(anymul.cdist(x.detach(), y.detach()), expected)
        assert torch.equal(anymul.nearest(x[0], y)[1][:, 0], expected[0].argmin(1))

    def loss(x, y):
        return anymul.cdist(x, y, "cityblock").sum() + anymul.nearest(x[0], y, 2)[0].sum()

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    gradients = torch.autograd.grad(loss(x, y), (x, y))
    torch.testing.assert_close(torch.autograd.grad(compiled(x, y), (x, y)), gradients)
    torch.testing.assert_close(torch.func.grad(loss, (0, 1))(x, y), gradients)


@pytest.mark.parametrize("device", DEVICES)
def test_accelerate_takes_cdist(device):
    x, y = torch.full((30, 1), 512695.0, device=device), torch.full((30, 1), 512804.0, device=device)
    inputs = leaves((2, 30, 4), (9, 4), dtype=torch.float32, device=device)

    def results():
        distances = [torch.cdist(*inputs, p) for p in (1, 2, 3, torch.inf)]
        return distances, torch.autograd.grad(sum(map(torch.sum, distances)), inputs)

    expected = results()
    with anymul.accelerate("torch"):
        assert (torch.cdist(x, y) == 109).all()
        torch.testing.assert_close(results(), expected, rtol=1e-4, atol=1e-4)
        with pytest.raises(RuntimeError, match="same number of columns"):
            torch.cdist(x, inputs[1])
    assert (torch.cdist(x, y) != 109).all()


@pytest.mark.parametrize("semiring", ["log", "min_plus", "euclidean"])
@pytest.mark.parametrize(("m", "n"), [(0, 3), (2, 0)])
def test_an_empty_result_has_gradients_of_zero(semiring, m, n):
    a, b = leaves((m, 3), (3, n), dtype=torch.float32)
    anymul.matmul(a, b, semiring=semiring).sum().backward()
    assert all(x.grad.shape == x.shape and not x.grad.any() for x in (a, b))


def test_a_search_that_pytorch_must_see_is_planned_once(monkeypatch):
    x, y = (each.detach() for each in leaves((9, 5), (30, 5), dtype=torch.float32))
    with torch.autocast("cpu"):
        expected = anymul.nearest(x, y, 3)
        monkeypatch.setattr("anymul.dispatch.semirings.neighbours._first_of_its_kind", None)
        assert all(map(torch.equal, anymul.nearest(x, y, 3), expected))
        assert torch.equal(anymul.nearest(x[:8], y, 3)[1], expected[1][:8])
