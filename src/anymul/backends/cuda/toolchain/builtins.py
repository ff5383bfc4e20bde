"""Extends Triton's language through its private API: structured constants, and facts about the target."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import astuple, dataclass, is_dataclass
from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anymul.core import dtypes
from anymul.core.dtypes import DType

_FLOATS = {
    dtypes.float8_e4m3fn: "fp8e4nv",
    dtypes.float8_e5m2: "fp8e5",
    dtypes.float16: "fp16",
    dtypes.bfloat16: "bf16",
    dtypes.float32: "fp32",
    dtypes.float64: "fp64",
}


def element_name(dtype: DType, fp8: bool = False) -> str:
    """Return Triton's name for an element, or for each part of a complex one. fp8 is a byte by default."""
    if dtype is dtypes.bool_ or (dtype in dtypes.FP8 and not fp8):
        return "u8"
    return _FLOATS.get(dtype.real) or f"{dtype.kind}{8 * dtype.itemsize}"


def element_type(dtype: DType) -> Any:
    return tl.str_to_ty(element_name(dtype), None)


def constant(value: Any) -> Any:
    return _Structured(value) if is_dataclass(value) or isinstance(value, tuple) else value


@dataclass(frozen=True)
class _Structured:
    """A constant whose fields and items are constants too. A `DType` gains the field `triton`."""

    _value: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return tl.constexpr(
            element_type(self._value) if name == "triton" else constant(getattr(self._value, name))
        )

    def __getitem__(self, index: int) -> Any:
        return tl.constexpr(constant(self._value[index]))

    def __len__(self) -> int:
        return len(self._value)

    def __bool__(self) -> bool:
        return True


def _inspects_structs(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Mark a function as a builtin, since Triton's `is None` and `len` fail on structs with constants."""
    function.__triton_builtin__ = True  # type: ignore[attr-defined]
    return function


@_inspects_structs
def given(struct: Any) -> Any:
    """Whether a struct or tuple argument was passed, and not None."""
    return tl.constexpr(isinstance(struct, tuple | tl.tuple))


@_inspects_structs
def count_of(structs: Any) -> Any:
    return tl.constexpr(len(structs))


@tl.core.builtin
def as_values(struct: Any, floats: Any, _semantic: Any = None) -> Any:
    """Return a constant's numbers as tuples of scalars.

    Calls that differ only in those share one parsed function, and the numbers are constants again once it is
    inlined.
    """

    def converted(value: Any) -> Any:
        if isinstance(value, tuple):
            return tl.tuple([*map(converted, value)])
        return _semantic.scalar_constant(value, float_type if isinstance(value, float) else tl.int32)

    structured, float_type = map(tl.core._unwrap_if_constexpr, (struct, floats))
    value = structured._value
    return converted(value if isinstance(value, tuple) else astuple(value))


def _capability(semantic: Any) -> int:
    return int(semantic.builder.options.arch.removeprefix("sm"))


@tl.core.builtin
def has_pdl(_semantic=None):
    """Whether the target has programmatic dependent launch."""
    return tl.constexpr(_capability(_semantic) >= 90)


@tl.core.builtin
def has_tensor_memory(_semantic=None):
    """Whether Triton keeps the target's accumulators in tensor memory, for tcgen05."""
    return tl.constexpr(100 <= _capability(_semantic) < 120)


@tl.core.builtin
def scalar(value, dtype, _semantic=None):
    """Return a constant of this type. Gluon does not take `tl.full` with no axes."""
    return _semantic.scalar_constant(tl.core._unwrap_if_constexpr(value), tl.core._unwrap_if_constexpr(dtype))


@tl.core.extern
def keep_warp_together(_semantic=None):
    """Keep LLVM from copying the surrounding code into branches that divide a warp, where `mma.sync` hangs.

    Triton cannot mark assembly as convergent. A vote is, so LLVM leaves the code around it whole.
    """
    vote = {(tl.int32, tl.int1): ("llvm.nvvm.vote.all.sync", tl.int1)}
    return tl.core.extern_elementwise("", "", [-1, True], vote, is_pure=False, _semantic=_semantic)


@tl.core.builtin
def each(count, _semantic=None):
    """Return `range(count)` as a tuple of constants, for a comprehension."""
    return tl.tuple([tl.constexpr(i) for i in range(count)])


@gluon.constexpr_function
def stage_layout(height, width, dtype):
    """Return the swizzled layout of a tensor map's box. Hopper's `float64` says why that type differs."""
    layout = gl.NVMMASharedLayout.get_default_for([1, height, width], dtype)
    return gl.NVMMASharedLayout(64, 64, rank=3) if dtype.is_fp64() else layout
