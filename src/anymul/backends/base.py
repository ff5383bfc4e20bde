"""What every back end provides: devices, and kernels that build launches for them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from anymul.backends.refinement import Refiner
from anymul.core.dtypes import DType
from anymul.core.problem import Feature, Problem
from anymul.core.symbolic import deferred, pin

Config = TypeVar("Config")

# An int on the CPU and CUDA. Whatever it is, adding a number of bytes to it gives another.
Address = Any
# None on the CPU, a stream handle on CUDA, a command queue on OpenCL.
Stream = Any
# launch(stream, a, b, c, scratch, *extras, *scalars): addresses, then the epilogue's numbers.
# It may be called from several threads at once. `scratch` is None where the kernel asked for none.
Launch = Callable[..., object]


class Unsupported(ValueError):
    """A kernel cannot take a problem. The message says why."""


class Unavailable(RuntimeError):
    """A back end cannot run on this machine. The message says why, and what to install."""


class MissingExtra(ModuleNotFoundError, Unavailable):
    """A package that one of anymul's extras would install is not there."""


@contextmanager
def needing_extra(extra: str, feature: str) -> Iterator[None]:
    """Around imports: names the command that installs what they lack."""
    try:
        yield
    except ModuleNotFoundError as error:
        advice = f'run pip install ".[{extra}]" in a clone of anymul'
        raise MissingExtra(f"{feature} needs module {error.name}: {advice}", name=error.name) from None


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def round_up(x: int, multiple: int) -> int:
    return ceil_div(x, multiple) * multiple


def round_bits(x: int, bits: int) -> int:
    """Return `x` rounded up to a number with at most `bits` significant bits."""
    dropped = x.bit_length() - bits
    return -(-x >> dropped) << dropped if dropped > 0 else x


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


class Roundings(NamedTuple):
    """The functions that round a size up to the largest in its class."""

    batch: Callable[[int], int]
    side: Callable[[int], int]  # M or N
    depth: Callable[[int], int]  # K


class Scope(Enum):
    """What a choice of kernel is to make shortest. A wider scope has coarser classes, and fewer binaries."""

    KERNEL = auto()  # the device's time alone, as in a CUDA graph
    CALL = auto()  # a brief call's time, of which the host's is most
    PROGRAM = auto()  # that of a program with changing shapes, which also waits for each compile


class Kernel(ABC, Generic[Config]):
    """A family of kernels on one device. A config is a frozen dataclass of ints, bools and strings.

    `candidates`, `defaults` and `estimate` choose a config, once for a class of shapes. `accepts`, `scratch`
    and `build` then serve each member of the class.
    """

    name: str
    features: Feature  # those that it takes; `legal_configs` refuses the rest
    commutes: bool = True  # whether exchanging the operands and transposing gives the same bits
    runs_along_batch: bool = False  # its vectors hold one element each of neighbouring matrices
    # Whether `scratch` and `build` take symbolic sizes (see `core.symbolic`). If not, each shape calls them.
    traceable: bool = False
    runtime_fields: tuple[str, ...] = ()  # integer fields of the config that may be symbolic too

    def legal_configs(
        self, problem: Problem, source: Callable[[Problem], Iterable[Config]] | None = None
    ) -> list[Config]:
        """Return the `candidates`, or those from another source. Raises `Unsupported` if there is none."""
        for feature in problem.features & ~self.features:
            raise Unsupported(f"it takes no {str(feature.name).lower().replace('_', ' ')}")
        configs = list((source or self.candidates)(problem))
        require(configs, "it has no config for these sizes")
        return configs

    @abstractmethod
    def candidates(self, problem: Problem) -> Iterable[Config]:
        """Yield the configs that meet the contract on a problem whose features the kernel takes.

        Where there is none, call `require` to say why.
        """

    def defaults(self, problem: Problem) -> Iterable[Config]:
        """Yield the few candidates that the cost model chooses from. `default_builds` lists their code."""
        return self.candidates(problem)

    def essentials(self, problem: Problem) -> Iterable[Config]:
        """Yield the still fewer defaults that serve every `Scope` but the kernel's."""
        return self.defaults(problem)

    def specialisations(self, problem: Problem) -> Iterable[Config]:
        """Yield candidates whose code is made for the shape. One is chosen only if it repays its compile."""
        return ()

    def default_builds(self, dtype: DType) -> Iterable[tuple[Problem, Config]]:
        """Yield a problem and config for each binary of the dtype's default set, the most used first."""
        return ()

    def accepts(self, problem: Problem, config: Config) -> bool:
        """Return whether a candidate of a class's representative meets the contract on this member too.

        The sizes may be symbolic. Override it with the few conditions that matter: this way is slow.
        """
        return pin(deferred(self._offers)(problem, config))

    def _offers(self, problem: Problem, config: Config) -> bool:
        try:
            return config in self.legal_configs(problem)
        except Unsupported:
            return False

    @abstractmethod
    def estimate(self, problem: Problem, config: Config) -> float:
        """Return seconds by the cost model. They never depend on the thread count or on free memory."""

    def host_seconds(self, problem: Problem, config: Config) -> float:
        """Return what a call costs the host beyond one plain launch."""
        return 0

    def least_gain(self, problem: Problem) -> float:
        """Return the further seconds by which the kernel must win, if nearby shapes would compile anew."""
        return 0

    @abstractmethod
    def build(self, problem: Problem, config: Config) -> Launch:
        """Compile, or load from the cache, and return the launch.

        A config that `serves_panels` may have been chosen for a problem with a larger batch, M or N, of which
        this one is a panel. Each element must then get the same bits.
        """

    @abstractmethod
    def source(self, problem: Problem, config: Config) -> str:
        """The generated assembly, PTX or OpenCL C."""

    def recipe(self, problem: Problem, config: Config) -> str:
        """The arithmetic that the config uses, in a few words."""
        return f"native {problem.dtype.accumulator} arithmetic"

    def scratch(self, problem: Problem, config: Config) -> int:
        """Bytes of uninitialised memory that a launch needs from the caller's allocator."""
        return 0

    def serves_panels(self, config: Config, copied: bool) -> bool:
        """Whether `build` may be given panels. If they are `copied`, their strides are not the whole's."""
        return True

    def precompile(self, problem: Problem, config: Config) -> None:
        """Fill the cache. Kernels that can do so without their device override this."""
        self.build(problem, config)


