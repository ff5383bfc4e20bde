"""The disk cache of binaries, and the child processes that fill it."""
