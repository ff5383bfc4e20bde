"""Launches steps through the driver.

The steps of a traced path share one buffer, at which their parameter lists point:

    | launch configs and numbers | tensor maps | addresses |
    |<------- one shape's image -------------->|

A new shape packs its image with one call. A launch copies the image in, and fills in the addresses.
"""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from anymul.backends.base import Launch, round_up
from anymul.backends.cuda.runtime import driver
from anymul.backends.cuda.steps import Number, Pointer, Scalar, Step, TensorMap
from anymul.backends.cuda.toolchain.binary import Binary
from anymul.core.operands import Slot
from anymul.core.symbolic import deferred, maximum

_HIDDEN_PARAMETERS = 2  # Triton ends each list with pointers to scratch that these programs do not use
_WORD, _MAP_BYTES = 8, 128
# A `CUlaunchConfig`: the grid's X, the other sizes, the shared memory, the stream, and the attributes.
_CONFIG = struct.Struct("=I20sI4x8x16s")
_STREAM_WORD = 4
_PLAIN_SLOTS = Slot.A, Slot.B, Slot.C, Slot.EXTRAS


def launcher(context: driver.Context, steps: Sequence[Step], binaries: Sequence[Binary], pdl: bool) -> Launch:
    """Return the launch of these steps, whose numbers may be symbolic.

    They run in the context of the stream. For a default stream that is the thread's context, or the primary
    one if the thread has none on this device. With `pdl`, each step may start early, and must begin with
    `grid_dependency_wait`.
    """
    arguments = _Arguments(steps, binaries, pdl)
    kernels = [ctypes.c_void_p(int(context.kernel(binary))) for binary in binaries]
    calls = [(*call, None) for call in zip(arguments.configs, kernels, arguments.lists, strict=True)]
    if arguments.are_plain and len(calls) == 1:
        return deferred(_one_launch(context, arguments.buffer, *calls))(*arguments.values)
    return deferred(_launches(context, arguments.buffer, calls))(tuple(arguments.offsets), *arguments.values)


def _identity(number: int) -> Hashable:
    """Tell numbers apart without looking at the value of one that is symbolic."""
    return number if type(number) is int else (id(number),)


