"""The folder that `anymul run` puts on `PYTHONPATH`, for the sake of its one module."""
