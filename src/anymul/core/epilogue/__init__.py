"""Epilogues: `tracing` makes an `expression` of a function, and `lowering` a kernel's `program` of that."""
