"""The streaming kernel is chosen for its shapes, and compiles with no GPU to the code that it is meant to."""

from dataclasses import replace

import pytest

from anymul.backends import cuda
from anymul.backends.cuda.steps import Arena, Number
from anymul.core.problem import dense
from anymul.dispatch.selection import choose

from .binaries import spilled_bytes
from .products import config_of, kernel_of
from .test_tiled_programs import shaped

LONG = 2**22


def stacked(problem, count):
    a, b, c = (dense(view.dtype, (count, *view.shape)) for view in problem.views)
    return replace(problem, a=a, b=b, c=c)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    ("problem", "instructions"),
    [
        (stacked(shaped("float32", 3, 3, 3), LONG), ["fma.rn.f32", "st.global.v4"]),
        (stacked(shaped("complex128", 5, 7, 3), LONG), ["st.global.v2.b64"]),
        (shaped("bfloat16", LONG, 32, 32), ["m16n8k16.row.col.f32.bf16", "st.global.v4"]),
        (shaped("float64", 33, 33, LONG), ["cp.async.cg"]),
        (shaped("int8", 4, 8191, 8191, into="int32"), ["m16n8k32.row.col.s32.s8"]),
    ],
    ids=str,
)
def test_it_is_chosen_and_spills_nothing(architecture, problem, instructions):
    kernel, config, _ = choose(problem, cuda.target(architecture))
    assert kernel.name == "streaming"
    assert not any(map(spilled_bytes, kernel.binaries(problem, config)))
    ptx = kernel.source(problem, config)
    assert [instruction for instruction in instructions if instruction not in ptx] == []


def test_no_branch_divides_a_warp_on_the_tensor_cores():
    """The thread whose share of K is padding once got a copy of the loop to itself, and hung."""
    kernel, problem = kernel_of(cuda.target("sm_90"), "streaming"), stacked(shaped("float32", 5, 7, 3), LONG)
    config = config_of(kernel, problem, "widened", matrices=16, own_rows=1, own_columns=1)
    assert 1 <= kernel.source(problem, config).count("mma.sync") <= config.matrices // config.warps


def programs(problem):
    kernel = kernel_of(cuda.target("sm_90"), "streaming")
    return kernel.steps(problem, config_of(kernel, problem), Arena())


def test_the_long_side_is_an_argument():
    first, second = (programs(shaped("float32", m, 3, 3))[0] for m in (LONG, LONG + 4000))
    assert first.specialisation() == second.specialisation()


def test_no_argument_overflows_past_32_bits():
    (step,) = programs(stacked(shaped("int8", 3, 3, 3), 2**30))
    numbers = [parameter for parameter in step.parameters() if isinstance(parameter, Number)]
    assert max(number.value for number in numbers) > 2**32
    assert all(number.wide or number.value < 2**31 for number in numbers)
