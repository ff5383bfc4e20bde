"""Launches steps through the driver.

The steps of a traced path become one batch of driver calls (`batches`), which encodes each step's tensor maps
and launches it. A new shape only packs the numbers that are symbolic, and a launch adds its own arguments.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from anymul.backends.base import Launch, round_up
from anymul.backends.cuda.runtime import driver
from anymul.backends.cuda.runtime.batches import WORD, WRONG_CONTEXT, Address, Argument, Batch, words_of
from anymul.backends.cuda.steps import Number, Pointer, Scalar, Step, TensorMap
from anymul.backends.cuda.toolchain.binary import Binary
from anymul.core.symbolic import deferred, maximum, minimum

_HIDDEN_PARAMETERS = 2  # Triton ends each list with pointers to scratch that these programs do not use
_MAP_BYTES = 128
_CONFIG_WORDS = 7  # of a `CUlaunchConfig`, of which these change from one launch to the next:
_GRID, _SHARED, _STREAM = 0, 3, 4
# TMA only moves bytes, except that it can round float32 to tf32 on the way in.
_MAP_TYPES = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}
# The formats of a launch's arguments, each in a word. The last takes any object, such as None.
_ADDRESS, _SCALAR, _UNUSED = "Q", "8s", "?7x"


def launcher(context: driver.Context, steps: Sequence[Step], binaries: Sequence[Binary], pdl: bool) -> Launch:
    """Return the launch of these steps, whose numbers may be symbolic.

    They run in the context of the stream. For a default stream that is the thread's context, or the primary
    one if the thread has none on this device. With `pdl`, each step may start early, and must begin with
    `grid_dependency_wait`.
    """
    calls = _Calls()
    for step, binary in zip(steps, binaries, strict=True):
        calls.launch(int(context.kernel(binary)), step, binary, pdl)
    return deferred(_launch_maker(context, calls))(*calls.batch.symbols)


class _Calls:
    """Turns steps into driver calls, and notes which of `launch(stream, *slots)`'s arguments they read."""

    def __init__(self) -> None:
        self.batch = Batch()
        self.formats = {0: _ADDRESS}
        self.scalars: dict[int, Any] = {}  # the C type of each argument that is one
        self._numbers: dict[int, tuple[Address, Any]] = {}

    def launch(self, kernel: int, step: Step, binary: Binary, pdl: bool) -> None:
        parameters = self._parameters(step, binary)
        config: list[Any] = words_of(
            ctypes.string_at(_configuration(binary.threads, step.cluster, pdl).getPtr(), _CONFIG_WORDS * WORD)
        )
        config[_GRID] += minimum(step.blocks, 2**31)  # X, in the low half. The driver refuses this many
        config[_SHARED] = maximum(round_up(binary.shared, 128) + step.room, step.reserved)
        config[_STREAM] = Argument(0)
        self.batch.call("cuLaunchKernelEx", self.batch.store(config), kernel, self.batch.store(parameters))

    def _parameters(self, step: Step, binary: Binary) -> list[Address]:
        """Return where each of the program's parameters lies."""
        places, expected = [], iter(binary.maps)
        for parameter in step.parameters():
            match parameter:
                case Number():
                    places.append(self._number(parameter.value))
                case Pointer():
                    places.append(self.batch.store([self._address(parameter)]))
                case Scalar():
                    self.formats[index := 1 + parameter.slot] = _SCALAR
                    self.scalars[index] = np.ctypeslib.as_ctypes_type(parameter.dtype.numpy)
                    places.append(self.batch.store([Argument(index)]))
                case TensorMap():
                    places.append(self._encoded(parameter, next(expected)))
                    places += map(self._number, (*parameter.shape, *parameter.strides, 1))
        return places + [self._number(0)] * _HIDDEN_PARAMETERS

    def _number(self, value: int) -> Address:
        # A 32-bit parameter reads the low half, which comes first on every host that CUDA runs on.
        if id(value) not in self._numbers:
            self._numbers[id(value)] = self.batch.store([value]), value  # while it lives, its identity is its
        return self._numbers[id(value)][0]

    def _address(self, pointer: Pointer) -> Argument:
        self.formats[index := 1 + pointer.slot] = _ADDRESS
        return Argument(index, pointer.offset)

    def _encoded(self, tensor_map: TensorMap, expected: dict[str, Any]) -> Address:
        """Add the call that encodes a tensor map, and return where it puts it."""
        store, itemsize = self.batch.store, tensor_map.pointer.dtype.itemsize
        one, rows, columns = expected["block_size"]
        kind = "TFLOAT32" if tensor_map.rounds else _MAP_TYPES[itemsize]
        self.batch.call(
            "cuTensorMapEncodeTiled",
            target := self.batch.reserve(_MAP_BYTES),
            int(getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}")),
            len(tensor_map.shape),
            self._address(tensor_map.pointer),
            store(tensor_map.shape[::-1]),  # innermost first
            store([stride * itemsize for stride in tensor_map.strides[::-1]]),
            store(words_of(struct.pack("3I", tensor_map.columns or columns, tensor_map.rows or rows, one))),
            store(words_of(struct.pack("3I", 1, 1, 1))),
            int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            int(expected["swizzle"]),
            int(cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),  # 256 thrashes L2
            int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        )
        return target


@cache  # which also keeps alive the attributes that it points at
def _configuration(threads: int, cluster: int, pdl: bool) -> Any:
    """Return what no shape changes of the launch config."""
    config = cu.CUlaunchConfig()
    config.gridDimY, config.gridDimZ = 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    attributes = []
    if pdl:
        attributes.append(attribute := cu.CUlaunchAttribute())
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
    if cluster > 1:
        attributes.append(attribute := cu.CUlaunchAttribute())
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attribute.value.clusterDim
        size.x, size.y, size.z = cluster, 1, 1
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def _launch_maker(context: driver.Context, calls: _Calls) -> Callable[..., Launch]:
    """Return the function that makes a shape's launch from the values of the batch's symbols."""
    run, count, scalars = calls.batch.runner(int(context.device)), max(calls.formats) + 1, calls.scalars
    pack_numbers = struct.Struct(f"{len(calls.batch.symbols)}q").pack
    pack_arguments = struct.Struct("".join(calls.formats.get(i, _UNUSED) for i in range(count))).pack

    def pack_with_scalars(*given: Any) -> bytes:
        return pack_arguments(*[bytes(scalars[i](x)) if i in scalars else x for i, x in enumerate(given)])

    pack = pack_with_scalars if scalars else pack_arguments

    def recover(status: int, inputs: bytes) -> None:
        if status == WRONG_CONTEXT:
            with context.current():
                status = run(inputs)
        if status:
            raise driver.fail(status)

    def for_shape(*values: int) -> Launch:
        numbers = pack_numbers(*values)

        def launch(*given: Any) -> None:
            if status := run(inputs := numbers + pack(*given[:count])):
                recover(status, inputs)

        return launch

    return for_shape