class _Buffer:
    """The memory that the driver reads a launch from, and what each launch must write there."""

    def __init__(self, image: struct.Struct, maps: int, pointers: int, steps: int) -> None:
        self.pack, self.maps_start = image.pack, round_up(image.size, _MAP_BYTES)
        self.image_bytes = self.maps_start + maps * _MAP_BYTES
        room = np.zeros(self.image_bytes + pointers * _WORD + _MAP_BYTES, np.uint8)
        aligned = room[-room.ctypes.data % _MAP_BYTES :][: len(room) - _MAP_BYTES]
        self.address, self.bytes = aligned.ctypes.data, aligned.data
        self.words = self.bytes.cast("Q")
        self.stream_words = [step * _CONFIG.size // _WORD + _STREAM_WORD for step in range(steps)]
        self.pointers: list[tuple[int, int]] = []  # the word of each address, and its slot
        self.scalars: list[tuple[Any, int]] = []  # the variable of each, and its slot
        self.encodings: list[tuple[Any, ...]] = []  # the arguments that encode each tensor map
        self.replacements: list[tuple[Any, ...]] = []  # and those that change its address
        self.lock = threading.Lock()  # the driver copies what it reads, so the buffer serves threads in turn


class _Arguments:
    """Lays the steps' arguments out in a buffer. Only this object holds the numbers of the present shape."""

    def __init__(self, steps: Sequence[Step], binaries: Sequence[Binary], pdl: bool) -> None:
        configs = [_configuration(step, binary, pdl) for step, binary in zip(steps, binaries, strict=True)]
        self.values: list[Any] = []  # of the image
        for step, binary, config in zip(steps, binaries, configs, strict=True):
            _, sizes, _, attributes = _CONFIG.unpack(ctypes.string_at(config.getPtr(), _CONFIG.size))
            shared = maximum(round_up(binary.shared, 128) + step.room, step.reserved)
            self.values += step.blocks, sizes, shared, attributes
        self._first_number = len(self.values)
        self._numbers: dict[Hashable, int] = {}
        self._pointers = {(int(slot), _identity(0)): i for i, slot in enumerate(_PLAIN_SLOTS)}
        self.offsets = [0] * len(_PLAIN_SLOTS)
        self._used: set[int] = set()
        self._maps: list[tuple[TensorMap, dict[str, Any], int, int]] = []
        self._scalars: list[tuple[Any, int]] = []
        places = [self._places(step, binary) for step, binary in zip(steps, binaries, strict=True)]

        image = struct.Struct(
            "=" + _CONFIG.format[1:] * len(steps) + "q" * (len(self.values) - self._first_number)
        )
        self.buffer = buffer = _Buffer(image, len(self._maps), len(self._pointers), len(steps))
        starts = {
            "scalar": 0,
            "number": buffer.address + _CONFIG.size * len(steps),
            "map": buffer.address + buffer.maps_start,
            "pointer": buffer.address + buffer.image_bytes,
        }
        self.lists = [(ctypes.c_void_p * len(x))(*(starts[kind] + at for kind, at in x)) for x in places]
        self.configs = [ctypes.c_void_p(buffer.address + i * _CONFIG.size) for i in range(len(steps))]
        self.are_plain = len(self._pointers) == len(_PLAIN_SLOTS) and not (self._maps or self._scalars)

        used = [(i, slot) for (slot, _), i in self._pointers.items() if i in self._used]
        buffer.pointers = [(buffer.image_bytes // _WORD + i, slot) for i, slot in used]
        self.offsets = [self.offsets[i] for i, _ in used]
        buffer.scalars = self._scalars
        for parameters, config in zip(self.lists, configs, strict=True):
            parameters.targets = buffer, config  # type: ignore[attr-defined]  # they must live as long as it
        for index, (tensor_map, expected, pointer, sizes) in enumerate(self._maps):
            target = ctypes.c_void_p(starts["map"] + index * _MAP_BYTES)
            source = ctypes.c_void_p.from_address(starts["pointer"] + pointer)
            buffer.encodings.append(
                driver.encoding(target, source, starts["number"] + sizes, tensor_map, expected)
            )
            buffer.replacements.append((target, source))

    def _places(self, step: Step, binary: Binary) -> list[tuple[str, int]]:
        """Return where each of the program's parameters lies: a region of the buffer, and a byte offset."""
        places, expected = [], iter(binary.maps)
        for parameter in step.parameters():
            match parameter:
                case Pointer():
                    places.append(("pointer", self._pointer(parameter)))
                case Number():
                    places.append(("number", self._number(parameter.value)))
                case Scalar():
                    variable = np.ctypeslib.as_ctypes_type(parameter.dtype.numpy)()
                    self._scalars.append((variable, int(parameter.slot)))
                    places.append(("scalar", ctypes.addressof(variable)))
                case TensorMap():
                    places.append(("map", len(self._maps) * _MAP_BYTES))
                    sizes = (len(self.values) - self._first_number) * _WORD
                    self.values += driver.map_sizes(parameter)
                    self._maps.append((parameter, next(expected), self._pointer(parameter.pointer), sizes))
                    places += [("number", self._number(n)) for n in (*parameter.shape, *parameter.strides, 1)]
        return places + [("number", self._number(0))] * _HIDDEN_PARAMETERS

    def _number(self, value: int) -> int:
        # A 32-bit parameter reads the low half, which comes first on every host that CUDA runs on.
        if (key := _identity(value)) not in self._numbers:
            self._numbers[key] = (len(self.values) - self._first_number) * _WORD
            self.values.append(value)
        return self._numbers[key]

    def _pointer(self, pointer: Pointer) -> int:
        if (key := (int(pointer.slot), _identity(pointer.offset))) not in self._pointers:
            self._pointers[key] = len(self.offsets)
            self.offsets.append(pointer.offset)
        self._used.add(self._pointers[key])
        return self._pointers[key] * _WORD


def _configuration(step: Step, binary: Binary, pdl: bool) -> Any:
    """Return what no shape changes of the launch config."""
    config = cu.CUlaunchConfig()
    config.gridDimY, config.gridDimZ = 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = binary.threads, 1, 1
    attributes = []
    if pdl:
        attributes.append(attribute := cu.CUlaunchAttribute())
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
    if step.cluster > 1:
        attributes.append(attribute := cu.CUlaunchAttribute())
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attribute.value.clusterDim
        size.x, size.y, size.z = step.cluster, 1, 1
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def _launches(
    context: driver.Context, buffer: _Buffer, calls: Sequence[tuple[Any, ...]]
) -> Callable[..., Launch]:
    """Return the function that makes a shape's launch from its scratch offsets and its image's values."""
    library, is_current = driver.library(), context.current_test()
    start, words, memory, lock = library.cuLaunchKernelEx, buffer.words, buffer.bytes, buffer.lock
    loaded = None  # the image, stream and arguments that the buffer holds

    def for_shape(offsets: tuple[int, ...], *values: Any) -> Launch:
        image = buffer.pack(*values)

        def enqueue(stream: int, given: tuple[Any, ...]) -> None:
            nonlocal loaded, image
            if loaded != (image, stream, given):
                loaded = None  # in case an interrupt leaves the buffer half written
                memory[: len(image)] = image
                for word in buffer.stream_words:
                    words[word] = stream
                for (word, slot), offset in zip(buffer.pointers, offsets, strict=False):
                    words[word] = given[slot] + offset
                if buffer.encodings and len(image) < buffer.image_bytes:
                    driver.call_each(library.cuTensorMapEncodeTiled, buffer.encodings)
                    image = bytes(memory[: buffer.image_bytes])
                elif buffer.encodings:
                    driver.call_each(library.cuTensorMapReplaceAddress, buffer.replacements)
                loaded = image, stream, given
            for variable, slot in buffer.scalars:
                variable.value = given[slot]
            for call in calls:
                if status := start(*call):
                    raise driver.fail(status)

        def launch(stream: int, *given: Any) -> None:
            with lock:
                if is_current():
                    enqueue(stream, given)
                else:
                    with context.current():
                        enqueue(stream, given)

        return launch

    return for_shape


def _one_launch(context: driver.Context, buffer: _Buffer, call: tuple[Any, ...]) -> Callable[..., Launch]:
    """Return the same, without loops, for one step on plain pointers: it may take less time than the host."""
    start, is_current = driver.library().cuLaunchKernelEx, context.current_test()
    words, memory, lock, has_others = buffer.words, buffer.bytes, buffer.lock, not context.is_only_device
    set_addresses, addresses = struct.Struct("=4Q").pack_into, buffer.image_bytes

    def for_shape(*values: Any) -> Launch:
        image = buffer.pack(*values)
        size = len(image)

        def launch(stream: int, a: int, b: int, c: int, scratch: None, array: int = 0) -> None:
            with lock:
                memory[:size] = image
                words[_STREAM_WORD] = stream
                set_addresses(memory, addresses, a, b, c, array)
                if (has_others and not is_current()) or start(*call):  # refused if no context is current
                    with context.current():
                        if status := start(*call):
                            raise driver.fail(status)

        return launch

    return for_shape
