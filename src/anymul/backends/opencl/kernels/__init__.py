"""The kernels, each with its OpenCL C, its configs and its cost model."""
