"""One fast, accurate matmul for any array, dtype and shape."""

from anymul import ops
from anymul.api import devices, get_num_threads, matmul, plan, set_num_threads
from anymul.backends.base import Device
from anymul.epilogues.tracing import epilogue
from anymul.plans import Plan

__all__ = [
    "Device",
    "Plan",
    "devices",
    "epilogue",
    "get_num_threads",
    "matmul",
    "ops",
    "plan",
    "set_num_threads",
]
