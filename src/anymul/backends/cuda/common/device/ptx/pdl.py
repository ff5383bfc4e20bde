"""Lets each launch start while the one before it finishes, on cards that can."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@tl.core.builtin
def _overlaps_launches(_semantic=None):
    return tl.constexpr(int(_semantic.builder.options.arch.removeprefix("sm")) >= 90)


@triton.jit
def await_inputs():
    """Every program calls this before it touches global memory or returns."""
    if _overlaps_launches():
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def await_inputs_after(value):
    """The same, but only once `value` has been worked out: the compiler would put that off until later."""
    if _overlaps_launches():
        tl.inline_asm_elementwise("// $0 $1", "=r,r", [value], tl.int32, False, 1)
    await_inputs()
