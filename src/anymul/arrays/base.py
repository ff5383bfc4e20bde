"""What anymul needs from an array library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NoReturn

from anymul.backends.base import Address, Device, Launch, Stream, Unsupported
from anymul.core import dtypes
from anymul.core.dtypes import DType
from anymul.core.problem import View
from anymul.core.symbolic import deferred, gcd

Array = Any
# hosted(arrays, scalars) gives a new result, from the operands and then the epilogue's arrays.
Hosted = Callable[[Sequence[Array], Sequence[float]], Array]


class Library(ABC):
    """An adapter. `signature`, `address` and the functions that others return are on the warm path."""

    name: str
    out_of_memory: type[BaseException] = MemoryError
    keeps_order = False  # whether order="K" follows the operands' layout, or means "C"
    has_layouts = True  # whether a new array can lie in any order but C's
    byte_strides = False  # whether a signature's strides count bytes, and not elements
    is_lazy = False  # whether its arrays are made of another library's, which are multiplied later
    default_float = dtypes.float64  # the type of an integer array times a Python float
    # A front end that applies an epilogue in the library's own operations, on devices with no kernels.
    unfused: Callable[..., Array] | None = None

    @staticmethod
    @abstractmethod
    def signature(array: Array) -> Hashable:
        """Return everything about the array that any other method's answer depends on, its address apart.

        For an array that kernels take it is a tuple, which ends with the shape and the strides.
        """

    @staticmethod
    @abstractmethod
    def address(array: Array) -> Address:
        """Where the array's first element is."""

    @abstractmethod
    def owns(self, array: object) -> bool:
        """Whether this is one of the library's arrays."""

    @abstractmethod
    def device(self, array: Array) -> Device: ...

    @abstractmethod
    def view(self, array: Array) -> View: ...

    def view_like(self, template: View, shape: tuple[int, ...], strides: Sequence[int]) -> View | None:
        """Return the view of an array whose signature differs from the template's in these, if it has one.

        The numbers may be symbolic.
        """
        if self.byte_strides:
            size = template.dtype.itemsize
            if gcd(size, *strides) < size and any(
                x % size and n > 1 for n, x in zip(shape, strides, strict=True)
            ):
                return None
            strides = [stride // size for stride in strides]
        return replace(template, shape=shape, strides=tuple(strides))

    @abstractmethod
    def allocator(self, view: View, device: Device) -> Callable[[Array], Array]:
        """Return a function that makes an uninitialised array with this dense layout, given an operand.

        The view may be symbolic.
        """

    @abstractmethod
    def cast(self, array: Array, dtype: DType) -> Array: ...

    def reinterpret(self, array: Array, dtype: DType) -> Array:
        """Return a contiguous array's bits as another type of their size."""
        return array.view(dtype.numpy)

    @abstractmethod
    def adopt(self, array: object) -> Array:
        """Another library's array, or one that is not `addressable`, as one that is."""

    def stream(self, device: Device) -> Callable[[Array], Stream]:
        """A function that gives the caller's current stream, given an operand."""
        return lambda array: None

    def between_its_operations(self) -> Library:
        """Return the adapter for a model's layer, whose product should run on the library's own threads."""
        return self

    def keeps_stream(self, device: Device) -> bool:
        """Whether work can join the library's stream only through `host`."""
        return False

    def host(self, launch: Launch, result: View, scratch: int) -> Hosted:
        """The launch inside a program of the library's, which allocates the result and the scratch."""
        raise NotImplementedError

    def addressable(self, array: Array) -> bool:
        """Whether a kernel can read the array where it is."""
        return True

    def front_end(self, arrays: Sequence[Array]) -> Callable[..., Array] | None:
        """A function with `matmul`'s parameters that takes the call over, for arrays that are more than
        memory: subclasses, lazy or traced arrays, tensors that need a gradient."""
        return None

    def front_end_for(self, dtype: Any) -> Callable[..., Array] | None:
        """The same, for a `dtype=` that only the library has."""
        return None

    def describing(self) -> AbstractContextManager[object]:
        """A context in which arrays that a front end would pass on to a kernel need no front end."""
        return nullcontext()

    def around(self, run: Callable[..., Array], device: Device) -> Callable[..., Array]:
        """A plan's `run`, with whatever the library needs before and after each call."""
        return run

    def check_writable(self, out: Array) -> None:
        return None

    def check_out_layout(self, out: View) -> None:
        """Raise if the library refuses an `out` with these strides, which may be symbolic."""
        return None

    def wrote(self, out: Array) -> None:
        """Called after a kernel was launched on the caller's `out`."""
        return None

    def assign(self, out: Array, values: Array) -> None:
        out[...] = values

    def scalar(self, result: Array, like: Array) -> Array:
        """What the library returns for the product of two vectors, given one of them."""
        return result

    def promote(self, a: DType, b: DType) -> DType:
        return dtypes.promote(a, b)

    def overlap(self, first: View, second: View) -> Callable[[Array, Array], bool]:
        """Return a test of whether two arrays with these views, which may be symbolic, can share memory."""
        (first_start, first_end), (second_start, second_end) = first.span, second.span
        return _lie_within(self.address, second_start - first_end, second_end - first_start)

    def multiplies(self, dtype: DType, device: Device) -> bool:
        """Whether `matmul` below is a fast path for this type."""
        return False

    def lowers_precision(self, dtype: DType, device: Device) -> bool:
        """Whether the library's settings now lower its precision, so that `matmul` must take a slower way."""
        return False

    def matmul(self, a: Array, b: Array) -> Array:
        """The library's own product, at full precision."""
        raise Unsupported(f"{self.name} has no matrix product")


@deferred
def _lie_within(address: Callable[[Array], Address], low: int, high: int) -> Callable[[Array, Array], bool]:
    return lambda x, y: low < address(x) - address(y) < high


class ForeignDevice(Device):
    """A device that an array library can use and anymul has no back end for."""

    def __init__(self, kind: str, index: int) -> None:
        self.kind, self.index = kind, index
        self.name = self.architecture = f"{kind} devices"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ForeignDevice) and (self.kind, self.index) == (other.kind, other.index)

    def __hash__(self) -> int:
        return hash((self.kind, self.index))

    def _refuse(self, *arguments: object) -> NoReturn:
        raise Unsupported(f"anymul has no back end for {self.name}")

    bandwidth = property(_refuse)
    peak = allocate = upload = download = seconds = _refuse  # type: ignore[assignment]
