"""The options of a call, checked as far as they can be without the operands."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple, SupportsIndex

from anymul.core import semirings

PRECISIONS = ("full", "native", "tf32")


class Options(NamedTuple):
    dtype: Any = None
    casting: str = "same_kind"
    order: str | None = "K"
    axes: Any = None
    precision: str = "full"
    modulus: int | None = None
    device: Any = None
    kernel: str | None = None
    semiring: str | None = None
    batch_invariant: bool = False

    def checked(self) -> Options:
        """The options in a hashable form. Raises if one is invalid."""
        for name, kinds in (("casting", str), ("order", str | None), ("kernel", str | None)):
            if not isinstance(value := getattr(self, name), kinds):
                raise TypeError(f"{name} must be str, not {type(value).__name__}")
        if (self.order or "K").upper() not in ("C", "F", "A", "K"):
            raise ValueError(f"order must be one of 'C', 'F', 'A', or 'K' (got {self.order!r})")
        if self.precision not in PRECISIONS:
            raise ValueError(f"precision must be one of {PRECISIONS}, not {self.precision!r}")
        if self.batch_invariant not in (False, True):
            raise TypeError(f"batch_invariant must be True or False, not {self.batch_invariant!r}")
        if not isinstance(self.axes, list | tuple | None):
            raise TypeError(f"axes should be a list, not {type(self.axes).__name__}")
        if self.axes and any(isinstance(entry, list) for entry in self.axes):
            raise TypeError(
                f"each entry of axes should be a tuple or an integer, unlike those of {self.axes}"
            )
        if not isinstance(self.modulus, SupportsIndex | None):
            raise TypeError(f"modulus must be an integer, not {type(self.modulus).__name__}")
        modulus = None if self.modulus is None else operator.index(self.modulus)
        if modulus is not None and not 2 <= modulus < 2**63:
            raise ValueError(f"modulus must be at least 2 and below 2**63, not {modulus}")
        if self.semiring is not None:
            semirings.check(self.semiring)
            if self.batch_invariant:
                raise ValueError("matmul: batch_invariant= and semiring= cannot be combined")
            if modulus:
                raise ValueError("matmul: modulus= and semiring= cannot be combined")
        return self._replace(axes=None if self.axes is None else tuple(self.axes), modulus=modulus)

    def keywords(self) -> dict[str, Any]:
        """Those that differ from their defaults, as `matmul` takes them."""
        given = self._replace(axes=None if self.axes is None else list(self.axes))._asdict()
        defaults = self._field_defaults
        return {
            name: value
            for name, value in given.items()
            if (value is not None if defaults[name] is None else value != defaults[name])
        }
