"""Collects timings of kernels, and fits the cost models to them. See docs/internals/cost-models.md."""
