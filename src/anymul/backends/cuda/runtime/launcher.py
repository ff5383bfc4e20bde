"""Launches steps through the driver, with their arguments packed once."""

from __future__ import annotations

import ctypes
import threading
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from anymul.backends.base import Launch, round_up
from anymul.backends.cuda.runtime import driver
from anymul.backends.cuda.steps import Number, Pointer, Scalar, Step, TensorMap
from anymul.backends.cuda.toolchain.binary import Binary
from anymul.core.operands import Slot

_HIDDEN_PARAMETERS = 2  # Triton ends each list with pointers to scratch that these programs do not use


@cache
def _library() -> ctypes.CDLL:
    # Calls through ctypes with ready-made arguments cost a microsecond less than through the bindings.
    return ctypes.CDLL("libcuda.so.1")


class _Arguments:
    """The values that the steps' parameter lists point at, and how each follows a launch's arguments."""

    def __init__(self) -> None:
        self.holders: dict[int, dict[int, ctypes.c_uint64]] = defaultdict(dict)  # by slot, then offset
        self.maps: dict[int, list[tuple[ctypes.c_void_p, ctypes.c_uint64]]] = defaultdict(list)
        self.scalars: list[tuple[int, Any]] = []
        self.kept: list[object] = []

    def holder(self, pointer: Pointer) -> ctypes.c_uint64:
        return self.holders[pointer.slot].setdefault(pointer.offset, ctypes.c_uint64())

    def plain_holders(self) -> list[ctypes.c_uint64] | None:
        """Return the holders of A, B, C and one more array, if nothing else changes between launches."""
        slots = Slot.A, Slot.B, Slot.C, Slot.EXTRAS
        others = (slot not in slots or set(holders) != {0} for slot, holders in self.holders.items())
        if self.scalars or any(self.maps.values()) or any(others):
            return None
        return [self.holders.get(slot, {0: ctypes.c_uint64()})[0] for slot in slots]

    def number(self, value: int) -> int:
        # A 32-bit parameter reads the low half, which comes first on every host that CUDA runs on.
        self.kept.append(holder := ctypes.c_int64(value))
        return ctypes.addressof(holder)

    def parameter_list(self, step: Step, binary: Binary) -> Any:
        addresses, expected = [], iter(binary.maps)
        for parameter in step.parameters():
            match parameter:
                case Pointer():
                    addresses.append(ctypes.addressof(self.holder(parameter)))
                case Number():
                    addresses.append(self.number(parameter.value))
                case Scalar():
                    self.scalars.append(
                        (parameter.slot, np.ctypeslib.as_ctypes_type(parameter.dtype.numpy)())
                    )
                    addresses.append(ctypes.addressof(self.scalars[-1][1]))
                case TensorMap():
                    self.kept.append(encoded := driver.encode(parameter, next(expected)))
                    handle = ctypes.c_void_p(encoded.ctypes.data)
                    self.maps[parameter.pointer.slot].append((handle, self.holder(parameter.pointer)))
                    sizes = (*parameter.shape, *parameter.strides, 1)
                    addresses += [encoded.ctypes.data, *map(self.number, sizes)]
        addresses += [self.number(0)] * _HIDDEN_PARAMETERS
        parameters: Any = (ctypes.c_void_p * len(addresses))(*addresses)
        parameters.targets = self  # which must live as long as their addresses
        return parameters


def _configuration(step: Step, binary: Binary, pdl: bool) -> Any:
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = step.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = binary.threads, 1, 1
    config.sharedMemBytes = max(round_up(binary.shared, 128) + step.room, step.reserved)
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


def launcher(context: driver.Context, steps: Sequence[Step], binaries: Sequence[Binary], pdl: bool) -> Launch:
    """Return a function that launches the steps in the context of the stream that it is given.

    For a default stream that is the thread's context, unless the thread has none on this device: then it is
    the primary one. With `pdl` each step may start early, and must begin with `pdl.grid_dependency_wait`.
    """
    arguments, configs, calls = _Arguments(), [], []
    with context.current():
        for step, binary in zip(steps, binaries, strict=True):
            configs.append(config := _configuration(step, binary, pdl))
            function = ctypes.c_void_p(int(context.kernel(binary)))
            parameters = arguments.parameter_list(step, binary)
            calls.append((ctypes.c_void_p(config.getPtr()), function, parameters, None))
    slots = [
        (int(slot), tuple(holders.items()), arguments.maps[slot])
        for slot, holders in arguments.holders.items()
    ]

    library, lock = _library(), threading.Lock()
    get_device, replace_address, start = (
        library.cuCtxGetDevice,
        library.cuTensorMapReplaceAddress if any(arguments.maps.values()) else None,
        library.cuLaunchKernelEx,
    )
    current, own = ctypes.c_int(), int(context.device)
    current_reference = ctypes.byref(current)
    known: dict[int, int | None] = dict.fromkeys(arguments.holders)
    known_stream = 0

    def move_to(stream: int) -> None:
        nonlocal known_stream
        for config in configs:
            config.hStream = cu.CUstream(stream)
        known_stream = stream

    def enqueue(stream: int, given: tuple[Any, ...]) -> None:
        if stream != known_stream:
            move_to(stream)
        for slot, holders, maps in slots:
            if (address := given[slot]) != known[slot]:
                known[slot] = None  # in case an interrupt leaves the slot half done
                for offset, holder in holders:
                    holder.value = address + offset
                for handle, holder in maps:
                    if status := replace_address(handle, holder):  # type: ignore[misc]
                        raise driver.fail(status)
                known[slot] = address
        for slot, scalar in arguments.scalars:
            scalar.value = given[slot]
        for call in calls:
            if status := start(*call):
                raise driver.fail(status)

    def launch(stream: int, *given: Any) -> None:
        # The driver copies the arguments as it launches, so one set serves every thread in turn.
        with lock:
            if not get_device(current_reference) and current.value == own:
                enqueue(stream, given)
            else:
                with context.current():
                    enqueue(stream, given)

    if len(calls) > 1 or not (plain := arguments.plain_holders()):
        return launch
    (left, right, result, extra), (only_call,) = plain, calls
    has_others = not context.is_only_device

    def launch_once(stream: int, a: int, b: int, c: int, scratch: None, array: int = 0) -> None:
        """The same for products that take the GPU less time than the host. It has no loop."""
        with lock:
            left.value, right.value, result.value, extra.value = a, b, c, array
            if stream != known_stream:
                move_to(stream)
            is_elsewhere = has_others and (get_device(current_reference) or current.value != own)
            if is_elsewhere or start(*only_call):  # the driver refuses it if no context is current
                with context.current():
                    if status := start(*only_call):
                        raise driver.fail(status)

    return launch_once
