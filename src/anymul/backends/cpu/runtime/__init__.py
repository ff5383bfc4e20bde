"""Compiling and loading generated code, and running it on native threads."""
