"""ptxas is given no minimum or maximum of a difference, which it can get wrong."""

import re

import pytest

from anymul.backends import cuda
from anymul.backends.cuda.toolchain.miscompiles import avoided

from .binaries import machine_code
from .products import config_of, kernel_of, product


@pytest.mark.parametrize(
    ("code", "guarded"),
    [
        ("sub.s32 %r3, %r1, %r2; max.s32 %r4, %r3, 0;", ["%r3"]),
        ("neg.s32 %r2, %r1; add.s32 %r3, %r2, 8; min.u32 %r4, %r2, %r3;", ["%r2", "%r3"]),
        ("sub.s64 %rd3, %rd1, %rd2; cvt.u32.u64 %r1, %rd3; min.s32 %r2, 16, %r1;", ["%r1"]),
        ("mov.b32 %r1, %r3; max.s32 %r2, %r1, 0; sub.s32 %r3, %r1, %r2;", ["%r1"]),  # around a loop
        ("add.s32 %r2, %r1, -1; min.u32 %r3, %r2, %r1;", []),
    ],
)
def test_differences_are_kept_apart(code, guarded):
    assert re.findall(r"prmt\.b32 \w+, (\S+),", avoided(code)) == guarded


def test_the_bytes_left_in_a_line_are_not_fused():
    """Fused, they came out as a sum, and the last stage read past the end of B."""
    kernel = kernel_of(cuda.target("sm_90"), "streaming")
    problem = product("complex64", 3, 4, 900, batch=(3,)).problem
    main_loop, _ = kernel.binaries(problem, config_of(kernel, problem, splits=2))
    assert "LDGSTS" in (code := machine_code(main_loop)) and not re.search(r"VIADDMNMX \w+, \S+, UR", code)
