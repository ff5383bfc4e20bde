"""Python values as Triton's compile-time constants."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import astuple, dataclass, is_dataclass
from typing import Any

import triton.language as tl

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
    """How an element, or each part of a complex one, is held. Not every card has `fp8`, so it is a byte."""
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


def _inspects_records(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Triton's own `is None` and `len` fail on a record that holds a constant other than a number."""
    function.__triton_builtin__ = True  # type: ignore[attr-defined]
    return function


@_inspects_records
def given(record: Any) -> Any:
    return tl.constexpr(isinstance(record, tuple | tl.tuple))


@_inspects_records
def count_of(records: Any) -> Any:
    return tl.constexpr(len(records))


@tl.core.builtin
def as_values(record: Any, floats: Any, _semantic: Any = None) -> Any:
    """A constant's numbers as tuples of scalars. Calls that differ only in those share one parsed function,
    and the numbers are constants again once it is inlined."""

    def converted(value: Any) -> Any:
        if isinstance(value, tuple):
            return tl.tuple([*map(converted, value)])
        return _semantic.scalar_constant(value, float_type if isinstance(value, float) else tl.int32)

    structured, float_type = map(tl.core._unwrap_if_constexpr, (record, floats))
    value = structured._value
    return converted(value if isinstance(value, tuple) else astuple(value))
