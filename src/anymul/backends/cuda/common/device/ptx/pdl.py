"""Programmatic dependent launch (PDL): from sm_90 on, each launch starts while the one before it finishes."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from anymul.backends.cuda.toolchain import builtins


@triton.jit
def grid_dependency_wait():
    """Wait for the previous launch. Every program must, before it touches global memory or returns."""
    if builtins.has_pdl():
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def grid_dependency_wait_after(value):
    """Compute `value`, then wait for the previous launch. The compiler would put `value` off until after."""
    if builtins.has_pdl():
        tl.inline_asm_elementwise("// $0 $1", "=r,r", [value], tl.int32, False, 1)
    grid_dependency_wait()
