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
