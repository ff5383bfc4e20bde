"""The kernels: for each, its configs, its cost model and the generator of its task."""
