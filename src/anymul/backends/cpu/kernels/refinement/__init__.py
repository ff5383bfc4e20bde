"""The CPU's `Refiner`: single elements of a product, and the search for each row's nearest neighbours."""

from anymul.backends.cpu.kernels.refinement.refiner import CpuRefiner

__all__ = ["CpuRefiner"]