class Arrangement(Enum):
    """How a contraction becomes a product where M, N or K spans axes that no one stride walks."""

    GATHER = auto()  # the kernel gathers from them all, and scatters to them
    STACK = auto()  # the outer axes of M and N join the batch, and only K is gathered
    COPY = auto()  # arrays are transposed until strides suffice


class Buffer(NamedTuple):
    """Device memory, which is freed when `owner` is dropped."""

    address: Address
    owner: object


class Device(ABC):
    """A processor that anymul can run on."""

    kind: str  # "cpu", "cuda" or "opencl"
    index: int = 0
    name: str  # the product's name
    architecture: str  # what compiled code depends on, such as "sm_90" or "avx512"
    memory: int  # bytes
    borrow_limit: int = 0  # the bytes that `borrow` takes at once; 0 unless it works in the host's memory
    tuned_as: str = ""  # another architecture, whose tuning records it shares
    measured: bool = False  # whether anymul's kernels were timed on this architecture
    large_side: int = 1024  # from this size up, vendor libraries run aligned products near the limit
    long_axis: int = 128  # of a tensor; its kernels lose little if M or N is cut into runs this long
    unused_units: Sequence[DType] = ()  # it has matrix units for these, which only other libraries use
    alignments: tuple[int, ...] = ()  # of strides, in bytes and descending, that its choices depend on
    hidden_seconds: float = 0  # a product this short ends before the host has prepared its next operation
    kernels: Sequence[Kernel[Any]] = ()
    refiner: Refiner  # where it has kernels
    stream: Stream = None  # for work that no array library has a say in

    def __str__(self) -> str:
        return self.kind if self.kind == "cpu" else f"{self.kind}:{self.index}"

    def __repr__(self) -> str:
        return f"<{self} {self.name}>"

    def has_kernels(self) -> bool:
        """Return whether kernels can be built for it here."""
        return bool(self.kernels)

    def round_size(self, size: int) -> int:
        """Return the largest size in the class of this one. By default a doubling has eight classes."""
        return round_bits(size, 4)

    def size_classes(self, problem: Problem, scope: Scope) -> Roundings:
        """Return the roundings for a problem, whose sizes may be symbolic."""
        return Roundings(self.round_size, self.round_size, self.round_size)

    def is_brief(self, problem: Problem) -> bool:
        """Return whether the host takes about as long over a call as the device. Sizes may be symbolic."""
        return False

    def least_seconds(self, problem: Problem) -> float:
        """Return a time that no kernel's estimate is below."""
        return 0

    def arrangement(self, dtype: DType, m: int, n: int, k: int, run: int) -> Arrangement:
        """Return the way that suits a contraction, if a kernel gathers. The sizes may be symbolic.

        `run` is the shorter side that a stack would cut M or N to, or 0 if it would gather K or lose a
        contiguous axis to the batch.
        """
        return Arrangement.GATHER

    def kernel(self, name: str) -> Kernel[Any]:
        kernels = {kernel.name: kernel for kernel in self.kernels}
        if name not in kernels:
            raise ValueError(f"{self} has no kernel {name!r}; it has {', '.join(kernels) or 'none'}")
        return kernels[name]

    @property
    @abstractmethod
    def bandwidth(self) -> float:
        """Bytes a second to and from main memory, at best."""

    @abstractmethod
    def peak(self, dtype: DType) -> float:
        """Operations a second of the fastest unit that multiplies `dtype` natively."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer:
        """Raises `MemoryError` if there is no room."""

    def borrow(self, memory: np.ndarray, writable: bool) -> Address:
        """Host bytes as the device's own, with no copy. A `download` into them makes its writes visible."""
        raise Unsupported(f"{self} cannot work in the host's memory")

    @abstractmethod
    def upload(self, target: Address, source: np.ndarray) -> None:
        """Copy a contiguous host array's bytes, in order with the work on `stream`, and wait."""

    @abstractmethod
    def download(self, target: np.ndarray, source: Address) -> None:
        """Fill a contiguous host array, in order with the work on `stream`, and wait."""

    @abstractmethod
    def seconds(self, work: Callable[[Stream], object]) -> float:
        """How long the device takes over what `work` launches on the stream that it is given."""
