"""What the generators and the cost model know about a device."""

from __future__ import annotations

from dataclasses import dataclass

import pyopencl as cl

from anymul.core.dtypes import DType

# OpenCL reports neither a GPU's lanes nor its bandwidth. These are typical, by PCI vendor.
_LANES_PER_UNIT = {0x10DE: 128, 0x1002: 64, 0x8086: 8}
_GPU_BYTES_PER_LANE_AND_CYCLE = 0.1
_CPU_BYTES_PER_CORE_AND_CYCLE = 10


@dataclass(frozen=True)
class Hardware:
    is_cpu: bool
    compute_units: int
    lanes: int  # float32 multiply-adds that a compute unit starts in a cycle
    clock: float  # cycles a second
    vector_bytes: int
    group_limit: int  # work-items in a group
    local_bytes: int
    allocation_limit: int
    has_float64: bool

    @classmethod
    def of(cls, device: cl.Device) -> Hardware:
        is_cpu = bool(device.type & cl.device_type.CPU)
        width = min(max(device.native_vector_width_float, 4), 16) if is_cpu else 4
        return cls(
            is_cpu=is_cpu,
            compute_units=device.max_compute_units,
            lanes=2 * width if is_cpu else _LANES_PER_UNIT.get(device.vendor_id, 64),
            clock=1e6 * (device.max_clock_frequency or 1000),
            vector_bytes=4 * width,
            group_limit=min(device.max_work_group_size, device.max_work_item_sizes[0]),
            local_bytes=device.local_mem_size,
            allocation_limit=device.max_mem_alloc_size,
            has_float64="cl_khr_fp64" in device.extensions.split(),
        )

    @property
    def bandwidth(self) -> float:
        per_unit = (
            _CPU_BYTES_PER_CORE_AND_CYCLE if self.is_cpu else _GPU_BYTES_PER_LANE_AND_CYCLE * self.lanes
        )
        return self.compute_units * per_unit * self.clock

    def peak(self, dtype: DType) -> float:
        return 2 * self.compute_units * self.lanes * self.clock * 4 / dtype.accumulator.real.itemsize

    def group_size(self, wanted: int, local_bytes_each: int = 1) -> int:
        """The largest power of two, up to `wanted`, that the device has room for."""
        room = min(wanted, self.group_limit, self.local_bytes // local_bytes_each)
        return 1 << (room.bit_length() - 1)

    @property
    def register_bytes(self) -> int:
        """The bytes of registers that a work-item's accumulators may fill, leaving room for the operands."""
        if not self.is_cpu:
            return 512
        return self.vector_bytes * (24 if self.vector_bytes == 64 else 12)

    @property
    def launch_seconds(self) -> float:
        return 15e-6 if self.is_cpu else 5e-6
