from conformance.conftest import target  # noqa: F401
