"""Epilogues: `tracing` turns a Python function into an expression, and `program` into steps for a kernel."""
