"""The default choices compile for Blackwell, which has its own paths in Triton, and fit its cards."""

import pytest

from anymul.backends import cuda
from anymul.backends.cuda.steps import Arena
from anymul.backends.cuda.toolchain.installation import triton_version
from anymul.bench.suites import suites
from anymul.core import dtypes
from anymul.dispatch.selection import choose

from .products import shaped

SQUARE = (2047, 2047, 2047)
PROBLEMS = [
    shaped("float32", *SQUARE),  # all three levels of the guard
    shaped("bfloat16", 4096, 4096, 4096, "nt"),
    shaped("int64", 1024, 1024, 1024),
]


def scoreboard():
    """Return the scoreboard's products, and every dtype on a large, a small and a skinny shape."""
    sizes = SQUARE, (4096, 4096, 4096), (200, 200, 200), (64, 1024, 8192), (1, 4096, 4096)
    problems = [case.problem for name, cases in suites("cuda").items() if name != "width" for case in cases]
    problems += [shaped(dtype, *size) for dtype in dtypes.BY_NAME for size in sizes]
    problems += [
        shaped("float32", *size, precision=precision) for precision in ("tf32", "native") for size in sizes
    ]
    return problems + [shaped("int64", *size, modulus=2**31 - 1) for size in sizes]


def check(device, problem):
    kernel, config, _ = choose(problem, device)
    for step, binary in zip(
        kernel.steps(problem, config, Arena()), kernel.binaries(problem, config), strict=True
    ):
        assert binary.shared + step.room <= device.card.shared, (problem, config, binary.name)


def kind(device, problem):
    """Return what decides which of Triton's paths the default choice takes."""
    kernel, config, _ = choose(problem, device)
    if kernel.name != "portable":
        return kernel.name, kernel.recipe(problem, config), getattr(config, "tensor_cores", None)
    return kernel.recipe(problem, config), problem.dtype.is_complex, config.rows >= 64, config.splits > 1


@pytest.mark.parametrize("architecture", ["sm_100", "sm_103", "sm_110", "sm_120"])
def test_default_choices_compile(architecture, request):
    """`--thorough` takes one product of the scoreboard for each kind of choice."""
    if architecture == "sm_110" and triton_version().startswith("3.6."):
        pytest.skip("this Triton's ptxas does not know it")
    device = cuda.target(architecture)
    problems = PROBLEMS if architecture == "sm_100" else PROBLEMS[:1]
    if request.config.getoption("--thorough"):
        problems = [*PROBLEMS, *{kind(device, problem): problem for problem in scoreboard()}.values()]
    for problem in problems:
        check(device, problem)
