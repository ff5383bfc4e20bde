"""Quantised formats on the host: the stored rows, rounding to each format, and the importers."""
