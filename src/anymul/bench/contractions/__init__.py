"""Tensor contractions and qubit gates, checked and timed beside other libraries."""
