"""Cuts numbers into parts that the tensor cores can multiply."""
