"""Programs for maintainers. They are not installed: run them from the root of a clone."""
