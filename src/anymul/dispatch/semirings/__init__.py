"""Semirings and distances that take several passes: a fast product as a filter, and then refinement."""
